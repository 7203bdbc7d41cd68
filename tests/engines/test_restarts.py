import logging
from contextlib import suppress

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal import transforms as T
from gymbal.testing import Counter, Nim, conformance
from gymbal.testing.compare import require_equal
from gymbal.testing.step_checker import StepChecker
from tests.engines.runs import NESTED, crashes, play, trajectory
from tests.engines.scripted import crash, freeze
from tests.engines.traps import (
    Armed,
    ArmedCounter,
    ArmedWalk,
    arm,
    not_a_number,
    only,
    raise_error,
    too_wide,
)
from tests.toys import Echo, Relay, Scripted, frames, zeros

pytestmark = pytest.mark.usefixtures("schedule")


def restarting(source=ArmedCounter, **options):
    return gymbal.make(source, 4, on_error="restart", **options)


@pytest.mark.parametrize(
    "source",
    [
        "CartPole-v1",
        pytest.param("compiled:CartPole-v1", marks=pytest.mark.slow),
        Echo,
        Nim,
        Relay,
        "pettingzoo:classic/tictactoe-v3",
    ],
)
@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_that_may_restart_conforms(source, workers):
    conformance(lambda: gymbal.make(source, 3, workers=workers, on_error="restart"), steps=30)


@pytest.mark.parametrize(
    ("workers", "fault", "lost", "reason"),
    [
        (0, raise_error, [3], "the arm fell off"),
        (0, not_a_number, [3], "NaN"),
        (0, too_wide, [3], "shape"),
        (2, raise_error, [3], "the arm fell off"),
        (2, not_a_number, [3], "NaN"),
        (2, crash, [2, 3], "killed"),
        (2, freeze, [2, 3], "timeout"),
    ],
)
def test_only_what_broke_is_rebuilt_and_the_rest_go_on_as_without_it(workers, fault, lost, reason, caplog):
    with gymbal.make(ArmedWalk, 4) as calm:
        expected = play(calm, 30)
    with restarting(ArmedWalk, workers=workers, timeout=3) as env:
        steps = play(env, 30, {5: lambda: arm(env, 3, "step", fault)})
    assert crashes(steps) == [lost]
    at = next(index for index, step in enumerate(steps) if "crashed" in step.info)
    step = steps[at]
    for world in range(4):
        if world not in lost:
            assert trajectory(steps, world) == trajectory(expected, world)
            continue
        assert trajectory(steps[:at], world) == trajectory(expected[:at], world)
        assert trajectory([step], world) == [
            (steps[at - 1].observation[world].tolist(), 0, False, False, True)
        ]
        assert step.world_done[world]
        assert reason in step.info["crash_reason"][world]
        assert len(trajectory(steps[at + 1 :], world)) > 24
    (warning,) = caplog.records
    assert (warning.name, warning.levelno) == ("gymbal", logging.WARNING)
    assert "world 3" in warning.message
    assert reason in warning.message


@pytest.mark.parametrize("workers", [0, 2])
def test_a_rebuilt_world_has_a_fresh_seed_that_its_own_decides(workers):
    def starts(seed):
        env.reset(seed=seed)
        seen = []
        for _ in range(2):
            for world in (1, 3):
                arm(env, world, "step", raise_error)
            env.step([0] * 4)
            seen += env.reset(where=np.array([False, True, False, True])).observation[1::2, 0].tolist()
        return seen

    with restarting(ArmedWalk, workers=workers) as env:
        own = env.reset(seed=1).observation.ravel().tolist()
        assert starts(1) == starts(1)
        assert len({*own, *starts(1), *starts(2)}) == 12


@pytest.mark.parametrize(("workers", "fault"), [(0, raise_error), (2, crash)])
def test_a_rebuilt_world_has_what_set_attr_had_set(workers, fault):
    with restarting(workers=workers) as env:
        env.reset()
        env.set_attr("length", 7)
        env.set_attr("length", 9, where=only(3))
        env.set_attr("actions", later := [5])
        later.append("the caller's own change")
        arm(env, 3, "step", fault)
        env.step([1] * 4)
        assert env.get_attr("length") == [7, 7, 7, 9]
        assert env.get_attr("actions")[::3] == [[5, 1], [5]]


