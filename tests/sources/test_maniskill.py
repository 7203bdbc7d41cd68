"""The real CPU simulator, and many worlds on one device."""

import gc
import os

import numpy as np
import pytest
from typer.testing import CliRunner

import gymbal
from gymbal import transforms as T
from gymbal.batch.layout import Layout
from gymbal.cli import app
from gymbal.testing import conformance
from tests.snapshots import digest
from tests.toys import frames, python
from tests.transforms.test_libraries import devices, without_synchronisation

pytestmark = pytest.mark.needs("mani-skill")


@pytest.fixture
def robots():
    from tests.sources import robots

    robots.disable_visuals()
    gc.freeze()  # ManiSkill collects garbage for each scene, which takes far longer than building it
    yield robots
    gc.unfreeze()


@pytest.mark.parametrize(("obs_mode", "workers"), [("state", 1), ("state_dict", 0)])
def test_each_world_replays_the_raw_simulator(robots, obs_mode, workers):
    import torch

    kwargs = {"obs_mode": obs_mode, "max_episode_steps": 4}
    raw = robots.pick_cube(**kwargs, enhanced_determinism=True)
    with gymbal.AutoReset(gymbal.make(robots.pick_cube, 2, env_kwargs=kwargs, workers=workers)) as env:
        layout, policy = Layout("observation", env.spec.observation_space), gymbal.random_policy(env.spec, 0)

        def assert_shows(ours, theirs):
            for one, other in zip(layout.flatten(ours), layout.flatten(theirs), strict=True):
                torch.testing.assert_close(one[1:], other, rtol=0, atol=0)

        now = env.reset(seed=[1, 5])
        assert_shows(now.observation, raw.reset(seed=5)[0])
        for time in range(1, 10):
            actions = policy(now)
            now, (seen, reward, _, truncated, info) = env.step(actions), raw.step(actions[1])
            assert_shows(now.final_observation, seen)
            assert (now.reward[1], now.truncated[1], now.info["success"][1]) == (
                reward,
                truncated,
                info["success"],
            )
            assert now.info["elapsed_steps"][1] == (time - 1) % 4 + 1
            assert_shows(now.observation, raw.reset()[0] if truncated else seen)


def test_one_world_has_true_facts_and_unseeded_worlds_differ(robots):
    import torch

    with (
        gymbal.make("maniskill:PickCube-v1", env_kwargs=robots.NO_RENDERER) as env,
        gymbal.make(robots.pick_cube()) as twin,
    ):
        spec, before = env.spec, torch.get_rng_state()
        assert (spec.max_episode_steps, spec.observation_size, spec.action_size) == (50, 42, 8)
        assert spec.device == torch.device("cpu")
        assert not torch.equal(env.reset().observation, twin.reset().observation)
        env.reset()
        assert torch.equal(torch.get_rng_state(), before)
    with pytest.raises(gymbal.UsageError, match="close matches: maniskill:PickCube-v1"):
        gymbal.make("maniskill:PickCub-v1")


def test_the_real_simulator_conforms(robots):
    conformance(lambda: gymbal.make(robots.pick_cube, 2, env_kwargs={"max_episode_steps": 5}), steps=12)


def test_the_command_runs_it(robots, tmp_path):
    (tmp_path / "still.py").write_text("from tests.sources.robots import stand_still\n")
    arguments = ["maniskill:PickCube-v1", "--episodes", "1", "--policy", "still.py:stand_still", "--kwargs"]
    done = CliRunner().invoke(app, ["run", *arguments, '{"render_backend": "none"}', "--json"])
    assert '"length_mean": 50.0' in done.stdout, done.output


@pytest.mark.skipif("VK_ICD_FILENAMES" not in os.environ, reason="no Vulkan driver is named")
def test_pictures_and_videos_are_the_raw_simulators(tmp_path):
    code = """
        import os
        del os.environ["MUJOCO_GL"]  # lavapipe does not load beside EGL
        import gymbal, gymnasium, mani_skill.envs, torch
        kwargs = {"obs_mode": "rgb", "render_backend": "cpu", "max_episode_steps": 2}
        with gymbal.Video(gymbal.make("maniskill:PickCube-v1", env_kwargs=kwargs), ".") as env:
            seen = env.reset(seed=3).observation["sensor_data"]["base_camera"]["rgb"]
            env.step(torch.zeros(1, 8)), env.step(torch.zeros(1, 8))
        raw = gymnasium.make("PickCube-v1", **kwargs).reset(seed=3)[0]["sensor_data"]["base_camera"]["rgb"]
        print(torch.equal(seen, raw), seen.dtype, bool(seen.float().std() > 10))
    """
    assert python(code).splitlines()[-1] == "True torch.uint8 True"
    assert [frame.shape for frame in frames(tmp_path / "world-0-episode-0.mp4")] == [(512, 512, 3)] * 3


