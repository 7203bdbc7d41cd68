"""dm_control's suite and hand-written dm_envs, beside the raw ones."""

import json
import os
import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal.testing import conformance

pytestmark = pytest.mark.needs("dm-control")

SWINGUP = "dm_control:cartpole/swingup"
SHORT = {"task_kwargs": {"time_limit": 0.1}}


def toy(draw=lambda self: 0.0, discount=0.0, observed=None, acted=None, **attributes):
    """Three steps. It shows a draw at the start, and keeps its last action."""
    import dm_env
    from dm_env import specs

    class Toy(dm_env.Environment):
        def reset(self):
            self.count = 0
            return dm_env.restart(self.look())

        def step(self, action):
            self.count, self.action = self.count + 1, action
            kind = dm_env.StepType.LAST if self.count == 3 else dm_env.StepType.MID
            return dm_env.TimeStep(kind, 1.0, discount if self.count == 3 else 1.0, self.look())

        def look(self):
            return (
                {name: spec.generate_value() for name, spec in observed.items()} if observed else draw(self)
            )

        def observation_spec(self):
            return observed or specs.Array((), np.float64)

        def action_spec(self):
            return acted or specs.DiscreteArray(2)

    env = Toy()
    vars(env).update(attributes)
    return env


def test_the_suite_conforms():
    conformance(lambda: gymbal.make(SWINGUP, 2, env_kwargs=SHORT), steps=25)


def test_workers_give_the_same_steps():
    seen = []
    for workers in (0, 2):
        with gymbal.make(SWINGUP, 2, workers=workers) as env:
            steps = env.reset(seed=0), env.step([[1.0], [-1.0]]), env.reset()
            seen.append([step.observation for step in steps])
    np.testing.assert_equal(*seen)


@pytest.mark.parametrize("name", ["cartpole/swingup", "walker/walk", "reacher/hard", "lqr/lqr_2_1"])
def test_a_seed_gives_the_raw_tasks_episodes_one_after_another(name):
    from dm_control import suite

    raw = suite.load(*name.split("/"), task_kwargs={"random": 7, "time_limit": 0.3})
    with gymbal.make(f"dm_control:{name}", env_kwargs={"task_kwargs": {"time_limit": 0.3}}) as env:
        policy = gymbal.random_policy(env.spec, 0)
        assert env.spec.render_fps == 1 / raw.control_timestep()
        assert list(env.spec.observation_space) == list(raw.observation_spec())
        for seed in (7, None):
            step, theirs, length = env.reset(seed=seed), raw.reset(), 0
            while not theirs.last():
                actions = policy(step)
                step, theirs, length = env.step(actions), raw.step(actions[0]), length + 1
                np.testing.assert_equal(
                    {k: v[0] for k, v in step.observation.items()}, dict(theirs.observation)
                )
                assert step.reward[0] == np.float32(theirs.reward)
                assert (step.terminated[0], step.truncated[0]) == (False, theirs.last())
            assert env.spec.max_episode_steps == length


@pytest.mark.parametrize(("discount", "terminated"), [(0.0, True), (0.5, False), (1.0, False)])
def test_the_final_discount_decides_how_an_episode_ends(discount, terminated):
    with gymbal.make(toy(discount=discount)) as env:
        env.reset()
        *_, step = (env.step([0]) for _ in range(3))
    assert (step.terminated[0], step.truncated[0]) == (terminated, not terminated)
    assert step.info["discount"][0] == discount


