"""The loops over scalar worlds. They are templates: `kernels` compiles a copy for each simulator.

They take arrays, and go on with flat pointers: Numba would count references to an array at every call.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.compiled.codegen.primitives import (
    action_at,
    lowest_bit,
    obs_at,
    pointer,
    put_obs,
    put_outcome,
    world_at,
)
from gymbal.compiled.fields import LARGEST_FLOAT32
from gymbal.compiled.layouts import MOVING, OBSERVING
from gymbal.compiled.table import LANES
from gymbal.compiled.threads import NONE_ENDED, OK

FLAGS = VALID, FIRST, TERMINATED, TRUNCATED, ACTING, DONE, CRASHED = tuple(range(7))
"""The order of a Step's flags in a block of them."""
RESET = len(FLAGS)
"""The place in that block of a second Step's."""
BAD_ACTION, BAD_RESULT = 1, 2
"""The faults that a kernel returns."""

# Each copy has its own values for these.
reset: Any = None
step: Any = None
observe: Any = None
WORLD: Any = None
ACTION: Any = None
"""The type in which `step` gets an action."""
LOWEST: Any = None
HIGHEST: Any = None
"""The bounds that bind each number of an action."""
OBS_SIZE = 0
"""The numbers in an observation."""
OBS_TYPE: Any = None
OBS_IS_FLOAT = True
OBS_RANGE = 0.0, 0.0
"""For whole numbers: the least of the dtype, and the first that is too large."""


def reset_some(table: Array, where: Array, observation: Array) -> int:
    cells, chosen, is_bad = pointer(table), pointer(where), False
    for tile in range(len(table)):
        lanes = min(LANES, len(where) - tile * LANES)
        for lane in range(lanes):
            if chosen[tile * LANES + lane]:
                _reset_world(world_at(WORLD, cells, tile, lane))
        is_bad |= _write_obs(cells, tile, 0, lanes, pointer(observation))
    return BAD_RESULT if is_bad else OK


def step_some(
    begin: int,
    end: int,
    table: Array,
    actions: Array,
    where: Array,
    observation: Array,
    rewards: Array,
    flags: Array,
    is_checked: bool,
) -> int:
    """Step the chosen worlds of some tiles, with one Step's `rewards` and `flags` as in `step_and_reset`.

    The rows of other worlds must come zeroed, and their `valid`, `acting` and `world_done` are left wrong.
    """
    cells, choices, chosen, output = pointer(table), pointer(actions), pointer(where), pointer(observation)
    outcome = pointer(rewards), pointer(flags[TERMINATED]), pointer(flags[TRUNCATED])
    if not is_checked and end - begin in (0, len(table)) and not _are_valid(choices, len(where)):
        return BAD_ACTION
    for tile in range(begin, end):
        lanes, low, is_bad = min(LANES, len(where) - tile * LANES), 0, False
        while low < lanes:  # neighbours that all move can share their instructions
            high = low
            while high < lanes and chosen[tile * LANES + high]:
                high += 1
            is_bad |= _step_lanes(cells, tile, low, high, choices, outcome)
            low = high + 1
        if is_bad or _write_obs(cells, tile, 0, lanes, output):
            return BAD_RESULT
    _complete_step(rewards, flags, begin * LANES, min(end * LANES, len(where)))
    return OK


def step_and_reset(
    begin: int,
    end: int,
    table: Array,
    actions: Array,
    final: Array,
    observation: Array,
    rewards: Array,
    flags: Array,
) -> int:
    """Step the worlds of a range of tiles, and restart those that end. Each pass stays within the cache.

    `rewards` (`[4, rows]`: reward and raw reward) and `flags` (`[2 * len(FLAGS), rows]`) have the step's rows
    and then the reset's. Given all tiles or none, it first checks all actions. Given all, it writes no reset
    unless a world ends.
    """
    cells, choices, output, last = pointer(table), pointer(actions), pointer(observation), pointer(final)
    rows, terminated, truncated = rewards.shape[1], pointer(flags[TERMINATED]), pointer(flags[TRUNCATED])
    outcome = pointer(rewards), terminated, truncated
    if end - begin in (0, len(table)) and not _are_valid(choices, rows):
        return BAD_ACTION
    has_reset, copied = end - begin < len(table), begin * LANES * OBS_SIZE
    for tile in range(begin, end):
        start = tile * LANES
        lanes = min(LANES, rows - start)
        if _step_lanes(cells, tile, 0, lanes, choices, outcome) | _write_obs(cells, tile, 0, lanes, last):
            return BAD_RESULT
        ended = np.int64(0)  # a bit for each lane, since a branch for each would often be mispredicted
        for lane in range(lanes):
            world = world_at(WORLD, cells, tile, lane)
            ended |= np.int64((world._terminated != 0.0) | (world.steps >= world.max_episode_steps)) << lane
        has_reset |= ended != 0
        if has_reset:
            for index in range(copied, (start + lanes) * OBS_SIZE):
                output[index] = last[index]
            copied = (start + lanes) * OBS_SIZE
        while ended:
            lane, ended = lowest_bit(ended), ended & (ended - 1)
            _reset_world(world_at(WORLD, cells, tile, lane))
            if _write_obs(cells, tile, lane, lane + 1, output):
                return BAD_RESULT
    low, high = begin * LANES, min(end * LANES, rows)
    _complete_step(rewards, flags, low, high)
    if not has_reset:
        return NONE_ENDED
    _complete_reset(rewards, flags, low, high)
    return OK


