"""What Tianshou's Collector puts in its buffer, where each row is one of its envs."""

from dataclasses import replace
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal import transforms as T
from gymbal.testing import Counter, Nim
from tests.toys import Echo, Relay, Says, counters, limited

pytestmark = [pytest.mark.needs("tianshou"), pytest.mark.filterwarnings("ignore:Single environment")]


def dqn(envs, inputs=1):
    from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
    from tianshou.utils.net.common import Net

    space = envs.action_space[0] if hasattr(envs, "__len__") else envs.action_space
    model = Net(state_shape=inputs, action_shape=space.n)
    return DiscreteQLearningPolicy(model=model, action_space=space, eps_inference=0.5)


def collect(envs, inputs=1, stats=None, seeding=None, **amount):
    """The Collector's statistics, and all of its buffer, env by env."""
    from tianshou.data import Collector, CollectStats, VectorReplayBuffer

    count = len(envs) if hasattr(envs, "__len__") else 1
    buffer = VectorReplayBuffer(100 * count, count)
    collector = Collector(
        dqn(envs, inputs), envs, buffer, exploration_noise=True, collect_stats_class=stats or CollectStats
    )
    result = collector.collect(reset_before_collect=True, gym_reset_kwargs=seeding, **amount)
    return result, buffer._meta[buffer.sample_indices(0)]


class CrashedInInfo(gymbal.Wrapper):
    """As a driving simulator's, its info has `crashed`, which is not the failure of a world."""

    def step(self, actions, *, where=None):
        step = self.env.step(actions, where=where)
        return replace(step, info={"crashed": step.terminated.copy()})


def script(lives, num_envs=1, **arguments):
    from tests.sources.games import Script

    return gymbal.make(partial(Script, lives, **arguments), num_envs)


@pytest.mark.parametrize("single", [False, True])
@pytest.mark.parametrize("end", ["terminated", "truncated", "both"])
def test_the_buffer_has_the_true_length_last_observation_and_flags(end, single):
    result, data = collect(gymbal.to_tianshou(gymbal.make(lambda: Counter(3, end)), single=single), n_step=6)
    assert data.obs.ravel().tolist() == [0, 1, 2, 100, 101, 102]
    assert data.obs_next.ravel().tolist() == [1, 2, 3, 101, 102, 103]
    assert data.terminated.tolist() == [False, False, end != "truncated"] * 2
    assert data.truncated.tolist() == [False, False, end != "terminated"] * 2
    assert result.lens.tolist() == result.returns.tolist() == [3, 3]


def test_collecting_by_episodes_steps_only_the_worlds_that_are_still_needed():
    env = counters(2, 5)
    result, data = collect(gymbal.to_tianshou(env), n_episode=2)
    assert result.lens.tolist() == [2, 5]
    assert data.obs_next.ravel().tolist() == [1, 2, 1, 2, 3, 4, 5]
    assert data.info.env_id.tolist() == [0] * 2 + [1] * 5
    assert env.get_attr("actions") == [data.act[:2].tolist(), data.act[2:].tolist()]


def test_a_simulator_that_cannot_pause_serves_steps_but_refuses_a_subset():
    envs = gymbal.to_tianshou(limited(env := counters(2, 5), can_pause=False))
    with pytest.raises(gymbal.UsageError, match="cannot pause: collect by n_step"):
        collect(envs, n_episode=2)
    assert list(map(len, env.get_attr("actions"))) == [2, 2]
    assert collect(envs, n_step=10)[0].lens.tolist() == [2, 2, 5]


def test_a_seeded_partial_reset_is_refused_where_worlds_cannot_be_seeded_alone():
    with pytest.raises(gymbal.UsageError, match="seeded one by one"):
        collect(gymbal.to_tianshou(limited(counters(2, 5), can_reseed=False)), seeding={"seed": 0}, n_step=10)


