"""The adapters' snapshots. The run that was never stopped is the oracle."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal import transforms as T
from gymbal.testing import Counter, Nim, Respawn
from tests.toys import counters
from tests.trainers.simulators import Awkward
from tests.trainers.test_rsl_rl import BOX, continuous_counters, on_device

SB3 = pytest.mark.needs("stable-baselines3")
TORCHRL, RSL_RL = pytest.mark.needs("torchrl"), pytest.mark.needs("rsl-rl-lib")


def pendulums(num_envs=3):
    """Random starts, short episodes, and moments that are learned."""
    env = gymbal.TimeLimit(gymbal.make("Pendulum-v1", num_envs), 4)
    return gymbal.Transformed(env, [T.RunningNormalize("observation"), T.NormalizeReward(0.9)], learn=True)


def nim(num_envs=3):
    return gymbal.Versus(gymbal.make(Nim(num_envs)), lambda step: np.zeros(len(step.acting), int))


def padded():
    """One agent leaves, and the other is owed the reward for joining late."""
    return Respawn(("xx..", "..xx"), 2)


def awkward(num_envs=2):
    return gymbal.make(Awkward, num_envs)


def plain(value):
    """A result in containers that `assert_equal` knows, without SB3's time of day."""
    if hasattr(value, "items"):
        return {key: plain(part) for key, part in value.items() if key != "t"}
    if isinstance(value, tuple | list) or getattr(value, "dtype", None) == np.dtype(object):
        return list(map(plain, value))
    return value.cpu().numpy() if hasattr(value, "cpu") else value


class Gymnasium:
    """A driver of one kind of adapter. `move` gives the results of a step, which depend only on the state."""

    def __init__(self, env, mode="next_step", single=False):
        self.env, self.mode = gymbal.to_gymnasium(env, mode, single=single, dead="pad"), mode

    def begin(self):
        self.env.action_space.seed(0)
        self.env.reset(seed=0)

    def resume(self, saved):
        self.env.restore(saved)

    def move(self):
        env, is_single = self.env, not hasattr(self.env, "num_envs")
        try:
            actions = env.action_space.sample()
            return env.step(
                actions if is_single or not env.is_masked else 0 * actions
            ), env.np_random.random()
        except gymbal.UsageError:  # a world waits for its reset
            assert self.mode == "disabled"
            return env.reset(options=None if is_single else {"reset_mask": env.is_over.repeat(env._agents)})


class Sb3:
    def __init__(self, env):
        self.env = gymbal.to_sb3(env, dead="pad")

    def begin(self):
        self.env.seed(0)
        self.env.reset()

    def resume(self, saved):
        self.env.restore(saved)

    def move(self):
        env, space = self.env, self.env.action_space
        before = env.action_masks() if isinstance(space, spaces.Discrete) else None, list(env.reset_infos)
        return before, env.step(np.zeros((env.num_envs, *space.shape), space.dtype))


class TorchRL:
    def __init__(self, env):
        self.env = gymbal.to_torchrl(env, dead="pad")

    def begin(self):
        self.env.set_seed(0)
        self.now = self.env.reset()

    def resume(self, saved):
        self.now = self.env.restore(saved)

    def move(self):
        import torch

        torch.manual_seed(0)
        before = self.env.maybe_reset(self.now).exclude("reward", "action")
        after = self.env.step(self.env.rand_action(before))
        self.now = self.env.step_mdp(after)
        return after.clone()


class RslRl:
    def __init__(self, env):
        self.env = gymbal.to_rsl_rl(env)

    def begin(self):
        import torch

        self.env.reset(seed=0)
        self.env.episode_length_buf = torch.arange(self.env.num_envs)

    def resume(self, saved):
        self.env.restore(saved)

    def move(self):
        env = self.env
        return env.episode_length_buf, env.step(env.get_observations()["policy"][:, :1])