def test_a_batch_conforms(robots):
    for device in devices():
        conformance(lambda device=device: gymbal.make(robots.sliders(3, device)))


@pytest.mark.parametrize("runs_on", [False, True])
def test_a_batch_restarts_by_env_idx_and_keeps_last_observations_and_scores(robots, runs_on):
    import torch
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    raw = robots.sliders(2)
    monitor = gymbal.Monitor(
        gymbal.make(ManiSkillVectorEnv(raw, ignore_terminations=runs_on, record_metrics=True))
    )
    env = gymbal.AutoReset(monitor)
    start = env.reset(seed=0).observation["place"][:, 0]
    steps = [env.step(torch.tensor([[push], [0.0]])) for push in (1.0, 1.0, -1.0, -1.0)]
    torch.testing.assert_close(steps[1].final_observation["place"][:, 0], start + torch.tensor([2, 0]))
    assert [now.terminated.tolist() for now in steps] == [
        [time == 1 and not runs_on, False] for time in range(4)
    ]
    assert [each.tolist() for each in raw.unwrapped.resets[1:]] == ([[0, 1]] if runs_on else [[0], [1]])
    assert {name: x.tolist() for name, x in monitor.last.items() if name != "return"} == {
        "length": [4 if runs_on else 2, 4],
        "success_once": [1, 0],
        "success_at_end": [not runs_on, 0],
    }
    expected = [4 * start[0] + 4 if runs_on else 2 * start[0] + 3, 4 * start[1]]
    np.testing.assert_allclose(monitor.last["return"], expected, rtol=1e-6)
    assert monitor.summary()["episodes"] == 2


def test_nothing_waits_for_the_device_but_autoreset_once_a_step(robots, monkeypatch):
    import torch

    for device in devices():
        stages = [
            T.Clip("action"),
            T.RunningNormalize("observation.place"),
            T.Stack("observation.rgb", 2),
            T.NormalizeReward(),
        ]
        batch = gymbal.Bootstrap(gymbal.make(robots.sliders(3, device)), "always")
        monitor = gymbal.Monitor(gymbal.Transformed(batch, stages, learn=True))
        env, actions, reads = gymbal.AutoReset(monitor), torch.tensor([[0.0], [0.5], [1]], device=device), []
        env.reset(seed=0)
        with monkeypatch.context() as patch, without_synchronisation():
            for name in ("numpy", "tolist"):
                way = getattr(torch.Tensor, name)
                patch.setattr(torch.Tensor, name, lambda x, way=way, reads=reads: reads.append(x) or way(x))
            steps, last = [env.step(actions) for _ in range(9)], monitor.last
        assert len(reads) == 9
        assert {steps[-1].observation["rgb"].device.type, last["return"].device.type} == {device}


def test_shapes_are_always_checked_and_values_on_request(robots):
    import torch

    env, careful = gymbal.make(robots.sliders()), gymbal.make(robots.sliders(), check_values=True)
    env.reset(), careful.reset()
    with pytest.raises(gymbal.UsageError, match=r"shape \(3,\), not numbers of shape \(3, 1\)"):
        env.step(torch.zeros(3))
    with pytest.raises(gymbal.UsageError, match=r"world 0: action .* is not a number"):
        careful.step(torch.full((3, 1), torch.nan))
    assert env.step(torch.full((3, 1), torch.nan)).reward.isnan().all()
    careful.get_attr("place")[0][2] = torch.nan
    with pytest.raises(gymbal.SimulatorError, match=r"world 2: observation.place\[0\] is NaN"):
        careful.step(np.zeros((3, 1)))
    with pytest.raises(gymbal.UsageError, match="seeds all of its worlds at once"):
        env.reset(seed=0, where=[True, False, False])
    with pytest.raises(gymbal.UsageError, match="cannot be joined"):
        gymbal.make(robots.sliders, 6)


def test_a_batch_is_evaluated_and_filmed(robots, tmp_path):
    import torch

    with gymbal.Video(gymbal.make(robots.sliders(2)), tmp_path, worlds=[1]) as env:
        report = gymbal.evaluate(
            env, lambda step: torch.tensor([[0.0], [1]]) + 0 * step.observation["place"], 3, seed=0
        )
    assert (report.lengths.ravel().tolist(), report.success_once.ravel().tolist()) == ([4, 2, 4], [0, 1, 0])
    assert len(frames(tmp_path / "world-1-episode-0.mp4")) == 3


