"""Three agents cover three landmarks and avoid each other (Lowe et al., 2017), with mpe2's constants."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.arrays.backend import Array
from gymbal.compiled.simulator import Simulator
from gymbal.compiled.worlds.canvas import BODY, INK, Canvas

COUNT, RADIUS, SECONDS, DAMPING = 3, 0.15, 0.1, 0.25
PUSHES = np.array([(0, 0), (-5, 0), (5, 0), (0, -5), (0, 5)], float)
STIFFNESS, SOFTNESS = 100.0, 0.001
REACH = 2 * RADIUS + 50 * SOFTNESS
"""Beyond this distance, the force between two agents is below 1e-22."""


def reset(world: Any) -> None:
    for points in (world.position, world.landmarks):
        for index in range(COUNT):
            points[index, 0], points[index, 1] = world.uniform(-1.0, 1.0), world.uniform(-1.0, 1.0)
    world.velocity[:] = 0.0


def step(world: Any, actions: Array) -> None:
    position, velocity = world.position, world.velocity
    # All forces act where the agents were, and each agent moves at the speed that it had.
    forces = _force(world, 0, actions[0]), _force(world, 1, actions[1]), _force(world, 2, actions[2])
    for agent in range(COUNT):
        for axis in range(2):
            position[agent, axis] += velocity[agent, axis] * SECONDS
            velocity[agent, axis] = velocity[agent, axis] * (1 - DAMPING) + forces[agent][axis] * SECONDS
    shared = 0.0
    for landmark in range(COUNT):
        nearest = math.inf
        for agent in range(COUNT):
            nearest = min(nearest, _squared_distance(position, agent, world.landmarks, landmark))
        shared -= math.sqrt(nearest)
    for agent in range(COUNT):
        own = 1.0  # which makes up for its touching itself
        for other in range(COUNT):
            own -= int(_squared_distance(position, agent, position, other) < (2 * RADIUS) ** 2)
        world.reward[agent] = shared * (1 - world.local_ratio) + own * world.local_ratio


def _force(world: Any, agent: int, action: int) -> tuple[float, float]:
    position, x, y = world.position, PUSHES[action, 0], PUSHES[action, 1]
    for other in range(COUNT):
        squared = _squared_distance(position, agent, position, other)
        if other != agent and squared < REACH**2:
            distance = math.sqrt(squared)
            overlap = (2 * RADIUS - distance) / SOFTNESS
            softened = (max(overlap, 0.0) + math.log1p(math.exp(-abs(overlap)))) * SOFTNESS
            x += STIFFNESS * (position[agent, 0] - position[other, 0]) / distance * softened
            y += STIFFNESS * (position[agent, 1] - position[other, 1]) / distance * softened
    return x, y


def _squared_distance(these: Array, one: int, those: Array, other: int) -> Any:
    x, y = these[one, 0] - those[other, 0], these[one, 1] - those[other, 1]
    return x * x + y * y


def observe(world: Any, agent: int, out: Array) -> None:
    """Velocity, position, and the way to each landmark and other agent. The last four, messages, stay 0."""
    for axis in range(2):
        here = world.position[agent, axis]
        out[axis], out[2 + axis] = world.velocity[agent, axis], here
        for landmark in range(COUNT):
            out[4 + 2 * landmark + axis] = world.landmarks[landmark, axis] - here
        for index in range(COUNT - 1):
            out[10 + 2 * index + axis] = world.position[index + int(index >= agent), axis] - here


def legal(world: Any, agent: int, out: Array) -> None:
    out[:] = True  # PettingZoo's discrete actions always come with a mask


def render(world: Any) -> Array:
    canvas = Canvas(400, 400, centre=(0, 0), span=2.4 * max(1.0, np.abs(world.position).max()))
    for points, radius, colour in (world.position, RADIUS, BODY), (world.landmarks, 0.05, INK):
        for x, y in points:
            canvas.disc((x, y), radius, colour)
    return canvas.pixels


SIMPLE_SPREAD = Simulator(
    observation_space=spaces.Box(-np.inf, np.inf, (18,)),
    action_space=spaces.Discrete(len(PUSHES)),
    agents=tuple(f"agent_{agent}" for agent in range(COUNT)),
    state=dict.fromkeys(("position", "velocity", "landmarks"), (np.float64, (COUNT, 2))),
    parameters={"local_ratio": 0.5},
    reset=reset,
    step=step,
    observe=observe,
    legal=legal,
    max_episode_steps=25,
    render=render,
    render_fps=10,
)
