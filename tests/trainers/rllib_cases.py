"""`test_rllib.py` runs these. Ray is imported only inside `local_ray`."""

import itertools
import os
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import gymbal
from examples.loopback import local_ray
from gymbal import UsageError, to_rllib
from gymbal import transforms as T
from gymbal.testing import Counter, Nim
from tests.sources.games import Knockout, Script
from tests.toys import Relay
from tests.trainers.simulators import Awkward, MaskedMultiDiscrete, assert_nothing_is_lost

MODES = ["sync", "vector_entry_point"]


@pytest.fixture(scope="module", autouse=True)
def _ray():
    before = {name: os.environ.get(name) for name in ("HOME", "RAY_ENABLE_AUTO_CONNECT")}
    with local_ray(num_cpus=2, object_store_memory=10**8):
        import ray

        assert ray.util.get_node_ip_address() == "127.0.0.1"
        yield
    assert before == {name: os.environ.get(name) for name in before}


def configure(factory, worlds=1, mode="sync", agents=(), **options):
    from ray.rllib.algorithms.ppo import PPOConfig

    config = (
        PPOConfig()
        .environment(to_rllib(factory, **options))
        .env_runners(num_env_runners=0, num_envs_per_env_runner=worlds, gym_env_vectorize_mode=mode)
        .rl_module(model_config={"fcnet_hiddens": [4]})
        .training(train_batch_size_per_learner=32, minibatch_size=32, num_epochs=1)
        .debugging(seed=7)
    )
    if agents:
        config.multi_agent(policies=set(agents), policy_mapping_fn=lambda agent, *_, **__: agent)
    return config


def runner(config):
    from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
    from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

    return (MultiAgentEnvRunner if config.is_multi_agent else SingleAgentEnvRunner)(config=config)


def with_masks(config):
    from ray.rllib.core.rl_module import MultiRLModuleSpec, RLModuleSpec
    from ray.rllib.examples.rl_modules.classes.action_masking_rlm import ActionMaskingTorchRLModule

    spec = partial(RLModuleSpec, module_class=ActionMaskingTorchRLModule)
    if config.is_multi_agent:
        return config.rl_module(
            rl_module_spec=MultiRLModuleSpec(rl_module_specs={agent: spec() for agent in config.policies})
        )
    return config.rl_module(rl_module_spec=spec())


def nim(num_envs):
    return gymbal.Transformed(Nim(num_envs, 5), T.Cast("observation", np.float32))


def masks_and_piles(episodes):
    """Of each observation that was acted on."""
    seen = [episode.get_observations() for episode in episodes]
    return (np.concatenate([each[key][:-1] for each in seen]) for key in ("action_mask", "observations"))


def trajectory(episode):
    """Its observations, its rewards and how it ends."""
    end = "terminated" if episode.is_terminated else "truncated" if episode.is_truncated else None
    return np.ravel(episode.get_observations()).tolist(), list(episode.get_rewards()), end


def trajectories(factory, agents):
    (episode,) = runner(configure(factory, agents=agents)).sample(num_episodes=1)
    return {agent: trajectory(own) for agent, own in episode.agent_episodes.items()}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("end", ["terminated", "truncated", "both"])
def test_episodes_have_the_true_length_last_observation_flags_and_raw_return(mode, end):
    def factory(num_envs):
        return gymbal.Transformed(gymbal.make(partial(Counter, 3, end), num_envs), T.Scale("reward", 10))

    episodes = runner(configure(factory, 2, mode)).sample(num_episodes=4)
    assert [trajectory(each)[:2] for each in episodes] == [
        ([start, start + 1, start + 2, start + 3], [10, 10, 10]) for start in (0, 0, 100, 100)
    ]
    for episode in episodes:
        assert (episode.is_terminated, episode.is_truncated) == (end != "truncated", end != "terminated")
        assert episode.get_infos(-1)["raw_episode"] == {"r": 3, "l": 3}


def cart_pole_starts(*seeds):
    return [gymnasium.make("CartPole-v1").reset(seed=seed)[0].tolist() for seed in seeds]


@pytest.mark.parametrize("mode", MODES)
def test_rllibs_seed_reaches_each_world(mode):
    episodes = runner(configure(partial(gymbal.make, "CartPole-v1"), 2, mode)).sample(num_timesteps=4)
    assert [each.get_observations(0).tolist() for each in episodes] == cart_pole_starts(7, 8)