def case(driver, simulator, *marks, **options):
    name = "-".join([driver.__name__, getattr(simulator, "__name__", ""), *map(str, options.values())])
    return pytest.param(partial(driver, **options), simulator, marks=marks, id=name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("driver", "simulator"),
    [
        *(
            case(Gymnasium, simulator, mode=mode)
            for simulator in (pendulums, nim, padded)
            for mode in ("next_step", "same_step", "disabled")
        ),
        *(case(Gymnasium, partial(each, 1), mode="disabled", single=True) for each in (pendulums, nim)),
        *(case(Sb3, simulator, SB3) for simulator in (pendulums, nim, padded, awkward)),
        *(case(TorchRL, simulator, TORCHRL) for simulator in (pendulums, nim, padded)),
        case(TorchRL, lambda: on_device(pendulums()), TORCHRL),
        case(RslRl, pendulums, RSL_RL),
        case(RslRl, lambda: on_device(pendulums()), RSL_RL),
    ],
)
def test_a_new_adapter_goes_on_from_a_snapshot_at_any_step(driver, simulator):
    original, results = driver(simulator()), []
    original.begin()
    for point in range(12):
        if point < 6:
            original.env.snapshot().save(f"{point}.safetensors")
        results.append(plain(original.move()))
    for point in range(6):
        new = driver(simulator())
        new.resume(gymbal.Snapshot.load(f"{point}.safetensors"))
        np.testing.assert_equal([plain(new.move()) for _ in results[point:]], results[point:])


def test_a_branch_takes_its_return_so_far_and_its_wait_for_a_reset_along():
    def make(*lengths):
        return gymbal.to_gymnasium(gymbal.Transformed(counters(*lengths), T.Scale("reward", 2)))

    two, three = make(2, 3), make(9, 9, 9)
    two.reset(seed=0)
    three.reset(seed=0)
    for _ in range(2):
        two.step([0, 0])
    observations, _ = three.restore(two.snapshot(), worlds=[1, None, 0])
    assert observations[:, 0].tolist() == [2, 0, 2]
    observations, _, terminated, _, info = three.step([0, 0, 0])
    assert (observations[:, 0].tolist(), terminated.tolist()) == ([3, 1, 100], [True, False, False])
    assert info["raw_episode"]["r"].tolist() == [3, 0, 0]


def test_a_single_env_branches_into_a_vector_env():
    one, many = gymbal.to_gymnasium(counters(3), single=True), gymbal.to_gymnasium(counters(3, 3))
    one.reset()
    one.step(0)
    assert many.restore(one.snapshot(), worlds=[0, 0])[0].tolist() == [[1], [1]]


def test_what_an_adapter_refuses_to_restore_leaves_it_as_it_was():
    env, other = counters(9), gymbal.to_gymnasium(counters(9), "same_step")
    envs = gymbal.to_gymnasium(env)
    other.reset()
    envs.reset()
    for saved, arguments, message in [
        (other.snapshot(), {}, r"of to_gymnasium\[same_step\]"),
        ("envs.safetensors", {}, "Snapshot.load"),
        (envs.snapshot(), {"worlds": [1]}, "no saved world 1"),
    ]:
        with pytest.raises(gymbal.UsageError, match=message):
            envs.restore(saved, **arguments)
    saved = envs.snapshot()
    assert envs.step([0])[0] == 1
    env.step([0])
    with pytest.raises(gymbal.UsageError, match="from outside"):
        envs.snapshot()
    assert envs.restore(saved)[0] == 0
    assert envs.step([0])[0] == 1


def stepped_sb3():
    envs = gymbal.to_sb3(counters(5, 5))
    envs.reset()
    envs.step(np.zeros(2, int))
    return envs


@SB3
def test_sb3s_first_reset_takes_up_the_restored_episodes_and_the_next_one_starts_others():
    saved, envs = stepped_sb3().snapshot(), gymbal.to_sb3(counters(5, 5))
    envs.restore(saved)[...] = -1
    assert [envs.reset()[0, 0] for _ in range(2)] == [1, 100]
    envs.restore(saved)
    envs.step(np.zeros(2, int))
    assert envs.reset()[0, 0] == 100
    envs.restore(saved)
    envs.set_options({"level": 2})
    assert envs.reset()[0, 0] == 100


@SB3
def test_sb3_gets_back_the_seeds_that_waited_and_new_episodes_without_the_old_returns():
    original, envs = stepped_sb3(), gymbal.to_sb3(counters(5, 5))
    original.seed(3)
    assert envs.restore(original.snapshot(episodes=False)).tolist() == [[100], [100]]
    *_, infos = [envs.step(np.zeros(2, int)) for _ in range(5)][-1]
    assert infos[0]["episode"]["r"] == 5
    assert envs.reset().tolist() == [[0], [0]]  # a seed starts a Counter again


