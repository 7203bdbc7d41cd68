"""What `gymbal run` prints of its report."""

from __future__ import annotations

from typing import Any

import numpy as np

import gymbal
from gymbal.arrays.backend import Array
from gymbal.cli import terminal

_STATISTICS: dict[str, Any] = {"mean": np.mean, "std": np.std, "min": np.min, "max": np.max}
_MOST_GROUPS = 20
"""A table of more agents or teams is left to --json."""


def summarise(report: gymbal.Report, seconds: float, may_crash: bool) -> dict[str, Any]:
    """The figures that `--json` prints."""

    def statistic(name: str, table: Array) -> float:
        values = table[~np.isnan(table)]
        with np.errstate(invalid="ignore"):  # an infinite return has no spread
            return float(_STATISTICS[name](values)) if len(values) else np.nan

    tables = {"return": report.returns, "length": report.lengths}
    spreads = {f"{what}_{name}": statistic(name, tables[what]) for what in tables for name in _STATISTICS}
    shares = ("success_once", "success_at_end", "terminated")
    facts: dict[str, Any] = spreads | {f"{x}_mean": statistic("mean", getattr(report, x)) for x in shares}
    for what in (*tables, *shares):
        facts |= _interval(report, what)
    steps = int(np.nansum(report.lengths))
    facts |= {"steps": steps, "seconds": seconds, "steps_per_second": steps / seconds}
    if may_crash:
        facts["crashed"] = report.crashed
    if len(report.by_agent) > 1:
        for noun, groups in {"agents": report.by_agent, "teams": report.by_team}.items():
            facts[noun] = {
                name: means | (_interval(report, "return", name) if len(groups) <= _MOST_GROUPS else {})
                for name, means in groups.items()
            }
    return facts


def _interval(report: gymbal.Report, what: str, agent: str | None = None) -> dict[str, float]:
    try:
        low, high = report.interval(what, agent=agent)
    except gymbal.UsageError:  # no success was reported, or a return is NaN
        low = high = np.nan
    return {f"{what}_low": low, f"{what}_high": high}


def _mean_and_interval(facts: dict[str, Any], what: str, style: str) -> list[str]:
    mean, low, high = (facts[f"{what}_{name}"] for name in ("mean", "low", "high"))
    return [f"{mean:{style}}", "-" if np.isnan(low) else f"{low:{style}} to {high:{style}}"]


def print_summary(facts: dict[str, Any], has_video: bool) -> None:
    def row(label: str, what: str, style: str) -> list[str]:
        spread = [
            f"{facts[key]:{style}}" for name in list(_STATISTICS)[1:] if (key := f"{what}_{name}") in facts
        ]
        return [label, *_mean_and_interval(facts, what, style), *spread]

    rows = [row(what, what, ",.2f") for what in ("return", "length")]
    if np.isnan(facts["success_once_mean"]):
        rows.append(["success", "-"])
    else:
        rows += [row(what.replace("_", " "), what, ".1%") for what in ("success_once", "success_at_end")]
    rows.append(row("terminated", "terminated", ".1%"))
    if "crashed" in facts:
        rows.append(["crashed, and left out", f"{facts['crashed']:,}"])
    speed = "steps a second, with video" if has_video else "steps a second"
    rows.append([speed, f"{facts['steps_per_second']:,.0f}"])
    episodes, worlds = terminal.count(facts["episodes"], "episode"), terminal.count(facts["envs"], "world")
    terminal.say(f"{facts['source']}: {episodes} in {worlds}")
    terminal.print_table(["", "mean", "95% interval", "std", "min", "max"], rows)
    for noun in ("agent", "team"):
        groups = facts.get(f"{noun}s", {})
        if 0 < len(groups) <= _MOST_GROUPS and (noun == "agent" or groups.keys() != facts["agents"].keys()):
            means = [
                [
                    terminal.plain(name),
                    *_mean_and_interval(each, "return", ",.2f"),
                    f"{each['length_mean']:,.2f}",
                ]
                for name, each in groups.items()
            ]
            terminal.print_table([noun, "return", "95% interval", "length"], means)
