"""TorchRL's own rollouts and collector, on simulators with known answers."""

import gc
import importlib

import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal import transforms as T
from gymbal.testing import Counter, Nim
from tests.toys import NESTED, Echo, Says, counters, limited
from tests.trainers.test_rsl_rl import Pays, count_reads, on_device
from tests.transforms.test_libraries import devices, without_float64, without_synchronisation

pytestmark = [
    pytest.mark.needs("torchrl"),
    pytest.mark.filterwarnings("ignore:Nested TransformedEnvs"),
]


def rows(batch, *key):
    """A list for each row."""
    return batch[key].flatten(1).tolist()


def marked(env, key, *flags, **values):
    import torch
    from tensordict import TensorDict

    return TensorDict({key: torch.tensor(flags)[:, None], **values}, env.batch_size)


@pytest.mark.parametrize("place", [lambda env: env, on_device])
def test_the_collector_gets_true_lengths_last_observations_flags_and_raw_returns(place):
    from torchrl.collectors import Collector

    ends = [{"length": 2}, {"length": 3, "end": "truncated"}, {"length": 3, "end": "both"}]
    doubled = gymbal.Transformed(gymbal.make(Counter, env_kwargs=ends), T.Scale("reward", 2))
    (batch,) = Collector(gymbal.to_torchrl(place(doubled)), frames_per_batch=18, total_frames=18)
    assert rows(batch, "observation") == [[0, 1, 100, 101, 200, 201], *[[0, 1, 2, 100, 101, 102]] * 2]
    assert rows(batch, "next", "observation") == [[1, 2, 101, 102, 201, 202], *[[1, 2, 3, 101, 102, 103]] * 2]
    assert rows(batch, "next", "terminated") == [[0, 1] * 3, [0] * 6, [0, 0, 1] * 2]
    assert rows(batch, "next", "truncated") == [[0] * 6, [0, 0, 1] * 2, [0, 0, 1] * 2]
    assert rows(batch, "next", "reward") == [[2] * 6] * 3
    assert batch["next", "episode_reward"][batch["next", "done"]].tolist() == [2, 2, 2, 3, 3, 3, 3]


def test_its_value_target_bootstraps_only_a_time_out_from_the_last_observation():
    from torchrl.modules import ValueOperator
    from torchrl.objectives.value import TD0Estimator

    ends = [{"length": 1, "end": end} for end in ("truncated", "terminated", "both")]
    batch = gymbal.to_torchrl(gymbal.make(Counter, env_kwargs=ends)).rollout(2, break_when_any_done=False)
    TD0Estimator(gamma=0.9, value_network=ValueOperator(lambda x: 10 * x), deactivate_vmap=True)(batch)
    assert batch["value_target"][:, 0, 0].tolist() == [10, 1, 1]


SPACES = [
    NESTED,
    spaces.Discrete(3, start=5),
    spaces.Tuple([spaces.Box(0, 1, ()), spaces.Box(-1, 1, (2,), np.float64)]),
    spaces.MultiDiscrete([[2, 3], [4, 5]]),
    spaces.MultiDiscrete([3]),
    spaces.MultiBinary([2, 3]),
    spaces.Box(0, 255, (8, 6, 3), np.uint8),
    spaces.Box(0, 60000, (2,), np.uint16),
    spaces.Box(0, 1, (2,), bool),
    spaces.Box(-np.inf, np.inf, (2,)),
]


@pytest.mark.parametrize("space", SPACES, ids=range(len(SPACES)))
@pytest.mark.parametrize("worlds", [1, 3])
def test_every_kind_of_space_passes_the_check_and_comes_back_as_it_went(space, worlds):
    from torchrl.envs import check_env_specs

    env = gymbal.to_torchrl(gymbal.make(lambda: Echo(space), worlds))
    check_env_specs(env, seed=0)
    batch = env.rollout(4, break_when_any_done=False)
    seen = batch["next"].select(*space.keys()) if space is NESTED else batch["next", "observation"]
    assert (seen == batch["action"]).all()


