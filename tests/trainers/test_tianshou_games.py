"""Turn-based games, beside Tianshou's own PettingZooEnv."""

import copy
import importlib
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal import transforms as T
from gymbal.testing import Nim
from tests.toys import limited
from tests.trainers.test_tianshou import CrashedInInfo, collect

pytestmark = [pytest.mark.needs("tianshou", "pettingzoo"), pytest.mark.filterwarnings("ignore:Single env")]


def zoo(name, **arguments):
    import pettingzoo

    return pettingzoo.make("aec", f"classic/{name}", **arguments)


def knockout():
    from tests.sources.games import Knockout

    return gymbal.make(Knockout)


def rewards(env, actions):
    game = gymbal.to_tianshou(env, single=True)
    game.reset()
    steps = [game.step(action) for action in actions]
    assert [step[2] for step in steps] == [False] * (len(steps) - 1) + [True]
    return [step[1] for step in steps], steps[-1][-1]["episode"]["r"].tolist()


@pytest.mark.parametrize("name", ["tictactoe-v3", "connect_four-v3"])
def test_one_game_equals_tianshous_own_step_for_step(name):
    from tianshou.env import PettingZooEnv

    ours, theirs = (
        gymbal.to_tianshou(gymbal.make(f"pettingzoo:classic/{name}"), single=True),
        PettingZooEnv(zoo(name)),
    )
    assert (ours.agents, ours.agent_idx, ours.action_space) == (
        theirs.agents,
        theirs.agent_idx,
        theirs.action_space,
    )
    assert ours.observation_space == theirs.observation_space["observation"]
    for seed in range(8):
        np.testing.assert_equal(ours.reset(seed=seed), theirs.reset(seed=seed))
        kept, is_over = [], False
        while not is_over:
            action = ours.action_space.sample()
            one, other = ours.step(action), copy.deepcopy(theirs.step(action))
            if is_over := one[2]:
                assert one[-1].pop("episode")["r"].tolist() == other[1]
                del one[0]["mask"], other[0]["mask"]
            kept.append((one, other))
        for one, other in kept:
            np.testing.assert_equal(one, other)


def test_a_batch_and_single_games_fill_the_buffer_as_tianshous_own_do():
    from tianshou.env import DummyVectorEnv, PettingZooEnv

    source, buffers = "pettingzoo:classic/tictactoe-v3", []
    for envs in (
        DummyVectorEnv([lambda: PettingZooEnv(zoo("tictactoe-v3"))] * 3),
        DummyVectorEnv([lambda: gymbal.to_tianshou(gymbal.make(source), single=True)] * 3),
        gymbal.to_tianshou(gymbal.make(source, 3)),
    ):
        envs.seed(0)
        importlib.import_module("torch").manual_seed(0)
        np.random.seed(0)  # noqa: NPY002
        data = collect(envs, 18, n_episode=7)[1]
        buffers.append(
            [*data.obs.values(), data.act, data.rew, data.obs_next.obs, data.terminated, data.truncated]
        )
    np.testing.assert_equal(buffers[1], buffers[0])
    np.testing.assert_equal(buffers[2], buffers[0])


def test_each_move_pays_at_once_and_a_knock_out_does_not_end_the_game():
    paid, returns = rewards(knockout(), [0, 1, 0, 1])
    assert paid == [[1, 10, 10], [10, 1, 10], [10, 0, 1], [1, 0, 10]]
    assert returns == [22, 11, 31]


def test_a_scale_applies_to_each_move():
    paid, returns = rewards(gymbal.Transformed(knockout(), [T.Scale("reward", 0.1)]), [0, 1, 0, 1])
    np.testing.assert_allclose(paid, [[0.1, 1, 1], [1, 0.1, 1], [1, 0, 0.1], [0.1, 0, 1]], rtol=1e-6)
    assert returns == [22, 11, 31]


def test_any_other_reward_transform_pays_each_player_at_its_own_steps():
    paid, returns = rewards(gymbal.Transformed(knockout(), [T.Clip("reward", 0, 15)]), [0, 1, 0, 1])
    assert paid == [[0, 10, 0], [0, 1, 15], [15, 0, 0], [1, 0, 11]]
    assert returns == [22, 11, 31]


def test_rewards_add_up_under_a_wrapper_that_changes_them():
    class Doubled(gymbal.Wrapper):
        def step(self, actions, *, where=None):
            step = self.env.step(actions, where=where)
            return replace(step, reward=2 * step.reward)

    assert np.sum(rewards(Doubled(knockout()), [0, 1, 0, 1])[0], axis=0).tolist() == [44, 22, 62]


