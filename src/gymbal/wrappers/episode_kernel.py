"""The count of `EpisodeStats` in Numba, for NumPy batches. Importing this loads Numba."""

from __future__ import annotations

from functools import partial

from gymbal.arrays.backend import Array
from gymbal.arrays.numba_cache import cached_njit


@partial(cached_njit, _nrt=False)  # nothing is allocated, so Numba need not count references
def count_episodes(
    episode: Array,
    last: Array,
    totals: Array,
    reward: Array,
    valid: Array,
    first: Array,
    terminated: Array,
    truncated: Array,
    crashed: Array,
    success: Array,
) -> bool:
    """Add one step to the three tables, in place. Returns False if an array has other rows than they do.

    `success` is `[2, rows]`: within the step, and at its end. It has no rows until a success is reported.
    """
    rows = len(episode)
    if episode.shape[1] != 4 or last.shape != episode.shape or totals.shape != (rows, 6):
        return False  # the tables may come from a file, and Numba checks no index
    for length in (len(reward), len(valid), len(first), len(terminated), len(truncated), len(crashed)):
        if length != rows:
            return False
    # Each of these loops becomes vector instructions, which one loop over all columns would not.
    for row in range(rows):
        episode[row, 0] = (0.0 if first[row] else episode[row, 0]) + reward[row]
    for row in range(rows):
        episode[row, 1] = 0.0 if first[row] else episode[row, 1] + valid[row]
    for row in range(success.shape[1]):
        episode[row, 2] = 1.0 if success[0, row] else 0.0 if first[row] else episode[row, 2]
    for row in range(success.shape[1]):
        episode[row, 3] = 1.0 if success[1, row] else 0.0 if valid[row] else episode[row, 3]
    ends = False
    for row in range(rows):
        ends |= terminated[row] | truncated[row]
    for row in range(rows if ends else 0):
        if terminated[row] | truncated[row]:
            if crashed[row]:
                totals[row, 5] += 1.0
                continue
            totals[row, 4] += 1.0
            for measure in range(4):
                last[row, measure] = episode[row, measure]
                totals[row, measure] += episode[row, measure]
    return True
