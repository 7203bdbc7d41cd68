"""A snapshot is the same on every engine, and holds what only an engine knows."""

import threading
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import gymbal
from gymbal import transforms as T
from gymbal.core.errors import SnapshotError
from gymbal.testing import Nim, Respawn
from gymbal.testing.compare import require_equal
from tests.engines.runs import NESTED, Run, crashes
from tests.engines.scripted import crash, freeze
from tests.engines.traps import Armed, ArmedCounter, ArmedWalk, Walk, arm, die, only, raise_error
from tests.snapshots import Case, require_exact, require_exact_here
from tests.toys import Relay

pytestmark = pytest.mark.slow

RESTART = {"on_error": "restart"}
ENGINES = {
    "serial": {},
    "workers": {"workers": 3},
    "actors of processes": NESTED,
    "restarts": RESTART,
    "restarts of workers": {"workers": 2, **RESTART},
}
TICTACTOE = "pettingzoo:classic/tictactoe-v3"


class Noisy(gymbal.Wrapper):
    """It draws at each call of a hook, so that one call too many shows."""

    rng = None

    def on_reset(self, step, where, seeds):
        self.rng = self.rng or np.random.default_rng(0)
        return self.on_step(step)

    def on_step(self, step):
        step.reward += step.valid * np.float32(self.rng.random())
        return step


def limited_walk(count=1):
    return gymbal.TimeLimit(gymbal.make(Walk, count), 4)


two_limited_walks = partial(limited_walk, 2)


def through_a_file(saved, folder):
    saved.save(folder / "saved.safetensors")
    return gymbal.Snapshot.load(folder / "saved.safetensors")


@pytest.mark.parametrize(
    "source", [Walk, partial(Nim, 2), two_limited_walks, [Walk, limited_walk, Walk, Walk]]
)
@pytest.mark.parametrize("first", range(len(ENGINES)), ids=ENGINES)
def test_a_snapshot_of_one_engine_goes_on_in_another(schedule, source, first):
    makes = [partial(gymbal.make, source, 4, **options) for options in ENGINES.values()]
    require_exact_here({"it": Case(makes[first - 1], makes[first], points=(0,), calls=8)})


@pytest.mark.parametrize("options", [RESTART, {"workers": 2, "wait_for": 1}])
def test_no_hook_inside_a_factory_sees_a_restore(schedule, options):
    make = partial(gymbal.make, lambda: Noisy(gymbal.make(Walk)), 2, **options)
    require_exact_here({"it": Case(make, points=(1,), calls=3, limit=0)})


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("source", [Walk, two_limited_walks, limited_walk])
def test_worlds_branch_across_shards(schedule, source, engine):
    with gymbal.make(source, 4, workers=2) as real, gymbal.make(source, 6, **ENGINES[engine]) as plans:
        run, other = Run(real), Run(plans, seed=1)
        run.call()
        saved, before = real.snapshot(), len(run.steps)
        with gymbal.make(source, 6) as alone:
            expected = Run(alone, seed=1).trajectories(9)[2]
        other.steps = [plans.restore(saved, worlds=[3, 0, None, 3, 1, 0])]
        other.checker.check = lambda *_: None
        futures, branches = run.trajectories(12), other.trajectories(9)
    for branch, world in zip(branches, [3, 0, None, 3, 1, 0], strict=True):
        assert branch == (expected if world is None else futures[world][before - 1 :][:9])


def test_a_seed_gives_branches_the_same_new_futures_on_every_engine(schedule):
    with gymbal.make(two_limited_walks, 2) as real:
        real.reset(seed=0)
        saved, places = real.snapshot(), []
    for options in ENGINES.values():
        with gymbal.make(two_limited_walks, 4, **options) as plans:
            plans.restore(saved, worlds=[1] * 4, seed=5)
            places.append(plans.step([0] * 4).observation.ravel().tolist())
    assert len(set(places[0])) == 4
    assert places == places[:1] * len(ENGINES)


