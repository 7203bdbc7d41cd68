"""The reset and the step of one record, with the contract's bookkeeping. They are templates, as `loops` are.

They touch only that world, and leave what a Step shows of it in its rows. The bookkeeping is that of
`sources._common.game.Game`, and one agent is a game of one.
"""

from __future__ import annotations

import math
from typing import Any

from gymbal.compiled.codegen.primitives import (
    action_at,
    clear,
    copy_info,
    copy_record,
    pointer,
    put_obs,
    put_outcome,
    require_no_nan,
    require_none,
    row_at,
)
from gymbal.compiled.fields import LARGEST_FLOAT32
from gymbal.compiled.layouts import MASKING, MOVING, OBSERVING
from gymbal.core.errors import SimulatorError

ABSENT, WAITING, PLAYING, HELD, GONE = range(5)
"""An agent's status: it has not joined, it awaits its first step, it plays, its last step is held back, or it
has had that step."""

# Each copy has its own values for these. Numba drops the branches that they rule out.
reset: Any = None
step: Any = None
observe: Any = None
legal: Any = None
ACTION: Any = None
"""The type in which `step` gets one agent's action."""
AGENTS, ACTION_SIZE = 1, 1
MASK_SIZES = (1,)
"""The choices in each part of an action."""
IS_GAME = TURN_BASED = HOLDS_DEPARTED = IS_MASKED = IS_DICT = FILLS_OBSERVATION = False


def idle_world(world: Any) -> None:
    """Leave a world out of a call. Its rows show their observations and masks again."""
    for agent in range(AGENTS):
        clear(row_at(world, agent).outcome)


def reset_world(world: Any) -> None:
    _begin_move(world)
    world.steps = 0
    for agent in range(AGENTS):
        world._status[agent], world._pending[agent] = ABSENT, 0.0
        world._terminated[agent] = world._truncated[agent] = False
    if TURN_BASED:
        world.turn = 0
    reset(world)
    _end_move(world)
    if world._done:
        raise SimulatorError("reset left no agent in play")
    world._is_running = 0


def step_world(world: Any, actions: Any, index: int) -> None:
    """Step world `index` of a batch. `actions` is a pointer to those of all rows."""
    _begin_move(world)
    if not IS_GAME:
        put_outcome(world, step(world, action_at(ACTION, actions, index)))
    elif TURN_BASED:
        require_none(step(world, action_at(ACTION, actions, index * AGENTS + world.turn)), "step")
    else:
        own = pointer(world._actions)
        for agent in range(AGENTS):
            acts = row_at(world, agent).acting  # another row's action may be any number
            for at in range(agent * ACTION_SIZE, (agent + 1) * ACTION_SIZE):
                own[at] = actions[index * AGENTS * ACTION_SIZE + at]
                if not acts:
                    own[at] = 0
        require_none(step(world, world._actions), "step")
    world.steps += 1
    _end_move(world)
    world._is_running = 0


def _begin_move(world: Any) -> None:
    world._is_running, world._agent = MOVING, -1  # after an exception, these tell whose it was
    for agent in range(AGENTS):
        clear(row_at(world, agent).outcome)
        world._reward[agent] = 0.0


def _end_move(world: Any) -> None:
    """Give a step to each agent who must act or has just left. The world is over when nobody must act."""
    is_late, is_over, is_empty = world.steps >= world.max_episode_steps, True, True
    for agent in range(AGENTS):
        world._agent = agent
        row, status = row_at(world, agent), world._status[agent]
        terminated, truncated = world._terminated[agent], world._truncated[agent] | is_late
        is_in = not (terminated | truncated)
        if is_in and status == HELD:
            raise SimulatorError("it came back while hold_departed held its last step")
        is_first = status != PLAYING
        if TURN_BASED:
            row.acting = is_in and world.turn == agent
        else:
            row.acting = is_in
        if row.acting or (not is_in and WAITING <= status <= PLAYING):
            is_held = HOLDS_DEPARTED and not is_in
            _give_step(world, agent, row_at(world, agent + AGENTS * is_held), is_first, terminated, truncated)
            world._status[agent] = PLAYING if is_in else HELD if is_held else GONE
        elif is_in and is_first:
            world._status[agent] = WAITING
        if IS_MASKED:
            _write_mask(world, agent, row)
        is_over, is_empty = is_over and not row.acting, is_empty and not is_in
    for agent in range(AGENTS):
        world._agent = agent
        _pay(world, agent, is_empty)
    world._agent, world._done = -1, is_over
    if is_over and not is_empty:
        raise SimulatorError("world.turn must be an agent who is still in play")


def _give_step(world: Any, agent: int, row: Any, is_first: bool, terminated: bool, truncated: bool) -> None:
    outcome, out = row.outcome, row.observation
    outcome.valid, outcome.first = True, is_first
    outcome.terminated, outcome.truncated = terminated, truncated
    clear(out)
    world._is_running = OBSERVING
    if IS_DICT:
        _fill_observation(world, agent, out)
    elif FILLS_OBSERVATION:
        _fill_observation(world, agent, out._whole)
    else:
        put_obs(out, observe(world))
    require_no_nan(out)
    copy_info(outcome.info, world, agent)


def _fill_observation(world: Any, agent: int, out: Any) -> None:
    if IS_GAME:
        require_none(observe(world, agent, out), "observe")
    else:
        require_none(observe(world, out), "observe")


def _write_mask(world: Any, agent: int, row: Any) -> None:
    mask, is_free = row.legal, not row.acting
    for choice in range(len(mask)):
        mask[choice] = is_free
    if is_free:
        return
    world._is_running = MASKING
    if IS_GAME:
        require_none(legal(world, agent, mask), "legal")
    else:
        require_none(legal(world, mask), "legal")
    start = 0
    for size in MASK_SIZES:
        has_choice = False
        for choice in range(start, start + size):
            has_choice |= mask[choice]
        if not has_choice:
            raise SimulatorError("legal allows no action, though the episode goes on")
        start += size


def _pay(world: Any, agent: int, is_over: bool) -> None:
    """Add this move's reward to the agent's next step. At the end, that is also a step that was held."""
    row, reward = row_at(world, agent), world._reward[agent]
    pending = world._pending[agent] + reward
    if not (_is_reward(reward) & _is_reward(pending)):
        raise SimulatorError("reward is NaN, or more than float32 can hold")
    if HOLDS_DEPARTED and is_over and world._status[agent] == HELD:
        held = row_at(world, agent + AGENTS)
        copy_record(row.outcome, held.outcome)
        copy_record(row.observation, held.observation)
        world._status[agent] = GONE
    if row.outcome.valid:
        row.outcome.reward, pending = pending, 0.0
    world._pending[agent] = pending
    if IS_GAME:
        row.outcome.move_reward = reward
        if pending and world._status[agent] == GONE:
            raise SimulatorError("it was paid after its last step: make the batch with hold_departed=True")
        if pending and is_over:
            raise SimulatorError("it was paid, but never took part")


def _is_reward(value: float) -> bool:
    return (abs(value) <= LARGEST_FLOAT32) | (abs(value) == math.inf)
