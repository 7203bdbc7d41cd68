"""Gymnasium's MuJoCo tasks. A function makes each `Simulator` from the arguments that fix its shapes."""

from collections.abc import Callable

from gymbal.compiled.simulator import Simulator
from gymbal.compiled.worlds.mujoco import ant, arms, humanoids, pendulums, runners, swimmer

TASKS: dict[str, Callable[..., Simulator]] = {
    "Ant-v5": ant.ant,
    "HalfCheetah-v5": runners.half_cheetah,
    "Hopper-v5": runners.hopper,
    "Humanoid-v5": humanoids.humanoid,
    "HumanoidStandup-v5": humanoids.humanoid_standup,
    "InvertedDoublePendulum-v5": pendulums.inverted_double_pendulum,
    "InvertedPendulum-v5": pendulums.inverted_pendulum,
    "Pusher-v5": arms.pusher,
    "Reacher-v5": arms.reacher,
    "Swimmer-v5": swimmer.swimmer,
    "Walker2d-v5": runners.walker,
}
