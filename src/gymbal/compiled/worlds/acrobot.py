"""Swing up a chain of two links by its middle joint (Sutton, 1996), with Gymnasium's constants.

The chain is chaotic, so one bit of difference grows into another episode. Every operation therefore rounds
as Gymnasium's does, which rules out the faster sine of the kit.
"""

from __future__ import annotations

import math
from math import cos, pi, sin
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.arrays.backend import Array
from gymbal.compiled.simulator import Simulator
from gymbal.compiled.worlds.arithmetic import clip, single
from gymbal.compiled.worlds.canvas import ACCENT, BODY, GROUND, INK, Canvas

GRAVITY, SECONDS, TOP_SPIN, TOP_BEND_SPIN = 9.8, 0.2, 4 * pi, 9 * pi

Motion = tuple[float, ...]
"""The upper link's angle, the bend at the joint, and their speeds; or the rates of these four."""


def reset(world: Any) -> None:
    world.angle = single(world.uniform(world.low, world.high), True)
    world.bend = single(world.uniform(world.low, world.high), True)
    world.spin = single(world.uniform(world.low, world.high), True)
    world.bend_spin = single(world.uniform(world.low, world.high), True)


def step(world: Any, action: int) -> tuple[float, bool]:
    start, torque = (world.angle, world.bend, world.spin, world.bend_spin), action - 1.0
    first = _rates(start, torque)  # the four stages of Runge and Kutta's method
    second = _rates(_add(start, SECONDS / 2, first), torque)
    third = _rates(_add(start, SECONDS / 2, second), torque)
    fourth = _rates(_add(start, SECONDS, third), torque)
    end = _add(start, SECONDS / 6, _add(_add(_add(first, 2.0, second), 2.0, third), 1.0, fourth))
    world.angle, world.bend = _wrap(end[0]), _wrap(end[1])
    world.spin = clip(end[2], -TOP_SPIN, TOP_SPIN)
    world.bend_spin = clip(end[3], -TOP_BEND_SPIN, TOP_BEND_SPIN)
    is_up = -cos(world.angle) - cos(world.bend + world.angle) > 1.0
    return 0.0 if is_up else -1.0, is_up


def _rates(motion: Motion, torque: float) -> Motion:
    """The equations of motion. A link's length, mass and moment are 1, and its weight acts at its middle."""
    angle, bend, spin, bend_spin = motion
    across, along = sin(bend), cos(bend)
    inertia, coupling = 0.25 + (1.25 + along) + 1.0 + 1.0, 0.25 + 0.5 * along + 1.0
    lower_load = 0.5 * GRAVITY * cos(angle + bend - pi / 2)
    whirl = -0.5 * _square(bend_spin) * across - bend_spin * spin * across
    load = whirl + 1.5 * GRAVITY * cos(angle - pi / 2) + lower_load
    drive = torque + coupling / inertia * load - 0.5 * _square(spin) * across - lower_load
    bend_twist = drive / (1.25 - _square(coupling) / inertia)
    return spin, bend_spin, -(coupling * bend_twist + load) / inertia, bend_twist


def _add(a: Motion, factor: float, b: Motion) -> Motion:
    return a[0] + factor * b[0], a[1] + factor * b[1], a[2] + factor * b[2], a[3] + factor * b[3]


def _square(x: float) -> float:
    """C's `pow(x, 2)`, whose last bit may not be that of `x * x`. The compiler must not see a constant 2."""
    return math.pow(x, 2.0 + 0.0 * x)


def _wrap(angle: float) -> float:
    while pi < abs(angle) < 1e6:  # a far larger angle would never come down
        angle -= math.copysign(2 * pi, angle)
    return angle


def observe(world: Any) -> tuple[float, ...]:
    return cos(world.angle), sin(world.angle), cos(world.bend), sin(world.bend), world.spin, world.bend_spin


def render(world: Any) -> Array:
    canvas, joint = Canvas(400, 400, centre=(0, 0), span=4.4), (sin(world.angle), -cos(world.angle))
    tip = joint[0] + sin(world.angle + world.bend), joint[1] - cos(world.angle + world.bend)
    canvas.line((-2.2, 1), (2.2, 1), 0.01, GROUND)
    for start, end, colour in ((0, 0), joint, BODY), (joint, tip, ACCENT):
        canvas.line(start, end, 0.09, colour)
        canvas.disc(start, 0.05, INK)
    return canvas.pixels


_BOUNDS = np.array([1, 1, 1, 1, TOP_SPIN, TOP_BEND_SPIN], np.float32)

ACROBOT = Simulator(
    observation_space=spaces.Box(-_BOUNDS, _BOUNDS),
    action_space=spaces.Discrete(3),
    state=("angle", "bend", "spin", "bend_spin"),
    options={"low": -0.1, "high": 0.1},
    reset=reset,
    step=step,
    observe=observe,
    max_episode_steps=500,
    render=render,
    render_fps=15,
)
