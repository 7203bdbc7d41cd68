"""Ant: a robot on four legs, which is paid for walking along x."""

from __future__ import annotations

from typing import Any

from gymbal.arrays.backend import Array
from gymbal.compiled.simulator import Simulator
from gymbal.compiled.worlds.mujoco import common
from gymbal.compiled.worlds.mujoco.common import Action, act, locate, put, speed, squares, start_normal


def ant(
    xml_file: str = "ant.xml",
    frame_skip: int = 5,
    main_body: int | str = 1,
    exclude_current_positions_from_observation: bool = True,
    include_cfrc_ext_in_observation: bool = True,
) -> Simulator:
    model, skipped = common.load(xml_file), 2 * int(exclude_current_positions_from_observation)
    torso = common.body_id(model, main_body)

    def reset(world: Any) -> None:
        start_normal(world)
        locate(world)

    def step(world: Any, action: Action) -> tuple[float, bool]:
        data, heights, forces = world.data, world.healthy_z_range, world.contact_force_range
        x, y = data.xpos[torso, 0], data.xpos[torso, 1]
        world.reward_ctrl = -world.ctrl_cost_weight * act(world, action)
        locate(world)
        world.x_velocity = speed(world, x, data.xpos[torso, 0])
        world.y_velocity = speed(world, y, data.xpos[torso, 1])
        healthy = heights[0] <= data.qpos[2] <= heights[1]
        world.reward_forward = world.forward_reward_weight * world.x_velocity
        world.reward_survive = world.healthy_reward if healthy else 0.0
        world.reward_contact = -world.contact_cost_weight * squares(data.cfrc_ext, forces[0], forces[1])
        reward = world.reward_forward + world.reward_survive + world.reward_ctrl + world.reward_contact
        return reward, world.terminate_when_unhealthy and not healthy

    def observe(world: Any, out: Array) -> None:
        at = put(out, 0, world.data.qpos[skipped:])
        at = put(out, at, world.data.qvel)
        if include_cfrc_ext_in_observation:
            put(out, at, world.data.cfrc_ext[1:], world.contact_force_range[0], world.contact_force_range[1])

    return common.task(
        model,
        frame_skip,
        model.nq + model.nv - skipped + 6 * (model.nbody - 1) * include_cfrc_ext_in_observation,
        parameters={
            "forward_reward_weight": 1.0,
            "ctrl_cost_weight": 0.5,
            "contact_cost_weight": 5e-4,
            "healthy_reward": 1.0,
            "terminate_when_unhealthy": True,
            "healthy_z_range": (0.2, 1.0),
            "contact_force_range": (-1.0, 1.0),
            "reset_noise_scale": 0.1,
        },
        reset_info=common.PLACE,
        step_info=[
            "x_velocity",
            "y_velocity",
            "reward_forward",
            "reward_ctrl",
            "reward_contact",
            "reward_survive",
        ],
        reset=reset,
        step=step,
        observe=observe,
        camera={"distance": 4.0},
    )