class Weighed(ArmedCounter):
    """As with many physics engines, its body is built by the first reset."""

    mass = property(lambda self: self.body["mass"], lambda self, mass: self.body.update(mass=mass))

    def reset(self, **arguments):
        self.body = getattr(self, "body", {"mass": 1})
        return super().reset(**arguments)


def test_a_setting_that_needs_a_reset_is_made_after_the_first_one(caplog):
    with restarting(Weighed) as env:
        env.reset()
        env.set_attr("mass", 3)
        arm(env, 1, "step", raise_error)
        env.reset(where=env.step([0] * 4).world_done)
        assert env.get_attr("mass") == [3] * 4
    assert len(caplog.records) == 1


def test_a_reset_that_fails_for_its_seed_gets_another(caplog):
    class Picky(ArmedWalk):
        def reset(self, *, seed=None, options=None):
            self.given = raise_error() if seed == 7 else seed
            return super().reset(seed=seed)

    with restarting(Picky) as env:
        assert env.reset(seed=[5, 6, 7, 8]).first.all()
        *_, fresh, _ = given = env.get_attr("given")
        assert given == [5, 6, fresh, 8]
        arm(env, 2, "step", raise_error)
        env.step([0] * 4)
    assert len(caplog.records) == 2
    assert f"from seed {fresh})" in caplog.records[1].message


@pytest.mark.parametrize("workers", [0, 2])
def test_a_render_that_fails_repeats_the_last_picture_and_costs_that_world(workers):
    with restarting(workers=workers) as env:
        env.reset()
        arm(env, 1, "render", raise_error)
        with pytest.raises(gymbal.SimulatorError, match="world 1: render raised"):
            env.render(1)
        picture = env.render(1)
        env.step([0] * 4)
        arm(env, 1, "render", raise_error)
        assert (env.render(1) == picture).all()
        assert crashes([env.step([0] * 4)]) == [[1]]


def test_a_crash_is_a_time_out_even_where_every_end_is_a_termination():
    with gymbal.Bootstrap(restarting(env_kwargs={"length": 1, "end": "truncated"}), "never") as env:
        env.reset()
        arm(env, 1, "step", raise_error)
        step = env.step([0] * 4)
    assert step.truncated.tolist() == (~step.terminated).tolist() == only(1).tolist()


@pytest.mark.parametrize(("workers", "fault"), [(0, raise_error), (2, crash)])
def test_the_budget_of_restarts_ends_in_an_error(workers, fault, caplog):
    with restarting(
        Scripted, env_kwargs=[{}, {}, {}, {"fault": fault}], workers=workers, max_restarts=2
    ) as env:
        with pytest.raises(gymbal.SimulatorError, match=r"world 3: it failed again after 2 restarts"):
            play(env, 3)
        assert len(caplog.records) == 2
        assert env.reset(seed=0).first.all()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_factory_that_no_longer_works_uses_up_the_budget(workers, tmp_path):
    def factory():
        return raise_error() if (tmp_path / "broken").exists() else ArmedCounter()

    with restarting(factory, workers=workers, max_restarts=3) as env:
        env.reset()
        (tmp_path / "broken").touch()
        arm(env, 2, "step", raise_error)
        with pytest.raises(gymbal.SimulatorError, match=r"(?s)world 2: .* 3 restarts.*making the simulator"):
            env.step([0] * 4)
        (tmp_path / "broken").unlink()
        assert env.reset(seed=0).first.all()
        assert env.step([0] * 4).observation.ravel().tolist() == [1] * 4