def test_specs_become_spaces_and_actions_take_the_specs_form():
    from dm_env import specs

    observed = {
        "z": specs.Array((), np.float64),
        "pixels": specs.Array((2, 2), np.uint8),
        "on": specs.Array((2,), bool),
        "bounded": specs.BoundedArray((2,), np.float32, -1, [1, 2]),
    }
    pair = namedtuple("Pair", "gear force")(specs.DiscreteArray(3), specs.BoundedArray((), np.float32, 0, 1))
    conformance(lambda: gymbal.make(lambda: toy(observed=observed, acted={"a": pair}), 2))
    with gymbal.make(raw := toy(observed=observed, acted={"a": pair})) as env:
        assert list(env.spec.observation_space.values()) == [
            spaces.Box(-np.inf, np.inf, (), np.float64),
            spaces.Box(0, 255, (2, 2), np.uint8),
            spaces.Box(0, 1, (2,), bool),
            spaces.Box(np.float32([-1, -1]), np.float32([1, 2])),
        ]
        assert env.spec.action_space["a"] == spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, ())])
        env.reset()
        env.step({"a": ([2], [0.5])})
    assert (pair.gear.validate(raw.action["a"].gear), pair.force.validate(raw.action["a"].force)) == (2, 0.5)
    with pytest.raises(gymbal.UsageError, match=r"observation\.words"):
        gymbal.make(toy(observed={"words": specs.StringArray(())}))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("new", [np.random.RandomState, np.random.default_rng])
def test_a_seed_reaches_the_generator_that_an_env_holds(new):
    with gymbal.make(lambda: toy(lambda self: self._rng.random(), _rng=new())) as env:
        assert [env.reset(seed=seed).observation[0] for seed in (5, None)] == list(new(5).random(2))


def test_a_seed_method_is_called():
    with gymbal.make(toy(seed=(seeds := []).append)) as env:
        env.reset(seed=5)
        env.reset()
    assert seeds == [5]


@pytest.mark.filterwarnings("error")
def test_an_env_that_draws_from_the_global_generator_gets_its_own():
    before = np.random.get_state()  # noqa: NPY002
    with gymbal.make(lambda: toy(lambda self: np.random.rand()), 2) as env:  # noqa: NPY002
        starts = [env.reset(seed=seed).observation[0] for seed in (5, None, 5)]
    assert starts == list(np.random.RandomState(5).rand(2)[[0, 1, 0]])
    np.testing.assert_equal(np.random.get_state(), before)  # noqa: NPY002


@pytest.mark.filterwarnings("error")
def test_a_seed_that_reaches_nothing_is_reported_only_if_episodes_vary():
    with gymbal.make(toy()) as env:
        gymbal.evaluate(env, gymbal.random_policy(env.spec), 3, seed=0)
    with gymbal.make(toy(lambda self: float(int.from_bytes(os.urandom(6))))) as env:
        gymbal.evaluate(env, gymbal.random_policy(env.spec), 3)
        with pytest.warns(UserWarning, match="the seed did not reach Toy"):
            gymbal.evaluate(env, gymbal.random_policy(env.spec), 3, seed=0)


def test_a_wrapped_task_is_seeded_rendered_and_reached():
    from dm_control import suite
    from dm_control.suite.wrappers import action_scale

    inner, raw = suite.load("cartpole", "swingup"), suite.load("cartpole", "swingup", {"random": 3})
    with gymbal.make(action_scale.Wrapper(inner, 0.0, 1.0)) as env:
        np.testing.assert_equal(
            env.reset(seed=3).observation["position"][0], raw.reset().observation["position"]
        )
        np.testing.assert_equal(env.render(), raw.physics.render(240, 320, camera_id=0))
        assert (env.spec.max_episode_steps, env.call("control_timestep")) == (1000, [0.01])
        env.set_attr("_step_limit", 1)
        assert env.get_attr("_step_limit") == [inner._step_limit] == [1]
        assert env.step([[0.5]]).truncated[0]


@pytest.mark.parametrize(
    ("source", "kwargs", "message"),
    [
        ("dm_control:cartpole/swing", {}, "close matches: dm_control:cartpole/swingup"),
        (SWINGUP, {"task_kwarg": {}}, "close matches: task_kwargs"),
        (SWINGUP, {"task_kwargs": {"timelimit": 1}}, "close matches: time_limit"),
        (SWINGUP, {"environment_kwargs": 3}, "must be a dict"),
    ],
)
def test_a_mistake_is_refused_with_the_way_out(source, kwargs, message):
    with pytest.raises(gymbal.UsageError, match=message):
        gymbal.make(source, env_kwargs=kwargs)


def test_the_command_runs_it():
    command = [sys.executable, "-m", "gymbal", "run", SWINGUP, "--episodes", "1", "--seed", "0", "--json"]
    assert json.loads(subprocess.check_output(command))["length_mean"] == 1000
