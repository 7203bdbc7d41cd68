"""The check that a batch's own restarts clear the finished world, and only that one.

They cannot be called at will, and they shift the draws of a generator that the batch shares. So they are
judged by counting, in a long run.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from gymbal.checks.copies import Copy, Run
from gymbal.checks.findings import Notes
from gymbal.checks.play import BY_CHANCE, SEEDS, chance_of_agreeing, play
from gymbal.checks.starts import RESETS, Range, Starts, share

_LEAST = 12


def check_restarts(copy: Copy, long_run: Run, notes: Notes) -> None:
    restarts = [frame for frames in long_run for frame in frames if frame.first and frame.step]
    if len(restarts) < _LEAST:
        notes.skip("its own restarts", f"fewer than {_LEAST} episodes ended")
        return
    starts = Starts(copy)
    restart_steps = {frame.step for frame in restarts}
    if seen := _end_together(long_run) or _restart_together(long_run, restart_steps, starts):
        notes.find("dependent-worlds", seen)
    elif (count := np.sum([starts.exceeded_by(frame) for frame in restarts], axis=0).max()) > len(
        restarts
    ) / 2:
        seen = f"In {count} of {len(restarts)} of its own restarts, the first observation was unlike reset's"
        notes.find("leaky-reset", f"{seen}: they leave something of the episode before")
    elif seen := _go_on_unlike_reset(copy, long_run):
        notes.find("leaky-reset", f"{seen}: they leave something hidden, such as a clock or a velocity")


def _go_on_unlike_reset(copy: Copy, long_run: Run) -> str | None:
    runs = [play(copy, seed, 1, action_seed) for action_seed, seed in enumerate(SEEDS[:RESETS])]
    usual = [frames[1] for run in runs for frames in run if len(frames) > 1]
    own = [b for frames in long_run for a, b in pairwise(frames) if a.first and a.step and not b.first]
    if min(len(usual), len(own)) < _LEAST:
        return None
    ending = sum(frame.is_last for frame in own)
    if ending > len(own) / 2 and not any(frame.is_last for frame in usual):
        return f"After {ending} of {len(own)} of its own restarts, and no reset, the first step was the last"
    near = Range([frame.features for frame in usual])
    if (count := np.sum([near.exceeded_by(frame.features) for frame in own], axis=0).max()) > len(own) / 2:
        return f"After {count} of {len(own)} of its own restarts, the first step was unlike any after reset"
    return None


def _end_together(long_run: Run) -> str | None:
    first, *others = ([frame.step for frame in frames if frame.is_last] for frames in long_run)
    lengths = [b - a for a, b in pairwise([0, *first])]
    are_alike = others and lengths and all(each == first for each in others)
    if are_alike and chance_of_agreeing(lengths) < BY_CHANCE:
        return f"All worlds ended in the same step {len(first)} times, whatever their actions"
    return None


def _restart_together(long_run: Run, restarting: set[int], starts: Starts) -> str | None:
    moves = (move for frames in long_run for move in pairwise(frames))
    away = [b for a, b in moves if not (a.is_last or b.is_last or starts.surround(a))]
    with_restart = [frame for frame in away if frame.step in restarting]
    without = [frame for frame in away if frame.step not in restarting]
    if min(len(with_restart), len(without)) < _LEAST or share(starts.surround, without) > 0.3:
        return None
    if share(starts.surround, with_restart) < 0.9:
        return None
    return "When one world restarted, others jumped back to where episodes start, though they had not ended"