@SB3
def test_a_snapshot_through_a_wrapper_of_sb3s_is_refused():
    from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

    envs = VecMonitor(VecNormalize(stepped_sb3()))
    saved = envs.unwrapped.snapshot()
    for call in (envs.snapshot, partial(envs.restore, saved)):
        with pytest.raises(gymbal.SnapshotError, match="VecEnvWrapper"):
            call()
    assert envs.action_masks().all()
    assert not hasattr(envs, "nothing")


@SB3
@pytest.mark.parametrize("force_reset", [True, False])
def test_sb3s_ppo_resumes_to_the_weights_of_a_run_that_was_never_stopped(force_reset):
    from stable_baselines3 import PPO

    def train(model):
        model.set_random_seed(model.num_timesteps)
        return model.learn(30, reset_num_timesteps=False).policy.parameters_to_vector().tolist()

    model = PPO("MlpPolicy", gymbal.to_sb3(pendulums()), n_steps=5, batch_size=15, n_epochs=1, seed=0)
    train(model)
    model.save("model.zip")
    model.get_env().snapshot().save("envs.safetensors")
    envs = gymbal.to_sb3(pendulums())
    envs.restore(gymbal.Snapshot.load("envs.safetensors"))
    resumed = PPO.load("model.zip", envs, force_reset=force_reset)
    assert train(resumed) == train(model)
    assert [each["r"] for each in resumed.ep_info_buffer] == [each["r"] for each in model.ep_info_buffer]


@TORCHRL
def test_torchrls_rollout_and_collectors_go_on_from_the_restored_episodes():
    from torchrl.collectors import Collector
    from torchrl.envs import ObservationNorm, TransformedEnv

    original = gymbal.to_torchrl(counters(2, 9))
    original.rollout(2)
    saved, env = original.snapshot(), gymbal.to_torchrl(counters(2, 9))
    assert env.restore(saved)["done"].flatten().tolist() == [True, False]
    assert env.rollout(1)["observation"].flatten().tolist() == [100, 2]
    env = TransformedEnv(env, ObservationNorm(0.0, 2.0, in_keys=["observation"]))
    env.restore(saved)
    collector = Collector(env, env.rand_action, frames_per_batch=2, total_frames=-1)
    first = collector.next()
    assert first["observation"].flatten().tolist() == [200, 4]
    assert first["next", "episode_reward"].flatten().tolist() == [1, 3]
    env.restore(saved)
    with pytest.raises(gymbal.UsageError, match="call its reset"):
        collector.rollout()
    collector.reset()
    assert collector.rollout()["observation"].flatten().tolist() == [200, 4]


@TORCHRL
def test_torchrls_waiting_seeds_come_back_unless_the_restore_has_a_seed():
    env = gymbal.to_torchrl(gymbal.make(Counter, 2))
    env.reset()
    env.set_seed(1)
    saved = env.snapshot()
    env.reset()
    env.restore(saved, seed=[None, 5])
    after = env.rollout(4, break_when_any_done=False)
    assert after["observation"][:, -1, 0].tolist() == [0, 100]


@RSL_RL
def test_rsl_rl_refuses_to_cut_restored_episodes_short_and_branches_its_clocks():
    import torch

    env = gymbal.to_rsl_rl(gymbal.TimeLimit(continuous_counters({"length": 9}, {"length": 9}), 5))
    env.episode_length_buf = torch.tensor([0, 3])
    env.step(torch.zeros(2, *BOX.shape))
    env.restore(env.snapshot(), worlds=[1, 0])
    assert env.episode_length_buf.tolist() == [4, 1]
    with pytest.raises(gymbal.UsageError, match=r"just been restored.*init_at_random_ep_len=False"):
        env.episode_length_buf = torch.tensor([4, 4])
    assert env.step(torch.zeros(2, 1))[3]["time_outs"].tolist() == [True, False]
    env.restore(env.snapshot(episodes=False))
    assert env.episode_length_buf.tolist() == [0, 0]
