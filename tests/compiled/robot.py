"""A puck under a moving paddle, as a compiled simulator, and the same world in MuJoCo's own bindings."""

import copy

import mujoco
import numpy as np
from gymnasium import spaces

from gymbal.compiled import Simulator

XML = """
<mujoco>
  <size memory="40K"/>
  <worldbody>
    <light pos="0 0 3"/>
    <camera name="above" pos="0 0 1"/>
    <camera name="sky" pos="0 0 1" euler="180 0 0"/>
    <geom name="floor" type="plane" size="1 1 1"/>
    <body name="puck" pos="0 0 0.05">
      <joint name="x" type="slide" axis="1 0 0"/>
      <joint name="z" type="slide" axis="0 0 1"/>
      <geom size="0.05" rgba="1 0 0 1"/>
      <site name="skin" size="0.06" rgba="0 0 0 0"/>
    </body>
    <body name="paddle" mocap="true" pos="0.3 0 0.05"><geom type="box" size="0.02 0.1 0.04"/></body>
  </worldbody>
  <actuator><general joint="x" dyntype="filter" dynprm="0.01" gear="9"/></actuator>
  <sensor><touch site="skin"/><framelinvel objtype="site" objname="skin"/></sensor>
</mujoco>
"""
MODEL = mujoco.MjModel.from_xml_string(XML)
NONE, EXPLODE, BAD_CONTROL, SHARED_FIELD, ENGINE_ERROR, OUT_OF_RANGE, LATE_WRITE = range(7)


def reset(world):
    if world.draws:
        world.model.body_mass[1] = world.uniform(0.2, 2.0)
        world.model.geom_friction[1, 0] = world.uniform(1.0, 2.0)
        world.model.opt.gravity[2] = world.uniform(-12.0, -3.0)
    world.data.qpos[0] = world.uniform(-0.1, 0.1)


def step(world, action):
    data, trick = world.data, world.trick if world.steps == 2 else NONE
    before = data.site_xpos[0, 0]
    data.ctrl[0] = np.nan if trick == BAD_CONTROL else action[0]
    data.mocap_pos[0, 0] -= 0.02
    if trick == EXPLODE:
        data.qfrc_applied[0] = 1e30
    elif trick == SHARED_FIELD:
        world.model.dof_damping[0] = 1.0
    elif trick == ENGINE_ERROR:
        world.model.geom_friction[1, 0], world.model.opt.timestep = 1.0, 0.0
        world.model.body_ipos[1, 0] = 0.1
    elif trick == OUT_OF_RANGE:
        data.ctrl[world.steps] = 0.0
    world.simulate(5)
    if trick == LATE_WRITE:
        world.model.dof_damping[0] = 1.0
    return data.site_xpos[0, 0] - before, data.qpos[0] < -0.2


def observe(world, out):
    data = world.data
    out[0], out[1], out[2], out[3] = data.qpos[0], data.qpos[1], data.act[0], data.time
    out[4], out[5], out[6], out[7] = data.sensordata[0], data.sensordata[1], data.ncon, data.cfrc_ext[1, 5]
    out[8], out[9] = data.subtree_linvel[1, 0], data.qfrc_inverse[0]
    out[10] = world.model.body_subtreemass[0]


PUCK = Simulator(
    model=MODEL,
    model_fields=["body_mass", "body_ipos", "geom_friction", "geom_pos", "opt.gravity", "opt.timestep"],
    observation_space=spaces.Box(-np.inf, np.inf, (11,), np.float64),
    action_space=spaces.Box(-1.0, 1.0, (1,)),
    parameters={"draws": True, "trick": NONE},
    reset=reset,
    step=step,
    observe=observe,
    max_episode_steps=30,
    camera="above",
)


class Original:
    """One world with an MjModel and an MjData of its own, on which the same functions run as plain Python."""

    def __init__(self, seed, draws=True):
        self.model, self.draws, self.trick = copy.copy(MODEL), draws, NONE
        self.data, self.uniform = mujoco.MjData(self.model), np.random.default_rng(seed).uniform

    def start(self):
        mujoco.mj_resetData(self.model, self.data)
        self.steps = 0
        reset(self)
        mujoco.mj_setConst(self.model, mujoco.MjData(self.model))
        mujoco.mj_forward(self.model, self.data)

    def simulate(self, steps):
        mujoco.mj_step(self.model, self.data, steps)
        mujoco.mj_rnePostConstraint(self.model, self.data)
        self.steps += 1

    def observation(self):
        mujoco.mj_subtreeVel(self.model, self.data)
        observe(self, out := np.zeros(11))
        return out
