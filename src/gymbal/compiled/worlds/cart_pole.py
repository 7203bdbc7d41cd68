"""Balance a pole on a cart (Barto, Sutton and Anderson, 1983), with Gymnasium's constants."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.arrays.backend import Array
from gymbal.compiled.simulator import Simulator
from gymbal.compiled.trig import cos, sin
from gymbal.compiled.worlds.canvas import ACCENT, BODY, GROUND, INK, Canvas

GRAVITY, PUSH, SECONDS = 9.8, 10.0, 0.02
POLE_MASS, HALF_POLE = 0.1, 0.5
MASS = POLE_MASS + 1.0
MOMENT = POLE_MASS * HALF_POLE
TRACK, LEAN = 2.4, 12 * 2 * math.pi / 360


def reset(world: Any) -> None:
    world.position = world.uniform(world.low, world.high)
    world.velocity = world.uniform(world.low, world.high)
    world.angle = world.uniform(world.low, world.high)
    world.spin = world.uniform(world.low, world.high)


def step(world: Any, action: int) -> tuple[float, bool]:
    across, up = sin(world.angle), cos(world.angle)
    drive = ((PUSH if action == 1 else -PUSH) + MOMENT * (world.spin * world.spin) * across) / MASS
    inertia = HALF_POLE * (4 / 3 - POLE_MASS * (up * up) / MASS)
    twist = (GRAVITY * across - up * drive) / inertia
    world.position += SECONDS * world.velocity
    world.velocity += SECONDS * (drive - MOMENT * twist * up / MASS)
    world.angle += SECONDS * world.spin
    world.spin += SECONDS * twist
    has_failed = (abs(world.position) > TRACK) | (abs(world.angle) > LEAN)
    return (-1.0 if has_failed else 0.0) if world.sutton_barto_reward else 1.0, has_failed


def observe(world: Any) -> tuple[float, ...]:
    return world.position, world.velocity, world.angle, world.spin


def render(world: Any) -> Array:
    canvas, x = Canvas(600, 400, centre=(0, 0.7), span=2 * TRACK + 0.8), world.position
    canvas.line((-TRACK, -0.22), (TRACK, -0.22), 0.02, GROUND)
    canvas.line((x - 0.17, 0), (x + 0.17, 0), 0.11, BODY)
    for wheel in (x - 0.16, x + 0.16):
        canvas.disc((wheel, -0.13), 0.07, INK)
    tip = (x + 2 * HALF_POLE * math.sin(world.angle), 2 * HALF_POLE * math.cos(world.angle))
    canvas.line((x, 0), tip, 0.035, ACCENT)
    canvas.disc((x, 0), 0.03, INK)
    return canvas.pixels


_BOUNDS = np.array([2 * TRACK, np.inf, 2 * LEAN, np.inf], np.float32)

CART_POLE = Simulator(
    observation_space=spaces.Box(-_BOUNDS, _BOUNDS),
    action_space=spaces.Discrete(2),
    state=("position", "velocity", "angle", "spin"),
    parameters={"sutton_barto_reward": False},
    options={"low": -0.05, "high": 0.05},
    reset=reset,
    step=step,
    observe=observe,
    max_episode_steps=500,
    render=render,
    render_fps=50,
)
