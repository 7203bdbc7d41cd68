"""`step_and_reset` is one trip to each worker, and gives the Steps of the two plain calls."""

import pytest

import gymbal
from gymbal import transforms as T
from gymbal.testing import Counter, Nim
from gymbal.testing.compare import require_equal
from tests.engines.runs import NESTED
from tests.engines.traps import Walk, only
from tests.toys import Echo, Fused, Relay

GAME = "pettingzoo:classic/tictactoe-v3"


class Doubles(gymbal.Wrapper):
    def on_step(self, step):
        step.reward = 2 * step.reward
        return step


def trips(schedule, env, **arguments):
    """The kinds of request in 12 steps of AutoReset, in which episodes end."""
    with gymbal.AutoReset(env, **arguments) as outer:
        policy, now, ends = gymbal.random_policy(env.spec, 0), outer.reset(seed=0), 0
        schedule.trips.clear()
        for _ in range(12):
            now = outer.step(policy(now))
            ends += now.world_done.sum()
        assert ends
        return schedule.trips.copy()


@pytest.mark.parametrize(
    "source", [Counter, pytest.param("compiled:CartPole-v1", marks=pytest.mark.slow), Nim, Relay, GAME]
)
@pytest.mark.parametrize("options", [{}, {"on_error": "restart"}, {"wait_for": 1}])
@pytest.mark.parametrize("arguments", [{}, {"seed": 3, "options": {}}])
def test_a_step_and_its_resets_are_one_trip(schedule, source, options, arguments):
    limit = {"max_episode_steps": 3} if source == "compiled:CartPole-v1" else None
    env = gymbal.make(source, 4, env_kwargs=limit, workers=2, **options)
    assert trips(schedule, env, **arguments) == ["step_and_reset"] * 24


@pytest.mark.parametrize(
    "wrap",
    [
        Doubles,
        gymbal.Monitor,
        lambda env: gymbal.TimeLimit(env, 100),
        lambda env: gymbal.Transformed(env, gymbal.Pipeline([T.RunningNormalize("observation")]), learn=True),
        lambda env: gymbal.Record(env, "data"),
        lambda env: gymbal.Video(env, "films", every=1000),
    ],
    ids=["a user's", "Monitor", "TimeLimit", "Transformed", "Record", "Video"],
)
def test_it_is_one_trip_under_a_wrapper(schedule, wrap):
    env = wrap(gymbal.make(Counter, 4, workers=2))
    env.reset()
    for _ in range(3):  # past the episode that is filmed
        env.step_and_reset([0] * 4)
    assert trips(schedule, env) == ["step_and_reset"] * 24


def test_an_actor_of_processes_is_one_call(schedule):
    assert trips(schedule, gymbal.make(Counter, 8, **NESTED)) == ["step_and_reset"] * 12 * (2 + 4)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_shard_calls_the_step_and_reset_of_a_users_env(schedule, workers):
    with gymbal.make(lambda: Doubles(Fused()), 4, workers=workers) as env:
        env.reset()
        env.step_and_reset([0] * 8)
        assert env.get_attr("fused") == [1] * 4


@pytest.mark.parametrize("source", [Walk, Echo, Nim, Relay, GAME])
@pytest.mark.parametrize("options", [{"workers": 3}, NESTED])
@pytest.mark.parametrize("arguments", [{}, {"seed": [1, None, 3, None]}])
def test_it_gives_the_steps_of_the_plain_calls_also_for_worlds_never_reset(
    schedule, source, options, arguments
):
    with gymbal.make(source, 4) as plain, gymbal.make(source, 4, **options) as fused:
        last = plain.reset(seed=0, where=~only(0))
        require_equal(fused.reset(seed=0, where=~only(0)), last, "the engines agree")
        policy = gymbal.random_policy(plain.spec, 0)
        for count in range(30):
            actions, given = policy(last), arguments if count else {"seed": 9}
            step, start = fused.step_and_reset(actions, **given)
            require_equal(step, last := plain.step(actions), "the steps agree")
            if step.world_done.any():
                require_equal(start, last := plain.reset(where=step.world_done, **given), "the starts agree")