def test_a_users_env_without_declared_state_branches_only_as_a_whole(schedule):
    with gymbal.make(partial(Relay, 2), 4, workers=2) as env:
        env.reset(), env.step([0] * 8, where=only(0))
        saved = env.snapshot()
        with pytest.raises(SnapshotError, match=r"world 2: Relay\.seen has an entry for each row or world"):
            env.restore(saved, worlds=[2, 3, 1, 0])
        assert np.concatenate(env.get_attr("time")).ravel().tolist() == [1, 0, 0, 0]
        env.restore(saved, worlds=[2, 3, 0, 1])
        assert np.concatenate(env.get_attr("time")).ravel().tolist() == [0, 0, 1, 0]


def test_a_pipeline_that_copies_share_goes_back_in_a_whole_restore_and_not_in_a_branch():
    pipeline = gymbal.Pipeline([T.RunningNormalize("observation")])
    with gymbal.make(lambda: gymbal.Transformed(gymbal.make(Walk), pipeline, learn=True), 2) as env:
        env.reset(seed=0)
        saved, step = env.snapshot(), env.step([0, 1])
        learned = pipeline({"observation": np.ones(1, np.float32)})
        env.restore(saved, worlds=[1, 1])
        require_equal(pipeline({"observation": np.ones(1, np.float32)}), learned, "it keeps what it learned")
        env.restore(saved)
        require_equal(env.step([0, 1]), step, "the run goes on")
        require_equal(pipeline({"observation": np.ones(1, np.float32)}), learned, "it learns the same again")


def test_the_file_of_a_users_env_is_linear_in_its_worlds(tmp_path):
    sizes = []
    for count in (20, 80):
        with gymbal.make(Nim(count)) as env:
            env.reset(seed=0)
            env.restore(through_a_file(env.snapshot(), tmp_path))
        sizes.append((tmp_path / "saved.safetensors").stat().st_size)
    assert sizes[1] < 4 * sizes[0]


def test_a_world_is_not_restored_from_another_kind_of_simulator():
    with gymbal.make([Walk, limited_walk]) as env:
        env.reset()
        for worlds in ([0, 0], [1, 1]):
            with pytest.raises(SnapshotError, match=f"world {1 - worlds[0]}: .* another kind of simulator"):
                env.restore(env.snapshot(), worlds=worlds)


# Steps in flight


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize(
    ("source", "ours", "theirs"),
    [
        (Walk, {}, {}),
        (Walk, RESTART, {"workers": 2, "wait_for": 1}),
        (two_limited_walks, {}, {**NESTED, **RESTART}),
        (partial(Nim, stones=3), {}, {"workers": 3, "wait_for": 1, **RESTART}),
        (Respawn, RESTART, {"workers": 2}),
        (TICTACTOE, {}, RESTART),
        ("compiled:CartPole-v1", RESTART, {}),
        (lambda: gymbal.make("compiled:CartPole-v1", 2), {}, {"workers": 2}),
        (lambda: gymbal.Monitor(gymbal.make("compiled:CartPole-v1", 2)), {}, RESTART),
    ],
)
def test_no_step_in_flight_is_lost_or_given_twice(schedule, source, ours, theirs, is_fused):
    with gymbal.make(source, 4) as lockstep:
        expected = Run(lockstep).trajectories(10)
    schedule.make_uneven()
    with (
        gymbal.make(source, 4, workers=2, wait_for=1, **ours) as env,
        gymbal.make(source, 4, **theirs) as new,
    ):
        run, in_flight = Run(env), 0
        for _ in range(4):
            run.call(is_fused), run.call(is_fused)
            in_flight += (~run.steps[-1].acting.reshape(4, -1).any(axis=1) & ~run.steps[-1].world_done).any()
            run.moved_to(new, env.snapshot())
            # The second snapshot holds what the first has left to do.
            assert run.moved_to(new, new.snapshot()).trajectories(10, is_fused) == expected
        assert in_flight
        assert run.trajectories(10, is_fused) == expected


@pytest.fixture
def ahead(schedule):
    """Two Counters, the second of which has ended its episode and begun the next, unknown to the caller."""
    with gymbal.make(ArmedCounter, env_kwargs=[{"length": 9}, {"length": 1}], workers=2, wait_for=1) as env:
        env.reset(seed=0)
        schedule.workers[1].is_held = True
        assert env.step_and_reset([0, 0], options={"level": 2})[0].valid.tolist() == [True, False]
        schedule.workers[1].is_held = False
        yield env


