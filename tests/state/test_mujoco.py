"""Snapshots of Gymnasium's MuJoCo tasks, and of a user's own env with a model and its data."""

from functools import partial

import gymnasium
import mujoco
import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal import SnapshotError
from tests.snapshots import Case, digest, require_exact, require_exact_here

pytestmark = pytest.mark.slow

TASKS = """Ant HalfCheetah Hopper Humanoid HumanoidStandup InvertedDoublePendulum InvertedPendulum Pusher
Reacher Swimmer Walker2d""".split()  # noqa: SIM905
SCENE = """<mujoco><option timestep="0.01"/>
<asset><texture name="sky" type="skybox" builtin="flat" width="64" height="64"/>
<hfield name="hills" nrow="70" ncol="70" size="2 2 0.05 0.1"/></asset>
<worldbody><geom type="{floor}"/>
<body name="ball" pos="0 0 0.2"><freejoint name="ball"/><geom size="0.2"/><site name="top"/></body>
{crates}</worldbody>
<actuator><motor joint="ball" gear="200 0 0 0 0 0"/></actuator><sensor><accelerometer site="top"/></sensor>
</mujoco>"""
CRATE = '<body pos="{} 0 0.12"><freejoint/><geom type="box" size="0.1 0.1 0.1"/></body>'


def scene(crates=2, hills=False):
    floor = 'hfield" hfield="hills' if hills else 'plane" size="9 9 1'
    return SCENE.format(floor=floor, crates="".join(CRATE.format(0.4 * (i + 1)) for i in range(crates)))


class Ball(gymnasium.Env):
    """It reads derived fields and contacts before it steps, and holds views of MuJoCo's memory."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (7,), np.float64), spaces.Box(-1, 1, (1,))

    def __init__(self, built=None, started=None, **layout):
        self.load(scene(**layout))
        self.started, self.kind, self.camera = started, mujoco.mjtObj.mjOBJ_BODY, mujoco.MjvCamera()
        if built:
            built(self)

    def load(self, xml):
        self.model = mujoco.MjModel.from_xml_string(xml)
        self.data = mujoco.MjData(self.model)
        self.pose = self.data.qpos[:7]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.started:
            self.started(self)
        mujoco.mj_resetData(self.model, self.data)
        self.pose[0] = self.np_random.uniform(-0.1, 0.1)
        self.watched = self.data.body(int(self.np_random.integers(1, self.model.nbody)))
        mujoco.mj_forward(self.model, self.data)
        return self.pose.copy(), {}

    def step(self, action):
        model, data, forces = self.model, self.data, np.zeros((self.data.ncon, 6))
        for contact, force in enumerate(forces):
            mujoco.mj_contactForce(model, data, contact, force)
        read = (
            forces,
            data.contact.dist,
            data.sensordata,
            data.geom_xpos,
            self.watched.xpos,
            model.tex_data[:9],
        )
        self.camera.distance += 1
        info = {"read": [x.sum(dtype=float) for x in read], "distance": self.camera.distance}
        data.ctrl[:] = action
        mujoco.mj_step(model, data, 2)
        return self.pose.copy(), 0.0, bool(data.time > 0.5), False, info


def draw_physics(env, rng=None):
    rng = rng or np.random.default_rng()
    env.model.body_mass[1] *= rng.uniform(0.5, 2)
    env.model.opt.gravity[0] = rng.uniform(-1, 1)
    env.model.opt.timestep = rng.uniform(0.008, 0.012)
    env.model.opt.cone = int(rng.integers(2))


def draw_hills(env):
    env.model.hfield_data[:] = np.random.default_rng().random(70 * 70)


def paint(env):
    env.model.tex_data[:9] = np.random.default_rng().integers(256, size=9)


def recompile(env):
    env.load(scene(crates=env.np_random.integers(4)))


def balls(count=1, **kwargs):
    return gymbal.make(partial(Ball, **kwargs), count)


def edited(edit):
    """A ball whose model is edited after gymbal has built it."""
    ball = Ball()
    env = gymbal.make(lambda: ball)
    edit(ball)
    return env


def test_every_task_and_a_users_env_go_on_exactly_in_a_fresh_process():
    short = {"max_episode_steps": 40}
    tasks = {
        task: Case(partial(gymbal.make, f"{task}-v5", env_kwargs=short), points=(13, 29)) for task in TASKS
    }
    own = {
        "derived fields": Case(partial(balls, 2), points=(0, 9, 17)),
        "drawn in the constructor": partial(balls, built=draw_physics),
        "drawn at each reset": partial(balls, started=lambda env: draw_physics(env, env.np_random)),
        "compiled at each reset": Case(partial(balls, started=recompile), points=(3, 40, 70)),
        "terrain": Case(partial(balls, built=draw_hills, hills=True), calls=30),
    }
    require_exact(tasks | own)


@pytest.mark.parametrize("edit", [draw_physics, paint])
def test_an_edit_of_only_one_of_the_two_models_is_restored_or_undone(edit):
    one = partial(edited, edit)
    brief = partial(Case, points=(2,), calls=5, limit=0)
    require_exact_here({"saved": brief(one, into=balls), "restored into": brief(balls, into=one)})


def test_textures_that_differ_among_new_worlds_are_saved_and_a_single_one_is_refused():
    require_exact_here({"painted": Case(partial(balls, 2, built=paint, crates=1), calls=3, limit=0)})
    with balls(built=paint, crates=3) as one:
        one.reset()
        saved = one.snapshot()
    with balls(built=paint, crates=3) as other, pytest.raises(SnapshotError, match="another tex_data"):
        other.restore(saved)


def test_a_snapshot_is_far_smaller_than_the_model(tmp_path):
    with gymbal.make("Hopper-v5", 2) as env:
        env.reset(seed=0)
        env.snapshot().save(tmp_path / "saved")
        assert (tmp_path / "saved").stat().st_size / 2 < mujoco.mj_sizeModel(env.get_attr("model")[0]) / 20


def test_another_model_is_refused_and_the_env_goes_on_as_before():
    with balls() as one, balls(crates=1) as other, balls(crates=1) as twin:
        for env in (one, other, twin):
            env.reset(seed=0)
        with pytest.raises(SnapshotError, match=r"\.model: it is not the saved MuJoCo model"):
            other.restore(one.snapshot())
        assert digest(other.step([[1.0]])) == digest(twin.step([[1.0]]))


def test_a_spec_is_accepted_only_if_it_is_the_same():
    def holding(crates):
        return balls(built=lambda env: setattr(env, "source", mujoco.MjSpec.from_string(scene(crates))))

    with holding(1) as one, holding(1) as same, holding(2) as other:
        start = one.reset(seed=0)
        assert digest(same.restore(one.snapshot())) == digest(start)
        with pytest.raises(SnapshotError, match=r"\.source: it is an MjSpec that differs"):
            other.restore(one.snapshot())


@pytest.mark.needs("dm-control")  # for a stack that can render
def test_an_env_that_has_rendered_is_saved_and_shows_the_restored_world():
    small = partial(gymbal.make, "Reacher-v5", env_kwargs={"width": 48, "height": 48})
    require_exact_here({"Reacher": Case(small, calls=1, limit=0, renders=True)})
