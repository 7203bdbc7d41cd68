"""No info crashes or misleads a learner, and none is lost. RLlib's case is in `rllib_cases.py`."""

import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import vector as wrappers

import gymbal
from gymbal.testing import Counter
from tests.toys import Says
from tests.trainers.simulators import Awkward, assert_nothing_is_lost

BOX = gymnasium.spaces.Box(-1, 1, (1,))


def awkward(worlds=2, **arguments):
    return gymbal.make(Awkward, env_kwargs=[{"phase": phase, **arguments} for phase in range(worlds)])


@pytest.mark.both
@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_gymnasiums_wrappers_read_true_episodes_and_last_observations(mode):
    envs = wrappers.RecordEpisodeStatistics(gymbal.to_gymnasium(awkward(), mode))
    envs = wrappers.DictInfoToList(envs)
    envs.reset()
    infos = [envs.step([0, 0])[-1] for _ in range(3)]
    for info in infos[0] + infos[1] + [info.get("final_info", info) for info in infos[2]]:
        assert_nothing_is_lost(info)
    assert not {"episode", "final_obs", "final_info", "raw_episode"} & infos[0][0].keys()
    assert [info["episode"]["r"] for info in infos[2]] == [3, 3]
    assert [info.get("final_obs") for info in infos[2]] == [[3] if mode == "same_step" else None] * 2


def test_the_statistics_of_a_wrapper_inside_the_simulator_keep_their_name_in_gymnasium():
    envs = gymbal.to_gymnasium(gymbal.make(lambda: gymnasium.wrappers.RecordEpisodeStatistics(Counter(1))))
    envs.reset()
    assert envs.step([0])[-1]["episode"]["r"].tolist() == [1]


def test_a_name_that_is_set_aside_takes_no_other_entrys_place():
    own = {"episode": 1, "simulator_episode": 2, "final_obs": 3}
    env = gymbal.to_gymnasium(gymbal.make(Says(info=own)), single=True)
    env.reset()
    expected = {"simulator_simulator_episode": 1, "simulator_episode": 2, "simulator_final_obs": 3}
    assert env.step(0)[-1] == expected


@pytest.mark.needs("stable-baselines3")
def test_sb3_logs_true_episodes_and_stores_true_last_observations():
    from stable_baselines3 import DQN
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize

    env = gymbal.to_sb3(awkward())
    model = DQN("MlpPolicy", VecNormalize(env), buffer_size=12, train_freq=6).learn(12, log_interval=1)
    assert [(each["r"], each["l"]) for each in model.ep_info_buffer] == [(3, 3)] * 4
    assert not model.ep_success_buffer
    assert not model.replay_buffer.timeouts.any()
    np.testing.assert_allclose(model.replay_buffer.next_observations[:3, 0, 0], [1, 2, 3], atol=1e-3)
    assert evaluate_policy(model, env, 2) == (3, 0)
    for _ in range(3):
        for info in env.step(np.zeros(2, int))[-1]:
            assert_nothing_is_lost(info)


@pytest.mark.needs("stable-baselines3")
def test_sb3_reads_a_success_beside_a_world_that_reports_none():
    env = gymbal.to_sb3(gymbal.make(Says, env_kwargs=[{"info": {"is_success": x}} for x in (True, None)]))
    env.reset()
    assert [info.get("is_success") for info in env.step(np.zeros(2, int))[-1]] == [True, None]


