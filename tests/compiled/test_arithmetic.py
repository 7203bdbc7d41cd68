"""Arithmetic on a world's arrays and on its action gives the same, compiled or not."""

import inspect
import math
from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal.compiled import Simulator

pytestmark = pytest.mark.slow

MOVES = [(0, 1), (2, 3)]


def reset(world):
    for index in range(6):
        world.pos.flat[index] = index + 1
    world.cells[0], world.cells[1], world.cells[2] = 3, 5, 200
    world.alive[:], world.bits, world.nan = True, 7, math.nan


def compute(world, case):
    a, b, c = world.cells
    if case == 0:
        return int(a) - int(b)
    if case == 1:
        return world.cells[0] - world.cells[1]
    if case == 2:
        return -a * b + c**2
    if case == 3:
        return world.bits - 10
    if case == 4:
        return int(world.alive[0]) + float(world.alive[1])
    return MOVES[case - 4][1]


def write(world, action, case):
    if case == 6:
        world.pos -= world.pos[0]
    elif case == 7:
        world.pos += action
    elif case == 8:
        world.pos[1] = 0.5 * action
    elif case == 9:
        world.pos[::-1] = world.pos
    elif case == 10:
        np.subtract(world.pos, world.pos[0], world.pos)
    elif case == 11:
        world.pos[:] = world.cells[:2]
    elif case == 12:
        world.pos += world.cells
    elif case == 13:
        world.pos[0] = world.cells
    elif case == 14:
        world.pos[world.alive, 0] = 7
    elif case == 15:
        world.cells[0] = world.nan
    elif case == 16:
        world.cells[:] = world.pos[:, 0] * world.nan
    elif case == 18:
        world.pos[world.pos > 4] = 0


def step(world, action):
    write(world, action, world.case)
    return 1.0 * compute(world, min(world.case, 5)), False


def observe(world, out):
    out[:] = world.pos[: 2 + (world.case == 17), 0]


SUMS = Simulator(
    observation_space=spaces.Box(-np.inf, np.inf, (2,)),
    action_space=spaces.Box(-9, 9, (2,)),
    state={
        "pos": (float, (3, 2)),
        "cells": (np.uint8, 3),
        "alive": (bool, 2),
        "bits": np.uint64,
        "nan": float,
    },
    parameters={"case": 0},
    reset=reset,
    step=step,
    observe=observe,
)


def play(make, case):
    env = make(SUMS, env_kwargs={"case": case})
    env.reset()
    return env.step([[2, 4]]).reward[0], env.get_attr("pos")[0].ravel().tolist()


def test_unsigned_numbers_are_ints_and_a_global_list_is_a_constant(make):
    assert [play(make, case)[0] for case in range(6)] == [-2, -2, 200**2 - 15, -3, 2, 3]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (6, [0, 0, 2, 2, 4, 4]),
        (7, [3, 6, 5, 8, 7, 10]),
        (8, [1, 2, 1, 2, 5, 6]),
        (9, [5, 6, 3, 4, 1, 2]),
        (10, [0, 0, 2, 2, 4, 4]),
        (11, [3, 5, 3, 5, 3, 5]),
        (18, [1, 2, 3, 4, 0, 0]),
    ],
)
def test_a_write_broadcasts_takes_the_action_and_reads_before_it_overwrites(make, case, expected):
    assert play(make, case)[1] == expected


@pytest.mark.parametrize(
    ("case", "error"),
    [(12, "ValueError.*broadcast"), (13, "ValueError.*broadcast"), (14, "IndexError"), (15, "ValueError")],
)
def test_a_wrong_shape_or_a_nan_for_an_integer_is_an_error(make, case, error):
    with pytest.raises(gymbal.SimulatorError, match=f"step raised {error}"):
        play(make, case)


def test_an_array_with_a_nan_is_not_cast_to_integers():
    with pytest.raises(gymbal.SimulatorError, match="uint8 cannot hold"):
        play(gymbal.make, 16)


def test_a_fault_in_observe_is_named_with_its_line(make):
    with pytest.raises(gymbal.SimulatorError, match="observe raised ValueError") as caught:
        play(make, 17)
    assert f"{__file__}, line {inspect.getsourcelines(observe)[1] + 1}" in str(caught.value).replace('"', "")


def add_float(world):
    world.cells += 0.5


def invert(world):
    world.alive[0] = ~world.alive[1]


def add_flags(world):
    world.nan = world.alive[0] + world.alive[1]


def draw(world):
    world.nan = np.random.rand()  # noqa: NPY002


@pytest.mark.parametrize(
    ("reset", "message"),
    [(add_float, "cannot take the floats"), (invert, "`not`"), (add_flags, "two bools"), (draw, "no seed")],
)
def test_what_has_no_one_meaning_is_refused_with_its_line(reset, message):
    with pytest.raises(gymbal.UsageError, match=message) as caught:
        gymbal.make(
            replace(SUMS, reset=reset, step=lambda world, action: (0.0, False), observe=lambda world: (0, 0))
        )
    assert f"{__file__}, line {inspect.getsourcelines(reset)[1] + 1}" in str(caught.value)
