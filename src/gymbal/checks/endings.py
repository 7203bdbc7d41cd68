"""The check that an episode's last observation is its own, and not the next one's first."""

from __future__ import annotations

from itertools import pairwise

from gymbal.checks.copies import Copy, Run
from gymbal.checks.findings import Notes
from gymbal.checks.play import BY_CHANCE, Episode, chance_of_agreeing, episodes
from gymbal.checks.starts import Starts, often_jump, share

_LEAST, _MOST = 3, 20
"""The number of endings that are judged."""
_MOST_AGENTS = 4


def check_last_observations(copy: Copy, long_run: Run, notes: Notes) -> None:
    lasts = [frame for frames in long_run for frame in frames if frame.is_last]
    if sum(not frame.is_blank for frame in lasts) < _LEAST:
        has_blanks = any(frame.is_blank for frame in lasts)
        but = ", but for terminations that show only zeros" if has_blanks else ""
        notes.skip("last observations", f"fewer than {_LEAST} episodes ended{but}")
        return
    if "not-finite" in notes.findings:
        notes.skip("last observations", "all numbers must first be finite")
        return
    for agent in range(min(len(copy.spec.agents), _MOST_AGENTS)):
        played = list(episodes(long_run, agent))
        # A reset that leaves the state as it was also shows the last observation again.
        if "leaky-reset" not in notes.findings and (count := _repeated_by_reset(played)):
            seen = f"In all {count} episodes, the last observation was the first one of the next episode"
            notes.find("lost-last-observation", seen)
            return
        ended = [x for x in played if x[-1].is_last and not x[-1].is_blank and len(x) > 2]
        ended.sort(key=lambda x: x[-1].step)
        truncated = [episode for episode in ended if episode[-1].truncated]
        starts = None
        for group, which in (ended[:_MOST], "episodes"), (truncated[:_MOST], "truncated episodes"):
            if len(group) < _LEAST or not often_jump([episode[-2:] for episode in group], played):
                continue
            starts = starts or Starts(copy, agent)
            for is_start in starts.include, starts.surround:
                before, last = (share(is_start, (episode[at] for episode in group)) for at in (-2, -1))
                if last >= 0.95 and before <= 0.5:
                    seen = (
                        f"In {len(group)} {which}, the last observation jumped back to where episodes start"
                    )
                    notes.find("lost-last-observation", f"{seen}: it is the first one of the next episode")
                    return


def _repeated_by_reset(played: list[Episode]) -> int:
    """The number of endings, if each shows what the next episode begins with and that is no accident."""
    joints = [(a, b[0]) for a, b in pairwise(played) if a[-1].is_last and b[0].step >= a[-1].step > 0]
    if not joints or any(episode[-1].digests != start.digests for episode, start in joints):
        return 0
    is_sure = chance_of_agreeing([start.digests for _, start in joints]) < BY_CHANCE
    return len(joints) if is_sure else 0