@pytest.mark.parametrize(
    ("workers", "fault", "lost"), [(0, raise_error, []), (0, too_wide, []), (2, crash, [[2]])]
)
def test_a_reset_that_fails_is_made_again_on_a_new_simulator(workers, fault, lost):
    lengths = [{"length": length} for length in (9, 9, 9, 2)]
    with restarting(workers=workers, env_kwargs=lengths) as env:
        steps = play(env, 4, {0: lambda: arm(env, 3, "reset", fault)})
    assert crashes(steps) == lost
    assert [seen[0] for seen, *_ in trajectory(steps, 3)] == [0, 1, 2, 0, 1, 2, 100]
    assert [seen[0] for seen, *_ in trajectory(steps, 0)] == [0, 1, 2, 3, 4]


def test_a_crashed_world_outside_where_is_told_when_it_next_moves():
    with restarting(workers=2) as env:
        env.reset()
        arm(env, 3, "step", crash)
        step = env.step([0] * 4, where=only(3))
        assert step.world_done.tolist() == step.info["crashed"].tolist() == only(3).tolist()
        env.reset(where=only(3))
        step = env.step([0] * 4)
        assert step.info["crashed"].tolist() == only(2).tolist()
        assert step.observation.ravel().tolist() == [1, 1, 0, 1]


@pytest.mark.parametrize(
    "call", [lambda env: None, lambda env: env.get_attr("length"), lambda env: env.render(3)]
)
def test_a_worker_that_died_while_idle_is_replaced_by_whichever_call_finds_it(call, schedule):
    def kill():
        env.render(3)
        schedule.workers[1].is_dead = True
        call(env)

    with restarting(workers=2) as env:
        steps = play(env, 4, {1: kill})
    assert crashes(steps) == [[2, 3]]
    assert [seen[0] for seen, *_ in trajectory(steps, 2)] == [0, 1, 1, 0, 1, 2]


def test_a_call_that_kills_its_worker_is_an_error_and_the_batch_goes_on():
    with restarting(workers=2) as env:
        env.reset()
        with pytest.raises(gymbal.SimulatorError, match="killed"):
            env.call("do", [crash], where=only(3))
        assert env.step([0] * 4).info["crashed"].tolist() == [False, False, True, True]


def test_a_wrong_call_is_no_fault_of_the_simulator(caplog):
    with restarting() as env:
        env.reset()
        with pytest.raises(gymbal.UsageError, match="action"):
            env.step([0, 0, 0, 5])
        assert env.step([0] * 4).valid.all()
    assert not caplog.records


class ArmedNim(Armed, Nim):
    pass


class ArmedRelay(Armed, Relay):
    pass


def tic_tac_toe():
    from pettingzoo.classic.tictactoe.tictactoe import raw_env

    return type("ArmedGame", (Armed, raw_env), {})()


@pytest.mark.parametrize(
    ("source", "at", "rows"),
    [
        (lambda: ArmedNim(stones=9), 0, [4]),
        (lambda: ArmedNim(stones=9), 2, [4, 5]),
        (ArmedRelay, 3, [5]),
        (tic_tac_toe, 2, [4, 5]),
    ],
)
def test_a_crash_ends_just_the_open_rows_of_a_world_of_agents(source, at, rows):
    with restarting(source) as calm:
        expected = play(calm, 12)
    with restarting(source) as env:
        steps = play(env, 12, {at: lambda: arm(env, 2, "step", raise_error)})
    assert crashes(steps) == [rows]
    for row in (0, 1, 2, 3, 6, 7):
        assert trajectory(steps, row) == trajectory(expected, row)
    assert sum(step.first[4] for step in steps) >= 2


@pytest.mark.parametrize("mode", list(gymnasium.vector.AutoresetMode))
def test_a_natively_batched_simulator_is_rebuilt_whole(mode):
    built = []

    class Pair(Armed, gymnasium.vector.SyncVectorEnv):
        def __init__(self):
            super().__init__([lambda: Counter(3), lambda: Counter(5)], autoreset_mode=mode)
            built.append(self)

    with restarting(Pair) as env:
        steps = play(env, 8, {1: lambda: built[1].arm("step", raise_error)})
    assert crashes(steps) == [[2, 3]]
    assert len(built) == 3
    assert [seen[0] for seen, *_ in trajectory(steps, 1)] == [0, 1, 2, 3, 4, 5, 100, 101, 102, 103]
    assert [seen[0] for seen, *_ in trajectory(steps, 3)] == [0, 1, 1, 0, 1, 2, 3, 4, 5, 100, 101]


