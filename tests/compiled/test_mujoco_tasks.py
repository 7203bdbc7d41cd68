import inspect
import os
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import load_env_creator

import gymbal
from gymbal.compiled.codegen.fingerprint import fingerprint
from gymbal.compiled.worlds.mujoco import TASKS
from gymbal.testing import conformance
from gymbal.testing.compare import arrays, require_equal
from tests.toys import ROOT

pytestmark = pytest.mark.needs("mujoco")


def gymnasiums_defaults(env_id):
    parameters = inspect.signature(load_env_creator(gymnasium.spec(env_id).entry_point)).parameters
    return {name: each.default for name, each in parameters.items() if each.kind != each.VAR_KEYWORD}


def compare(env_id, steps, settings):
    """Play random actions in both, and return how many episodes ended."""
    with (
        gymbal.make(f"compiled:{env_id}", 2, env_kwargs=settings) as ours,
        gymbal.make(env_id, 2, env_kwargs=settings) as theirs,
    ):
        assert ours.spec == theirs.spec
        policy, ends = gymbal.random_policy(ours.spec, 0), 0
        ours, theirs = gymbal.AutoReset(ours), gymbal.AutoReset(theirs)
        one, other = ours.reset(seed=5), theirs.reset(seed=5)
        for _ in range(steps):
            got, expected = dict(arrays(one)), dict(arrays(other))
            assert got.keys() == expected.keys()
            # Gymnasium adds up an action's squares in float32, so a reward is as exact as its largest part.
            largest = max(np.abs(x).max() for key, x in expected.items() if "reward" in key)
            for key, value in expected.items():
                if "info." in key or "reward" in key:
                    size = largest if "reward" in key else 1.0
                    assert np.abs(got[key].astype(float) - value).max() <= 2**-21 * size, key
                else:
                    assert np.array_equal(got[key], value), key
            actions = 1.2 * policy(other)  # some lie beyond the bounds
            one, other = ours.step(actions), theirs.step(actions)
            ends += other.world_done.sum()
        return ends


@pytest.mark.parametrize("env_id", TASKS)
def test_the_same_seed_gives_gymnasiums_episodes_and_info(env_id):
    falls = env_id.startswith(("Hopper", "Humanoid-", "Inverted", "Walker"))
    assert compare(env_id, 120 if falls else gymnasium.spec(env_id).max_episode_steps + 10, {}) >= 2


@pytest.mark.parametrize("env_id", TASKS)
def test_each_world_may_have_its_own_weights_and_ranges(env_id):
    changed = {"max_episode_steps": 25, "frame_skip": 3}
    for name, default in gymnasiums_defaults(env_id).items():
        if name.endswith(("_weight", "_scale", "_reward", "_range")):
            changed[name] = (0.9 * np.array(default)).tolist()
    lenient = {"terminate_when_unhealthy": False} if "healthy_z_range" in changed else {}
    assert compare(env_id, 55, [changed, {"max_episode_steps": 25, "frame_skip": 3} | lenient]) >= 4


def compare_other_observations():
    for env_id in TASKS:
        flags = [name for name in gymnasiums_defaults(env_id) if name.endswith("_observation")]
        for chosen in (flags[::2], flags[1::2]):
            settings = dict.fromkeys(chosen, False) | ({"main_body": "aux_1"} if env_id == "Ant-v5" else {})
            assert compare(env_id, 8, settings | {"max_episode_steps": 5}) >= 2


def test_the_arguments_that_change_an_observation_are_gymnasiums_and_plain_python_agrees():
    code = "from tests.compiled.test_mujoco_tasks import *; compare_other_observations()"
    paths = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1", "PYTHONPATH": paths}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("env_id", TASKS)
def test_it_takes_all_of_gymnasiums_arguments(env_id):
    source = f"compiled:{env_id}"
    with gymbal.make(source, env_kwargs=gymnasiums_defaults(env_id)) as given, gymbal.make(source) as plain:
        require_equal(given.reset(seed=0), plain.reset(seed=0), "its defaults are Gymnasium's")


def test_the_code_of_each_task_can_be_cached():
    from gymbal.compiled.mujoco.batch import with_physics

    for simulator in (make() for make in TASKS.values()):
        assert fingerprint(with_physics(simulator.reset), simulator.step, simulator.observe)[1]


def test_a_task_runs_on_the_users_xml_file(tmp_path):
    original = gymnasium.make("Hopper-v5").unwrapped.fullpath
    with open(original) as file:
        (tmp_path / "moon.xml").write_text(file.read().replace("<option ", '<option gravity="0 0 -1.6" '))
    assert compare("Hopper-v5", 60, {"xml_file": "./moon.xml"}) >= 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"xml_fil": "ant.xml"}, "close matches: xml_file"),
        ({"xml_file": "none.xml"}, "Error opening file"),
        ({"frame_skip": 0}, "frame_skip must be"),
        ({"main_body": "torsoo"}, "no body 'torsoo'"),
        ({"healthy_z_range": 1.0}, "healthy_z_range has shape"),
        ({"camera_name": "trak"}, "close matches: track"),
        ({"camera_id": 7}, "has 1 cameras"),
        ({"default_camera_config": {"distanc": 1.0}}, "close matches: distance"),
    ],
)
def test_a_wrong_argument_is_refused(settings, message):
    with pytest.raises(gymbal.UsageError, match=message):
        gymbal.make("compiled:Ant-v5", env_kwargs=settings)


def test_it_conforms():
    conformance(lambda: gymbal.make("compiled:Hopper-v5", 5, env_kwargs={"max_episode_steps": 13}))


def test_a_snapshot_goes_on_exactly_from_a_file_though_the_reward_reads_lagging_fields(tmp_path):
    def play(env, now):
        policy = gymbal.random_policy(env.spec, 0)
        return tuple(now := env.step(policy(now)) for _ in range(40))

    with (
        gymbal.make("compiled:Humanoid-v5", 4) as here,
        gymbal.make("compiled:Humanoid-v5", 4) as away,
    ):
        here, away = gymbal.AutoReset(here), gymbal.AutoReset(away)
        now = play(here, here.reset(seed=0))[-1]
        here.snapshot().save(tmp_path / "run.safetensors")
        restored = away.restore(gymbal.Snapshot.load(tmp_path / "run.safetensors"))
        require_equal(play(away, restored), play(here, now), "a restored run goes on as the original")


@pytest.mark.parametrize(
    "settings", [{}, {"camera_name": "track"}, {"default_camera_config": {"distance": 9.0}}]
)
def test_its_picture_is_gymnasiums(settings):
    settings = settings | {"width": 48, "height": 32, "render_mode": "rgb_array"}
    frames = []
    for source in ("compiled:Hopper-v5", "Hopper-v5"):
        with gymbal.make(source, 2, env_kwargs=settings) as env:
            env.reset(seed=0)
            frames.append(env.render(1))
    assert frames[0].shape == (32, 48, 3)
    assert frames[0].std() > 0
    np.testing.assert_array_equal(*frames)
