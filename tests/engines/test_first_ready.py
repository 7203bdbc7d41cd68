import numpy as np
import pytest

import gymbal
from gymbal import transforms as T
from gymbal.testing import Counter, Nim
from tests.engines.runs import NESTED, crashes, play_freely, trajectory
from tests.engines.scripted import crash, freeze
from tests.engines.traps import ArmedCounter, ArmedWalk, arm, only, raise_error
from tests.toys import Relay, frames, zeros

pytestmark = pytest.mark.usefixtures("schedule")


@pytest.fixture(params=[{"workers": 3}, NESTED], ids=["workers", "actors of processes"])
def uneven(request, schedule):
    schedule.make_uneven()
    with gymbal.make(ArmedWalk, 5, wait_for=1, **request.param) as env:
        yield env


def hold(schedule, worker):
    schedule.workers[worker].is_held = True
    return schedule.workers[worker]


def step_until(env, is_enough):
    steps = [env.step([0] * env.spec.rows)]
    while not is_enough(steps[-1]):
        steps.append(env.step([0] * env.spec.rows))
    return steps


def test_a_step_that_fails_in_flight_keeps_its_own_seed_though_a_reset_finds_it(schedule):
    with gymbal.make(ArmedCounter, 2, workers=2, wait_for=1) as env:
        env.reset(seed=[5, 6])
        arm(env, 1, "step", raise_error)
        slow = hold(schedule, 1)
        env.step([0, 0])
        slow.is_held = False
        with pytest.raises(gymbal.SimulatorError, match=r"world 1: .*at step 1 from seed 6"):
            env.reset(seed=[7, 8])
        assert env.reset(seed=[7, 8]).first.all()


def test_a_row_in_flight_is_neither_valid_nor_acting_and_its_action_is_applied_once(schedule):
    with gymbal.make(ArmedCounter, 4, env_kwargs={"length": 10**9}, workers=2, wait_for=1) as env:
        assert env.spec.first_ready
        env.reset(seed=0)
        slow = hold(schedule, 1)
        for count in (1, 2, 3):
            step = env.step([1, 0, 1, 1] if count == 1 else [1, 0, 99, 99])
            assert step.valid.tolist() == step.acting.tolist() == [True, True, False, False]
            assert step.observation.ravel().tolist() == [count, count, 0, 0]
            assert step.reward.tolist() == [1, 1, 0, 0]
        slow.is_held = False
        step = step_until(env, lambda step: step.valid[3])[-1]
        assert step.observation.ravel().tolist()[2:] == step.reward.tolist()[2:] == [1, 1]
        assert step.acting[2:].all()
        assert env.get_attr("actions")[2:] == [[1], [1]]


def test_a_step_waits_for_as_many_workers_as_it_was_told(schedule):
    with gymbal.make(ArmedCounter, 3, workers=3, wait_for=2) as env:
        env.reset()
        slow, schedule.delay = hold(schedule, 0), iter([0, 0.3, 0]).__next__
        assert env.step([0] * 3).valid.tolist() == [False, True, True]
        slow.is_held = False


def test_an_answer_for_a_world_outside_where_waits_until_it_is_inside(schedule):
    with gymbal.make(ArmedCounter, 4, workers=2, wait_for=1) as env:
        env.reset(seed=0)
        slow = hold(schedule, 1)
        env.step([0] * 4)
        slow.is_held = False
        assert env.get_attr("steps") == [1] * 4  # it waits for the landing
        assert env.step([0] * 4, where=only(2)).valid.tolist() == only(2).tolist()
        assert env.reset(where=only(2)).valid.tolist() == only(2).tolist()
        step = env.step([0] * 4, where=only(3))
        assert step.valid.tolist() == only(3).tolist()
        assert step.observation.ravel().tolist() == [1, 1, 100, 1]


def test_a_reset_abandons_the_step_in_flight(schedule):
    with gymbal.make(ArmedCounter, 2, workers=2, wait_for=1) as env:
        env.reset(seed=0)
        slow = hold(schedule, 1)
        env.step([0, 0])
        slow.is_held = False
        step = env.reset(where=only(1, 2))
        assert (step.first.tolist(), step.reward.tolist()) == ([False, True], [0, 0])
        assert env.step([0, 0], where=only(1, 2)).observation.ravel().tolist() == [1, 101]


@pytest.mark.parametrize("share", [1, 0.6])
def test_each_row_has_the_trajectory_that_it_has_in_lockstep(uneven, share):
    with gymbal.make(ArmedWalk, 5) as lockstep:
        expected = play_freely(lockstep, 40)
    steps = play_freely(uneven, 40, share)
    assert any(not (step.acting | step.world_done).all() for step in steps)
    for row in range(5):
        assert trajectory(steps, row)[:40] == trajectory(expected, row)[:40]