def test_returns_are_raw_under_a_reward_transform():
    envs = gymbal.to_tianshou(gymbal.Transformed(counters(2, 3), [T.Scale("reward", 0.5)]))
    result, data = collect(envs, stats=envs.RawStats, n_episode=2)
    assert data.rew.tolist() == [0.5] * 5
    assert result.returns.tolist() == data.info.episode.r[data.done].tolist() == [2, 3]
    assert data.info.episode.l[data.done].tolist() == [2, 3]


@pytest.mark.parametrize("seed", [5, [9, 4, 7]])
def test_a_seed_gives_the_worlds_and_random_actions_of_tianshous_own_vector_env(seed):
    from tianshou.env import DummyVectorEnv

    ours = gymbal.to_tianshou(gymbal.make("CartPole-v1", 3))
    theirs = DummyVectorEnv([partial(gymnasium.make, "CartPole-v1")] * 3)
    assert ours.seed(seed) == theirs.seed(seed)
    one, other = (collect(envs, 4, n_episode=4, random=True)[1] for envs in (ours, theirs))
    for key in ("obs", "act", "rew", "obs_next", "terminated", "truncated"):
        np.testing.assert_array_equal(one[key], other[key])


def test_a_seeded_reset_gives_each_world_its_own_seed_and_keeps_the_order_of_the_ids():
    envs = gymbal.to_tianshou(gymbal.make("CartPole-v1", 3))
    expected = [gymnasium.make("CartPole-v1").reset(seed=seed)[0] for seed in (9, 7)]
    np.testing.assert_array_equal(envs.reset([2, 0], seed=7)[0], expected)


def test_a_vector_env_with_one_generator_gets_the_learners_seed_but_no_list():
    from tests.sources.test_vector import SAME, NativeVectorEnv

    envs = gymbal.to_tianshou(gymbal.make(simulator := NativeVectorEnv(SAME)))
    envs.seed(4)
    assert simulator.np_random_seed == 4
    with pytest.raises(gymbal.SimulatorError, match="one int for all"):
        envs.seed([4, 9])


def test_a_policy_counts_its_choices_from_0_and_the_simulator_gets_its_own_numbers():
    simulator = Counter()
    simulator.action_space = spaces.Discrete(3, start=-1)
    envs = gymbal.to_tianshou(gymbal.make(simulator))
    data = collect(envs, n_step=12)[1]
    assert (envs.action_space, simulator.actions) == ([spaces.Discrete(3)], (data.act - 1).tolist())


def test_nested_observations_and_actions_arrive_and_stay_as_they_were():
    space = spaces.Dict(move=spaces.Box(0, 9, (2,)), more=spaces.Dict(key=spaces.Discrete(9)))
    envs = gymbal.to_tianshou(gymbal.make(lambda: Echo(space), 2))
    kept = []
    for time in range(3):
        envs.reset()
        kept.append(envs.step([{"move": [time, n], "more": {"key": n}} for n in (5, 6)], [1, 0])[0])
    assert [seen[0]["move"].tolist() for seen in kept] == [[0, 5], [1, 5], [2, 5]]
    assert kept[0][1]["more"] == {"key": 6}


def test_a_mask_reaches_the_policy_and_binds_random_actions():
    game = Nim(2, stones=7)
    envs = gymbal.to_tianshou(gymbal.Versus(gymbal.make(game), gymbal.random_policy(game.spec, 0)))
    for random in (False, True):
        envs.seed(0)
        data = collect(envs, n_step=60, random=random)[1]
        np.testing.assert_array_equal(data.obs.mask, np.arange(3) < data.obs.obs)
        assert (data.act < data.obs.obs.ravel()).all()
        assert not data.obs.mask.all()


