import gc
import inspect

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import load_env_creator

import gymbal
from gymbal.compiled.codegen.fingerprint import fingerprint
from gymbal.compiled.worlds.mujoco import TASKS
from gymbal.testing import conformance
from gymbal.testing.compare import arrays, require_equal
from tests.toys import python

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


def compare_other_damping():
    observations = []
    for source, settings in (
        ("compiled:Hopper-v5", {"model_fields": ["body_mass", "body_inertia", "dof_damping"]}),
        ("Hopper-v5", {}),
    ):
        with gymbal.make(source, env_kwargs=settings) as env:
            if settings:
                env.set_attr("model.dof_damping", np.full(6, 9.0))
            else:
                env.get_attr("model")[0].dof_damping[:] = 9.0
            env.reset(seed=0)
            observations.append(env.step(np.ones((1, 3), np.float32)).observation)
    np.testing.assert_array_equal(*observations)


def test_the_arguments_that_change_an_observation_are_gymnasiums_and_plain_python_agrees():
    code = f"from {__name__} import *; compare_other_observations(); compare_other_damping()"
    python(code, NUMBA_DISABLE_JIT="1")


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
        ({"visual_options": {"contact_force": True}}, "mjVIS_CONTACTFORCE"),
        ({"visual_options": {99: True}}, "mjVIS_CONTACTFORCE"),
        ({"model_fields": ["body_mas"]}, "close matches: body_mass"),
    ],
)
def test_a_wrong_argument_is_refused(settings, message):
    with pytest.raises(gymbal.UsageError, match=message):
        gymbal.make("compiled:Ant-v5", env_kwargs=settings)


def test_get_attr_reads_the_model_and_dt_and_set_attr_says_how_to_change_a_field():
    theirs = gymnasium.make("Hopper-v5").unwrapped
    with gymbal.make("compiled:Hopper-v5", 2) as env:
        assert env.get_attr("dt") == [theirs.dt] * 2
        for name in ("body_mass", "nq", "mesh_vert"):
            np.testing.assert_equal(env.get_attr(f"model.{name}"), [getattr(theirs.model, name)] * 2)
        with pytest.raises(gymbal.UsageError, match=r"env_kwargs={'model_fields': \['body_mass'\]}"):
            env.set_attr("model.body_mass", np.ones(5))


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
    ("prefixes", "settings"),
    [
        (("compiled:", ""), {"camera_name": "track"}),
        (("", "compiled:"), {"default_camera_config": {"distance": 9.0}}),
        (("", "compiled:"), {}),
    ],
)
def test_its_picture_is_gymnasiums_also_once_another_env_is_dropped_unclosed(prefixes, settings):
    settings = settings | {"width": 48, "height": 32, "render_mode": "rgb_array"}
    other, env = (gymbal.make(f"{prefix}Hopper-v5", 2, env_kwargs=settings) for prefix in prefixes)
    with env:
        other.reset(seed=0), env.reset(seed=0)
        expected = other.render(1)
        assert expected.shape == (32, 48, 3)
        assert expected.std() > 0
        np.testing.assert_array_equal(env.render(1), expected)
        del other
        gc.collect()
        np.testing.assert_array_equal(env.render(1), expected)
