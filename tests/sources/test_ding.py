"""DI-engine's own envs, beside the raw ones."""

import builtins
import json
import random
import subprocess
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest

import gymbal
from gymbal.testing import conformance
from tests.snapshots import Case, require_exact_here

pytestmark = [pytest.mark.needs("di-engine"), pytest.mark.filterwarnings("ignore")]


def dice(cfg=None):
    """It has spaces only after a reset, a `seed` of one argument, and draws from the global generators."""
    import gym
    from ding.envs import BaseEnv, BaseEnvTimestep

    class Dice(BaseEnv):
        def __init__(self):
            self.sides = cfg.sides if cfg is not None else 6

        def reset(self):
            self.observation_space, self.action_space = gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(2)
            return self.step(None).obs

        def step(self, action):
            seen = np.array([np.random.rand(), random.random()])  # noqa: NPY002
            return BaseEnvTimestep(seen, np.ones(1, np.float32), seen[0] < 1 / self.sides, {})

        def seed(self, seed):
            np.random.seed(seed)  # noqa: NPY002

        def close(self):
            self.is_closed = True

        def __repr__(self):
            return "Dice"

    return Dice()


@pytest.mark.parametrize("source", ["ding:cartpole", "ding:pendulum", dice])
def test_it_conforms_and_leaves_the_global_generators_alone(source):
    gymbal.make(source).close()  # the imports are not under test
    before = np.random.get_state(), random.getstate()  # noqa: NPY002
    conformance(lambda: gymbal.make(source, 2), steps=40)
    np.testing.assert_equal((np.random.get_state(), random.getstate()), before)  # noqa: NPY002


@pytest.mark.parametrize(
    ("name", "cfg", "limit"),
    [
        ("cartpole", {}, None),
        ("mountain_car", {}, 200),
        ("acrobot", {}, 500),
        ("pendulum", {"act_scale": False}, 200),
        ("pendulum", {"act_scale": True, "continuous": False}, 200),
    ],
)
def test_it_plays_as_the_raw_env_does(name, cfg, limit):
    from ding.utils import ENV_REGISTRY
    from easydict import EasyDict

    with gymbal.make(f"ding:{name}", env_kwargs=cfg) as env:
        raw, policy, length = ENV_REGISTRY[name](EasyDict(cfg)), gymbal.random_policy(env.spec, 0), 0
        raw.seed(3, dynamic_seed=False)
        step = env.reset(seed=3)
        np.testing.assert_equal(step.observation[0], raw.reset())
        while not step.world_done[0]:
            step, length = env.step(actions := policy(step)), length + 1
            theirs = raw.step(actions.reshape(1))
            np.testing.assert_equal((step.observation[0], step.reward, step.world_done[0]), theirs[:3])
        assert step.info["eval_episode_return"][0] == theirs.info["eval_episode_return"]
        assert (step.terminated[0], step.truncated[0]) == (not limit, bool(limit))
        assert not limit or length == limit == env.spec.max_episode_steps
        np.testing.assert_equal(env.render(), raw._env.render(mode="rgb_array"))
    assert not hasattr(builtins, "EasyDict")


def test_unseeded_resets_are_fresh_and_follow_from_the_seed():
    with gymbal.make("ding:cartpole") as env:
        runs = [[env.reset(seed=s).observation.tobytes() for s in [1] + [None] * 150] for _ in range(2)]
    assert runs[0] == runs[1]
    assert len(set(runs[0])) == 151


@pytest.mark.parametrize("is_gymnasium", [False, True])
def test_a_time_limit_survives_dings_wrapper(is_gymnasium):
    from ding.envs import DingEnvWrapper

    inner = gymnasium.make("MountainCar-v0") if is_gymnasium else None
    with gymbal.make(DingEnvWrapper(inner, {"env_id": "MountainCar-v0"})) as env:
        env.reset(seed=0)
        *_, step = (env.step([1]) for _ in range(200))
    assert (step.terminated[0], step.truncated[0]) == (False, True)


def test_workers_give_the_same_steps_and_reach_the_simulator():
    source = "ding:dizoo.classic_control.mountain_car.envs:mountain_car"
    with gymbal.make(source, 2, workers=1) as env, gymbal.make(source, 2) as twin:
        seen = []
        for each in (env, twin):
            each.set_attr("force", 0.0)
            each.set_attr("gravity", 0.0)
            seen.append(
                [each.reset(seed=0).observation, each.step([0, 2]).observation, each.reset().observation]
            )
            assert each.get_attr("force") == [0.0, 0.0]
            assert each.call("__repr__") == ["DI-engine Mountain Car Env"] * 2
    np.testing.assert_equal(seen[0], seen[1])
    np.testing.assert_equal(seen[0][0], seen[0][1])  # without forces, the car stands still


def test_a_registered_name_gets_env_kwargs_as_its_cfg(request):
    from ding.utils import ENV_REGISTRY

    ENV_REGISTRY.register("dice", dice)
    request.addfinalizer(lambda: ENV_REGISTRY.pop("dice"))
    with gymbal.make("ding:dice", env_kwargs={"sides": 4}) as env:
        assert env.get_attr("sides") == [4]
    with pytest.raises(gymbal.UsageError, match="needs 'sides' in its cfg"):
        gymbal.make("ding:dice")


def test_closing_closes_the_simulator():
    gymbal.make(raw := dice()).close()
    assert raw.is_closed


@pytest.mark.parametrize(
    ("source", "message"),
    [("ding:cartpol", "close matches: ding:cartpole"), ("ding:no_such_module:car", "cannot import")],
)
def test_a_mistake_is_refused_with_the_way_out(source, message):
    with pytest.raises(gymbal.UsageError, match=message):
        gymbal.make(source)


def test_the_command_prints_only_its_own_output():
    command = [sys.executable, "-m", "gymbal", "run", "ding:mountain_car", "--episodes", "1", "--json"]
    assert json.loads(subprocess.check_output(command))["length_mean"] == 200


def test_a_snapshot_holds_each_worlds_global_generators():
    require_exact_here(
        {
            "dice": Case(partial(gymbal.make, dice, 2), calls=40),
            "cartpole": Case(partial(gymbal.make, "ding:cartpole", 2), renders=True),
            "pendulum": Case(partial(gymbal.make, "ding:pendulum", 1), calls=40, limit=0),
        }
    )
    with gymbal.make(dice, 2) as env:
        env.reset(seed=0)
        saved, futures = env.snapshot(), []
        for seed in (None, 1):
            env.restore(saved, worlds=[0, 0], seed=seed)
            futures.append(env.step([0, 0]).observation)
    assert (futures[0][0] == futures[0][1]).all()
    assert (futures[1][0] != futures[1][1]).all()
