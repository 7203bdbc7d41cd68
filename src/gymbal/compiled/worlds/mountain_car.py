"""Rock a weak car out of a valley (Moore, 1990), with Gymnasium's constants."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.arrays.backend import Array
from gymbal.compiled.simulator import Simulator
from gymbal.compiled.trig import cos
from gymbal.compiled.worlds.arithmetic import FLOAT32_WINS, clip, single
from gymbal.compiled.worlds.canvas import ACCENT, BODY, GROUND, INK, Canvas, Point

LEFT, RIGHT, TOP_SPEED, GRAVITY = -1.2, 0.6, 0.07, 0.0025
FORCE, FLAG = 0.001, 0.5
CONTINUOUS_FORCE, CONTINUOUS_FLAG = 0.0015, 0.45


def reset(world: Any) -> None:
    world.position = world.uniform(world.low, world.high)
    world.velocity = 0.0


def step(world: Any, action: int) -> tuple[float, bool]:
    return -1.0, _roll(world, (action - 1) * FORCE - GRAVITY * cos(3 * world.position), FLAG, False)


def step_continuous(world: Any, action: tuple[float]) -> tuple[float, bool]:
    # Gymnasium keeps this car's state in float32 from its first step on, and a clipped action in float64.
    is_single = FLOAT32_WINS & (world.steps > 0)
    is_single_push = FLOAT32_WINS & (abs(action[0]) <= 1)
    engine = single(clip(action[0], -1.0, 1.0) * single(CONTINUOUS_FORCE, is_single_push), is_single_push)
    slope = single(GRAVITY * cos(single(3 * world.position, is_single)), is_single_push)
    has_arrived = _roll(world, single(engine - slope, is_single | is_single_push), CONTINUOUS_FLAG, is_single)
    world.position, world.velocity = single(world.position, True), single(world.velocity, True)
    return (100.0 if has_arrived else 0.0) - action[0] * action[0] * 0.1, has_arrived


def _roll(world: Any, acceleration: float, flag: float, is_single: bool) -> Any:
    velocity = single(clip(world.velocity + acceleration, -TOP_SPEED, TOP_SPEED), is_single)
    position = single(clip(world.position + velocity, LEFT, RIGHT), is_single)
    world.position = position
    world.velocity = 0.0 if (position == single(LEFT, is_single)) & (velocity < 0) else velocity
    return (position >= single(flag, is_single)) & (world.velocity >= single(world.goal_velocity, is_single))


def observe(world: Any) -> tuple[float, float]:
    return world.position, world.velocity


def render(flag: float, world: Any) -> Array:
    canvas = _canvas()
    canvas.pixels[...] = _scenery(flag)
    x, y = world.position, _height(world.position)
    slope = math.atan(1.35 * math.cos(3 * x))

    def on_car(ahead: float, above: float) -> Point:
        sine, cosine = math.sin(slope), math.cos(slope)
        return x + ahead * cosine - above * sine, y + ahead * sine + above * cosine

    canvas.line(on_car(-0.04, 0.05), on_car(0.04, 0.05), 0.028, BODY)
    for wheel in (-0.038, 0.038):
        canvas.disc(on_car(wheel, 0.018), 0.018, INK)
    return canvas.pixels


def _height(x: Any) -> Any:
    return 0.55 + 0.45 * np.sin(3 * x)


def _canvas() -> Canvas:
    return Canvas(600, 400, centre=((LEFT + RIGHT) / 2, 0.62), span=RIGHT - LEFT + 0.1)


@cache
def _scenery(flag: float) -> Array:
    canvas, foot = _canvas(), _height(flag)
    canvas.fill_below(_height(canvas.xs), GROUND)
    canvas.line((flag + 0.02, foot + 0.13), (flag + 0.055, foot + 0.13), 0.02, ACCENT)
    canvas.line((flag, foot), (flag, foot + 0.15), 0.004, INK)
    return canvas.pixels


MOUNTAIN_CAR = Simulator(
    observation_space=spaces.Box(*np.array([[LEFT, -TOP_SPEED], [RIGHT, TOP_SPEED]], np.float32)),
    action_space=spaces.Discrete(3),
    reward_space=spaces.Box(-1, 0, ()),
    state=("position", "velocity"),
    parameters={"goal_velocity": 0.0},
    options={"low": -0.6, "high": -0.4},
    reset=reset,
    step=step,
    observe=observe,
    max_episode_steps=200,
    render=partial(render, FLAG),
    render_fps=30,
)

MOUNTAIN_CAR_CONTINUOUS = replace(
    MOUNTAIN_CAR,
    action_space=spaces.Box(-1, 1, (1,)),
    reward_space=spaces.Box(-np.inf, np.inf, ()),  # an action outside its bounds costs more
    step=step_continuous,
    max_episode_steps=999,
    render=partial(render, CONTINUOUS_FLAG),
)