@pytest.mark.parametrize(
    ("restore", "reset", "start"),
    [({}, {"options": {"level": 2}}, 100), ({}, {}, 200), ({"seed": 1}, {"options": {"level": 2}}, 200)],
)
def test_a_start_that_was_made_in_flight_counts_only_for_the_same_reset(
    ahead, tmp_path, restore, reset, start
):
    with gymbal.make(ArmedCounter, 2) as env:
        assert env.restore(through_a_file(ahead.snapshot(), tmp_path), **restore).acting.tolist() == [
            True,
            False,
        ]
        idle = env.step([0, 0], where=only(0, 2))
        assert (idle.observation.ravel().tolist(), idle.world_done.any()) == ([2, 0], False)
        last = env.step([0, 99])
        assert (last.observation.ravel().tolist(), last.terminated.tolist()) == ([3, 1], [False, True])
        assert env.step([0, 0]).valid.tolist() == [True, False]
        assert env.reset(where=last.world_done, **reset).observation.ravel().tolist() == [4, start]


def test_a_restore_drops_what_is_in_flight_only_in_the_worlds_that_it_replaces(ahead):
    with gymbal.make(ArmedCounter, env_kwargs={"length": 9}) as real:
        real.reset(seed=0)
        saved = real.snapshot()
    ahead.restore(saved, worlds=[0, None])
    assert ahead.step([0, 0], where=only(1, 2)).terminated.tolist() == [False, True]
    ahead.reset(where=only(1, 2), options={"level": 2})
    ahead.step([0, 0])
    ahead.restore(saved, worlds=[0, 0])
    ahead.step([1, 1])
    assert ahead.get_attr("actions") == [[1], [1]]


def test_without_episodes_nothing_in_flight_is_saved(ahead):
    with gymbal.make(ArmedCounter, 2, workers=2, wait_for=1, **RESTART) as env:
        assert env.restore(ahead.snapshot(episodes=False)).observation.ravel().tolist() == [100, 200]
    assert ahead.step([0, 0], where=only(1, 2)).terminated.tolist() == [False, True]


def test_wrappers_get_the_steps_in_flight_after_a_restore_without_workers(schedule):
    def stack(**options):
        return gymbal.AutoReset(gymbal.Monitor(gymbal.TimeLimit(gymbal.make(Walk, 4, **options), 3)))

    def play(env, now, rows, is_enough):
        while not is_enough(now):
            now = env.step((now.observation[:, 0] > 0).astype(int))
            for row in np.flatnonzero(now.valid):
                parts = now.final_observation, now.observation, now.truncated, now.info["push"]
                rows[row].append([x[row].tolist() for x in (*parts, np.nan_to_num(env.env.last["return"]))])
        return now

    schedule.make_uneven()
    with stack() as lockstep, stack(workers=2, wait_for=1) as env:
        expected, rows = [[], [], [], []], [[], [], [], []]
        play(lockstep, lockstep.reset(seed=1), expected, lambda _: len(expected[0]) == 15)
        play(env, env.reset(seed=1), rows, lambda now: len(rows[0]) > 3 and not now.acting.all())
        play(lockstep, lockstep.restore(env.snapshot()), rows, lambda _: min(map(len, rows)) >= 15)
    assert [row[:15] for row in rows] == expected


# Restarts


@pytest.mark.parametrize("calls", range(3), ids=["pending", "shown", "reset"])
@pytest.mark.parametrize("source", [ArmedWalk, type("ArmedRespawn", (Armed, Respawn), {})])
def test_a_crash_and_the_seeds_and_counts_of_restarts_go_on(schedule, source, calls):
    def crash_again(run):
        run.trajectories(8)
        arm(run.env, 3, "step", raise_error)
        with pytest.raises(
            gymbal.SimulatorError, match="world 3: it failed again after 1 restarts"
        ) as caught:
            run.trajectories(30)
        return run.steps, caught.value.seed

    make = partial(gymbal.make, source, 4, max_restarts=1, **RESTART)
    with make(workers=2) as env, make() as new, gymbal.make(source, 4) as plain:
        run = Run(env)
        run.call()
        with pytest.raises(gymbal.SimulatorError):
            env.call("do", [crash], where=only(3))
        for _ in range(calls):
            run.call()
        saved = env.snapshot()
        moved, without_restarts = run.moved_to(new, saved), run.moved_to(plain, saved)
        (ours, seed), (theirs, their_seed) = crash_again(run), crash_again(moved)
        without_restarts.trajectories(8)
    assert seed == their_seed != (7 + 3 * 2654435761) % 2**31
    assert len(crashes(ours)) == 1
    assert crashes(without_restarts.steps) == crashes(ours)
    for one, other in zip(ours, theirs, strict=True):
        require_equal(one, other, "the runs agree")


