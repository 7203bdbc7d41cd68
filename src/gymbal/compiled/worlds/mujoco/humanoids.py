"""Humanoid, which is paid for walking along x, and HumanoidStandup, which is paid for rising."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from gymbal.arrays.backend import Array
from gymbal.compiled.simulator import Simulator
from gymbal.compiled.worlds.mujoco import common
from gymbal.compiled.worlds.mujoco.common import Action, act, locate, put, speed, squares, start_uniform

_TENDONS = ("tendon_length", "tendon_velocity")
_CAMERA = {"trackbodyid": 1, "distance": 4.0, "elevation": -20.0}


def _task(
    rules: dict[str, Any],
    xml_file: str,
    frame_skip: int = 5,
    exclude_current_positions_from_observation: bool = True,
    include_cinert_in_observation: bool = True,
    include_cvel_in_observation: bool = True,
    include_qfrc_actuator_in_observation: bool = True,
    include_cfrc_ext_in_observation: bool = True,
) -> Simulator:
    """Either task. They observe alike, and `rules` has their other arguments of `common.task`."""
    model, skipped = common.load(xml_file), 2 * int(exclude_current_positions_from_observation)

    def observe(world: Any, out: Array) -> None:
        at = put(out, 0, world.data.qpos[skipped:])
        at = put(out, at, world.data.qvel)
        if include_cinert_in_observation:
            at = put(out, at, world.data.cinert[1:])
        if include_cvel_in_observation:
            at = put(out, at, world.data.cvel[1:])
        if include_qfrc_actuator_in_observation:
            at = put(out, at, world.data.qfrc_actuator[6:])
        if include_cfrc_ext_in_observation:
            put(out, at, world.data.cfrc_ext[1:])

    size = model.nq + model.nv - skipped
    size += 10 * (model.nbody - 1) * include_cinert_in_observation
    size += 6 * (model.nbody - 1) * include_cvel_in_observation
    size += (model.nv - 6) * include_qfrc_actuator_in_observation
    size += 6 * (model.nbody - 1) * include_cfrc_ext_in_observation
    return common.task(model, frame_skip, size, observe=observe, **rules)


def _reset_walking(world: Any) -> None:
    start_uniform(world)
    world.forward()
    locate(world)
    _note_tendons(world)


def _step_walking(world: Any, action: Action) -> tuple[float, bool]:
    x, y = _mass_center(world, 0), _mass_center(world, 1)
    world.reward_ctrl = -world.ctrl_cost_weight * act(world, action)
    locate(world)
    _note_tendons(world)
    world.x_velocity = speed(world, x, _mass_center(world, 0))
    world.y_velocity = speed(world, y, _mass_center(world, 1))
    healthy = world.healthy_z_range[0] < world.data.qpos[2] < world.healthy_z_range[1]
    world.reward_forward = world.forward_reward_weight * world.x_velocity
    world.reward_survive = world.healthy_reward if healthy else 0.0
    world.reward_contact = -_contact_cost(world, world.contact_cost_weight, world.contact_cost_range)
    reward = world.reward_forward + world.reward_survive + world.reward_ctrl + world.reward_contact
    return reward, world.terminate_when_unhealthy and not healthy


_WALKING = {
    "parameters": {
        "forward_reward_weight": 1.25,
        "ctrl_cost_weight": 0.1,
        "contact_cost_weight": 5e-7,
        "contact_cost_range": (-math.inf, 10.0),
        "healthy_reward": 5.0,
        "terminate_when_unhealthy": True,
        "healthy_z_range": (1.0, 2.0),
        "reset_noise_scale": 1e-2,
    },
    "reset_info": [*common.PLACE, *_TENDONS],
    "step_info": [
        "x_velocity",
        "y_velocity",
        "reward_survive",
        "reward_forward",
        "reward_ctrl",
        "reward_contact",
    ],
    "reset": _reset_walking,
    "step": _step_walking,
    "camera": {**_CAMERA, "lookat": (0, 0, 2.0)},
}
humanoid = partial(_task, _WALKING, xml_file="humanoid.xml")


def _reset_rising(world: Any) -> None:
    start_uniform(world)
    world.forward()
    _note_pose(world)


def _step_rising(world: Any, action: Action) -> tuple[float, bool]:
    world.reward_quadctrl = -world.ctrl_cost_weight * act(world, action)
    _note_pose(world)
    world.reward_linup = world.data.qpos[2] / world.model.opt.timestep
    world.reward_impact = -_contact_cost(world, world.impact_cost_weight, world.impact_cost_range)
    return world.reward_linup + world.reward_quadctrl + world.reward_impact + 1, False


_RISING = {
    "parameters": {
        "uph_cost_weight": 1.0,  # Gymnasium takes it, and does not use it
        "ctrl_cost_weight": 0.1,
        "impact_cost_weight": 5e-7,
        "impact_cost_range": (-math.inf, 10.0),
        "reset_noise_scale": 1e-2,
    },
    "reset_info": ["x_position", "y_position", "z_distance_from_origin", *_TENDONS],
    "step_info": ["reward_linup", "reward_quadctrl", "reward_impact"],
    "reset": _reset_rising,
    "step": _step_rising,
    "camera": {**_CAMERA, "lookat": (0, 0, 0.8925)},
}
humanoid_standup = partial(_task, _RISING, xml_file="humanoidstandup.xml")


def _note_pose(world: Any) -> None:
    world.x_position, world.y_position = world.data.qpos[0], world.data.qpos[1]
    world.z_distance_from_origin = world.data.qpos[2] - world.model.qpos0[2]
    _note_tendons(world)


def _note_tendons(world: Any) -> None:
    put(world.tendon_length, 0, world.data.ten_length)
    put(world.tendon_velocity, 0, world.data.ten_velocity)


def _mass_center(world: Any, axis: int) -> float:
    moment = total = 0.0
    for body, mass in enumerate(world.model.body_mass):
        moment += mass * world.data.xipos[body, axis]
        total += mass
    return moment / total


def _contact_cost(world: Any, weight: float, bounds: Array) -> float:
    return float(min(max(weight * squares(world.data.cfrc_ext), bounds[0]), bounds[1]))
