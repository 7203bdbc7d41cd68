"""Four in a row on an upright board, with the rules and the views of PettingZoo's game."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.arrays.backend import Array
from gymbal.compiled.simulator import Simulator
from gymbal.compiled.worlds.canvas import ACCENT, BODY, INK, PAPER, Canvas

ROWS, COLUMNS = 6, 7
"""Row 0 is the top."""
EMPTY = 0
"""A cell holds this, or 1 more than the number of the agent whose piece it has."""


def reset(world: Any) -> None:
    world.board[:] = EMPTY


def step(world: Any, action: int) -> None:
    board, mover, free = world.board, world.turn, 0
    for row in range(ROWS):
        free += int(board[row, action] == EMPTY)
    board[free - 1, action] = mover + 1
    has_won = _has_four(board, mover + 1)
    if has_won:
        world.reward[mover], world.reward[1 - mover] = 1.0, -1.0
    world.terminated[0] = world.terminated[1] = has_won or board[0].all()
    world.turn = 1 - mover


def _has_four(board: Array, piece: int) -> bool:
    """Whether the piece makes a line. It searches all lines at once, in a bit for each cell."""
    bits = 0
    for row in range(ROWS):
        for column in range(COLUMNS):
            bits |= int(board[row, column] == piece) << (8 * row + column)  # an eighth column parts the rows
    lines = 0
    for stride in (1, 7, 8, 9):
        pairs = bits & bits >> stride
        lines |= pairs & pairs >> 2 * stride
    return lines != 0


def observe(world: Any, agent: int, out: Array) -> None:
    for row in range(ROWS):
        for column in range(COLUMNS):
            out[row, column, 0] = world.board[row, column] == 1 + agent
            out[row, column, 1] = world.board[row, column] == 2 - agent


def legal(world: Any, agent: int, out: Array) -> None:
    for column in range(COLUMNS):
        out[column] = world.board[0, column] == EMPTY


def render(world: Any) -> Array:
    canvas = Canvas(352, 304, centre=(3, -2.5), span=7.3)
    canvas.pixels[...] = BODY
    for (row, column), piece in np.ndenumerate(world.board):
        canvas.disc((column, -row), 0.4, (PAPER, ACCENT, INK)[piece])
    return canvas.pixels


CONNECT_FOUR = Simulator(
    observation_space=spaces.Box(0, 1, (ROWS, COLUMNS, 2), np.int8),
    action_space=spaces.Discrete(COLUMNS),
    agents=("player_0", "player_1"),
    turn_based=True,
    state={"board": (np.int8, (ROWS, COLUMNS))},
    reset=reset,
    step=step,
    observe=observe,
    legal=legal,
    render=render,
    render_fps=2,
)
