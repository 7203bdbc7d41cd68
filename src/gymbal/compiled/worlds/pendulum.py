"""Swing a rod upright with too little torque to lift it, with Gymnasium's constants."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.arrays.backend import Array
from gymbal.compiled.simulator import Simulator
from gymbal.compiled.trig import cos, sin
from gymbal.compiled.worlds.arithmetic import FLOAT32_WINS, clip, single
from gymbal.compiled.worlds.canvas import ACCENT, INK, Canvas

TOP_SPIN, TOP_TORQUE, SECONDS = 8.0, 2.0, 0.05


def reset(world: Any) -> None:
    world.angle = world.uniform(-world.x_init, world.x_init)
    world.spin = world.uniform(-world.y_init, world.y_init)


def step(world: Any, action: tuple[float]) -> tuple[float, bool]:
    torque = clip(action[0], -TOP_TORQUE, TOP_TORQUE)
    lean = world.angle - math.tau * np.floor(world.angle / math.tau + 0.5)
    effort = single(single(0.001, FLOAT32_WINS) * single(torque * torque, FLOAT32_WINS), FLOAT32_WINS)
    cost = lean * lean + 0.1 * (world.spin * world.spin) + effort
    twist = 3 * world.g / 2 * sin(world.angle) + single(3 * torque, FLOAT32_WINS)
    world.spin = clip(world.spin + twist * SECONDS, -TOP_SPIN, TOP_SPIN)
    world.angle += world.spin * SECONDS
    return -cost, False


def observe(world: Any) -> tuple[float, ...]:
    return cos(world.angle), sin(world.angle), world.spin


def render(world: Any) -> Array:
    canvas = Canvas(400, 400, centre=(0, 0), span=2.8)
    canvas.line((0, 0), (-math.sin(world.angle), math.cos(world.angle)), 0.08, ACCENT)
    canvas.disc((0, 0), 0.04, INK)
    return canvas.pixels


_BOUNDS = np.array([1, 1, TOP_SPIN], np.float32)

PENDULUM = Simulator(
    observation_space=spaces.Box(-_BOUNDS, _BOUNDS),
    action_space=spaces.Box(-TOP_TORQUE, TOP_TORQUE, (1,)),
    state=("angle", "spin"),
    parameters={"g": 10.0},
    options={"x_init": math.pi, "y_init": 1.0},
    reset=reset,
    step=step,
    observe=observe,
    max_episode_steps=200,
    render=render,
    render_fps=30,
)
