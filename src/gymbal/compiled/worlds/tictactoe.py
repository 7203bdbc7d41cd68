"""Three in a row on nine squares, with the rules and the views of PettingZoo's game."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.arrays.backend import Array
from gymbal.compiled.simulator import Simulator
from gymbal.compiled.worlds.canvas import ACCENT, BODY, INK, PAPER, Canvas

EMPTY = 0
"""A square holds this, or 1 more than the number of the agent who took it."""
LINES = ((0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6))


def reset(world: Any) -> None:
    world.board[:] = EMPTY


def step(world: Any, action: int) -> None:
    board, mover = world.board, world.turn
    board[action] = mover + 1
    has_won = False
    for a, b, c in LINES:
        has_won |= (board[a] != EMPTY) & (board[a] == board[b]) & (board[b] == board[c])
    if has_won:
        world.reward[mover], world.reward[1 - mover] = 1.0, -1.0
    world.terminated[0] = world.terminated[1] = has_won or board.all()
    world.turn = 1 - mover


def observe(world: Any, agent: int, out: Array) -> None:
    for square in range(9):
        out[square // 3, square % 3, 0] = world.board[square] == 1 + agent
        out[square // 3, square % 3, 1] = world.board[square] == 2 - agent


def legal(world: Any, agent: int, out: Array) -> None:
    for square in range(9):
        out[square] = world.board[square] == EMPTY


def render(world: Any) -> Array:
    canvas = Canvas(300, 300, centre=(1, -1), span=3.2)
    for offset in (0.5, 1.5):
        canvas.line((offset, 0.45), (offset, -2.45), 0.025, INK)
        canvas.line((-0.45, -offset), (2.45, -offset), 0.025, INK)
    for square, mark in enumerate(world.board):
        x, y = square // 3, -(square % 3)  # PettingZoo numbers them down the columns
        if mark == 1:
            for lean in (-0.26, 0.26):
                canvas.line((x - 0.26, y - lean), (x + 0.26, y + lean), 0.06, ACCENT)
        elif mark == 2:
            canvas.disc((x, y), 0.34, BODY)
            canvas.disc((x, y), 0.22, PAPER)
    return canvas.pixels


TICTACTOE = Simulator(
    observation_space=spaces.Box(0, 1, (3, 3, 2), np.int8),
    action_space=spaces.Discrete(9),
    agents=("player_1", "player_2"),
    turn_based=True,
    state={"board": (np.int8, (9,))},
    reset=reset,
    step=step,
    observe=observe,
    legal=legal,
    render=render,
    render_fps=1,
)
