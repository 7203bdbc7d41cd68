"""Do a batch's own restarts clear the finished world, and only that one?

They cannot be called at will, and they shift the draws of a generator that the batch shares. So they are
judged by counting, in a long run.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from gymbal.checks.copies import Copy, Run
from gymbal.checks.findings import Notes
from gymbal.checks.generators import Globals
from gymbal.checks.play import BY_CHANCE, SEEDS, chance_of_agreeing, play
from gymbal.checks.starts import RESETS, Range, Starts, share

_LEAST = 12


def check_restarts(copy: Copy, lent: Globals, tour: Run, notes: Notes) -> None:
    restarts = [turn for turns in tour for turn in turns if turn.first and turn.step]
    if len(restarts) < _LEAST:
        notes.skip("its own restarts", f"fewer than {_LEAST} episodes ended")
        return
    starts = Starts(copy, lent, SEEDS[0], 0)
    if seen := _end_together(tour) or _restart_together(tour, {turn.step for turn in restarts}, starts):
        notes.find("dependent-worlds", seen)
    elif (count := np.sum([starts.exceeded_by(turn) for turn in restarts], axis=0).max()) > len(restarts) / 2:
        seen = f"In {count} of {len(restarts)} of its own restarts, the first observation was unlike reset's"
        notes.find("leaky-reset", f"{seen}: they leave something of the episode before")
    elif seen := _go_on_unlike_reset(copy, lent, tour):
        notes.find("leaky-reset", f"{seen}: they leave something hidden, such as a clock or a velocity")


def _go_on_unlike_reset(copy: Copy, lent: Globals, tour: Run) -> str | None:
    runs = [play(copy, lent, seed, 1, style) for style, seed in enumerate(SEEDS[:RESETS])]
    usual = [turns[1] for run in runs for turns in run if len(turns) > 1]
    own = [b for turns in tour for a, b in pairwise(turns) if a.first and a.step and not b.first]
    if min(len(usual), len(own)) < _LEAST:
        return None
    ending = sum(turn.is_last for turn in own)
    if ending > len(own) / 2 and not any(turn.is_last for turn in usual):
        return f"After {ending} of {len(own)} of its own restarts, and no reset, the first step was the last"
    near = Range([turn.sketch for turn in usual])
    if (count := np.sum([near.exceeded_by(turn.sketch) for turn in own], axis=0).max()) > len(own) / 2:
        return f"After {count} of {len(own)} of its own restarts, the first step was unlike any after reset"
    return None


def _end_together(tour: Run) -> str | None:
    first, *others = ([turn.step for turn in turns if turn.is_last] for turns in tour)
    lengths = [b - a for a, b in pairwise([0, *first])]
    if (
        others
        and lengths
        and all(each == first for each in others)
        and chance_of_agreeing(lengths) < BY_CHANCE
    ):
        return f"All worlds ended in the same step {len(first)} times, whatever their actions"
    return None


def _restart_together(tour: Run, restarting: set[int], starts: Starts) -> str | None:
    away = [
        b for turns in tour for a, b in pairwise(turns) if not (a.is_last or b.is_last or starts.surround(a))
    ]
    to_device_of, quiet = (
        [turn for turn in away if (turn.step in restarting) == which] for which in (True, False)
    )
    if min(len(to_device_of), len(quiet)) < _LEAST or share(starts.surround, quiet) > 0.3:
        return None
    if share(starts.surround, to_device_of) < 0.9:
        return None
    return "When one world restarted, others leapt back to where episodes start, though they had not ended"