@pytest.mark.parametrize("method", ["step", "reset"])
def test_a_failure_in_flight_is_saved_too(schedule, method):
    make = partial(gymbal.make, ArmedCounter, 2, env_kwargs={"length": 1}, **RESTART)
    with make(workers=2, wait_for=1) as env, make() as new:
        env.reset(seed=0)
        arm(env, 1, method, raise_error)
        schedule.workers[1].is_held = True
        env.step_and_reset([0, 0])
        schedule.workers[1].is_held = False
        new.restore(env.snapshot())
        for each in (env, new):
            step = each.step([0, 0], where=only(1, 2))
            assert (step.crashed[1], step.terminated[1]) == (method == "step", method == "reset")
            assert each.reset(where=only(1, 2)).first[1]
            assert each.get_attr("actions", where=only(1, 2)) == [[]]  # it is a new simulator


def test_a_crash_after_a_restore_cuts_the_episode_of_a_player_who_waits(schedule):
    with gymbal.make(TICTACTOE, 2) as real, gymbal.make(TICTACTOE, 2, workers=2, **RESTART) as env:
        run = Run(real)
        run.call()
        run = run.moved_to(env, real.snapshot())
        schedule.workers[-1].is_dead = True
        run.call()
    assert crashes(run.steps) == [[2, 3]]


@dataclass
class Weather:
    wind: float = 0.0


class Windy(ArmedCounter):
    def __init__(self):
        super().__init__(length=100)
        self.gravity, self.weather = 1.0, Weather()

    def lock_up(self):
        self.lock = threading.Lock()
        self.lock.acquire()


def set_some(env):
    env.set_attr("gravity", 2.0)
    env.set_attr("gravity", 3.0, where=only(1))
    env.set_attr("weather", Weather(5.0), where=~only(0))


@pytest.mark.parametrize("options", [RESTART, {"workers": 2, **RESTART}, {"workers": 2}, NESTED])
@pytest.mark.parametrize("episodes", [True, False])
def test_what_set_attr_had_set_survives_a_restart_after_a_restore(schedule, tmp_path, options, episodes):
    with gymbal.make(Windy, 4) as real, gymbal.make(Windy, 4, **options) as env:
        real.reset()
        set_some(real)
        env.set_attr("length", 5)
        env.restore(through_a_file(real.snapshot(episodes=episodes), tmp_path), worlds=[1, 0, 2, 1])
        for world in range(4):
            arm(env, world, "step", crash if "workers" in options else raise_error)
        for _ in range(4):  # without restarts, a step finds the first failure only
            try:
                env.step([0] * 4)
            except gymbal.SimulatorError:
                env.reset()
        assert env.get_attr("pending_fault") == [(None, None)] * 4
        assert env.get_attr("gravity") == [3, 2, 2, 3]
        assert env.get_attr("weather.wind") == [5, 0, 5, 5]
        assert env.get_attr("length") == [100] * 4


def test_a_name_in_a_file_cannot_lead_out_of_the_simulator():
    with gymbal.make(Windy, 1, **RESTART) as env:
        env.reset()
        saved = env.snapshot()
        saved.layers[0].by_world["batch.set.__class__.length"] = [{}]
        with pytest.raises(SnapshotError, match="no part of a simulator"):
            env.restore(saved)


def armed_vector():
    return SyncVectorEnv([ArmedWalk] * 2)


def test_a_crashed_simulator_that_cannot_pause_is_saved(schedule):
    make = partial(gymbal.make, armed_vector, 4, **RESTART)
    with make() as env, make(workers=2) as new:
        run = Run(env)
        arm(env, 3, "step", raise_error)
        run.call()
        assert crashes(run.steps) == [[2, 3]]
        assert run.moved_to(new, env.snapshot()).trajectories(15) == run.trajectories(15)