def test_rllibs_seed_reaches_each_world_of_several_agents():
    import mpe2  # noqa: F401
    import pettingzoo

    name, agents = "mpe/simple_spread-v4", ["agent_0", "agent_1", "agent_2"]
    config = configure(partial(gymbal.make, f"pettingzoo:{name}"), 2, agents=agents)
    episodes = runner(config).sample(num_timesteps=4)
    for seed, episode in zip([7, 8], episodes, strict=True):
        expected, _ = pettingzoo.make("parallel", name).reset(seed=seed)
        np.testing.assert_equal(episode.get_observations(0), expected)


def test_a_callback_logs_raw_returns_beside_rllibs_own():
    def log_raw(episode, metrics_logger, **_):
        metrics_logger.log_value("raw_return", episode.get_infos(-1)["raw_episode"]["r"], window=100)

    config = configure(lambda n: gymbal.Transformed(gymbal.make(Counter, n), T.Scale("reward", 10)))
    algorithm = config.callbacks(on_episode_end=log_raw).build_algo()
    results = algorithm.train()["env_runners"]
    algorithm.stop()
    assert (results["raw_return"], results["episode_return_mean"], results["episode_len_mean"]) == (3, 30, 3)


def test_a_remote_runner_gets_its_seed_in_both_modes_and_may_not_learn():
    from ray.rllib.env.env_runner_group import EnvRunnerGroup

    config = configure(lambda num_envs: gymbal.make("CartPole-v1", num_envs), 2).env_runners(
        num_env_runners=1
    )
    learning = to_rllib(
        lambda num_envs: gymbal.Transformed(
            gymbal.make("CartPole-v1", num_envs), T.RunningNormalize("observation"), learn=True
        )
    )

    def visit(remote):
        results = []
        for mode in "sync", "vector_entry_point":
            remote.config.gym_env_vectorize_mode = mode
            remote.make_env()
            results.append([each.get_observations(0).tolist() for each in remote.sample(num_timesteps=4)])
        remote.config.env = learning
        try:
            remote.make_env()
        except UsageError as error:
            results.append(str(error))
        return results

    group = EnvRunnerGroup(config=config, local_env_runner=True)
    ((*starts, refusal),) = group.foreach_env_runner(visit, local_env_runner=False)
    group.stop()
    assert starts == [cart_pole_starts(8, 9)] * 2
    assert "num_env_runners=0" in refusal


def test_one_env_may_learn_and_it_teaches_the_callers_own_pipeline():
    stage = T.RunningNormalize("observation")
    pipeline = gymbal.Pipeline(stage)
    config = configure(lambda n: gymbal.Transformed(gymbal.make(Counter, n), pipeline, learn=True), 2)
    with pytest.raises(UsageError, match="fit the pipeline first"):
        runner(config)
    config.env_runners(gym_env_vectorize_mode="vector_entry_point")
    for count in 6, 12:  # a closed copy makes room for the next
        sampler = runner(config)
        sampler.sample(num_timesteps=4)
        sampler.stop()
        assert stage.stats["observation"]["count"] == count


def test_a_pipeline_that_learns_inside_make_is_refused_in_several_copies():
    def simulator():
        return gymbal.Transformed(gymbal.make(Counter), T.RunningNormalize("observation"), learn=True)

    with pytest.raises(UsageError, match="fit the pipeline first"):
        runner(configure(partial(gymbal.make, simulator), 2))


@pytest.mark.parametrize("mode", MODES)
def test_any_info_reaches_the_episodes(mode):
    def factory(num_envs):
        return gymbal.make(lambda: Awkward(next(phases)), num_envs)

    phases = itertools.count()
    algorithm = configure(factory, 2, mode).build_algo()
    assert algorithm.train()["env_runners"]["episode_return_mean"] == 3
    for episode in algorithm.env_runner.sample(num_episodes=4):
        assert episode.get_infos(-1)["raw_episode"] == {"r": 3, "l": 3}
        for info in episode.get_infos()[1:]:
            assert_nothing_is_lost(info)
    algorithm.stop()


def test_the_mask_of_a_multidiscrete_action_is_in_the_observation():
    (episode,) = runner(with_masks(configure(MaskedMultiDiscrete))).sample(num_episodes=1)
    assert episode.get_observations(1)["action_mask"].tolist() == [0, 1, 0, 0, 1]
    assert [action.tolist() for action in episode.get_actions()] == [[0, 0], [1, 1], [2, 0]]


