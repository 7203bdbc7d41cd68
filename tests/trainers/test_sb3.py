"""What Stable-Baselines3 and sb3-contrib receive from `to_sb3`."""

import importlib
import warnings
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal import transforms as T
from gymbal.testing import Counter
from tests.toys import Relay, Says, counters

pytestmark = pytest.mark.needs("stable-baselines3", "sb3-contrib")

SMALL = {"n_epochs": 1, "seed": 0, "device": "cpu", "policy_kwargs": {"net_arch": [8]}}


@pytest.fixture
def sb3():
    import torch

    torch.set_num_threads(1)
    return importlib.import_module("stable_baselines3")


def ppo(learner, env, steps=6, policy="MlpPolicy", **settings):
    """Trained on one rollout."""
    size = steps * env.num_envs
    return learner(policy, env, n_steps=steps, batch_size=size, **SMALL | settings).learn(size)


def by_row(buffer, name):
    """A rollout's numbers as `[rows, time]`. Training flattens some of them, row by row."""
    column = getattr(buffer, name)
    is_flattened = len(column) != buffer.buffer_size or buffer.n_envs == 1
    return column.reshape(buffer.n_envs, -1) if is_flattened else column.T


def weights(model):
    return model.policy.parameters_to_vector().tobytes()


def pendulum_return(seed, policy):
    """The return of one episode in Gymnasium's own Pendulum."""
    env, total = gymnasium.make("Pendulum-v1"), 0
    observation, _ = env.reset(seed=seed)
    for _ in range(200):
        observation, reward, *_ = env.step(np.float32(policy(observation)))
        total += reward
    return total


