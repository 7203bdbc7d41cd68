"""HalfCheetah, Hopper and Walker2d: robots in an upright plane, which are paid for running along it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from gymbal.arrays.backend import Array
from gymbal.compiled.simulator import Simulator
from gymbal.compiled.worlds.mujoco.common import (
    Action,
    act,
    load,
    put,
    speed,
    start_normal,
    start_uniform,
    task,
)

_STEP_INFO = ("x_velocity", "reward_forward", "reward_ctrl")


def half_cheetah(
    xml_file: str = "half_cheetah.xml",
    frame_skip: int = 5,
    exclude_current_positions_from_observation: bool = True,
) -> Simulator:
    model, skipped = load(xml_file), int(exclude_current_positions_from_observation)

    def reset(world: Any) -> None:
        start_normal(world)
        world.x_position = world.data.qpos[0]

    return task(
        model,
        frame_skip,
        model.nq + model.nv - skipped,
        parameters={"forward_reward_weight": 1.0, "ctrl_cost_weight": 0.1, "reset_noise_scale": 0.1},
        reset_info=["x_position"],
        step_info=_STEP_INFO,
        reset=reset,
        step=lambda world, action: (_run(world, action), False),
        observe=_observer(skipped, math.inf),
        camera={"distance": 4.0},
    )


def hopper(
    xml_file: str = "hopper.xml", frame_skip: int = 4, exclude_current_positions_from_observation: bool = True
) -> Simulator:
    def is_healthy(world: Any) -> bool:
        low, high = world.healthy_state_range[0], world.healthy_state_range[1]
        healthy = _is_upright(world)
        for position in world.data.qpos[2:]:
            healthy &= low < position < high
        for velocity in world.data.qvel:
            healthy &= low < velocity < high
        return healthy

    ranges = {"healthy_z_range": (0.7, math.inf), "healthy_angle_range": (-0.2, 0.2)}
    ranges["healthy_state_range"] = (-100.0, 100.0)
    return _upright(
        xml_file, frame_skip, int(exclude_current_positions_from_observation), is_healthy, ranges, 3.0
    )


def walker(
    xml_file: str = "walker2d_v5.xml",
    frame_skip: int = 4,
    exclude_current_positions_from_observation: bool = True,
) -> Simulator:
    ranges = {"healthy_z_range": (0.8, 2.0), "healthy_angle_range": (-1.0, 1.0)}
    return _upright(
        xml_file, frame_skip, int(exclude_current_positions_from_observation), _is_upright, ranges, 4.0
    )


def _upright(
    xml_file: str,
    frame_skip: int,
    skipped: int,
    is_healthy: Callable[[Any], bool],
    ranges: dict[str, tuple[float, float]],
    camera_distance: float,
) -> Simulator:
    """The task of a robot that must not fall."""
    model = load(xml_file)

    def reset(world: Any) -> None:
        start_uniform(world)
        world.x_position = world.data.qpos[0]
        world.z_distance_from_origin = world.data.qpos[1] - world.model.qpos0[1]

    def step(world: Any, action: Action) -> tuple[float, bool]:
        reward, healthy = _run(world, action), is_healthy(world)
        world.z_distance_from_origin = world.data.qpos[1] - world.model.qpos0[1]
        world.reward_survive = world.healthy_reward if healthy else 0.0
        return reward + world.reward_survive, world.terminate_when_unhealthy and not healthy

    return task(
        model,
        frame_skip,
        model.nq + model.nv - skipped,
        parameters={
            "forward_reward_weight": 1.0,
            "ctrl_cost_weight": 1e-3,
            "healthy_reward": 1.0,
            "terminate_when_unhealthy": True,
            "reset_noise_scale": 5e-3,
            **ranges,
        },
        reset_info=["x_position", "z_distance_from_origin"],
        step_info=[*_STEP_INFO, "reward_survive"],
        reset=reset,
        step=step,
        observe=_observer(skipped, 10.0),
        camera={"trackbodyid": 2, "distance": camera_distance, "lookat": (0, 0, 1.15), "elevation": -20.0},
    )


def _run(world: Any, action: Action) -> float:
    """Take a step, and return the reward for speed less the cost of the action."""
    before = world.data.qpos[0]
    world.reward_ctrl = -world.ctrl_cost_weight * act(world, action)
    world.x_position = world.data.qpos[0]
    world.x_velocity = speed(world, before, world.x_position)
    world.reward_forward = world.forward_reward_weight * world.x_velocity
    return float(world.reward_forward + world.reward_ctrl)


def _is_upright(world: Any) -> bool:
    heights, angles, qpos = world.healthy_z_range, world.healthy_angle_range, world.data.qpos
    return bool(heights[0] < qpos[1] < heights[1] and angles[0] < qpos[2] < angles[1])


def _observer(skipped: int, top_speed: float) -> Callable[[Any, Array], None]:
    def observe(world: Any, out: Array) -> None:
        at = put(out, 0, world.data.qpos[skipped:])
        put(out, at, world.data.qvel, -top_speed, top_speed)

    return observe
