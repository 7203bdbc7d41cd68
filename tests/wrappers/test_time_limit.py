import pytest

import gymbal
from gymbal.testing import Counter, Nim, conformance
from tests.toys import Relay, counters


@pytest.mark.parametrize("source", [Counter, Relay, "CartPole-v1"])
@pytest.mark.parametrize("steps", [1, 2, 4])
def test_it_conforms(source, steps):
    conformance(lambda: gymbal.TimeLimit(gymbal.make(source, 3), steps))


def test_it_truncates_each_world_by_its_own_count_and_holds_it():
    with gymbal.TimeLimit(counters(2, 9, 9), 2) as env:
        env.reset()
        env.step([0] * 3, where=[True, True, False])
        step = env.step([0] * 3)
        assert step.truncated.tolist() == step.world_done.tolist() == [True, True, False]
        assert step.terminated.tolist() == [True, False, False]
        assert env.step([0] * 3).truncated.tolist() == [False, False, True]
        assert env.get_attr("steps") == [2, 2, 2]
        assert env.spec.max_episode_steps == 2


def test_it_refuses_what_it_cannot_do_exactly():
    with pytest.raises(gymbal.UsageError, match="set the limit in the game"):
        gymbal.TimeLimit(Nim(), 3)
    with pytest.raises(gymbal.UsageError, match="steps must be an integer of at least 1"):
        gymbal.TimeLimit(counters(3), 0)


def test_it_refuses_a_watcher_inside_that_would_miss_its_cuts():
    with pytest.raises(gymbal.UsageError, match=r"Monitor\(TimeLimit\(env, 2\)"):
        gymbal.TimeLimit(gymbal.Monitor(counters(9)), 2)
    with pytest.raises(gymbal.UsageError, match=r"Video\(TimeLimit\(env, 2\)"):
        gymbal.TimeLimit(gymbal.ActionRepeat(gymbal.Video(counters(9), "films"), 2), 2)
