"""The features together: random stacks, with snapshots at random points, against plain references.

Each world of a stack must do what it does alone: in NumPy, inline, by plain `step` and `reset`, and with no
snapshot. Where tests/plain.py has all of the stack, it must also do what that does. For a longer search:

    GYMBAL_STACKS=1000 pytest --stack current tests/test_together.py
"""

import os
import random
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pytest

import gymbal
from gymbal import transforms as T
from gymbal.arrays.backend import is_jax
from gymbal.arrays.convert import to_numpy
from gymbal.arrays.tree import map_tree
from gymbal.core.step import map_result
from gymbal.testing.step_checker import StepChecker
from tests import plain
from tests.stacks import SOURCES, Stages, draw_wrapper, on, versus

STACKS = int(os.environ.get("GYMBAL_STACKS", "20"))
CALLS = 24


@pytest.mark.slow
@pytest.mark.needs("torch", "pettingzoo", "pyarrow")
def test_each_world_of_a_random_stack_does_what_it_does_alone():
    for seed in range(STACKS):
        check(seed, workers=2 if seed % 20 == 7 else 0)


def check(seed, workers=0):
    rng = random.Random(seed)
    stack = draw_stack(rng)
    run = Run(stack, rng, workers)
    try:
        run.play()
    except Exception as error:
        error.add_note(f"in check({seed}, {workers}): {stack}\nafter {run.log}")
        raise
    finally:
        run.env.close()


@dataclass
class Stack:
    source: str
    wrappers: list
    in_factory: int = 0
    """The number of wrappers that each world has for itself, inside `make`."""
    autoreset: bool = False

    @property
    def stages(self):
        return [stage for part in self.wrappers for x in part.args if isinstance(x, Stages) for stage in x]

    @property
    def learns(self):
        """Whether the worlds share moments, so that none can be played alone."""
        return any(stage.func is T.RunningNormalize for stage in self.stages)

    def build(self, worlds, record, **engine):
        source = SOURCES[self.source]
        if self.in_factory:
            source = partial(Stack(self.source, self.wrappers[: self.in_factory]).build, 1, None)
        env = gymbal.make(source, worlds, **engine)
        for part in self.wrappers[self.in_factory :]:
            env = record(env) if part.func is gymbal.Record else part(env)
        return gymbal.AutoReset(env) if self.autoreset else env


def draw_stack(rng):
    stack = Stack(rng.choice([*SOURCES, "arm", "arm", "team"]), [], autoreset=rng.random() < 0.3)
    env = gymbal.make(SOURCES[stack.source])
    for _ in range(rng.randint(2, 7)):
        part = draw_wrapper(rng, env.spec, stack.source in ("arm", "team", "compiled"))
        kinds, is_record = [each.func for each in stack.wrappers], part.func is gymbal.Record
        if Stack(stack.source, [part]).learns and not part.keywords.get("learn"):
            continue  # it would have no moments
        if is_record and part.func in kinds:
            continue
        with suppress(gymbal.UsageError):
            env = gymbal.Monitor(env) if is_record else part(env)
            stack.wrappers.append(part)
            is_portable = not {gymbal.ToTorch, gymbal.Record} & {*kinds, part.func} and not stack.learns
            if is_portable and rng.random() < 0.1:
                stack.in_factory = len(stack.wrappers)
    env.close()
    if env.spec.device is not None and versus in [part.func for part in stack.wrappers]:
        stack.autoreset = False  # on a device, a game that is over at once restarts one call later
    return stack


