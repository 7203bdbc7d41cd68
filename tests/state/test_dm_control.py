"""Snapshots of dm_control's suite, whose tasks keep their goals in the model."""

from functools import partial

import pytest

import gymbal
from gymbal import SnapshotError
from tests.snapshots import Case, digest, require_exact

pytestmark = [pytest.mark.needs("dm-control"), pytest.mark.slow]

# Each edits another array of its model at a reset, or a seeded one. The cheetah needs the warm start.
TASKS = ["reacher/hard", "finger/turn_hard", "point_mass/hard", "lqr/lqr_2_1", "cheetah/run"]


def wrapped():
    from dm_control import suite
    from dm_control.suite.wrappers import action_noise, action_scale

    bare = suite.load("cartpole", "swingup", {"time_limit": 0.3})
    return action_scale.Wrapper(action_noise.Wrapper(bare, 0.1), -2.0, 2.0)


def test_tasks_go_on_exactly_in_a_fresh_process():
    short = {"task_kwargs": {"time_limit": 0.8}}
    cases = {
        task: Case(partial(gymbal.make, f"dm_control:{task}", env_kwargs=short), points=(17,))
        for task in TASKS
    }
    require_exact(cases | {"wrappers": Case(partial(gymbal.make, wrapped), points=(5,), calls=40)})


def test_a_composer_env_is_refused_but_saves_what_outlives_an_episode():
    from dm_control import composer, mjcf

    class Arena(composer.Entity):
        mjcf_model = property(lambda self: self._model)

        def _build(self):
            self._model = mjcf.from_xml_string(
                '<mujoco><worldbody><body><joint name="a"/><geom size="1"/></body></worldbody>'
                '<actuator><motor joint="a"/></actuator></mujoco>'
            )

    class Draw(composer.NullTask):
        def __init__(self):
            super().__init__(Arena())
            self.seen = composer.observation.observable.Generic(lambda physics: physics.data.qpos.copy())
            self.seen.enabled = True

        task_observables = property(lambda self: {"angle": self.seen})

        def initialize_episode(self, physics, random_state):
            physics.data.qpos[:] = random_state.rand()

    with gymbal.make(lambda: composer.Environment(Draw())) as env:
        env.reset(seed=0)
        with pytest.raises(SnapshotError, match=r"composer.*episodes=False"):
            env.snapshot()
        saved = env.snapshot(episodes=False)
        assert digest(env.reset()) == digest(env.restore(saved))
