"""What a simulator gives is read rightly: shared arrays, unequal bounds, masks and odd metadata."""

from functools import partial
from typing import ClassVar

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

import gymbal
from gymbal.testing import Counter, conformance
from tests.toys import Says

pytestmark = pytest.mark.both


class Sharing(gymnasium.Env):
    """All copies write their action into the same observation, reward, info and mask. Action 2 ends."""

    action_space = Discrete(3)
    reward, info = np.zeros(1), {"mask": np.ones(3, np.int8), "deep": {"list": [0]}}
    arrays: ClassVar = {"float32": np.zeros(1, np.float32), "float64": np.zeros(1), "list": [0.0]}

    def __init__(self, form="float32", nested=False):
        self.array, self.nested = self.arrays[form], nested
        self.observation_space = Dict(x=Box(-9, 9, (1,))) if nested else Box(-9, 9, (1,))

    def reset(self, *, seed=None, options=None):
        self.array[0], self.info["mask"][:] = -(seed or 1), 1
        return {"x": self.array} if self.nested else self.array, self.info

    def step(self, action):
        self.array[0] = self.reward[0] = self.info["deep"]["list"][0] = self.info["action"] = int(action)
        self.info["mask"][:] = np.arange(3) != action
        return {"x": self.array} if self.nested else self.array, self.reward, action == 2, False, self.info


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("form", ["float32", "float64", "list"])
def test_worlds_that_share_their_arrays_and_info_each_show_their_own_values(form, nested):
    def numbers(observation):
        return (observation["x"] if nested else observation).ravel().tolist()

    with gymbal.AutoReset(gymbal.make(partial(Sharing, form, nested), 3, legal_key="mask")) as env:
        assert numbers(env.reset(seed=[3, 4, 5]).observation) == [-3, -4, -5]
        now = env.step([0, 1, 2])
    assert (numbers(now.final_observation), numbers(now.observation)) == ([0, 1, 2], [0, 1, -1])
    assert now.reward.tolist() == now.info["action"].tolist() == now.info["deep"]["list"][:, 0].tolist()
    assert now.reward.tolist() == [0, 1, 2]
    assert now.legal.tolist() == [[False, True, True], [True, False, True], [True, True, True]]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_the_worlds_of_a_wrapped_sync_vector_env_may_share_an_array(mode):
    class Plain(Sharing):
        def step(self, action):
            return super().step(action)[0], 0.0, action == 2, False, {}

    with gymbal.AutoReset(gymbal.make(VectorWrapper(SyncVectorEnv([Plain] * 3, autoreset_mode=mode)))) as env:
        assert env.reset(seed=[3, 4, 5]).observation.ravel().tolist() == [-3, -4, -5]
        assert env.step([0, 1, 2]).final_observation.ravel().tolist() == [0, 1, 2]


class Scales(VectorWrapper):
    """Applies `change` to observations, and to `final_obs` if asked."""

    def __init__(self, env, change, finals):
        super().__init__(env)
        self.change, self.finals = change, finals

    def step(self, actions):
        observation, *outcome, info = self.env.step(actions)
        for world in np.flatnonzero(info.get("_final_obs", [])) if self.finals else ():
            info["final_obs"][world] = self.change(info["final_obs"][world])
        return self.change(observation), *outcome, info


def last_observation(*wrappers):
    vector = SyncVectorEnv([partial(Counter, 2)] * 2, autoreset_mode="SameStep")
    for change, finals in wrappers:
        vector = Scales(vector, change, finals)
    with gymbal.make(vector) as env:
        env.reset()
        env.step([0, 0])
        last = env.step([0, 0]).observation[0, 0]
    assert "step" not in vars(vector)
    return last


def tenfold(x):
    return 10 * x


@pytest.mark.parametrize(
    "wrappers",
    [
        [(tenfold, False)],
        [(lambda x: np.multiply(x, 10, out=x), False)],
        [(tenfold, False), (tenfold, True)],
        [(tenfold, True), (tenfold, False)],
    ],
    ids=["alone", "in place", "inner", "outer"],
)
def test_a_vector_wrapper_that_leaves_final_obs_raw_is_refused(wrappers):
    with pytest.raises(
        gymbal.SimulatorError, match=r"Scales changes observations but not info\['final_obs'\]"
    ):
        last_observation(*wrappers)


def test_a_vector_wrapper_that_treats_final_obs_alike_is_taken():
    assert last_observation((tenfold, True), (np.copy, False)) == 20
    assert last_observation((lambda x: np.multiply(x, 10, out=x), True)) == 20
    assert last_observation((lambda x: np.clip(x, 1.5, 9), True)) == 2


def task(reach, size):
    return Says(Dict(place=Box(-reach, np.float32([1, reach])), rest=Tuple([Discrete(size), Box(0, 1, ())])))


