"""The check that a time limit is not reported as a termination."""

from __future__ import annotations

import numpy as np

from gymbal.checks.copies import Copy, Run
from gymbal.checks.findings import Notes
from gymbal.checks.play import BY_CHANCE, SEEDS, Episode, episodes, play

_LEAST = 3
_TRIALS = 6


def check_limit(copy: Copy, long_run: Run, notes: Notes) -> None:
    limit, lengths = copy.spec.max_episode_steps, []
    for agent in range(len(copy.spec.agents)):
        played = list(episodes(long_run, agent))
        lengths += [len(episode) - 1 for episode in played if episode[-1].is_last]
        if seen := _judge(copy, played, agent):
            notes.find("limit-as-termination", seen)
            return
    if any(frame.truncated for frames in long_run for frame in frames):
        return
    if limit is None:
        if len(lengths) < _LEAST:
            notes.skip("the time limit", f"none is declared, and fewer than {_LEAST} episodes ended")
        elif not copy.spec.turn_based:
            notes.skip("the time limit", "none is declared, and no episode was truncated")
    elif max(lengths, default=0) < limit:
        _try_shorter(copy, limit, min(5, min(lengths, default=limit) - 1), notes)


def _judge(copy: Copy, played: list[Episode], agent: int) -> str | None:
    longest = max(map(len, played), default=1) - 1
    full = [episode for episode in played if len(episode) - 1 == longest]
    if not longest or not all(episode[-1].terminated for episode in full):
        return None
    seen = f"All {len(full)} episodes that reached step {longest} were terminated there"
    is_declared = longest == copy.spec.max_episode_steps
    if is_declared and not any(episode[-1].truncated for episode in full):
        return f"{seen}, and not truncated, though that is the declared time limit"
    # A game's rules bound its length, and may hide from a player how near the end is.
    if copy.spec.turn_based or not _pile_up(played, len(full), longest) or _show_the_end(full):
        return None
    # Observations may count episodes too, which blurs a clock in them. A seed starts that count again.
    runs = [play(copy, SEEDS[trial], longest, trial + 2) for trial in range(_TRIALS)]
    seeded = [x for run in runs for x in episodes(run, agent) if len(x) > longest]
    if seeded and (
        not all(x[-1].terminated for x in seeded) or (len(seeded) >= _LEAST and _show_the_end(seeded))
    ):
        return None
    return f"{seen}, whatever the actions, and no observation shows it coming: it is a time limit"


def _pile_up(played: list[Episode], count: int, longest: int) -> bool:
    """Whether `count` endings at step `longest` are too many for the rate of endings shortly before."""
    window = range(longest - max(1, longest // 4), longest)
    ends = sum(episode[-1].is_last and len(episode) - 1 in window for episode in played)
    chances = sum(len(range(window.start, min(len(episode), longest))) for episode in played)
    return count >= _LEAST and ((ends + 1) / (chances + 2)) ** count < BY_CHANCE


def _show_the_end(full: list[Episode]) -> bool:
    """Whether the observation tells when the end is near. Then the horizon is part of the task."""
    before_last = {episode[-2].digests for episode in full}
    if len(before_last) == 1 and not any(frame.digests in before_last for x in full for frame in x[:-2]):
        return True
    numbers = np.array([[frame.features for frame in episode] for episode in full])
    if numbers.shape[1] <= 2:
        return True
    clock = numbers[0][:, (numbers == numbers[0]).all(axis=(0, 1))]  # what the time alone decides
    if (clock[:-2] != clock[-2]).any(axis=1).all():
        return True
    totals = [each.sum(axis=2, keepdims=True) for each in (numbers, abs(numbers), numbers != 0)]  # of a board
    signs = np.concatenate([numbers, *totals], axis=2)
    return any(
        (each[:, at].min(axis=0) > each[:, :at].max(axis=(0, 1))).any()
        for each in (signs, -signs)
        for at in (-2, -1)
    )


def _try_shorter(copy: Copy, limit: int, shorter: int, notes: Notes) -> None:
    """Check a shorter time limit, since random play does not last until the real one."""
    if shorter < 1 or not copy.set_limit(shorter):
        notes.skip("the time limit", f"no episode reached step {limit}")
        return
    try:
        lasts = [play(copy, SEEDS[trial], shorter, trial)[0][-1] for trial in range(_TRIALS)]
    finally:
        copy.set_limit(limit)
    if all(frame.terminated for frame in lasts):
        moved = f"With its time limit moved from {limit} to {shorter} steps"
        notes.find("limit-as-termination", f"{moved}, every episode was terminated there")
    elif not any(frame.truncated for frame in lasts):
        notes.skip("the time limit", f"no episode reached step {limit}")