@pytest.mark.needs("tianshou")
@pytest.mark.filterwarnings("ignore:Single environment")
@pytest.mark.parametrize("worlds", [1, 2])
def test_tianshous_buffer_holds_numbers_exactly_and_nothing_that_stops_its_trainer(worlds):
    from tests.trainers.test_tianshou import collect

    envs = gymbal.to_tianshou(awkward(worlds), single=worlds == 1)
    result, data = collect(envs, stats=envs.RawStats, n_step=9 * worlds)
    info = data.info
    assert result.returns.tolist() == [3] * 3 * worlds
    assert not data.hasnull()
    assert (info.cost + info.get("cost_float64", 0)).tolist() == [[0, 0.5, 2][tick % 3] for tick in info.tick]
    if worlds > 1:  # the first step has the word
        assert info.nested.word.tolist() == ["" if tick % 2 else "even" for tick in info.tick]
    assert (info.late_number == 6 * (info.tick % 4 == 3)).all()
    assert set(info.simulator_episode) == {"own episode"}
    for whole in envs.infos:
        assert_nothing_is_lost(whole)


@pytest.mark.needs("tianshou")
def test_tianshou_does_not_round_a_number_that_began_as_an_int():
    from tests.trainers.test_tianshou import collect

    info = collect(gymbal.to_tianshou(gymbal.make(partial(Awkward, 2))), n_step=3)[1].info
    assert (info.cost.tolist(), info.cost_float64.tolist()) == ([0, 0, 2], [0, 0.5, 0])


@pytest.mark.needs("torchrl", "rsl-rl-lib")
def test_torchrl_and_rsl_rl_keep_the_info_beside_their_tensors():
    import torch

    from gymbal.arrays.info import split_info

    first, second = gymbal.to_torchrl(awkward()), gymbal.to_rsl_rl(awkward(action_space=BOX))
    assert first.rollout(3)["next", "episode_reward"][:, -1].tolist() == [[3], [3]]
    extras = [second.step(torch.zeros(2, 1))[-1] for _ in range(3)][-1]
    assert (extras["time_outs"].tolist(), extras["log"]["Episode/return"].tolist()) == ([0, 0], [3, 3])
    for info in split_info(first.info, 2) + split_info(second.info, 2):
        assert_nothing_is_lost(info)


@pytest.mark.needs("di-engine")
def test_di_engines_evaluator_counts_true_returns():
    import torch
    from ding.worker import InteractionSerialEvaluator
    from easydict import EasyDict

    def forward(observations):
        return {number: {"action": torch.zeros(1, dtype=torch.int64)} for number in observations}

    policy = EasyDict(forward=forward, reset=lambda *_: None, get_attribute=lambda _: EasyDict(type="dqn"))
    config = InteractionSerialEvaluator.default_config()
    config.update(n_episode=4, stop_value=9)
    manager = gymbal.to_ding(awkward())
    evaluator = InteractionSerialEvaluator(config, manager, policy)
    assert evaluator.eval()[1]["eval_episode_return"] == [3] * 4
    for info in manager.infos:
        assert_nothing_is_lost(info)
    evaluator.close()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pettingzoos_tools_are_not_misled():
    from pettingzoo.test import api_test, parallel_api_test

    api_test(gymbal.to_pettingzoo(awkward(1), parallel=False), 5)
    parallel_api_test(game := gymbal.to_pettingzoo(awkward(1)), 5)
    game.reset()
    info = game.step({"agent": 0})[-1]["agent"]
    assert_nothing_is_lost(info)
    assert not {"waiting", "raw_episode", "action_mask"} & info.keys()


@pytest.mark.parametrize(
    "play",
    [
        lambda env: gymbal.to_gymnasium(env, "same_step"),
        pytest.param(gymbal.to_sb3, marks=pytest.mark.needs("stable-baselines3")),
        pytest.param(gymbal.to_tianshou, marks=pytest.mark.needs("tianshou")),
    ],
)
def test_ten_times_the_info_keys_take_at_most_ten_times_the_calls(play):
    def calls(keys):
        info = {f"key{number}": 1.0 for number in range(keys)}
        envs, events = play(gymbal.make(lambda: Says(length=1, info=info), 2)), []
        envs.reset()
        sys.setprofile(lambda *_: events.append(None))
        try:
            envs.step(np.zeros(2, int))
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(200) <= 10 * calls(20)
