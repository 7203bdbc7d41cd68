"""MiniGrid's Empty, DoorKey and FourRooms (Chevalier-Boisvert et al., 2023), without the mission's text."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.arrays.backend import Array
from gymbal.compiled.simulator import Simulator
from gymbal.compiled.worlds.canvas import ACCENT, BODY, GOLD, GREEN, GROUND, INK, PAPER, Canvas

FLOOR, GOAL, OPEN_DOOR, KEY, CLOSED_DOOR, LOCKED_DOOR, WALL, UNSEEN = range(8)
"""What `grid[x, y]` holds. The agent can enter a cell up to `OPEN_DOOR`, and see past one up to `KEY`."""
CODES = np.array(
    [(1, 0, 0), (8, 1, 0), (4, 4, 0), (5, 4, 0), (4, 4, 1), (4, 4, 2), (2, 5, 0), (0, 0, 0)], np.uint8
)
"""MiniGrid's kind, colour and state for each of those."""
LEFT, RIGHT, FORWARD, PICK_UP, DROP, TOGGLE, DONE = range(7)
AHEAD = ((1, 0), (0, 1), (-1, 0), (0, -1))
"""A step in each direction. y runs downward."""
VIEW = 7


def reset_empty(world: Any) -> None:
    size = _clear(world)
    world.grid[size - 2, size - 2] = GOAL
    world.x, world.y, world.direction = 1, 1, 0


def reset_empty_at_random(world: Any) -> None:
    reset_empty(world)
    _place_agent(world, len(world.grid))


def reset_door_key(world: Any) -> None:
    reset_empty(world)
    size = len(world.grid)
    split = world.integers(2, size - 2)
    world.grid[split, :] = WALL
    _place_agent(world, split)
    world.grid[split, world.integers(1, size - 2)] = LOCKED_DOOR
    world.grid[_free_cell(world, split)] = KEY


def reset_four_rooms(world: Any) -> None:
    size, grid = _clear(world), world.grid
    middle = size // 2
    grid[middle, :] = grid[:, middle] = WALL
    grid[middle, world.integers(1, middle)] = FLOOR
    grid[world.integers(1, middle), middle] = FLOOR
    grid[world.integers(middle + 1, size - 1), middle] = FLOOR
    grid[middle, world.integers(middle + 1, size - 1)] = FLOOR
    _place_agent(world, size)
    grid[_free_cell(world, size)] = GOAL


def _clear(world: Any) -> int:
    """Make one bare room, and return the grid's size."""
    world.grid[:] = WALL
    world.grid[1:-1, 1:-1] = FLOOR
    world.has_key = False
    return len(world.grid)


def _place_agent(world: Any, width: int) -> None:
    world.x = -1
    world.x, world.y = _free_cell(world, width)
    world.direction = world.integers(0, 4)


def _free_cell(world: Any, width: int) -> tuple[int, int]:
    while True:
        x, y = world.integers(0, width), world.integers(0, len(world.grid))
        if world.grid[x, y] == FLOOR and (x != world.x or y != world.y):
            return x, y


def step(world: Any, action: int) -> tuple[float, bool]:
    world.truncated = world.steps + 1 >= world.max_steps
    dx, dy = AHEAD[world.direction]
    x, y = world.x + dx, world.y + dy
    cell = world.grid[x, y]
    if action <= RIGHT:
        world.direction = (world.direction + (1 if action == RIGHT else 3)) % 4
    elif action == FORWARD and cell <= OPEN_DOOR:
        world.x, world.y = x, y
        if cell == GOAL:
            return 1 - 0.9 * ((world.steps + 1) / world.max_steps), True
    elif action == PICK_UP and cell == KEY and not world.has_key:
        world.grid[x, y], world.has_key = FLOOR, True
    elif action == DROP and cell == FLOOR and world.has_key:
        world.grid[x, y], world.has_key = KEY, False
    elif action == TOGGLE and cell == OPEN_DOOR:
        world.grid[x, y] = CLOSED_DOOR
    elif action == TOGGLE and (cell == CLOSED_DOOR or (cell == LOCKED_DOOR and world.has_key)):
        world.grid[x, y] = OPEN_DOOR
    return 0.0, False


