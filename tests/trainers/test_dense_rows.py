import numpy as np
import pytest

import gymbal
from gymbal.arrays.info import batch_info, split_info
from gymbal.testing import Nim, conformance
from gymbal.trainers._common.dense_rows import DenseRows
from tests.toys import Relay, counters, zeros


def nim_as_second(**options):
    """The opponent opens, and takes all that it may: some games are over before our first move."""
    game = gymbal.make(Nim(3, **options))
    return gymbal.Versus(game, lambda step: step.legal.sum(axis=1) - 1, seat="second")


@pytest.mark.parametrize("inner", [lambda: counters(2, 3), nim_as_second])
def test_it_keeps_the_contract(inner):
    conformance(lambda: DenseRows(inner(), "a learner"))


def test_padding_shows_zeros_and_holds_the_last_step_until_the_world_ends():
    env = gymbal.AutoReset(dense := DenseRows(gymbal.make(Relay()), "a learner", "pad"))
    now, trajectory = env.reset(), []
    for _ in range(5):
        now = env.step(zeros(now))
        trajectory.append(
            (now.final_observation.ravel().tolist(), now.reward.tolist(), now.terminated.tolist())
        )
    assert trajectory == [
        ([1, 0], [1, 0], [False, False]),
        ([2, 2], [1, 0], [False, False]),
        ([0, 3], [1, 11], [False, False]),
        ([0, 4], [0, 1], [False, False]),
        ([3, 5], [0, 1], [True, True]),
    ]
    assert [each.tolist() for each in dense.episodes] == [[True, True], [3, 13], [3, 3]]


def test_an_absent_agent_is_refused_with_the_way_out():
    with pytest.raises(gymbal.UsageError, match=r'world 0: b is not acting.*to_x.*dead="pad"'):
        DenseRows(gymbal.make(Relay()), "to_x").reset()


def test_turns_are_refused_with_the_way_out():
    with pytest.raises(gymbal.UsageError, match="Versus"):
        DenseRows(gymbal.make(Nim()), "to_x", "pad")


def test_an_episode_without_an_action_is_passed_over():
    env = DenseRows(nim_as_second(), "a learner")
    for seed in range(10):
        step = env.reset(seed=seed)
        assert step.acting.all()
        assert not np.any([step.reward, step.terminated, step.world_done])
    with pytest.raises(gymbal.SimulatorError, match="over before anyone could act"):
        DenseRows(nim_as_second(stones=2), "a learner").reset()


def test_a_finished_episode_keeps_its_return_when_the_next_is_over_at_once():
    dense = DenseRows(nim_as_second(), "a learner")
    step, returns = dense.reset(seed=0), []
    for _ in range(20):
        step, start = dense.step_and_reset(zeros(step))
        if start is not None:
            assert start.acting.all()
            done = step.world_done
            returns += zip(dense.episodes.returns[done].tolist(), step.reward[done].tolist(), strict=True)
            step = start
    assert len(returns) > 20
    assert all(total == last != 0 for total, last in returns)  # Nim pays only at its end


def test_episodes_are_those_of_the_latest_step_and_raw():
    class Doubled(gymbal.Wrapper):
        def on_step(self, step):
            step.reward *= 2
            return step

    doubled = Doubled(counters(2, 3))
    env = gymbal.AutoReset(dense := DenseRows(doubled, "a learner"))
    now, seen = env.reset(), []
    for _ in range(4):
        now = env.step(zeros(now))
        seen.append(dense.episodes.returns[dense.episodes.counted].tolist())
    assert seen == [[], [2], [3], [2]]


def test_info_splits_into_the_dicts_that_it_came_from():
    infos = [{"a": 1, "deep": {"b": "x"}}, {}, {"deep": {"c": 0.5}, "_own": 2}]
    assert split_info(batch_info(infos, range(3), 3), 3) == infos


def test_a_padded_agent_who_returns_has_one_return_for_the_whole_episode():
    class Revived(Relay):
        def _report(self, moved):
            step, time = super()._report(moved), self.time.item()
            if time >= 4:
                step.valid[0], step.reward[0] = True, 100 * (time - 4)
                step.first[0] = step.acting[0] = time == 4
                step.terminated[0] = time == 5
            return step

    dense = DenseRows(gymbal.make(Revived()), "a learner", "pad")
    dense.reset()
    rewards = sum(dense.step([0, 0]).reward for _ in range(5))
    assert rewards.tolist() == dense.episodes.returns.tolist() == [103, 13]