def _complete_step(rewards: Array, flags: Array, low: int, high: int) -> None:
    """Fill in what follows from the reward, `terminated` and `truncated`, in the rows `low` to `high`."""
    terminated, truncated, done = pointer(flags[TERMINATED]), pointer(flags[TRUNCATED]), pointer(flags[DONE])
    acting, reward, raw_reward = pointer(flags[ACTING]), pointer(rewards[0]), pointer(rewards[1])
    for row in range(low, high):
        raw_reward[row] = reward[row]
    for row in range(low, high):
        done[row] = terminated[row] | truncated[row]
    for row in range(low, high):
        acting[row] = done[row] == 0
    _fill(pointer(flags[VALID]), low, high, 1)
    for flag in (FIRST, CRASHED):
        _fill(pointer(flags[flag]), low, high, 0)


def _complete_reset(rewards: Array, flags: Array, low: int, high: int) -> None:
    done = pointer(flags[DONE])
    for flag in (VALID, FIRST):
        begun = pointer(flags[RESET + flag])
        for row in range(low, high):
            begun[row] = done[row]
    _fill(pointer(flags[RESET + ACTING]), low, high, 1)
    for flag in (TERMINATED, TRUNCATED, DONE, CRASHED):
        _fill(pointer(flags[RESET + flag]), low, high, 0)
    for reward in (2, 3):
        _fill(pointer(rewards[reward]), low, high, 0)


def _fill(mask: Any, low: int, high: int, value: int) -> None:
    for row in range(low, high):
        mask[row] = value


def _reset_world(world: Any) -> None:
    world._is_running = MOVING  # after an exception, this tells whose it was
    world.steps = 0.0
    reset(world)
    world._is_running = OBSERVING
    put_obs(world, observe(world))
    world._is_running = 0.0


def _step_lanes(cells: Any, tile: int, low: int, high: int, choices: Any, outcome: Any) -> bool:
    """Step some lanes, write out the outcome, and say whether a reward is NaN or overflows."""
    for lane in range(low, high):  # with the writes below, it would not become vector instructions
        world = world_at(WORLD, cells, tile, lane)
        world._is_running = MOVING
        put_outcome(world, step(world, action_at(ACTION, choices, tile * LANES + lane)))
        world.steps += 1.0
        world._is_running = OBSERVING
        put_obs(world, observe(world))
        world._is_running = 0.0
    (reward, terminated, truncated), is_plain = outcome, True
    for lane in range(low, high):
        world, row = world_at(WORLD, cells, tile, lane), tile * LANES + lane
        is_plain &= abs(world._reward) <= LARGEST_FLOAT32
        reward[row] = world._reward
        terminated[row], truncated[row] = world._terminated != 0.0, world.steps >= world.max_episode_steps
    if is_plain:
        return False
    for lane in range(low, high):
        if _is_invalid(world_at(WORLD, cells, tile, lane)._reward, reward[tile * LANES + lane]):
            return True
    return False


def _write_obs(cells: Any, tile: int, low: int, high: int, output: Any) -> bool:
    """Write out some lanes' observations, and say whether one does not fit its dtype."""
    is_plain = True
    for lane in range(low, high):
        for index in range(OBS_SIZE):
            value = obs_at(world_at(WORLD, cells, tile, lane), index)
            is_plain &= abs(value) <= LARGEST_FLOAT32 if OBS_IS_FLOAT else _cast(value) == value
            output[(tile * LANES + lane) * OBS_SIZE + index] = _cast(value)
    if is_plain:
        return False
    for lane in range(low, high):
        for index in range(OBS_SIZE):
            value = obs_at(world_at(WORLD, cells, tile, lane), index)
            if not OBS_IS_FLOAT or _is_invalid(value, _cast(value)):
                return True
    return False


def _cast(value: float) -> Any:
    """`value` in the observation's dtype, or 0 if it does not fit: LLVM assumes that a cast integer does."""
    return OBS_TYPE(value if OBS_IS_FLOAT or (value >= OBS_RANGE[0]) & (value < OBS_RANGE[1]) else 0.0)


def _is_invalid(value: float, rounded: Any) -> Any:
    return (value != value) | ((abs(rounded) == math.inf) & (abs(value) != math.inf))


def _are_valid(choices: Any, rows: int) -> bool:
    are_valid = True
    for row in range(rows):
        for index in range(len(LOWEST)):
            action = choices[row * len(LOWEST) + index]
            are_valid &= (action >= LOWEST[index]) & (action <= HIGHEST[index])
    return are_valid