# Refusals and failures


@pytest.mark.parametrize(
    "engine", [*ENGINES.values(), {"workers": 2, "wait_for": 1}], ids=[*ENGINES, "wait_for"]
)
def test_a_refusal_names_its_world_and_changes_no_shard(schedule, engine):
    with gymbal.make([Windy, Windy, Windy, ArmedCounter]) as other, gymbal.make(Windy, 4, **engine) as env:
        other.reset(seed=0), env.reset(seed=0), env.step([0] * 4)
        with pytest.raises(SnapshotError, match="world 3: the snapshot is of ArmedCounter"):
            env.restore(other.snapshot())
        env.call("lock_up", where=only(3))
        with pytest.raises(SnapshotError, match=r"world 3: cannot save .*lock.*episodes=False"):
            env.snapshot()
        assert env.get_attr("steps") == [1] * 4
        assert env.step([0] * 4).valid.any()


class FailsInSnapshot(ArmedCounter):
    """Its fault comes when it is saved or restored."""

    def gymbal_get_state(self):
        return self._apply_fault("save", (self.steps, self.episode))

    def gymbal_set_state(self, state):
        self.steps, self.episode = self._apply_fault("restore", state)


@pytest.mark.parametrize("options", [{"workers": 2}, {"workers": 2, "wait_for": 1}, NESTED])
@pytest.mark.parametrize("method", ["save", "restore"])
@pytest.mark.parametrize(
    ("fault", "reason"),
    [(crash, "killed by the script"), (freeze, "the timeout of 1 s"), (raise_error, "fell off")],
)
def test_a_failure_in_a_snapshot_or_a_restore_is_raised_and_a_restore_recovers(
    schedule, options, method, fault, reason
):
    with gymbal.make(FailsInSnapshot, 4, timeout=1, **options) as env:
        env.reset(seed=0), env.step([0] * 4)
        saved = env.snapshot()
        arm(env, 3, method, fault)
        with pytest.raises(gymbal.SimulatorError, match=f"world 3: .*{reason}"):
            env.snapshot() if method == "save" else env.restore(saved)
        if method == "restore":
            with pytest.raises(gymbal.UsageError, match="failed part of the way"):
                env.step([0] * 4)
        env.restore(saved)
        assert env.step([0] * 4).observation.ravel().tolist() == [2] * 4


@pytest.mark.parametrize("options", [{"workers": 2}, {"workers": 2, "wait_for": 1}])
@pytest.mark.parametrize("fault", [crash, freeze])
def test_with_restarts_a_worker_that_is_lost_meanwhile_costs_only_its_episodes(schedule, options, fault):
    with gymbal.make(FailsInSnapshot, 4, timeout=1, **options, **RESTART) as env:
        env.reset(seed=0), env.step([0] * 4)
        whole = env.snapshot()
        arm(env, 3, "save", fault)
        env.restore(env.snapshot())
        assert env.step([0] * 4).crashed.tolist() == [False, False, True, True]
        env.restore(whole)
        arm(env, 3, "restore", fault)
        env.restore(whole, worlds=[None, None, None, 0])
        step = env.step([0] * 4)
        assert (step.crashed.tolist(), step.observation.ravel().tolist()) == (only(2).tolist(), [2, 2, 1, 2])


def test_real_workers_and_a_fresh_process():
    walks = partial(gymbal.make, two_limited_walks, 4)
    require_exact({"workers": Case(partial(walks, workers=2), partial(walks, **RESTART), calls=20)})
    with gymbal.make(Windy, 4) as real, gymbal.make(Windy, 4, workers=1, **RESTART) as env:
        real.reset()
        set_some(real)
        env.restore(real.snapshot())
        arm(env, 0, "step", die)
        assert env.step([0] * 4).crashed.all()
        assert (env.get_attr("gravity"), env.get_attr("weather.wind")) == ([2, 3, 2, 2], [0, 5, 5, 5])
        env.call("lock_up", where=only(2))
        with pytest.raises(SnapshotError, match="world 2: cannot save"):
            env.snapshot()