@pytest.mark.parametrize("wrap", [gymbal.Wrapper, gymbal.ToTorch])
def test_a_users_own_game_pays_the_winning_move_to_both(wrap):
    envs = gymbal.to_tianshou(wrap(gymbal.Transformed(Nim(3, stones=5), [T.Scale("reward", 2)])))
    result, data = collect(envs, stats=envs.RawStats, n_episode=10, random=True)
    np.testing.assert_array_equal(data.obs_next.obs, data.obs.obs - data.act[:, None] - 1)
    np.testing.assert_array_equal(data.terminated, data.obs_next.obs.ravel() == 0)
    sign = np.where(data.obs.agent_id == "first", 1, -1) * data.done
    np.testing.assert_array_equal(data.rew, np.outer(sign, [2, -2]))
    assert np.abs(result.returns).tolist() == [[1, 1]] * 10


class Dealt(Nim):
    """The deal pays the first player 7. Games of an odd pile are over at once, and the others time out."""

    def reset(self, **arguments):
        step = super().reset(**arguments)
        step.reward += 7 * step.valid
        step.world_done |= self._piles % 2 == 1
        return step

    def step(self, actions, *, where=None):
        step = super().step(actions, where=where)
        step.truncated[::2], step.terminated[::2] = step.terminated[::2].copy(), False
        return step


def test_the_deal_joins_the_first_move_and_a_game_without_a_move_is_passed_over():
    envs = gymbal.to_tianshou(Dealt(8))
    assert all(seen["obs"] % 2 == 0 for seen in envs.reset(seed=0)[0])
    assert envs.step([0] * 8)[1].tolist() == [[7, 0]] * 8


def test_a_game_is_truncated_if_one_of_its_players_is():
    game = gymbal.to_tianshou(Dealt(stones=2), single=True)
    game.reset()
    assert game.step(1)[2:4] == (False, True)


def test_a_race_in_which_a_car_has_crashed_has_its_returns():
    game = gymbal.to_tianshou(CrashedInInfo(Nim(stones=1)), single=True)
    game.reset()
    assert game.step(0)[-1]["episode"]["r"].tolist() == [1, -1]


def test_a_game_whose_actions_are_not_discrete_has_no_mask():
    from tests.sources.games import Knockout

    class Smooth(Knockout):
        def action_space(self, agent):
            return spaces.Box(0, 1, ())

    game = gymbal.to_tianshou(gymbal.make(Smooth), single=True)
    assert game.reset()[0].keys() == game.step(0.5)[0].keys() == {"agent_id", "obs"}


def test_a_game_of_discrete_actions_that_declares_no_mask_shows_them_all_as_legal():
    class Free(gymbal.Wrapper):
        def reset(self, **arguments):
            return replace(self.env.reset(**arguments), legal=None)

        def step(self, actions, *, where=None):
            return replace(self.env.step(actions, where=where), legal=None)

    game = gymbal.to_tianshou(limited(Free(Nim(stones=9)), masked=False), single=True)
    assert game.reset()[0]["mask"] == game.step(0)[0]["mask"] == [True] * 3


def test_each_env_names_all_players_also_after_one_has_left():
    envs = gymbal.to_tianshou(knockout())
    envs.reset(), envs.step([0]), envs.step([1]), envs.step([0])
    assert (envs.get_env_attr("agents"), envs.get_env_attr("agent_idx")) == ([envs.agents], [envs.agent_idx])
    assert envs.num_agents == len(envs.agents) == 3


def test_two_players_to_move_are_refused():
    class Both(Nim):
        def reset(self, **arguments):
            return replace(super().reset(**arguments), acting=np.ones(2, bool))

    with pytest.raises(gymbal.UsageError, match="2 players to move"):
        gymbal.to_tianshou(Both()).reset()


def test_one_game_is_seeded_rendered_and_closed():
    game = gymbal.to_tianshou(gymbal.make(Nim), single=True)
    piles = [[game.seed(seed)] + [game.reset()[0]["obs"].item() for _ in range(9)] for seed in (1, 1, 2)]
    assert piles[0] == piles[1] != piles[2]
    game.close()
    with pytest.raises(gymbal.UsageError, match="closed"):
        game.reset()
    for source in ("pettingzoo:classic/tictactoe-v3", partial(zoo, "chess-v6", render_mode="ansi")):
        game = gymbal.to_tianshou(gymbal.make(source), single=True)
        game.reset()
        assert game.render().shape[2] == 3 if isinstance(source, str) else "K" in game.render()
