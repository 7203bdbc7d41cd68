"""After `set_attr` has changed a MuJoCo model, it is the model that MuJoCo compiles from such XML."""

import gymnasium
import numpy as np
import pytest

import gymbal
from gymbal._utils.mujoco import INPUTS
from gymbal.testing import Counter

pytestmark = pytest.mark.needs("mujoco")

XML = """<mujoco><statistic extent="3" center="0 0 1"/><worldbody><geom type="plane" size="5 5 .1"/>
<body pos="0 0 {height}"><joint name="hip" axis="0 1 0" armature="{armature}" range="-20 20"/>
  <inertial pos="{centre} 0 0" mass="{mass}" diaginertia=".1 .1 .1"/><geom type="capsule" size="{radius} .2"/>
  <body pos=".5 0 0"><joint axis="0 1 0"/><inertial pos="0 0 0" mass="1" diaginertia=".1 .1 .1"/>
    <geom type="box" size=".1 .2 {depth}"/></body></body>
<body pos="1 1 1"><freejoint/><inertial pos="{free} 0 0" mass="1" diaginertia=".1 .2 .2"/></body>
</worldbody><actuator><motor joint="hip" gear="{gear}"/></actuator></mujoco>"""
USUAL = {
    "height": 0.4,
    "armature": 0,
    "centre": 0.1,
    "mass": 1,
    "radius": 0.1,
    "depth": 0.1,
    "gear": 1,
    "free": 0,
}
CHANGES = {
    "body_mass": {"mass": 9},
    "body_ipos": {"centre": 0.3},
    "body_pos": {"height": 0.35},
    "dof_armature": {"armature": 0.5},
    "geom_size": {"radius": 0.15, "depth": 0.38},
    "actuator_gear": {"gear": 3},
}


def compiled(**changes):
    import mujoco

    return mujoco.MjModel.from_xml_string(XML.format(**USUAL | changes))


def require_same(model, oracle, but=()):
    for name in dir(oracle):
        if isinstance(expected := getattr(oracle, name), np.ndarray) and name not in but:
            actual = getattr(model, name)
            assert actual.tobytes() == expected.tobytes() or np.allclose(actual, expected, 1e-12, 1e-12), name
    assert (model.stat.extent, model.stat.center.tolist()) == (
        oracle.stat.extent,
        oracle.stat.center.tolist(),
    )


class Leg(Counter):
    """A user's own simulator."""

    def __init__(self, **changes):
        import mujoco

        super().__init__(100)
        self.model = compiled(**changes)
        self.data = mujoco.MjData(self.model)

    @property
    def mass(self):
        return self.model.body_mass[1]

    @mass.setter
    def mass(self, value):
        self.model.body_mass[1] = value

    def fall(self):
        import mujoco

        mujoco.mj_step(self.model, self.data, 200)
        return self.data.qpos.copy()


def check_changes(but=()):
    for field, changes in CHANGES.items():
        with gymbal.make(Leg, 2) as env:
            values = [getattr(compiled(**own), field) for own in ({}, changes)]
            env.set_attr(f"model.{field}", values, each=True)
            for model, fallen, own in zip(
                env.get_attr("model"), env.call("fall"), ({}, changes), strict=True
            ):
                require_same(model, compiled(**own), but)
                np.testing.assert_allclose(fallen, Leg(**own).fall(), atol=1e-9)


def test_a_users_model_becomes_that_of_the_changed_xml():
    check_changes()


@pytest.mark.needs("mjlab")
def test_so_does_that_of_mujoco_3_but_for_a_tree_of_boxes_which_it_then_does_without():
    check_changes(but=["bvh_aabb"])


def test_a_property_counts_too_and_the_state_stays_where_it_was():
    with gymbal.make(Leg) as env:
        env.reset()
        (fallen,), saved = env.call("fall"), env.snapshot()
        env.set_attr("mass", 9)
        require_same(env.get_attr("model")[0], compiled(mass=9))
        np.testing.assert_array_equal(env.get_attr("data.qpos")[0], fallen)
        env.restore(saved)
        require_same(env.get_attr("model")[0], compiled())


def test_a_change_that_mujoco_refuses_is_taken_back():
    with gymbal.make(Leg) as env:
        with pytest.raises(gymbal.SimulatorError, match="simple='false'"):
            env.set_attr("model.body_ipos", compiled(free=0.1).body_ipos)
        require_same(env.get_attr("model")[0], compiled())


def test_every_number_that_mujocos_header_calls_an_input_is_watched():
    from gymbal.compiled.mujoco.library import constants

    model = compiled()
    inputs = {name for name in constants()[0] if getattr(model, name).dtype.kind == "f"}
    assert all(
        name.startswith(("flex_", "wrap_capstan", "geom_aabb"))
        for name in inputs
        if not INPUTS.fullmatch(name)
    )


@pytest.mark.slow
def test_gymnasiums_hopper_and_its_twin_move_as_one_built_from_heavier_xml(tmp_path):
    with gymnasium.make("Hopper-v5") as original, open(original.unwrapped.fullpath) as file:
        (path := tmp_path / "heavy.xml").write_text(
            file.read().replace('<geom conaffinity="1"', '<geom density="3000" conaffinity="1"', 1)
        )
    with gymbal.make("Hopper-v5", env_kwargs={"xml_file": str(path)}) as heavy:
        values = {name: heavy.get_attr(name)[0] for name in ("model.body_mass", "model.body_inertia")}
        assert values["model.body_mass"].sum() > 40
        expected = play(heavy)
    draws = {name: lambda rng, value=value: value for name, value in values.items()}
    for source, kwargs in (
        ("Hopper-v5", {}),
        ("compiled:Hopper-v5", {"model_fields": ["body_mass", "body_inertia", "dof_damping"]}),
    ):
        with gymbal.Randomize(gymbal.make(source, env_kwargs=kwargs), draws) as env:
            np.testing.assert_allclose(play(env), expected, atol=1e-9)


@pytest.mark.needs("dm-control")
def test_dm_controls_model_becomes_that_of_the_changed_xml():
    from dm_control import mujoco
    from dm_control.rl import control
    from dm_control.suite import base

    class Rest(base.Task):
        def get_observation(self, physics):
            return {"place": physics.data.qpos.copy()}

        def get_reward(self, physics):
            return 0.0

    def leg():
        return control.Environment(mujoco.Physics.from_xml_string(XML.format(**USUAL)), Rest())

    with gymbal.Randomize(gymbal.make(leg), {"physics.model.body_mass": lambda _: [0, 9, 1, 1]}) as env:
        env.reset(seed=0)
        require_same(env.get_attr("physics.model.ptr")[0], compiled(mass=9))


def play(env):
    env.reset(seed=0)
    return [env.step(np.full((1, 3), 0.3, np.float32)).observation for _ in range(25)]
