"""Swimmer: a chain of three links in a thick fluid, which is paid for moving along x."""

from __future__ import annotations

from typing import Any

from gymbal.arrays.backend import Array
from gymbal.compiled.simulator import Simulator
from gymbal.compiled.worlds.mujoco.common import (
    PLACE,
    Action,
    act,
    load,
    locate,
    put,
    speed,
    start_uniform,
    task,
)


def swimmer(
    xml_file: str = "swimmer.xml",
    frame_skip: int = 4,
    exclude_current_positions_from_observation: bool = True,
) -> Simulator:
    model, skipped = load(xml_file), 2 * int(exclude_current_positions_from_observation)

    def reset(world: Any) -> None:
        start_uniform(world)
        locate(world)

    def step(world: Any, action: Action) -> tuple[float, bool]:
        x, y = world.data.qpos[0], world.data.qpos[1]
        world.reward_ctrl = -world.ctrl_cost_weight * act(world, action)
        locate(world)
        world.x_velocity = speed(world, x, world.x_position)
        world.y_velocity = speed(world, y, world.y_position)
        world.reward_forward = world.forward_reward_weight * world.x_velocity
        return world.reward_forward + world.reward_ctrl, False

    def observe(world: Any, out: Array) -> None:
        at = put(out, 0, world.data.qpos[skipped:])
        put(out, at, world.data.qvel)

    return task(
        model,
        frame_skip,
        model.nq + model.nv - skipped,
        parameters={"forward_reward_weight": 1.0, "ctrl_cost_weight": 1e-4, "reset_noise_scale": 0.1},
        reset_info=PLACE,
        step_info=["x_velocity", "y_velocity", "reward_forward", "reward_ctrl"],
        reset=reset,
        step=step,
        observe=observe,
    )