def test_agents_join_and_leave_and_a_first_reward_joins_the_first_action():
    assert trajectories(Relay, "ab") == {
        "a": ([0, 1, 2, 3], [1, 1, 1], "terminated"),
        "b": ([2, 3, 4, 5], [11, 1, 1], "terminated"),
    }


@pytest.mark.parametrize(("leaves", "holds"), [(1, False), (3, False), (1, True)])
def test_a_truncated_agent_is_bootstrapped_beside_one_who_terminated(leaves, holds):
    game = partial(Script, {"a": (0, leaves), "b": (0, 3)}, {3: {"b": 2}}, truncates=("b",))
    assert trajectories(partial(gymbal.make, game, hold_departed=holds), "ab") == {
        "a": (list(range(leaves + 1)), [0] * leaves, "terminated"),
        "b": ([0, 1, 2, 3], [0, 0, 2], "truncated"),
    }


def test_an_episode_outlives_its_first_agents():
    game = partial(Script, {"a": (0, 2), "b": (2, 4)}, {2: {"a": 1}, 4: {"b": 2}})
    assert trajectories(partial(gymbal.make, game), "ab") == {
        "a": ([0, 1, 2], [0, 1], "terminated"),
        "b": ([2, 3, 4], [0, 2], "terminated"),
    }


def test_each_agent_has_its_own_spaces():
    own = {"a": (Box(-1, 1, (3,)), Discrete(2)), "b": (Box(-1, 1, (5,)), Discrete(4))}
    game = partial(Script, {"a": (0, 2), "b": (0, 2)}, spaces=own)
    sampler = runner(configure(partial(gymbal.make, game), agents="ab"))
    assert {agent: sampler.get_spaces()[agent] for agent in own} == own
    (episode,) = sampler.sample(num_episodes=1)
    assert [np.shape(episode.agent_episodes[agent].get_observations()) for agent in own] == [(3, 3), (3, 5)]


def test_a_turn_based_game_has_masks_and_the_loser_learns_of_its_loss():
    algorithm = with_masks(configure(nim, agents=["first", "second"])).build_algo()
    assert algorithm.train()["learners"].keys() >= {"first", "second"}
    episodes = algorithm.env_runner.sample(num_episodes=6)
    algorithm.stop()
    for episode in episodes:
        players = episode.agent_episodes.values()
        assert sorted(own.get_infos(-1)["raw_episode"]["r"] for own in players) == [-1, 1]
        assert sorted(own.get_return() for own in players) == [-1, 1]
        masks, piles = masks_and_piles(players)
        assert (masks == (np.arange(3) < piles)).all()


@pytest.mark.parametrize("mode", MODES)
def test_one_agents_mask_is_in_its_observation(mode):
    def factory(num_envs):
        return gymbal.Versus(nim(num_envs), lambda step: step.legal.argmax(axis=1))

    episodes = runner(with_masks(configure(factory, 2, mode))).sample(num_episodes=8)
    masks, piles = masks_and_piles(episodes)
    assert (masks == (np.arange(3) < piles)).all()
    assert not masks.all()


def test_an_undeclared_mask_is_refused_unless_it_is_asked_for():
    factory = partial(gymbal.make, Knockout)
    with pytest.raises(UsageError, match="masked=True"):
        runner(configure(factory, agents="012").environment(disable_env_checking=True)).sample(num_episodes=1)
    sampler = runner(with_masks(configure(factory, agents="012", masked=True)))
    episode = sampler.sample(num_episodes=1, random_actions=True)[0].agent_episodes["0"]
    assert episode.get_observations(0)["action_mask"].tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda _: gymbal.make(Counter, 3), r"factory\(2\) gave 3 worlds"),
        (lambda _: Counter(), "takes a gymbal Env"),
        (Relay, "no vector env of several agents"),
        (
            lambda n: gymbal.make(
                gymnasium.vector.VectorWrapper(gymnasium.vector.SyncVectorEnv([Counter] * n))
            ),
            "cannot pause",
        ),
    ],
)
def test_what_cannot_be_a_vector_env_is_refused(factory, message):
    with pytest.raises(UsageError, match=message):
        runner(configure(factory, 2, "vector_entry_point"))


def test_the_example_runs():
    from examples.rllib_flatland import compare, train

    for report in compare(train(seed=0, iterations=1, batch=32), seed=0, episodes=1):
        assert set(report.success_at_end.flat) <= {0, 1}
        assert report.returns.shape == (1, 3)
        assert (report.returns <= 0).all()  # Flatland's own rewards are penalties