@pytest.mark.parametrize(("workers", "fault"), [(0, not_a_number), (4, crash)])
def test_monitor_and_the_pipeline_leave_a_crashed_step_out(workers, fault):
    pipeline = gymbal.Pipeline([T.RunningNormalize("observation")])
    oracle = gymbal.Pipeline(
        [T.RunningNormalize("observation")], spaces={"observation": spaces.Box(0, np.inf, (1,))}
    )
    with restarting(workers=workers) as inner:
        monitor = gymbal.Monitor(inner)
        env = gymbal.AutoReset(gymbal.Transformed(monitor, pipeline, learn=True))
        env.reset(seed=0)
        env.step([0] * 4)
        arm(inner, 3, "step", fault)
        now = env.step([0] * 4)
        assert (
            now.truncated.tolist() == now.info["crashed"].tolist() == now.first.tolist() == only(3).tolist()
        )
        assert np.isnan(monitor.last["return"]).all()
        env.step([0] * 4)
    summary = monitor.summary()
    assert (summary["episodes"], summary["crashed"], summary["return_mean"]) == (3, 1, 3)
    oracle.update({"observation": np.float32([0, 1, 2, 3, 100] * 3 + [0, 1, 0, 1])[:, None]})
    probe = {"observation": np.float32([[0], [50]])}
    np.testing.assert_allclose(pipeline(probe)["observation"], oracle(probe)["observation"], rtol=1e-6)


def test_an_entry_named_crashed_of_the_simulators_own_is_no_crash():
    class Car(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"crashed": True}

    with restarting(Car) as env:
        report = gymbal.evaluate(env, zeros, 4)
    assert (report.crashed, report.returns.ravel().tolist()) == (0, [3] * 4)


def test_evaluate_plays_another_episode_for_one_that_crashed():
    with restarting() as env:
        arm(env, 1, "step", raise_error)
        report = gymbal.evaluate(env, zeros, 6, seed=0)
    assert report.returns.ravel().tolist() == report.lengths.ravel().tolist() == [3] * 6
    assert report.crashed == report.by_agent["agent"]["crashed"] == 1


def test_the_film_of_a_crashed_episode_plays_and_the_next_one_is_whole(tmp_path):
    with gymbal.Video(restarting(), tmp_path / "films") as env:
        play(env, 6, {2: lambda: arm(env, 0, "step", raise_error)})
    assert [len(frames(path)) for path in sorted((tmp_path / "films").iterdir())] == [3, 4]


def test_a_live_simulator_cannot_be_restarted():
    with pytest.raises(gymbal.UsageError, match="pass its id, or a function"):
        gymbal.make(Counter(), on_error="restart")


def fused_and_plain(source, faults, arguments, **options):
    """The Steps of 8 rounds, by `step_and_reset` and by the plain calls. `faults` are armed at round 2."""

    def run(both_calls):
        with restarting(source, **options) as env:
            last, steps = env.reset(seed=3), []
            for count in range(8):
                for fault in faults if count == 2 else ():
                    arm(env, *fault)
                choices = zeros(last) if last.legal is None else last.legal.argmax(axis=1)
                step, start = both_calls(env, choices, **arguments)
                steps += [step, start] if step.world_done.any() else [step]
                last = steps[-1]
        return steps

    return run(lambda env, *args, **kwargs: env.step_and_reset(*args, **kwargs)), run(
        gymbal.Env.step_and_reset
    )