@pytest.mark.parametrize("source", [Nim, Relay, "pettingzoo:classic/tictactoe-v3"])
@pytest.mark.parametrize("on_error", ["raise", "restart"])
def test_each_of_several_agents_has_the_trajectory_that_it_has_in_lockstep(source, on_error, schedule):
    schedule.make_uneven()
    with gymbal.make(source, 3) as lockstep:
        expected = play_freely(lockstep, 20)
    with gymbal.make(source, 3, workers=2, wait_for=1, on_error=on_error) as env:
        steps = play_freely(env, 20, 0.8)
    for row in range(6):
        assert trajectory(steps, row)[:20] == trajectory(expected, row)[:20]


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: gymbal.TimeLimit(env, 3)])
def test_autoreset_monitor_and_a_pipeline_give_each_row_its_transitions(uneven, wrap):
    def transitions(env):
        monitor = gymbal.Monitor(wrap(env))
        outer = gymbal.AutoReset(gymbal.Transformed(monitor, gymbal.Pipeline([T.Stack("observation", 2)])))
        now, rows = outer.reset(seed=3), [[] for _ in range(5)]
        while min(map(len, rows)) < 30:
            now = outer.step((now.observation[:, -1, 0] > 0).astype(int))
            for row in np.flatnonzero(now.valid):
                parts = now.final_observation, now.observation, now.reward, now.terminated, now.truncated
                told = [*parts, now.first, now.info["push"], np.nan_to_num(monitor.last["length"])]
                rows[row].append([part[row].tolist() for part in told])
        return [each[:30] for each in rows]

    with gymbal.make(ArmedWalk, 5) as lockstep:
        assert transitions(uneven) == transitions(lockstep)


def test_evaluate_gives_the_report_of_lockstep(uneven):
    with gymbal.make(ArmedWalk, 5) as lockstep:
        expected, report = (gymbal.evaluate(env, zeros, 23, seed=1) for env in (lockstep, uneven))
    assert report.returns.tolist() == expected.returns.tolist()
    assert report.lengths.tolist() == expected.lengths.tolist()


def test_a_film_has_one_frame_for_each_step(schedule, tmp_path):
    inner = gymbal.make(ArmedCounter, 2, workers=2, wait_for=1)
    with gymbal.Video(inner, tmp_path / "films") as env:
        env.reset()
        slow = hold(schedule, 0)
        env.step([0, 0])
        slow.is_held = False
        step_until(env, lambda step: step.world_done[0])
    (path,) = (tmp_path / "films").iterdir()
    assert [round(frame.mean() / 10) for frame in frames(path)] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("fault", "message"), [(raise_error, "fell off"), (crash, "killed"), (freeze, "timeout")]
)
def test_a_failure_in_flight_is_raised_and_a_full_reset_recovers(fault, message, schedule):
    schedule.delay = lambda: 0.1
    lengths = {"length": 10**9}
    with gymbal.make(ArmedCounter, 4, env_kwargs=lengths, workers=2, wait_for=1, timeout=2) as env:
        env.reset()
        step_until(env, lambda step: step.valid[3])
        arm(env, 3, "step", fault)
        with pytest.raises(gymbal.SimulatorError, match=f"world 3: .*{message}"):
            step_until(env, lambda step: False)
        assert env.reset(seed=0).first.all()
        assert step_until(env, lambda step: step.valid[3])[-1].observation[3] == 1


@pytest.mark.parametrize(("fault", "lost"), [(raise_error, [3]), (crash, [2, 3])])
@pytest.mark.parametrize("share", [1, 0.5])
def test_with_restarts_a_failure_in_flight_costs_only_its_worlds(fault, lost, share, caplog, schedule):
    schedule.make_uneven()
    with gymbal.make(ArmedWalk, 4) as calm:
        expected = play_freely(calm, 20)
    with gymbal.make(ArmedWalk, 4, workers=2, wait_for=1, on_error="restart") as env:
        arm(env, 3, "step", fault)
        steps = play_freely(env, 20, share)
    assert sorted(row for rows in crashes(steps) for row in rows) == lost
    assert len(caplog.records) == 1
    for row in set(range(4)) - set(lost):
        assert trajectory(steps, row)[:20] == trajectory(expected, row)[:20]


def test_waiting_for_all_workers_is_lockstep():
    with gymbal.make(Counter, 2, workers=2, wait_for=2) as env:
        assert not env.spec.first_ready


@pytest.mark.parametrize(("workers", "wait_for"), [(0, 1), (2, 0), (2, 3), (2, 1.5), (2, True)])
def test_wait_for_is_a_number_of_the_workers(workers, wait_for):
    with pytest.raises(gymbal.UsageError, match="wait_for"):
        gymbal.make(Counter, 4, workers=workers, wait_for=wait_for)