@pytest.mark.parametrize("route", ["id", "CPUGymWrapper"])
def test_by_any_route_a_seed_repeats_later_episodes_and_the_limit_is_known(robots, route):
    from mani_skill.utils.wrappers.gymnasium import CPUGymWrapper

    source = "mani_skill.envs:PickCube-v1" if route == "id" else lambda **_: CPUGymWrapper(robots.pick_cube())
    with gymbal.make(source, env_kwargs=robots.NO_RENDERER) as env:
        one, other = (env.reset(seed=0) and env.reset().observation.tolist() for _ in range(2))
        assert (one, np.shape(one), env.spec.max_episode_steps) == (other, (1, 42), 50)


def test_wrappers_of_the_raw_env_count_and_those_of_the_vector_env_are_refused(robots):
    import gymnasium
    from mani_skill.utils.wrappers.action_repeat import ActionRepeatWrapper
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    raw = gymnasium.wrappers.RescaleAction(
        ActionRepeatWrapper(robots.pick_cube(), 4), np.float32(0), np.float32(9)
    )
    raw = gymnasium.wrappers.TransformObservation(
        raw, lambda x: x[:, :2], gymnasium.spaces.Box(-9, 9, (1, 2))
    )
    with gymbal.make(raw) as env:
        assert (env.spec.action_space.high[0], env.spec.max_episode_steps) == (9, 13)
        assert env.reset().observation.shape == (1, 2)
    with pytest.raises(gymbal.UsageError, match="which gymbal would bypass"):
        gymbal.make(gymnasium.wrappers.vector.TransformReward(ManiSkillVectorEnv(robots.sliders()), abs))


def test_a_batch_refuses_what_it_cannot_do_before_it_moves(robots):
    env = gymbal.make(robots.sliders())
    with pytest.raises(gymbal.UsageError, match="by `where`"):
        env.reset(options={"env_idx": [1]})
    with pytest.raises(gymbal.UsageError, match="give `reset` the seed"):
        gymbal.AutoReset(env, seed=0)


def test_a_reset_that_reconfigures_takes_all_worlds_or_is_refused(robots):
    import torch

    raw = robots.sliders()
    raw.unwrapped.reconfiguration_freq, raw.unwrapped._reconfig_counter = 1, 0
    with gymbal.make(raw) as env:
        assert (
            gymbal.evaluate(env, lambda step: torch.zeros(3, 1), 5, seed=0).lengths.ravel().tolist()
            == [4] * 5
        )
        assert [len(chosen) for chosen in raw.unwrapped.resets] == [3, 3]
        env.reset()
        with pytest.raises(gymbal.UsageError, match=r"world 1 is in an episode.*ignore_terminations=True"):
            env.reset(where=[True, False, False])


def test_one_world_takes_the_gpu_where_there_is_one(robots, monkeypatch):
    """CPU physics would rule out a later batch on the GPU."""
    import gymnasium
    import torch

    asked = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(gymnasium, "make", lambda _, **given: asked.append(given) or robots.sliders(1))
    gymbal.make("maniskill:PickCube-v1").close()
    assert asked[0]["sim_backend"] == "physx_cuda"


@pytest.mark.parametrize("is_batch", [False, True])
def test_a_snapshot_is_refused_but_a_run_resumes_with_its_next_episodes(robots, is_batch):
    make = robots.sliders if is_batch else robots.pick_cube
    with gymbal.make(make) as env, gymbal.make(make) as resumed:
        env.step(gymbal.random_policy(env.spec, 0)(env.reset(seed=0)))
        env.set_attr("goal_thresh", 0.5, create=True)
        with pytest.raises(gymbal.SnapshotError, match=r"`scene`.*episodes=False"):
            env.snapshot()
        env.snapshot(episodes=False).save("run.safetensors")
        start = resumed.restore(gymbal.Snapshot.load("run.safetensors"))
        assert digest(start) == digest(env.reset())
        assert resumed.get_attr("goal_thresh") == [0.5]


def test_a_dataset_reads_what_maniskill_itself_records(robots):
    import gymnasium
    from mani_skill.utils.wrappers.record import RecordEpisode

    raw = gymnasium.make("PickCube-v1", obs_mode="state_dict", **robots.NO_RENDERER)
    env = RecordEpisode(raw, ".", trajectory_name="demos", save_video=False)
    actions = [env.action_space.sample() for _ in range(3)]
    seen = [env.reset(seed=4)[0], *(env.step(action)[0] for action in actions)]
    env.close()
    data = gymbal.Dataset("demos.h5")
    assert (len(data), data.seeds, data.tasks) == (3, [4], ["PickCube-v1"])
    episode = data.episode(0, final=True)
    assert episode["observation.agent.qpos"].tolist() == [each["agent"]["qpos"][0].tolist() for each in seen]
    assert episode["action"].tolist() == [action.tolist() for action in actions]