@pytest.mark.parametrize("source", [ArmedCounter, ArmedWalk, ArmedNim, ArmedRelay, tic_tac_toe])
@pytest.mark.parametrize("arguments", [{}, {"seed": 5}])
@pytest.mark.parametrize("options", [{}, {"workers": 2}, NESTED])
@pytest.mark.parametrize(
    "faults",
    [
        [],
        [(3, "step", raise_error)],
        [(3, "reset", raise_error)],
        [(2, "step", raise_error), (3, "reset", raise_error)],
        [(0, "reset", raise_error), (3, "step", raise_error)],
    ],
)
def test_step_and_reset_gives_the_steps_of_the_plain_calls(source, faults, arguments, options):
    for fused, plain in zip(*fused_and_plain(source, faults, arguments, **options), strict=True):
        require_equal(fused, plain, "one trip gives the same Steps as two")


@pytest.mark.parametrize(("options", "lost"), [({"workers": 2}, [2, 3]), (NESTED, [3])])
@pytest.mark.parametrize("fault", [crash, freeze])
def test_a_worker_that_is_lost_in_step_and_reset_costs_what_it_does_in_a_step(fault, options, lost):
    fused, plain = fused_and_plain(ArmedCounter, [(3, "step", fault)], {}, timeout=1, **options)
    assert crashes(fused) == [lost]
    for ours, theirs in zip(fused, plain, strict=True):
        require_equal(ours, theirs, "one trip gives the same Steps as two")


@pytest.mark.parametrize("workers", [0, 2])
def test_crashed_rows_and_raw_rewards_pass_through_an_engine_around_restarts(workers):
    def factory():
        doubled = gymbal.Pipeline([T.Scale("reward", 2)])
        return gymbal.Transformed(gymbal.make(ArmedCounter, 2, on_error="restart"), doubled)

    with gymbal.make(factory, 4, workers=workers) as env:
        env.reset()
        arm(env, 3, "step", raise_error)
        step, _ = env.step_and_reset([0] * 4)
    assert step.crashed.tolist() == only(3).tolist()
    assert (step.reward.tolist(), step.raw_reward.tolist()) == ([2, 2, 2, 0], [1, 1, 1, 0])


def test_a_render_that_fails_in_a_users_env_costs_that_copy():
    class Drawn(Relay):
        def render(self, world=0):
            return raise_error() if self.time[0] else np.zeros((2, 2, 3), np.uint8)

    with restarting(Drawn) as env:
        env.reset()
        env.render(1)
        env.step([0] * 8)
        env.render(1)
        assert crashes([env.step([0] * 8)]) == [[2]]


@pytest.mark.slow
@pytest.mark.parametrize("source", [ArmedWalk, ArmedNim])
@pytest.mark.parametrize("place", [{"workers": 3}, NESTED], ids=str)
@pytest.mark.parametrize("wait_for", [None, 1])
def test_any_mix_of_calls_and_faults_keeps_the_contract(schedule, source, place, wait_for):
    schedule.make_uneven()
    draw, everywhere = np.random.default_rng(0), np.ones(6, bool)
    options = {"on_error": "restart", "max_restarts": 10**6, "timeout": 2, "wait_for": wait_for}
    with gymbal.make(source, 6, **place, **options) as env:
        checker = StepChecker(env.spec)
        checker.check(last := env.reset(seed=0), everywhere, True)
        for _ in range(1000):
            choices = zeros(last) if last.legal is None else last.legal.argmax(axis=1)
            where, kind = draw.random(6) < 0.5, draw.random()
            if kind < 0.15:
                with suppress(gymbal.SimulatorError):  # it may find a lost worker
                    arm(
                        env,
                        draw.integers(6),
                        draw.choice(["step", "reset"]),
                        draw.choice([raise_error, crash, freeze]),
                    )
            elif kind < 0.3:
                checker.check(last := env.step(choices, where=where), where, False)
            elif kind < 0.4:
                checker.check(last := env.reset(where=where), where, True)
            else:
                last, start = env.step_and_reset(choices, seed=1 if kind > 0.9 else None)
                checker.check(last, everywhere, False)
                if (done := last.world_done).any():
                    checker.check(last := start, done, True)