class Run:
    """A stack under random calls, beside its references."""

    def __init__(self, stack, rng, workers):
        self.stack, self.rng, self.workers, self.worlds = stack, rng, workers, rng.choice([2, 2, 3])
        self.log, self.saved, self.folders, self.episodes, self.results = [], [], [], [], []
        self.env = stack.build(self.worlds, self.record, workers=workers)
        self.policy = gymbal.random_policy(self.env.spec, rng.randrange(2**32))
        size = self.worlds if stack.learns else 1
        self.groups = [slice(start, start + size) for start in range(0, self.worlds, size)]
        self.references = [Reference(stack, size, self.episodes) for _ in self.groups]

    def record(self, env):
        self.folders.append(mkdtemp(dir="."))
        return gymbal.Record(env, self.folders[-1], unfinished="drop")

    def play(self):
        rng = self.rng
        self.reset(np.ones(self.worlds, bool), self.seeds())
        for _ in range(CALLS):
            some, chance = np.array([rng.random() < 0.6 for _ in range(self.worlds)]), rng.random()
            if chance < 0.12:
                self.log.append("snapshot")
                self.saved.append((self.env.snapshot(), [each.calls[:] for each in self.references]))
            elif chance < 0.24 and self.saved:
                self.restore(*rng.choice(self.saved))
            elif chance < 0.26:
                self.restore_without_episodes()
            elif self.stack.autoreset:
                self.step()
            elif chance < 0.32:
                self.reset(some, rng.choice([None, self.seeds()]))
            elif chance < 0.6 and self.now.world_done.any():
                self.reset(self.now.world_done, None)
            elif chance < 0.45:
                self.step(where=some)
            else:
                self.step(restarts=chance > 0.75)
            self.compare_monitors()
        self.env.close()
        self.compare_recordings()

    def seeds(self):
        return [self.rng.randrange(2**31) for _ in range(self.worlds)]

    def reset(self, where, seeds):
        options = [self.rng.choice([None, {"x_init": 0.5}]) for _ in where]
        given = {"seed": seeds, "options": self.rng.choice([None, options])}
        given |= {} if self.stack.autoreset else {"where": where}
        self.log.append(("reset", given))
        self.spoil_results()
        self.compare(self.env.reset(**deepcopy(given)), "reset", given)

    def step(self, restarts=False, **given):
        self.log.append(("step_and_reset" if restarts else "step", given))
        drawn = to_numpy(self.policy(self.now))
        actions = drawn.copy()
        actions[~self.now.acting] = np.nan if actions.dtype.kind == "f" else -7  # nothing may read these
        self.spoil_results()
        self.results.append(actions := on(self.env.spec.device, actions))
        step, start = (
            self.env.step_and_reset(actions) if restarts else (self.env.step(actions, **given), None)
        )
        self.compare(step, "step", given | {"actions": drawn})
        if restarts and self.now.world_done.any():
            self.compare(start, "reset", {"where": self.now.world_done})

    def take(self, result):
        self.now = map_result(lambda x: to_numpy(x).copy(), result)
        map_result(self.results.append, result)

    def spoil_results(self):
        """The arrays of earlier calls are the caller's to change."""
        for array in self.results:
            if not is_jax(array):
                array[...] = 1
        self.results.clear()

    def restore(self, saved, calls):
        """Restore in place, into a new stack, or as a branch. A reference plays its calls again."""
        ways = ["in place", "new", "new", *["branch"] * 2 * (not self.stack.learns)]
        way, worlds, seeds = self.rng.choice(ways), None, None
        if way == "new":
            self.rebuild()
        if way == "branch":
            worlds = [self.rng.choice([None, *range(self.worlds)]) for _ in calls]
            seeds = self.rng.choice([None, None, self.seeds()])
        self.log.append(("restore", way, worlds, seeds))
        self.take(self.env.restore(self.maybe_from_file(saved), worlds=worlds, seed=seeds))
        for index, source in enumerate(worlds or range(len(calls))):
            reference = self.references[index]
            if source is not None:
                reference.replay(calls[source] + ([("reseed", {"seed": [seeds[index]]})] if seeds else []))
            ours, theirs = columns(self.now, self.groups[index]), columns(reference.latest)
            for key in ours:
                if key.startswith(("observation", "acting", "legal")):
                    require_close(ours[key], theirs[key], key)

    def restore_without_episodes(self):
        self.log.append("restore_without_episodes")
        saved = self.maybe_from_file(self.env.snapshot(episodes=False))
        if len(self.env.spec.agents) == 1:  # else an agent who has yet to join would show zeros
            self.rebuild()
        self.compare(self.env.restore(saved), "restart", {})

    def maybe_from_file(self, saved):
        if self.rng.random() < 0.5:
            return saved
        saved.save("saved.safetensors")
        return gymbal.Snapshot.load("saved.safetensors")

    def rebuild(self):
        self.env.close()
        self.workers //= 2
        on_error = self.rng.choice(["raise", "restart"])
        self.env = self.stack.build(self.worlds, self.record, workers=self.workers, on_error=on_error)

    def compare(self, result, name, given):
        self.take(result)
        agents = len(self.env.spec.agents)
        for reference, group in zip(self.references, self.groups, strict=True):
            rows = slice(group.start * agents, group.stop * agents)
            own = {
                key: x if x is None else x[rows if key == "actions" else group] for key, x in given.items()
            }
            ours, theirs = columns(self.now, group), columns(reference.call(name, own))
            assert ours.keys() == theirs.keys(), f"{ours.keys() ^ theirs.keys()} differ in {group}"
            for key in ours:
                require_close(ours[key], theirs[key], f"{key} of {group}")
            for key, expected in reference.plain_result.items():
                require_close(ours[key][0], expected, f"{key} of {group}, by the plain loop")

    def compare_monitors(self):
        theirs = [monitors(reference.env)[::-1] for reference in self.references]
        for depth, monitor in enumerate(monitors(self.env)):
            for name in ("return", "length"):
                expected = np.concatenate([each[-1 - depth].last[name] for each in theirs])
                require_close(to_numpy(monitor.last[name]), expected, f"Monitor's {name}")

    def compare_recordings(self):
        folders = [folder for folder in self.folders if Path(folder, "meta/info.json").exists()]
        episodes = [episode for folder in folders for episode in gymbal.read_episodes(folder)]
        recorded = [summarize(x["action"], x["next.reward"], state_of(x)) for x in episodes]
        for name, some, others in [("extra", recorded, self.episodes), ("lost", self.episodes, recorded)]:
            for episode in some:
                assert any(np.allclose(episode, x, 1e-4, 1e-4) for x in others), f"{name} episode {episode}"


