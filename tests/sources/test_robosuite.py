"""robosuite's envs, beside robosuite itself. `make test-robots` runs these."""

import gc

import numpy as np
import pytest
from gymnasium.wrappers import RecordEpisodeStatistics

import gymbal
from gymbal.testing import conformance
from gymbal.testing.compare import require_equal

pytestmark = [pytest.mark.needs("robosuite"), pytest.mark.slow]

NO_RENDERER = {"use_camera_obs": False, "has_offscreen_renderer": False, "horizon": 3}
CAMERA = {"camera_heights": 48, "camera_widths": 64, "camera_depths": True, "horizon": 3}


def lift(num_envs=1, workers=0, **arguments):
    return gymbal.make("robosuite:Lift", num_envs, workers=workers, env_kwargs=arguments)


def episode(env, seed):
    actions = np.full((env.spec.rows, 7), 0.5, np.float32)
    return [env.reset(seed=seed), *(env.step(actions) for _ in range(3))]


def test_each_world_shows_robosuites_own_episode_upright_and_ends_by_truncation():
    import robosuite

    with lift(2, **CAMERA) as env:
        env.reset(seed=[5, 6])
        gc.collect()  # the OpenGL contexts of the first models go while a new one is current
        steps = [env.step(np.full((2, 7), 0.5)) for _ in range(3)]
        assert env.spec.max_episode_steps == 3
        frame = env.render(0)
    assert [step.truncated.all() for step in steps] == [False, False, True]
    assert not any(step.terminated.any() or step.info["success"].any() for step in steps)
    own = robosuite.make("Lift", robots="Panda", renderer="mujoco", **CAMERA)
    np.random.seed(5)  # noqa: NPY002
    own.reset()
    for step in steps:
        seen = own.step(np.full(7, 0.5))[0]
        assert step.observation.keys() == seen.keys()
        for name, x in seen.items():
            np.testing.assert_array_equal(step.observation[name][0], x[::-1] if x.ndim == 3 else x, name)
        assert (
            step.observation["agentview_depth"][1, 0].mean()
            > step.observation["agentview_depth"][1, -1].mean()
        )
    np.testing.assert_array_equal(frame, own.sim.render(480, 480, camera_name="frontview")[::-1])
    own.close()


@pytest.mark.parametrize("hard_reset", [True, False])
def test_a_seed_fixes_the_episode_in_any_copy_whatever_came_before(hard_reset):
    before = np.random.get_state()[1].copy()  # noqa: NPY002
    with (
        lift(hard_reset=hard_reset, **NO_RENDERER) as env,
        lift(1, 1, hard_reset=hard_reset, **NO_RENDERER) as other,
    ):
        earlier = episode(env, 1)
        require_equal(tuple(episode(env, 2)), tuple(later := episode(other, 2)), "equal seeds")
    assert not np.array_equal(earlier[0].observation["cube_pos"], later[0].observation["cube_pos"])
    assert np.array_equal(before, np.random.get_state()[1])  # noqa: NPY002


def test_it_keeps_the_contract():
    conformance(lambda: lift(2, hard_reset=False, **NO_RENDERER), steps=8)


def test_a_live_env_gives_its_success_and_its_instruction():
    import robosuite

    own = robosuite.make("Lift", robots="Panda", **NO_RENDERER)
    own.set_ep_meta({"lang": "lift the cube"})
    with gymbal.make(own) as env:
        assert env.reset().observation["instruction"].tolist() == ["lift the cube"]
        own.sim.data.set_joint_qpos("cube_joint0", [0.2, 0.2, 1.5, 1, 0, 0, 0])
        step = env.step(np.zeros((1, 7)))
    assert (step.info["success"][0], step.reward[0], step.terminated[0]) == (True, 1, False)


def test_a_snapshot_holds_the_next_episodes_and_refuses_the_open_one(tmp_path):
    with lift(**NO_RENDERER) as env:
        env.reset(seed=0)
        with pytest.raises(gymbal.SnapshotError, match="episodes=False"):
            env.snapshot()
        env.snapshot(episodes=False).save(tmp_path / "saved.safetensors")
        wanted = env.reset().observation
    with lift(**NO_RENDERER) as new:
        seen = new.restore(gymbal.Snapshot.load(tmp_path / "saved.safetensors")).observation
    require_equal(seen, wanted, "the next episode")


def test_a_change_of_the_model_lasts_or_is_refused():
    with lift(hard_reset=False, **NO_RENDERER) as env:
        env.set_attr("sim.model.opt.gravity", [0, 0, 9.81])
        steps = episode(env, 0)
        assert steps[-1].observation["cube_pos"][0, 2] > steps[0].observation["cube_pos"][0, 2] + 0.05
        env.set_attr("hard_reset", True)
        with pytest.raises(gymbal.SimulatorError, match="hard_reset=False"):
            env.reset()


def test_a_mistyped_task_or_argument_is_named():
    with pytest.raises(gymbal.UsageError, match="robosuite:Lift"):
        gymbal.make("robosuite:lift")
    with pytest.raises(gymbal.UsageError, match="horizon"):
        lift(horizn=3)


def test_inside_its_gym_wrapper_the_horizon_is_a_truncation_and_each_world_has_its_own_draws():
    import robosuite
    from robosuite.wrappers import GymWrapper

    def wrapped():
        return GymWrapper(robosuite.make("Lift", robots="Panda", **NO_RENDERER))

    with gymbal.make(lambda: RecordEpisodeStatistics(wrapped()), 2) as env:
        steps = [*episode(env, [5, 6]), env.reset()]
        assert (env.spec.max_episode_steps, env.spec.render_fps) == (3, 20)
    assert [step.truncated[0] for step in steps] == [False, False, False, True, False]
    assert not any(step.terminated.any() for step in steps)
    own, action = wrapped(), np.full(7, 0.5, np.float32)
    wanted = [own.reset(seed=5)[0], *(own.step(action)[0] for _ in range(3)), own.reset()[0]]
    np.testing.assert_array_equal([step.observation[0] for step in steps], np.float32(wanted))