def test_agents_who_act_at_once_are_envs_with_their_own_rewards_and_flags():
    envs = gymbal.to_tianshou(script({"a": (0, 2), "b": (0, 2)}, 2, pay={2: {"a": 1, "b": 5}}, truncates="b"))
    result, data = collect(envs, n_episode=6)
    assert result.returns.tolist() == [1, 5] * 3
    assert data.obs_next.ravel().tolist() == [1, 2] * 6
    assert (data.truncated[data.done] == (data.rew[data.done] == 5)).all()
    with pytest.raises(gymbal.UsageError, match="n_episode a multiple"):
        collect(envs, n_episode=5)


def test_padded_actions_are_masked():
    own = {
        "a": (spaces.Box(0, 1, (3,)), spaces.Discrete(2)),
        "b": (spaces.Box(0, 1, (5,)), spaces.Discrete(4)),
    }
    data = collect(gymbal.to_tianshou(script(dict.fromkeys("ab", (0, 9)), spaces=own)), 5, n_episode=2)[1]
    assert data.obs.mask[[0, -1]].tolist() == [[True, True, False, False], [True] * 4]


def test_a_mask_that_was_not_declared_is_refused():
    envs = gymbal.to_tianshou(script({"a": (0, 2)}, info={"action_mask": [1, 0]}))
    with pytest.raises(gymbal.UsageError, match="declare it"):
        envs.reset()


def test_an_agent_who_is_away_is_refused_unless_its_row_is_padded():
    with pytest.raises(gymbal.UsageError, match='dead="pad"'):
        gymbal.to_tianshou(Relay()).reset()
    result, _ = collect(gymbal.to_tianshou(Relay(), dead="pad"), n_episode=2)
    assert (result.returns.tolist(), result.lens.tolist()) == ([3, 13], [5, 5])


def test_tensors_become_arrays_and_tianshous_wrapper_runs_on_them():
    from tianshou.env import VectorEnvNormObs

    envs = VectorEnvNormObs(gymbal.to_tianshou(gymbal.ToTorch(counters(3, 3))))
    assert collect(envs, n_step=6)[0].lens.tolist() == [3, 3]
    assert envs.get_obs_rms().count == 10


def test_attributes_pictures_and_closing_reach_the_simulators():
    envs = gymbal.to_tianshou(counters(2, 3, 4))
    envs.set_env_attr("length", 9, 1)
    assert envs.get_env_attr("length", [2, 1]) == [4, 9]
    assert not hasattr(envs, "reward_range")
    envs.reset()
    envs.step([0], [1])
    assert [picture.max() for picture in envs.render()] == [0, 10, 0]
    envs.close()
    with pytest.raises(gymbal.UsageError, match="closed"):
        envs.reset()


@pytest.mark.parametrize(
    ("actions", "ids", "message"),
    [
        ([0], None, "2 envs need one action each"),
        ([[0, 1], [0, 1]], None, "has shape"),
        ([0, 7], None, "outside"),
        ([0, 0], [1, 1], "different numbers"),
        ([0], [-1], "different numbers"),
    ],
)
def test_a_bad_step_is_refused_and_moves_nothing(actions, ids, message):
    envs = gymbal.to_tianshou(counters(1, 1))
    envs.reset()
    with pytest.raises(gymbal.UsageError, match=message):
        envs.step(actions, ids)
    assert envs.step([0, 0])[0].tolist() == [[1], [1]]
    with pytest.raises(gymbal.UsageError, match="reset it"):
        envs.step([0, 0])


@pytest.mark.parametrize(
    ("build", "arguments", "message"),
    [
        (Counter, {}, "gymbal.make"),
        (partial(Nim, 2), {"single": True}, "num_envs=1"),
        (Relay, {"single": True}, "AEC"),
        (Nim, {"dead": "skip"}, "value of dead"),
        (lambda: gymbal.make(Says(spaces.Tuple([spaces.Discrete(2)]))), {}, "T.Concat"),
    ],
)
def test_what_tianshou_cannot_take_is_refused_at_once(build, arguments, message):
    with pytest.raises(gymbal.UsageError, match=message):
        gymbal.to_tianshou(build(), **arguments)