def test_choices_count_from_0_and_the_simulator_gets_its_own_numbers():
    import torch

    simulator = Counter()
    simulator.action_space = spaces.Discrete(3, start=-1)
    env = gymbal.to_torchrl(gymbal.make(simulator))
    env.rollout(3, actions=torch.arange(3)[:, None])
    assert (env.action_spec.n, simulator.actions) == (3, [-1, 0, 1])


def test_random_actions_of_a_box_with_an_open_end_are_finite():
    simulator = Counter()
    simulator.action_space = spaces.Box(-np.inf, 1, (2,))
    assert gymbal.to_torchrl(gymbal.make(simulator)).rollout(3)["action"].isfinite().all()


def test_a_partial_reset_leaves_the_other_worlds_and_the_last_observation_alone():
    env = gymbal.to_torchrl(counters(2, 9))
    stepped, _ = env.step_and_maybe_reset(env.rand_action(env.reset()))
    stepped, after = env.step_and_maybe_reset(env.rand_action(env.step_mdp(stepped)))
    assert (rows(stepped, "next", "observation"), rows(after, "observation")) == ([[2], [2]], [[100], [2]])
    assert (rows(after, "episode_reward"), after["done"].any()) == ([[0], [2]], False)
    env.rand_step(after)
    assert rows(env.reset(marked(env, "_reset", False, True)), "observation") == [[101], [100]]


def test_transforms_on_top_may_end_episodes_and_sum_rewards():
    from torchrl.envs import Compose, InitTracker, RewardSum, StepCounter, TransformedEnv, check_env_specs

    def make():
        transforms = Compose(StepCounter(3), InitTracker(), RewardSum(["reward"], ["scaled"]))
        doubled = gymbal.Transformed(counters(2, 9), T.Scale("reward", 2))
        return TransformedEnv(gymbal.to_torchrl(doubled), transforms)

    check_env_specs(make())
    batch = make().rollout(4, break_when_any_done=False)
    assert rows(batch, "next", "observation") == [[1, 2, 101, 102], [1, 2, 3, 101]]
    assert rows(batch, "is_init") == [[1, 0, 1, 0], [1, 0, 0, 1]]
    assert rows(batch, "next", "episode_reward") == [[1, 2, 1, 2], [1, 2, 3, 1]]
    assert rows(batch, "next", "scaled") == [[2, 4, 2, 4], [2, 4, 6, 2]]


def test_a_finished_world_waits_until_all_are_done():
    batch = gymbal.to_torchrl(limited(counters(2, 4), can_pause=False)).rollout(9, break_when_all_done=True)
    assert rows(batch, "next", "observation") == [[1, 2, 2, 2], [1, 2, 3, 4]]
    assert rows(batch, "next", "done") == [[0, 1, 1, 1], [0, 0, 0, 1]]


def test_a_partial_step_moves_only_its_worlds():
    env = gymbal.to_torchrl(counters(3, 3))
    after = env.rand_step(env.reset().update(marked(env, "_step", False, True)))["next"]
    assert rows(after, "observation") == rows(after, "reward") == [[0], [1]]


def test_a_seed_is_used_once_at_each_worlds_next_reset():
    import torch

    bare, env = gymbal.make("CartPole-v1", 2), gymbal.to_torchrl(gymbal.make("CartPole-v1", 2))
    first, second = bare.reset(seed=5).observation.tolist(), bare.reset().observation.tolist()
    env.set_seed(5)
    assert [rows(env.reset(), "observation") for _ in range(2)] == [first, second]
    env.set_seed(5)
    assert rows(env.reset(marked(env, "_reset", False, True)), "observation") == [second[0], first[1]]
    assert rows(env.reset(), "observation") == [first[0], second[1]]
    assert rows(env.reset(seed=5), "observation") == first

    runs = []
    for _ in range(2):
        env.set_seed(1), torch.manual_seed(1)
        runs.append(env.rollout(30, break_when_any_done=False))
    assert (runs[0] == runs[1]).all()


@pytest.mark.parametrize("place", [lambda env: env, on_device])
def test_a_first_steps_reward_joins_the_first_action(place):
    after = gymbal.to_torchrl(place(Pays(counters(2, 3)))).rollout(4, break_when_any_done=False)["next"]
    assert rows(after, "reward") == [[11, 1, 11, 1], [11, 1, 1, 11]]
    assert after["episode_reward"][after["done"]].tolist() == [12, 12, 13]


