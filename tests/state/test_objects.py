"""`get_state` and `prepare_state` on live objects."""

import ctypes
import functools
import logging
import random
import socket
import tempfile
import threading
import weakref

import gymnasium
import numpy as np
import pytest

import gymbal
from gymbal.core.errors import SnapshotError
from gymbal.state import get_state, prepare_state, reseed
from gymbal.state.file import pack, unpack

START = np.zeros(2)
NOTHING = object()


class Thing:
    def __init__(self, **attributes):
        vars(self).update(attributes)


LEVELS = [Thing(size=1), Thing(size=2)]


class Slotted:
    __slots__ = ("kept", "late")


class Walker:
    def __init__(self):
        self.position, self.level, self.held = START, LEVELS[0], NOTHING
        self.total, self.mode, self.last = np.zeros(2), self.rest, None
        self.log = logging.getLogger("walker")

    def rest(self):
        return "rest"

    def run(self):
        return "run"

    def reset(self, level):
        goal = np.full(2, float(level))
        self.level, self.mode, self.note = LEVELS[level], self.run, Slotted()
        self.score = (lambda: goal.sum()) if level else (lambda: -1)

    def step(self, move):
        self.position = self.position + move
        self.total += move
        self.last, self.held = move, None


def restore(obj, saved, **keywords):
    prepare_state(obj, unpack(*pack(saved)), "env", **keywords)()
    return obj


def moved():
    walker = Walker()
    walker.reset(1)
    walker.step(np.ones(2))
    return walker


def test_a_fresh_object_gets_the_classes_methods_and_closures_that_came_later():
    walker = restore(Walker(), get_state(moved(), "env"))
    assert (walker.mode(), walker.score(), type(walker.note)) == ("run", 2, Slotted)
    assert walker.mode.__self__ is walker


def test_a_class_that_no_module_has_is_found_in_a_table_of_the_simulators():
    class Boss:  # as in a worker, which gets a script's classes by value
        pass

    class Arena:
        kinds = (("boss", Boss),)

    arena = Arena()
    arena.enemy = Boss()
    assert type(restore(Arena(), get_state(arena, "env")).enemy) is Boss


def test_two_lambdas_of_one_method_are_told_apart():
    other = Walker()
    other.reset(0)
    assert restore(other, get_state(moved(), "env")).score() == 2


def test_attributes_that_came_since_go_and_those_that_went_come_back():
    thing = Thing(gone=1, slots=Slotted())
    thing.slots.kept = 2
    saved = get_state(thing, "env")
    thing.new = thing.slots.late = 3
    del thing.gone, thing.slots.kept
    restore(thing, saved)
    assert (sorted(vars(thing)), thing.slots.kept, hasattr(thing.slots, "late")) == (
        ["gone", "slots"],
        2,
        False,
    )


def test_a_restore_writes_into_the_objects_that_nothing_else_holds():
    def build(number):
        rng = np.random.default_rng(number)
        return Thing(array=np.full(2, number), items=[Thing(n=number)], table={"a": number}, rng=rng)

    thing = build(0)
    item, array = weakref.ref(thing.items[0]), weakref.ref(thing.array)
    restore(thing, get_state(build(1), "env"))
    assert (array().tolist(), thing.items, item().n, thing.table) == ([1, 1], [item()], 1, {"a": 1})
    assert thing.rng.random() == np.random.default_rng(1).random()


def test_a_restore_changes_neither_a_constant_nor_the_callers_array():
    walker, move = Walker(), np.full(2, 5.0)
    part_of_total = walker.total[:1]
    restore(walker, get_state(moved(), "env"))
    assert (START.tolist(), LEVELS[0].size, walker.position.tolist()) == ([0, 0], 1, [1, 1])
    walker.step(move)
    restore(walker, get_state(moved(), "env"))
    assert (move.tolist(), part_of_total.tolist(), walker.last.tolist()) == ([5, 5], [0], [1, 1])


