"""InvertedPendulum and InvertedDoublePendulum: a cart that is paid for balancing one pole, or two."""

from __future__ import annotations

import math
from typing import Any

from gymbal.arrays.backend import Array
from gymbal.compiled.simulator import Simulator
from gymbal.compiled.worlds.mujoco.common import Action, act, load, put, start_normal, start_uniform, task


def inverted_pendulum(xml_file: str = "inverted_pendulum.xml", frame_skip: int = 2) -> Simulator:
    def step(world: Any, action: Action) -> tuple[float, bool]:
        act(world, action)
        has_fallen = abs(world.data.qpos[1]) > 0.2
        world.reward_survive = 0.0 if has_fallen else 1.0
        return world.reward_survive, has_fallen

    def observe(world: Any, out: Array) -> None:
        at = put(out, 0, world.data.qpos)
        put(out, at, world.data.qvel)

    return task(
        load(xml_file),
        frame_skip,
        4,
        parameters={"reset_noise_scale": 0.01},
        step_info=["reward_survive"],
        reset=start_uniform,
        step=step,
        observe=observe,
        camera={"trackbodyid": 0, "distance": 2.04},
    )


def inverted_double_pendulum(
    xml_file: str = "inverted_double_pendulum.xml", frame_skip: int = 5
) -> Simulator:
    def step(world: Any, action: Action) -> tuple[float, bool]:
        act(world, action)
        x, height, qvel = world.data.site_xpos[0, 0], world.data.site_xpos[0, 2], world.data.qvel
        has_fallen = height <= 1
        world.reward_survive = 0.0 if has_fallen else world.healthy_reward
        world.distance_penalty = -(0.01 * x**2 + (height - 2) ** 2)
        world.velocity_penalty = -(1e-3 * qvel[1] ** 2 + 5e-3 * qvel[2] ** 2)
        return world.reward_survive + world.distance_penalty + world.velocity_penalty, has_fallen

    def observe(world: Any, out: Array) -> None:
        out[0] = world.data.qpos[0]
        for pole in (1, 2):
            out[pole], out[pole + 2] = math.sin(world.data.qpos[pole]), math.cos(world.data.qpos[pole])
        at = put(out, 5, world.data.qvel, -10.0, 10.0)
        put(out, at, world.data.qfrc_constraint[:1], -10.0, 10.0)

    return task(
        load(xml_file),
        frame_skip,
        9,
        parameters={"healthy_reward": 10.0, "reset_noise_scale": 0.1},
        step_info=["reward_survive", "distance_penalty", "velocity_penalty"],
        reset=start_normal,
        step=step,
        observe=observe,
    )