def observe(world: Any, out: Any) -> None:
    """Fill in the view, from the agent's own row to the farthest. A mask has a bit for each cell of a row."""
    image, cells, place = out.image, world.grid.flat, (world.x, world.y, len(world.grid))
    ahead, right, seen = world.direction, (world.direction + 1) % 4, 1 << VIEW // 2
    for distance in range(VIEW):
        row, clear = _offset(place, ahead, distance), 2**VIEW - 1 if world.see_through_walls else 0
        for across in range(VIEW):
            clear |= int(cells[row + _offset(place, right, across - VIEW // 2)] <= KEY) << across
        reached = int(SIGHT[seen, clear])
        for across in range(VIEW):
            cell = cells[row + _offset(place, right, across - VIEW // 2)]
            cell |= 0 if (seen | reached) >> across & 1 else UNSEEN  # which has every bit
            for part in range(3):
                image[across, VIEW - 1 - distance, part] = CODES[cell, part]
        seen = reached
        if not seen:
            break
    for part in range(3):
        image[VIEW // 2, VIEW - 1, part] = CODES[KEY if world.has_key else FLOOR, part]
    out.direction[0] = ahead


def _offset(place: tuple[int, int, int], direction: int, distance: int) -> int:
    """One axis's share of a cell's flat index. Beyond the grid it gives the edge, since both are wall."""
    x, y, size = place
    start, stride = (y, 1) if direction % 2 else (x, size)
    return stride * min(max(start + (distance if direction < 2 else -distance), 0), size - 1)


def _sight() -> Array:
    """What sight reaches in a row and in the next, by the masks of the row's seen and clear cells.

    It passes from each seen, clear cell to the cells beside it, and to the three behind those.
    """
    reached, clear = np.indices((2**VIEW, 2**VIEW), np.uint8)
    for _ in range(VIEW):
        passing = reached & clear
        reached = (passing | passing << 1 | passing >> 1) % 2**VIEW
    return np.asarray(reached)


SIGHT = _sight()


def render(world: Any) -> Array:
    size, colours = len(world.grid), np.array([PAPER, GREEN, GROUND, PAPER, BODY, GOLD, INK], np.uint8)
    canvas = Canvas(32 * size, 32 * size, centre=((size - 1) / 2, (1 - size) / 2), span=size)
    canvas.pixels[...] = colours[world.grid.T].repeat(32, axis=0).repeat(32, axis=1)
    (dx, dy), x, y = AHEAD[world.direction], world.x, -world.y
    canvas.disc((x, y), 0.3, ACCENT)
    canvas.line((x, y), (x + 0.38 * dx, y - 0.38 * dy), 0.1, ACCENT)
    for key_x, key_y in [(world.x, world.y)] if world.has_key else np.argwhere(world.grid == KEY):
        canvas.disc((key_x, 0.12 - key_y), 0.14, GOLD)
        canvas.line((key_x, -key_y), (key_x, -0.24 - key_y), 0.05, GOLD)
    return canvas.pixels


def _simulator(reset: Callable[[Any], None], size: int, max_steps: int, sees_through: bool) -> Simulator:
    image = spaces.Box(0, 255, (VIEW, VIEW, 3), np.uint8)
    return Simulator(
        observation_space=spaces.Dict({"image": image, "direction": spaces.Discrete(4)}),
        action_space=spaces.Discrete(7),
        state={"grid": (np.uint8, (size, size)), "x": int, "y": int, "direction": int, "has_key": bool},
        parameters={"max_steps": max_steps, "see_through_walls": sees_through},
        reset=reset,
        step=step,
        observe=observe,
        render=render,
        render_fps=10,
    )


MINIGRID = {
    f"MiniGrid-{name}-{size}x{size}-v0": _simulator(reset, size, steps_per_cell * size * size, sees_through)
    for name, reset, sizes, steps_per_cell, sees_through in [
        ("Empty", reset_empty, (5, 6, 8, 16), 4, True),
        ("Empty-Random", reset_empty_at_random, (5, 6), 4, True),
        ("DoorKey", reset_door_key, (5, 6, 8, 16), 10, False),
    ]
    for size in sizes
} | {"MiniGrid-FourRooms-v0": _simulator(reset_four_rooms, 19, 100, False)}