@pytest.mark.parametrize(
    "make",
    [
        gymbal.make,
        pytest.param(partial(gymbal.make, workers=2), marks=pytest.mark.slow),
        lambda makers: gymbal.make(SyncVectorEnv(makers, observation_mode="different")),
        lambda makers: gymbal.make(VectorWrapper(SyncVectorEnv(makers, observation_mode="different"))),
        pytest.param(
            lambda makers: gymbal.make(AsyncVectorEnv(makers, observation_mode="different")),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["list", "workers", "sync", "wrapped", "async"],
)
def test_the_batchs_observation_space_covers_the_bounds_of_every_world(make):
    with make([partial(task, 1, 5), partial(task, 2.5, 3)]) as env:
        assert env.spec.observation_space == task(2.5, 5).observation_space


def test_bounds_that_differ_only_slightly_are_covered_too():
    with gymbal.make([partial(Says, Box(0, high, (1,))) for high in (1, 1.000001)]) as env:
        assert env.spec.observation_space.high[0] == np.float32(1.000001)


def test_unequal_action_bounds_and_unequal_observation_shapes_are_refused():
    def acts_up_to(high):
        env = Counter()
        env.action_space = Box(0, high, (1,))
        return env

    with pytest.raises(gymbal.UsageError, match="must agree in action_space"):
        gymbal.make(acts_up_to, env_kwargs=[{"high": 1}, {"high": 2}])
    with pytest.raises(gymbal.UsageError, match="must agree in observation_space"):
        gymbal.make([partial(Says, Box(0, 1, (size,))) for size in (1, 2)])


class FixedMask(gymnasium.Env):
    """Only the action [1, 0] is legal, if `mask` says so."""

    observation_space, action_space = Discrete(1), MultiDiscrete([3, 2])

    def __init__(self, mask):
        self.info = {"mask": mask}

    def reset(self, *, seed=None, options=None):
        return 0, self.info

    def step(self, action):
        assert list(action) == [1, 0]
        return 0, 0.0, False, False, self.info


@pytest.mark.parametrize(
    "mask", [[0, 1, 0, 1, 0], (np.int8([0, 1, 0]), np.int8([1, 0]))], ids=["flat", "parts"]
)
def test_a_multidiscrete_mask_binds_each_part_of_the_action(mask):
    with gymbal.make(partial(FixedMask, mask), 2, legal_key="mask") as env:
        step = env.reset()
        assert step.legal.tolist() == [[False, True, False, True, False]] * 2
        env.step(gymbal.random_policy(env.spec)(step))
        with pytest.raises(gymbal.UsageError, match=r"world 1: action \[1 1\] is illegal.*\[1\], \[0\]"):
            env.step([[1, 0], [1, 1]])
    findings = gymbal.check(partial(FixedMask, mask), legal_key="mask", steps=20)
    assert not [finding for finding in findings if "AssertionError" in str(finding)]


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([0, 1, 0, 0, 0], "allows no action"),
        (([0, 1], [0, 1, 0]), r"shape \(2,\)"),
        (([0, 1, 0],), "1 parts"),
    ],
)
def test_a_bad_multidiscrete_mask_is_refused(mask, message):
    with (
        gymbal.make(partial(FixedMask, mask), legal_key="mask") as env,
        pytest.raises(gymbal.SimulatorError, match=message),
    ):
        env.reset()


def test_an_envs_own_multidiscrete_mask_must_leave_a_choice_in_each_part():
    class Blocks(gymbal.Env):
        def __init__(self):
            self.inner = gymbal.make(partial(FixedMask, [0, 1, 0, 1, 0]), legal_key="mask")
            self.spec = self.inner.spec

        def reset(self, **given):
            return self.inner.reset(**given)

        def step(self, actions, *, where=None):
            step = self.inner.step(actions, where=where)
            step.legal[:, 3:] = False
            return step

    with gymbal.make(Blocks) as env:
        assert env.reset().legal.shape == (1, 5)
        with pytest.raises(gymbal.SimulatorError, match="legal allows no action"):
            env.step([[1, 0]])


@pytest.mark.parametrize("metadata", [None, "none", {"render_modes": None, "render_fps": "fast"}])
def test_a_simulator_without_usable_metadata_runs(metadata):
    def make():
        env = Counter()
        env.metadata, env.render_mode = metadata, None
        return gymnasium.wrappers.TimeLimit(env, 5)

    with gymbal.make(make, 2) as env:
        assert env.spec.render_fps is None
        env.reset()
        with pytest.raises(gymbal.UsageError, match="does not offer 'rgb_array'"):
            env.render()


@pytest.mark.needs("pettingzoo")
@pytest.mark.parametrize("in_info", [False, True])
def test_games_may_share_their_arrays_and_mask_a_multidiscrete_action(in_info):
    from tests.sources.games import Market

    with gymbal.make(partial(Market, in_info), 2) as env:
        assert env.spec.observation_space == Box(0, 9, (1,))
        step = env.reset(seed=[1, 2])
        assert step.observation.ravel().tolist() == step.info["stock"].tolist() == [1, 1, 2, 2]
        assert step.legal.astype(int).tolist() == [[0, 1, 0, 1, 0]] * 2 + [[0, 0, 1, 1, 0]] * 2
        assert gymbal.random_policy(env.spec)(step).tolist() == [[1, 0], [1, 0], [2, 0], [2, 0]]
    conformance(lambda: gymbal.make(partial(Market, in_info), 2))