def test_worlds_that_cannot_pause_are_refused():
    def restless():
        relay = Relay()
        relay.spec = gymbal.Spec(**vars(relay.spec) | {"can_pause": False})
        return relay

    with pytest.raises(gymbal.UsageError, match="worlds that can pause"):
        gymbal.make(restless, 2, workers=2, wait_for=1)


@pytest.mark.parametrize(
    "use",
    [
        lambda env: gymbal.ActionRepeat(env, 2),
        lambda env: gymbal.Chunked(env, 2),
        gymbal.to_gymnasium,
        pytest.param(gymbal.to_sb3, marks=pytest.mark.needs("stable-baselines3")),
        pytest.param(gymbal.to_tianshou, marks=pytest.mark.needs("tianshou")),
        pytest.param(gymbal.to_torchrl, marks=pytest.mark.needs("torchrl")),
        pytest.param(gymbal.to_rsl_rl, marks=pytest.mark.needs("rsl-rl-lib")),
        pytest.param(lambda env: gymbal.to_ding(env).launch(), marks=pytest.mark.needs("di-engine")),
    ],
)
def test_what_needs_every_row_refuses_it(uneven, use):
    with pytest.raises(gymbal.UsageError, match="without wait_for"):
        use(gymbal.Monitor(uneven))


@pytest.mark.needs("tianshou")
def test_tianshou_refuses_it_for_games_too():
    with (
        gymbal.make(Nim, 2, workers=2, wait_for=1) as env,
        pytest.raises(gymbal.UsageError, match="wait_for"),
    ):
        gymbal.to_tianshou(env)


def test_versus_waits_for_every_world():
    with gymbal.Versus(gymbal.make(lambda: Nim(stones=9), 2, workers=2, wait_for=1), zeros, seat=0) as env:
        assert not env.spec.first_ready
        env.reset()
        assert [env.step([0, 0]).observation.ravel().tolist() for _ in range(3)] == [[7, 7], [5, 5], [3, 3]]


@pytest.mark.parametrize("on_error", ["raise", "restart"])
def test_a_death_in_flight_is_also_found_by_an_attribute_call(on_error, schedule, caplog):
    with gymbal.make(ArmedCounter, 2, workers=2, wait_for=1, on_error=on_error) as env:
        env.reset()
        slow = hold(schedule, 1)
        env.step([0, 0])
        slow.is_dead = True
        if on_error == "raise":
            with pytest.raises(gymbal.SimulatorError, match=r"world 1: .*killed"):
                env.get_attr("steps")
            with pytest.raises(gymbal.UsageError, match="reset of all worlds"):
                env.step([0, 0])
        else:
            assert env.get_attr("steps") == [1, 0]
            assert env.step([0, 0]).crashed.tolist() == [False, True]
            assert ["killed" in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize("on_error", ["raise", "restart"])
@pytest.mark.parametrize("arguments", [{}, {"seed": 4}, {"options": {"level": np.arange(2)}}])
@pytest.mark.parametrize("share", [1, 0.5])
def test_rows_have_the_trajectories_of_lockstep_whichever_calls_move_them(
    schedule, on_error, arguments, share
):
    def trajectories(**options):
        draw = np.random.default_rng(0)
        with gymbal.make(ArmedWalk, 5, on_error=on_error, **options) as env:
            steps = [env.reset(seed=1)]
            while sum(step.valid.astype(int) for step in steps).min() < 40:
                call = type(env).step_and_reset if draw.random() < share else gymbal.Env.step_and_reset
                steps += filter(None, call(env, (steps[-1].observation[:, 0] > 0).astype(int), **arguments))
        return [trajectory(steps, row)[:40] for row in range(5)]

    schedule.make_uneven()
    assert trajectories(workers=2, wait_for=1) == trajectories()


def test_a_reset_with_another_seed_does_not_take_the_start_that_a_worker_made_ahead(schedule):
    with gymbal.make(ArmedWalk, 2, workers=2, wait_for=1) as env:
        expected = env.reset(seed=[5, 6]).observation[1]
        arm(env, 1, "step", lambda result: (result[0], 1.0, True, False, {}))
        slow = hold(schedule, 1)
        env.step_and_reset([0, 0])
        slow.is_held = False
        assert env.step([0, 0], where=only(1, 2)).world_done[1]
        assert env.reset(seed=[5, 6], where=only(1, 2)).observation[1] == expected


def test_with_restarts_a_reset_that_fails_in_flight_keeps_the_end_before_it(schedule, caplog):
    with gymbal.make(
        ArmedCounter, env_kwargs=[{}, {"length": 1}], workers=2, wait_for=1, on_error="restart"
    ) as env:
        env.reset()
        arm(env, 1, "reset", raise_error)
        slow = hold(schedule, 1)
        env.step_and_reset([0, 0])
        slow.is_held = False
        step, start = env.step_and_reset([0, 0])
    assert (step.terminated[1], step.crashed[1], start.first[1], len(caplog.records)) == (
        True,
        False,
        True,
        1,
    )
