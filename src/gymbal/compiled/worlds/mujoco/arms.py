"""Reacher, an arm that is paid for touching a target, and Pusher, one that pushes a cylinder to a goal."""

from __future__ import annotations

import math
from typing import Any

from gymbal.arrays.backend import Array
from gymbal.compiled.simulator import Simulator
from gymbal.compiled.worlds.mujoco.common import Action, act, add_noise, body_id, load, put, task


def reacher(xml_file: str = "reacher.xml", frame_skip: int = 2) -> Simulator:
    model = load(xml_file)
    tip, target = body_id(model, "fingertip"), body_id(model, "target")

    def reset(world: Any) -> None:
        add_noise(world, world.data.qpos, 0.1)
        x = y = math.inf
        while math.hypot(x, y) >= 0.2:
            x, y = world.uniform(-0.2, 0.2), world.uniform(-0.2, 0.2)
        world.data.qpos[-2], world.data.qpos[-1] = x, y
        add_noise(world, world.data.qvel, 0.005)
        world.data.qvel[-2:] = 0.0

    def step(world: Any, action: Action) -> tuple[float, bool]:
        world.reward_ctrl = -world.reward_control_weight * act(world, action)
        world.reward_dist = -world.reward_dist_weight * _distance(world, tip, target)
        return world.reward_dist + world.reward_ctrl, False

    def observe(world: Any, out: Array) -> None:
        data = world.data
        at = put(out, 4, data.qpos[2:])
        at = put(out, at, data.qvel[:2])
        for index in range(2):
            out[index], out[index + 2] = math.cos(data.qpos[index]), math.sin(data.qpos[index])
            out[at + index] = data.xpos[tip, index] - data.xpos[target, index]

    return task(
        model,
        frame_skip,
        10,
        parameters={"reward_dist_weight": 1.0, "reward_control_weight": 1.0},
        step_info=["reward_dist", "reward_ctrl"],
        max_episode_steps=50,
        reset=reset,
        step=step,
        observe=observe,
        camera={"trackbodyid": 0},
    )


def pusher(xml_file: str = "pusher_v5.xml", frame_skip: int = 5) -> Simulator:
    model = load(xml_file)
    tip, cylinder, goal = (body_id(model, name) for name in ("tips_arm", "object", "goal"))

    def reset(world: Any) -> None:
        x = y = 0.0
        while math.hypot(x, y) <= 0.17:
            x, y = world.uniform(-0.3, 0.0), world.uniform(-0.2, 0.2)
        world.data.qpos[-4], world.data.qpos[-3] = x, y
        world.data.qpos[-2:] = 0.0
        add_noise(world, world.data.qvel, 0.005)
        world.data.qvel[-4:] = 0.0

    def step(world: Any, action: Action) -> tuple[float, bool]:
        world.reward_ctrl = -world.reward_control_weight * act(world, action)
        world.reward_near = -world.reward_near_weight * _distance(world, cylinder, tip)
        world.reward_dist = -world.reward_dist_weight * _distance(world, cylinder, goal)
        return world.reward_dist + world.reward_ctrl + world.reward_near, False

    def observe(world: Any, out: Array) -> None:
        at = put(out, 0, world.data.qpos[:7])
        at = put(out, at, world.data.qvel[:7])
        for body in (tip, cylinder, goal):
            at = put(out, at, world.data.xpos[body])

    return task(
        model,
        frame_skip,
        23,
        parameters={"reward_near_weight": 0.5, "reward_dist_weight": 1.0, "reward_control_weight": 0.1},
        step_info=["reward_dist", "reward_ctrl", "reward_near"],
        max_episode_steps=100,
        reset=reset,
        step=step,
        observe=observe,
        camera={"trackbodyid": -1, "distance": 4.0},
    )


def _distance(world: Any, one: int, other: int) -> float:
    total = 0.0
    for axis in range(3):
        gap = world.data.xpos[one, axis] - world.data.xpos[other, axis]
        total += gap * gap
    return math.sqrt(total)