class Told(Counter):
    """Its reset's info has what it was told."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"seed": seed, **(options or {})}


@pytest.mark.parametrize(
    ("source", "workers"), [("CartPole-v1", 2), ("compiled:CartPole-v1", 0), ("Pendulum-v1", 0)]
)
def test_seeded_ppo_ends_with_the_same_weights_as_on_make_vec_env(sb3, source, workers):
    settings = {"max_episode_steps": 17}
    theirs = sb3.common.env_util.make_vec_env(source.removeprefix("compiled:"), 4, env_kwargs=settings)
    with gymbal.make(source, 4, env_kwargs=settings, workers=workers) as env:
        ours, theirs = (ppo(sb3.PPO, each, 32, seed=7).learn(256) for each in (gymbal.to_sb3(env), theirs))
    assert weights(ours) == weights(theirs)
    for name in "rl":
        expected = [episode[name] for episode in theirs.ep_info_buffer]
        assert [episode[name] for episode in ours.ep_info_buffer] == pytest.approx(expected)


def test_vec_normalize_frame_stack_and_eval_callback_train_as_on_make_vec_env(sb3):
    from stable_baselines3.common.callbacks import EvalCallback
    from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

    def train(make):
        env, other = (VecNormalize(VecFrameStack(make(), 3)) for _ in range(2))
        other.seed(50)
        callback = EvalCallback(other, n_eval_episodes=3, eval_freq=20, verbose=0)
        model = ppo(sb3.PPO, env, 24).learn(96, callback)
        env.save("normaliser.pkl")
        model.save("model.zip")
        return weights(model), callback.last_mean_reward, env.obs_rms.mean.tolist()

    theirs = train(lambda: sb3.common.env_util.make_vec_env("CartPole-v1", 2))
    with warnings.catch_warnings(action="error"):
        assert train(lambda: gymbal.to_sb3(gymbal.make("CartPole-v1", 2))) == theirs


@pytest.mark.parametrize("end", ["terminated", "truncated", "both"])
def test_a_replay_buffer_has_the_true_last_observation_and_flag(sb3, end):
    env = gymbal.to_sb3(gymbal.make(Counter, env_kwargs=[{"length": 2, "end": end}, {"end": end}]))
    buffer = sb3.DQN("MlpPolicy", env, buffer_size=12, train_freq=6, device="cpu").learn(12).replay_buffer
    assert buffer.observations[..., 0].T.tolist() == [[0, 1, 100, 101, 200, 201], [0, 1, 2, 100, 101, 102]]
    assert (buffer.next_observations == buffer.observations + 1).all()
    assert buffer.dones.T.tolist() == [[0, 1] * 3, [0, 0, 1] * 2]
    assert (buffer.timeouts == buffer.dones * (end == "truncated")).all()


@pytest.mark.parametrize("end", ["terminated", "truncated", "both"])
def test_ppo_bootstraps_only_a_time_out_and_from_its_last_observation(sb3, end):
    import torch

    model = ppo(sb3.PPO, gymbal.to_sb3(gymbal.make(Counter(3, end))), 4, gamma=0.9, learning_rate=0.0)
    future = model.policy.predict_values(torch.tensor([[3.0]])).item() * (end == "truncated")
    assert by_row(model.rollout_buffer, "observations").tolist() == [[0, 1, 2, 100]]
    assert model.rollout_buffer.rewards.ravel() == pytest.approx([1, 1, 1 + 0.9 * future, 1])
    assert [episode["r"] for episode in model.ep_info_buffer] == [3]


def test_episodes_are_raw_under_a_reward_transform_and_evaluate_policy_does_not_warn(sb3):
    env = gymbal.to_sb3(gymbal.Transformed(counters(2, 3), [T.Scale("reward", 10)]))
    model = ppo(sb3.PPO, env)
    assert (model.rollout_buffer.rewards == 10).all()
    assert [(each["r"], each["l"]) for each in model.ep_info_buffer] == [(n, n) for n in (2, 3, 2, 2, 3)]
    with warnings.catch_warnings(action="error"):
        report = sb3.common.evaluation.evaluate_policy(model, env, 2, return_episode_rewards=True)
    assert report == ([2, 3], [2, 3])


def test_steps_equal_those_of_dummy_vec_env_and_stay_so_when_kept(sb3):
    def play(env):
        env.seed(3)
        steps = [env.reset(), *(env.step(np.array([0, 1])) for _ in range(7))]
        for _, _, _, infos in steps[1:]:
            assert all(info["episode"].pop("t") >= 0 for info in infos if "episode" in info)
        return steps

    class Talker(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"deed": {"action": action}} if action else {}

    ours = play(gymbal.to_sb3(gymbal.make(lambda: Talker(3, "truncated"), 2)))
    theirs = play(sb3.common.env_util.make_vec_env(lambda: Talker(3, "truncated"), 2))
    np.testing.assert_equal(ours, theirs)
    assert [part.dtype for part in ours[3][1:3]] == [np.float32, bool]


def test_seeds_and_options_reach_one_reset_and_reset_infos_follow_restarts():
    env = gymbal.to_sb3(gymbal.make(Told, env_kwargs=[{"length": length} for length in (1, 5, 5)]))
    assert env.seed(5) == [5, 6, 7]
    env.set_options([{"level": 1}, {}, {"level": 2}])
    assert env.reset().tolist() == [[0]] * 3
    assert env.reset_infos == [{"seed": 5, "level": 1}, {"seed": 6}, {"seed": 7, "level": 2}]
    env.step(np.zeros(3, int))
    assert env.reset_infos == [{"seed": None}, {"seed": 6}, {"seed": 7, "level": 2}]
    assert env.reset().tolist() == [[200], [100], [100]]
    assert env.reset_infos == [{"seed": None}] * 3
    assert all(max(env.seed()) < 2**31 for _ in range(30))


def test_options_that_cannot_be_given_exactly_are_refused():
    stuck = Relay(2)
    stuck.spec = replace(stuck.spec, can_reset=False)
    for options, problem in [
        ([{"a": 1}], "one dict, or 4"),
        ([{"a": 1}, {}, {}, {}], "reset together"),
        ([{"a": 1}, {"a": 1}, {}, {}], "one by one"),
    ]:
        env = gymbal.to_sb3(stuck, dead="pad")
        env.set_options(options)
        with pytest.raises(gymbal.UsageError, match=problem):
            env.reset()


def test_a_vector_env_with_one_generator_gets_the_learners_seed():
    from tests.sources.test_vector import SAME, NativeVectorEnv

    env = gymbal.to_sb3(gymbal.make(simulator := NativeVectorEnv(SAME)))
    env.seed(4)
    env.reset()
    assert simulator.np_random_seed == 4


def test_images_in_a_dict_reach_the_buffer_channel_first(sb3):
    space = spaces.Dict(image=spaces.Box(0, 255, (36, 40, 3), np.uint8), dial=spaces.Discrete(3))
    env = gymbal.make(lambda: Says(space, terminated=False, truncated=True), 2)
    model = ppo(sb3.PPO, gymbal.to_sb3(env), 2, "MultiInputPolicy")
    image = env.reset().observation["image"][0]
    assert (model.rollout_buffer.observations["image"] == image.transpose(2, 0, 1)).all()
    assert (model.rollout_buffer.rewards != 1).all()  # it has valued the last observations too


def test_each_row_has_a_picture_which_render_tiles():
    env = gymbal.to_sb3(counters(1, 5))
    env.reset()
    env.step(np.zeros(2, int))
    assert [image.max() for image in env.get_images()] == [0, 10]
    assert env.render().shape == (64, 48, 3)
    assert env.metadata["render_fps"] == 10
    compiled = gymbal.to_sb3(gymbal.make("compiled:CartPole-v1"))
    compiled.reset()
    assert (compiled.render("rgb_array") == compiled.get_images()[0]).all()


def test_calls_out_of_order_and_other_things_than_an_env_are_refused():
    with pytest.raises(gymbal.UsageError, match="takes a gymbal Env"):
        gymbal.to_sb3(Counter())
    env = gymbal.to_sb3(counters(3))
    with pytest.raises(gymbal.UsageError, match="step_async"):
        env.step_wait()
    with pytest.raises(gymbal.UsageError, match="before reset"):
        env.step(np.zeros(1, int))
    env.close()
    with pytest.raises(gymbal.UsageError, match="closed"):
        env.reset()


def test_the_pipeline_example_scores_its_saved_policy_through_its_saved_pipeline(sb3, monkeypatch):
    example = importlib.import_module("examples.sb3_pipeline")
    monkeypatch.setattr(example, "WORLDS", 2)
    score = example.main(steps=1, episodes=1)
    model = sb3.PPO.load(example.FOLDER / "model.zip", device="cpu")
    stats = gymbal.Pipeline.load(example.FOLDER / "pipeline.safetensors").transforms[0].stats["observation"]

    def policy(observation):
        normalized = (observation - stats["mean"]) / stats["std"]
        return 2 * model.predict(normalized, deterministic=True)[0]

    assert stats["count"] == 2 * (200 + 2)  # each world's steps, and two starts
    assert score == pytest.approx(pendulum_return(1000, policy), rel=1e-4)


@pytest.mark.usefixtures("sb3")
@pytest.mark.parametrize(
    ("name", "sizes", "low", "high"),
    [
        ("sb3_self_play", {"generations": 1, "games": 32}, 0.2, 1),
        ("sb3_spread", {"steps": 1, "episodes": 2}, -100, 0),
    ],
)
def test_an_example_runs_at_a_tiny_size(name, sizes, low, high, monkeypatch):
    example = importlib.import_module(f"examples.{name}")
    monkeypatch.setattr(example, "WORLDS", 12 if name == "sb3_spread" else 16)
    assert low <= example.main(**sizes) <= high
