"""Agents in teams, and their mean scores."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.errors import UsageError, require_known

MEASURES = ("return", "length", "success_once", "success_at_end")


def name_teams(agents: Sequence[str], teams: Mapping[str, str] | None) -> tuple[str, ...]:
    """Each agent's team: that in `teams`, or else its name without its number."""
    given = {} if teams is None else teams
    if not isinstance(given, Mapping) or not all(isinstance(team, str) for team in given.values()):
        raise UsageError(f"teams must be a dict from an agent to the name of its team, not {teams!r}")
    require_known("agent", given, agents)
    return tuple(given.get(agent, re.sub(r"[-_ ]?[0-9]+$", "", agent) or "agent") for agent in agents)


def summarise(
    groups: Sequence[str], episodes: Array, sums: Array, crashes: Array
) -> dict[str, dict[str, float]]:
    """Each group's count of episodes and its means.

    `groups`, `episodes` and `crashes` have an entry for each agent, and `sums` is `[MEASURES, agents]`.
    """
    members: dict[str, list[int]] = {}
    for agent, group in enumerate(groups):
        members.setdefault(group, []).append(agent)
    summaries = {}
    for group, agents in members.items():
        count = int(episodes[agents].sum())
        means = (sums[:, agents].sum(axis=1) / (count or np.nan)).tolist()
        summaries[group] = {
            "episodes": count,
            **{f"{name}_mean": x for name, x in zip(MEASURES, means, strict=True)},
            "crashed": int(crashes[agents].sum()),
        }
    return summaries