class Reference:
    """Some worlds in a stack of their own, which has no device, no factory and no snapshot."""

    def __init__(self, stack, worlds, episodes):
        wrappers = [part for part in stack.wrappers if part.func not in (gymbal.ToTorch, gymbal.ToNumpy)]
        self.stack, self.worlds = replace(stack, wrappers=wrappers, in_factory=0), worlds
        self.episodes = episodes
        self.replay([])

    def replay(self, calls):
        stack, self.calls, self.expected = self.stack, [], None
        self.env = stack.build(self.worlds, self.record)
        self.checker = None if stack.autoreset else StepChecker(self.env.spec)
        is_plain = (
            stack.source == "arm" and not stack.autoreset and plain.covers(stack.wrappers, stack.stages)
        )
        self.plain = plain.build(stack.wrappers) if is_plain else None
        for call in calls:
            self.call(*call)
        if self.expected:
            self.expected.begin(self.episodes)

    def record(self, env):
        self.expected = ExpectedEpisodes(env)
        return self.expected

    def call(self, name, given):
        self.calls.append((name, given))
        self.plain_result = {}
        if name == "reseed":  # only a restore can seed a world within an episode
            self.plain, self.latest = None, self.env.restore(self.env.snapshot(), worlds=[0], **given)
            return self.latest
        if name == "restart":  # a restore without episodes keeps all that a reset keeps
            name, given = "reset", {} if self.stack.autoreset else {"where": np.ones(self.worlds, bool)}
        step = getattr(self.env, name)(**given)
        if self.checker:
            self.checker.check(step, given.get("where", np.ones(self.worlds, bool)), name == "reset")
        if self.plain and name == "reset" and given["where"][0]:
            self.plain_result = self.plain.reset(
                *((given.get(key) or [None])[0] for key in ("seed", "options"))
            )
        elif self.plain and name == "step" and given.get("where", [True])[0] and self.latest.acting[0]:
            result = self.plain.step(given["actions"][0])._asdict()
            self.plain_result = result.pop("observation") | result
        self.latest = step
        return step


class ExpectedEpisodes(gymbal.Wrapper):
    """What `Record` should keep: the episodes that have an action, an end and no restore within them."""

    unsaved_attributes = ("episodes", "open", "acting", "state")

    def __init__(self, env):
        super().__init__(env)
        self.episodes, self.open, self.acting = [], {}, np.zeros(env.spec.rows, bool)

    def begin(self, episodes):
        self.episodes, self.open = episodes, {row: x for row, x in self.open.items() if not x[0]}

    def on_actions(self, actions, where):
        for row in self.open.keys() & set(np.flatnonzero(self.acting & where.repeat(len(self.spec.agents)))):
            self.open[row][0].append(np.array(actions[row]))
            self.open[row][2].append(self.state[row])
        return actions

    def on_step(self, step):
        self.acting, self.state = step.acting.copy(), state_of(columns(step))
        self.open |= {row: ([], [], []) for row in np.flatnonzero(step.first)}
        for row in self.open.keys() & set(np.flatnonzero(step.valid)):
            self.open[row][1].append(step.reward[row])
            if (step.terminated[row] or step.truncated[row]) and (episode := self.open.pop(row))[0]:
                self.episodes.append(summarize(*episode))
        return step


def state_of(arrays):
    return arrays.get("observation.state", arrays.get("observation"))


def summarize(actions, rewards, states):
    return len(actions), *(np.sum(each, dtype=float) for each in (actions, rewards, states))


def monitors(env):
    """The Monitors of a stack, from the outside in."""
    inner = monitors(env.env) if isinstance(env, gymbal.Wrapper | gymbal.AutoReset) else []
    return [env, *inner] if isinstance(env, gymbal.Monitor) else inner


def columns(result, group=slice(None)):
    """The arrays of a Step or a Transition by key, for some worlds. Of info, only what valid rows have."""
    worlds = len(result.world_done)
    tree = {each.name: x for each in fields(result) if (x := getattr(result, each.name)) is not None}
    tree = map_tree(lambda x: np.concatenate(np.split(x, worlds)[group]), tree)
    restarted = tree["world_done"].repeat(len(tree["valid"]) // len(tree["world_done"]))
    infos = {"info": tree["valid"], "reset_info": tree["first"] & restarted}
    found = {}

    def add(key, value, rows):
        if not isinstance(value, dict):
            if rows is None or rows.any():
                found[key] = value if rows is None else value[rows]
            return
        for name, part in value.items():
            if not name.startswith("_"):
                add(f"{key}.{name}", part, None if rows is None else rows & value.get(f"_{name}", True))

    for key, value in tree.items():
        add(key, value, infos.get(key))
    return found


def require_close(ours, theirs, name):
    """Torch, NumPy and the plain loop round floats differently."""
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    assert ours.shape == theirs.shape, f"{name} has shape {ours.shape}, not {theirs.shape}"
    is_close = (
        np.allclose(ours, theirs, 1e-4, 1e-4, True) if ours.dtype.kind == "f" else (ours == theirs).all()
    )
    assert is_close, f"{name} is {ours}, not {theirs}"