def test_what_cannot_be_exact_is_refused_with_the_way_out():
    def begun(**facts):
        env = gymbal.to_torchrl(limited(counters(3, 3), **facts))
        env.reset(), env.set_seed(0)
        return env

    rigid = begun(can_pause=False, can_reseed=False)
    clash = spaces.Dict(reward=spaces.Discrete(2))
    for message, wrong in {
        "Versus": lambda: gymbal.to_torchrl(gymbal.make(Nim())),
        "AutoReset is outermost": lambda: gymbal.to_torchrl(gymbal.AutoReset(counters(1))),
        "no device 'abacus'": lambda: gymbal.to_torchrl(counters(1), device="abacus"),
        "observation.reward another name": lambda: gymbal.to_torchrl(gymbal.make(Says(clash))),
        "world 1 cannot be left out": lambda: rigid.rand_step(marked(rigid, "_step", True, False)),
        "reset all of them": lambda: rigid.reset(marked(rigid, "_reset", True, False)),
        "world 0 cannot restart": lambda: begun(can_reset=False).reset(marked(rigid, "_reset", True, False)),
        "must be a bool mask": lambda: rigid.reset(marked(rigid, "_reset", 1, 0)),
        "has no action": lambda: rigid.step(rigid.reset()),
        "seed must be an integer": lambda: rigid.set_seed(-1),
    }.items():
        with pytest.raises(gymbal.UsageError, match=message):
            wrong()


def test_each_row_has_a_picture_which_torchrls_transform_records():
    from torchrl.record import PixelRenderTransform

    env = gymbal.to_torchrl(counters(1, 9)).append_transform(PixelRenderTransform())
    pixels = env.rollout(2, break_when_any_done=False)["next", "pixels"]
    assert pixels.shape == (2, 2, 32, 48, 3)
    assert pixels.flatten(2).amax(-1).tolist() == [[10, 10], [10, 20]]


def test_a_device_without_float64_gets_float32():
    import torch

    space = spaces.Box(-np.inf, np.inf, (2,), np.float64)  # TorchRL cannot bound the meta device's tensors
    with without_float64("meta"):
        env = gymbal.to_torchrl(gymbal.make(lambda: Echo(space), 2), device="meta")
        env._reset(None)
        after = env._step(marked(env, "action", 0.0, 0.0).apply(lambda x: x.expand(2, 2)))
    assert {(x.device.type, x.dtype) for x in after.values()} == {
        ("meta", torch.float32),
        ("meta", torch.bool),
    }
    assert env.action_spec.dtype == env.observation_spec["observation"].dtype == torch.float32


def test_only_close_closes_the_env():
    inner = counters(3)
    gymbal.to_torchrl(inner).reset()
    gc.collect()
    inner.reset()
    gymbal.to_torchrl(inner).close()
    with pytest.raises(gymbal.UsageError, match="closed"):
        inner.reset()


@pytest.mark.needs("mani-skill")
def test_on_a_device_a_step_never_waits_and_a_reset_reads_its_mask_once(monkeypatch):
    import torch
    from torchrl.envs import check_env_specs

    from tests.sources.robots import sliders

    for device in devices():
        env = gymbal.to_torchrl(gymbal.make(sliders(2, device)))
        check_env_specs(env, seed=0, break_when_any_done="both")
        now = env.reset().set("action", torch.tensor([[0.0], [1]], device=device))
        with monkeypatch.context() as patch:
            reads = count_reads(patch)
            with without_synchronisation():
                after = [env.step(now)["next"] for _ in range(2)][-1]
                assert not reads
                start = env._reset(
                    after.select().set("_reset", after["done"])
                )  # `reset` adds TorchRL's waits
            assert len(reads) == 1
        assert after["terminated"].tolist() == [[False], [True]]
        assert (after["rgb"][:, 0, 0, 0].tolist(), start["rgb"][:, 0, 0, 0].tolist()) == ([20, 20], [20, 0])
        assert {x.device.type for x in after.values()} == {device}


def test_the_example_runs():
    assert importlib.import_module("examples.torchrl_ppo").main(updates=2) > 40