class Drift(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(-99, 99, (1,)), gymnasium.spaces.Discrete(1)

    def __init__(self, level):
        self.level, self.bonus = level, Thing(size=0)

    def reset(self, *, seed=None, options=None):
        self.wind = (options or {}).get("wind", Thing(size=0))
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.level.size + self.bonus.size + self.wind.size, False, False, {}


def test_a_branch_does_not_overwrite_what_several_worlds_were_built_with():
    easy, hard = Thing(size=1), Thing(size=2)
    with gymbal.make([functools.partial(Drift, level) for level in (easy, hard, easy)]) as env:
        env.reset(seed=0)
        env.restore(env.snapshot(), worlds=[1, None, 0])
        assert env.step([0, 0, 0]).reward.tolist() == [2, 2, 1]
        easy.size = 5  # still reaches the world that has it
        assert env.step([0, 0, 0]).reward.tolist() == [2, 2, 5]


def test_a_restore_does_not_overwrite_what_set_attr_or_a_reset_gave_to_all_worlds():
    bonus, wind = Thing(size=10), Thing(size=20)
    with gymbal.make(lambda: Drift(Thing(size=0)), 2) as env:
        env.reset(seed=0)
        env.set_attr("bonus", Thing(size=1), where=[True, False])
        saved = env.snapshot()
        env.set_attr("bonus", bonus)
        env.reset(options={"wind": wind})
        env.restore(saved)
        assert (env.step([0, 0]).reward.tolist(), bonus.size, wind.size) == ([1, 0], 10, 20)


def test_a_constant_is_restored_as_itself():
    walker = restore(moved(), get_state(Walker(), "env"))
    assert (walker.held, walker.level) == (NOTHING, LEVELS[0])


def test_references_that_have_parted_or_met_since_are_as_they_were():
    one, two = Thing(n=1), Thing(n=2)
    thing = Thing(current=two, agents=[one, two], by_agent={two: "b"})
    saved = get_state(thing, "env")
    thing.current = one
    restore(thing, saved)
    assert [agent.n for agent in thing.agents] == [1, 2]
    assert thing.current is thing.agents[1]
    assert thing.by_agent == {thing.current: "b"}


def test_worlds_from_one_snapshot_share_nothing():
    saved = get_state(Thing(a=[np.zeros(1)], grid=[[0] for _ in range(20)], rng=random.Random(0)), "env")
    one, two = Thing(), Thing()
    prepare_state(one, saved, "env")(), prepare_state(two, saved, "env")()
    one.a[0][0] = one.grid[0][0] = 1
    assert (two.a[0][0], two.grid[0][0], one.rng.random()) == (0, 0, two.rng.random())


def test_state_in_a_closure_a_partial_or_behind_a_weak_reference_is_restored():
    def build():
        count = 0

        @functools.wraps(restore)
        def tick():
            nonlocal count
            return (count := count + 1)

        rng, part = np.random.default_rng(0), Thing()
        thing = Thing(tick=tick, draw=functools.partial(rng.normal, size=1), part=part)
        part.owner, part.proxy = weakref.ref(thing), weakref.proxy(thing)
        return thing

    thing = build()
    thing.tick(), thing.draw()
    other = restore(build(), get_state(thing, "env"))
    assert (other.tick(), other.draw()) == (2, thing.draw())
    assert other.part.owner() is other
    assert other.part.proxy.tick is other.tick


def test_what_is_skipped_is_left_alone_even_through_another_attribute():
    def build(number):
        inner = Walker()
        inner.lock = threading.Lock()
        return Thing(inner=inner, shortcut=inner.step, number=number)

    thing = restore(build(0), get_state(build(1), "env", skip=["inner"]), skip=["inner"])
    assert (thing.number, thing.shortcut.__self__) == (1, thing.inner)


def test_what_has_state_in_c_is_refused_by_its_path_or_left_out_without_episodes():
    with socket.socket() as plug, tempfile.TemporaryFile() as file, (held := threading.Lock()):
        for value in (
            plug,
            file,
            ctypes.pythonapi,
            held,
            (x for x in "ab").__next__,
            random.SystemRandom(),
        ):
            thing = Thing(count=1, links=[Thing(handle=value)])
            with pytest.raises(
                SnapshotError, match=r"save env\.links\[0\]\.handle.*_get_state.*episodes=False"
            ):
                get_state(thing, "env")
            saved = get_state(thing, "env", episodes=False)
            thing.count = 2
            assert (restore(thing, saved).count, thing.links[0].handle) == (1, value)
            assert vars(restore(Thing(links=[]), saved)) == {"count": 1, "links": []}


class Remote:
    def __init__(self, count):
        self.lock, self.count = threading.Lock(), count

    def gymbal_get_state(self):
        return {"count": self.count}

    def gymbal_set_state(self, state):
        self.count = state["count"]


def test_an_object_with_its_own_two_methods_answers_for_itself():
    thing = Thing(remote=Remote([0]))
    lock = thing.remote.lock
    restore(thing, get_state(Thing(remote=Remote([1])), "env"))
    assert (thing.remote.count, thing.remote.lock) == ([1], lock)


def test_a_wrappers_own_methods_do_not_hide_the_env_inside_it():
    class Own(gymnasium.Wrapper):
        def gymbal_get_state(self):
            return None

        def gymbal_set_state(self, state):
            pass

    env, other = Own(gymnasium.make("CartPole-v1")), Own(gymnasium.make("CartPole-v1"))
    env.reset(seed=0)
    assert restore(other, get_state(env, "env")).step(0)[0].tolist() == env.step(0)[0].tolist()


def test_another_class_in_a_chain_of_wrappers_is_refused_with_both_names():
    saved = get_state(gymnasium.make("CartPole-v1"), "env")
    with pytest.raises(SnapshotError, match=r"env\.env\.env\.env: .*PendulumEnv, .* of a .*CartPoleEnv"):
        restore(gymnasium.make("Pendulum-v1"), saved)
    with pytest.raises(SnapshotError, match=r"Thing, .* of a .*TimeLimit"):
        restore(Thing(), saved)


@pytest.mark.parametrize("name", ["subprocess:Popen", "this:Zen", "pytest:Config", "builtins:type"])
def test_a_class_that_is_not_the_simulators_own_is_refused_and_nothing_changes(name):
    saved = get_state(Thing(count=1, part=Slotted()), "env")
    saved["nodes"][1][0] = name
    thing = Thing(count=0)
    with pytest.raises(SnapshotError, match=f"env.part: it .*{name}"):
        restore(thing, saved)
    assert vars(thing) == {"count": 0}


def test_reseeding_gives_each_generator_a_stream_that_depends_only_on_the_seed():
    def draws(start, seed):
        rngs = [np.random.default_rng(start), np.random.default_rng(start), np.random.RandomState(start)]
        thing = Thing(rngs=rngs, deep={"a": Thing(rng=random.Random(start))})
        rngs[2].normal()
        reseed(thing, seed)
        return [*(rng.normal() for rng in rngs), thing.deep["a"].rng.random(), rngs[0].spawn(1)[0].random()]

    assert draws(0, 7) == draws(1, 7)
    assert len({*draws(0, 7), *draws(0, 8)}) == 10


def test_a_constant_table_is_neither_copied_for_each_world_nor_rebuilt():
    envs = [gymnasium.make("FrozenLake8x8-v1").unwrapped for _ in range(8)]
    states, table = [get_state(env, "env") for env in envs], envs[1].P
    assert len(pack(states)[1]) < len(pack(states[0])[1]) + 16
    assert restore(envs[1], states[0]).P[0] is table[0]
    row = envs[0].P[0][0]
    envs[1].P[0][0] = []
    assert restore(envs[1], states[0]).P[0][0] == row


@pytest.mark.needs("pygame-ce")
def test_what_pygame_draws_with_is_left_out_and_its_geometry_is_saved():
    import pygame

    surface, rect = pygame.Surface((2, 2)), pygame.Rect(0, 0, 1, 1)
    drawn = Thing(screen=surface, images=[surface], viewer=Thing(on=surface), box=rect.move(3, 4))
    drawn.speed = pygame.Vector2(0.1, 2)
    thing = restore(Thing(screen=None, images=None, viewer=None, box=rect), get_state(drawn, "env"))
    assert vars(thing) == vars(drawn) | dict.fromkeys(["screen", "images", "viewer"])
    assert restore(drawn, get_state(thing, "env")).screen is surface


@pytest.mark.slow
@pytest.mark.needs("torch")
def test_a_torch_module_goes_on_learning_and_tensors_keep_their_views():
    import torch

    def build(seed):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            net = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
        return Thing(net=net, rng=torch.Generator().manual_seed(seed), device=torch.device("cpu"))

    def learn(thing):
        thing.net(torch.randn(4, 2, generator=thing.rng)).pow(3).sum().backward()
        for weight in thing.net.parameters():
            weight.data -= 0.1 * weight.grad
        return [value.tolist() for value in thing.net.state_dict().values()]

    thing, other = build(0), build(1)
    learn(thing)
    thing.state, thing.half = torch.zeros(2, 3), torch.tensor(1.5, dtype=torch.bfloat16)
    thing.column, thing.array, thing.empty = thing.state[:, 1], thing.state.numpy(), torch.zeros(0, 2)
    weight = weakref.ref(other.net[0].weight)
    restore(other, get_state(thing, "env"))
    assert learn(other) == learn(thing)
    assert other.net[0].weight is weight()
    other.state[1, 1] = 7
    assert (other.column.tolist(), other.array[1, 1], other.half.dtype) == ([0, 7], 7, torch.bfloat16)
