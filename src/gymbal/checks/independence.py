"""Does a world play the same episode whatever other worlds do?"""

from __future__ import annotations

import pickle
from collections import deque
from contextlib import suppress
from itertools import pairwise

import numpy as np

from gymbal.checks.copies import Copy, Run, Turn
from gymbal.checks.findings import Notes
from gymbal.checks.generators import Globals, held_by, is_generator, mark
from gymbal.checks.play import SEEDS, Player, difference, play
from gymbal.core.records import Array

_STEPS = 60
_INTERRUPTED_AT = 2


def check_copies(copy: Copy, twin: Copy, lent: Globals, shared: list[str], notes: Notes) -> None:
    """`shared` are the class attributes that are known to change."""
    neighbour = Player(twin, 2)

    def disturb() -> None:
        if copy.steps % (_STEPS // 3) == 0:
            twin.reset(SEEDS[2])
        neighbour.move()

    alone = play(copy, lent, SEEDS[1], _STEPS)
    if parted := difference(copy, alone, play(copy, lent, SEEDS[1], _STEPS, meanwhile=disturb)):
        seen = f"A world is not independent of a second copy: while that is played beside it, {parted}"
        notes.find("dependent-worlds", seen + "".join(f". They share {name}" for name in shared[:1]))


def check_rows(copy: Copy, lent: Globals, notes: Notes) -> None:
    """One world keeps its actions, while the others get new ones or restart."""
    count, worlds = copy.watched + 1, np.arange(copy.spec.num_envs)
    for kept in range(min(copy.watched, 3)):
        usual, usual_marks = _play_noting_draws(copy, lent, SEEDS[kept], list(range(count)), None)
        others = [world if world == kept else count + world for world in range(count)]
        trials: list[tuple[str, list[int], Array | None]] = [("take other actions", others, None)]
        if copy.can_interrupt:
            trials.append(("are reset", list(range(count)), worlds != kept))
        for doing, styles, interrupted in trials:
            run, marks = _play_noting_draws(copy, lent, SEEDS[kept], styles, interrupted)
            end = _steps_with_equal_noise(usual_marks, marks)
            if parted := difference(copy, *([_first_episode(each[kept], end)] for each in (usual, run))):
                seen = f"World {kept} is not independent of the rest of its batch: when they {doing}"
                notes.find("dependent-worlds", f"{seen}, {parted}")
                return


def class_state(copy: Copy) -> dict[str, bytes]:
    """The plain data in the simulator's classes, which all copies share."""
    state = {}
    for owner in type(getattr(copy.simulator, "unwrapped", copy.simulator)).__mro__:
        for name, value in vars(owner).items():
            if is_generator(value):
                state[f"{owner.__name__}.{name}"] = mark(value)
            elif name[:2] != "__" and isinstance(
                value, int | float | list | dict | deque | np.ndarray | np.number
            ):
                with suppress(Exception):  # it holds more than plain data
                    state[f"{owner.__name__}.{name}"] = pickle.dumps(value)
    return state


def _play_noting_draws(
    copy: Copy, lent: Globals, seed: int, styles: list[int], interrupted: Array | None
) -> tuple[Run, list[list[bytes]]]:
    """The run, and before each step the states of the generators that serve the whole batch."""
    marks: list[list[bytes]] = []
    common: list[object] = []

    def meanwhile() -> None:
        if copy.steps == 0:
            common.extend(each for path, each in held_by(copy.simulator).items() if "[" not in path)
        marks.append(list(map(mark, common)))
        if interrupted is not None and copy.steps == _INTERRUPTED_AT:
            copy.restart(interrupted | copy.done)

    return play(copy, lent, seed, _STEPS, styles, meanwhile), marks


def _steps_with_equal_noise(ours: list[list[bytes]], theirs: list[list[bytes]]) -> int:
    """Where one generator gives a batch its noise, a world's restart shifts the others' draws, harmlessly."""
    is_noisy = sum(old != new for old, new in pairwise(ours)) > _STEPS // 2
    shifted = (step for step, (a, b) in enumerate(zip(ours, theirs, strict=True)) if is_noisy and a != b)
    return next(shifted, _STEPS) - 1


def _first_episode(turns: list[Turn], end: int) -> list[Turn]:
    """Later ones may start from a generator that the batch shares."""
    kept, open_agents = [], set()
    for turn in turns:
        if turn.step > end:
            break
        kept.append(turn)
        open_agents.add(turn.agent)
        if turn.is_last:
            open_agents.remove(turn.agent)
        if not open_agents:
            break
    return kept
