"""The command `gymbal run`."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import numpy as np

import gymbal
from gymbal._utils.files import as_path, require_writable
from gymbal.arrays.backend import Array
from gymbal.cli import terminal
from gymbal.cli.addresses import find_source
from gymbal.cli.options import AsJson, Kwargs, Ray, Source, choose_engine, option, parse_kwargs
from gymbal.cli.plot import Plot, plot_run
from gymbal.cli.policies import bind, load_policy
from gymbal.core.step import Policy
from gymbal.datasets.folder import remove_dataset

_STATISTICS: dict[str, Any] = {"mean": np.mean, "std": np.std, "min": np.min, "max": np.max}
_MOST_GROUPS = 20
"""A table of more agents or teams is left to --json."""


def run(
    source: Source,
    envs: Annotated[int | None, option("N", "Worlds.  [default: 1]", min=1)] = None,
    workers: Annotated[str | None, option("W", "Workers, or auto.  [default: 0, or auto with --ray]")] = None,
    ray: Ray = None,
    on_error: Annotated[str, option("raise|restart", "What a simulator's failure does.")] = "raise",
    episodes: Annotated[
        int | None, option("K", "[default: one for each world, and at least 10]", min=1)
    ] = None,
    seed: Annotated[int | None, option("S", "For the worlds and the random policy.", min=0)] = None,
    first_seed: Annotated[
        int | None, option("S", "Start episode k from the seed S + k, in place of --seed.", min=0)
    ] = None,
    policy: Annotated[
        str | None,
        option(
            "FILE.py:NAME|module:NAME|FILE.onnx",
            "A function from a step to actions, or an ONNX graph.  [default: random]",
        ),
    ] = None,
    pipeline: Annotated[
        str | None, option("FILE", "A saved pipeline, between the policy and the worlds.")
    ] = None,
    kwargs: Kwargs = None,
    video: Annotated[Path | None, option("DIR", "Record the episodes of world 0.")] = None,
    record: Annotated[
        Path | None, option("DIR", "Write the episodes of all worlds as a new dataset.")
    ] = None,
    record_format: Annotated[
        str | None, option("lerobot|minari", "That of --record.  [default: lerobot]", "--format")
    ] = None,
    plot: Annotated[Path | None, option("FILE.png", "Plot the returns and lengths.")] = None,
    episodes_out: Annotated[Path | None, option("FILE.csv", "Write a row for each episode.")] = None,
    as_json: AsJson = False,
) -> None:
    """Play episodes, and report return, length and success with their intervals, and speed."""
    if seed is not None and first_seed is not None:
        raise gymbal.UsageError("give --seed or --first-seed, but not both")
    if episodes_out is not None:
        if episodes_out.suffix.lower() != ".csv":
            raise gymbal.UsageError(
                f"--episodes-out needs a name that ends in .csv, not {str(episodes_out)!r}"
            )
        require_writable(as_path(episodes_out), "the episodes")
    workers = ("0" if ray is None else "auto") if workers is None else workers
    if record_format is not None and record is None:
        raise gymbal.UsageError("--format needs --record DIR")
    count: Any = int(workers) if workers.isdecimal() and len(workers) < 10 else workers
    has_screen = sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if video and not has_screen:
        os.environ.setdefault("MUJOCO_GL", "egl")  # MuJoCo's default needs a screen
    with terminal.stdout_to_stderr():
        figure = plot and Plot(plot)
        chosen = None if policy is None else load_policy(policy)
        # The policy's module comes first, since it may register transforms.
        loaded = None if pipeline is None else gymbal.Pipeline.load(pipeline)
        settings, engine = parse_kwargs(kwargs), choose_engine(ray)
        with (
            gymbal.make(
                find_source(source),
                envs,
                env_kwargs=settings,
                workers=count,
                engine=engine,
                on_error=on_error,
            ) as made,
            # Inside the pipeline: a dataset holds raw units.
            _recording(made, record, record_format or "lerobot", source) if record else made as raw,
        ):
            batch = raw if loaded is None else gymbal.Transformed(raw, loaded)
            num_envs = batch.spec.num_envs
            episodes = episodes or max(num_envs, 10)
            with gymbal.Video(batch, video) if video else batch as env:
                played = bind(chosen, env, first_seed if seed is None else seed, loaded is not None)
                report, seconds = _play(*played, episodes, seed, first_seed)
    if episodes_out:
        report.save_csv(episodes_out)
    steps = int(np.nansum(report.lengths))
    facts = {"source": source, "envs": num_envs, "episodes": episodes, **_summarise(report)}
    facts |= {"steps": steps, "seconds": seconds, "steps_per_second": steps / seconds}
    if on_error == "restart":
        facts["crashed"] = report.crashed
    if len(report.by_agent) > 1:
        for noun, groups in {"agents": report.by_agent, "teams": report.by_team}.items():
            facts[noun] = {
                name: means | (_interval(report, "return", name) if len(groups) <= _MOST_GROUPS else {})
                for name, means in groups.items()
            }
    if as_json:
        terminal.print_json(facts)
    else:
        _print(facts, is_recorded=bool(video))
    if figure:
        plot_run(figure, f"{source}: {episodes:,} episodes", report)
    for what, path in {"video": video, "dataset": record, "plot": plot, "episodes": episodes_out}.items():
        if path and not as_json:
            terminal.say(f"{what}: {path}")


@contextmanager
def _recording(env: gymbal.Env, folder: Path, format: Any, task: str) -> Iterator[gymbal.Env]:
    """`env` under Record. A run that fails before its first episode leaves no dataset behind."""
    recorder = gymbal.Record(env, folder, format=format, task=task)
    try:
        with recorder:
            yield recorder
    finally:
        if not recorder.episodes:
            remove_dataset(as_path(folder))


def _play(
    env: gymbal.Env, policy: Policy, episodes: int, seed: int | None, first_seed: int | None
) -> tuple[gymbal.Report, float]:
    seeds = None if first_seed is None else range(first_seed, first_seed + episodes)
    with terminal.progress_bar() as bar:
        task = bar.add_task("episodes", total=episodes)
        show = None if bar.disable else lambda done: bar.update(task, completed=done)
        began = time.perf_counter()
        report = gymbal.evaluate(env, policy, episodes, seed=seed, seeds=seeds, progress=show)
        return report, time.perf_counter() - began


def _summarise(report: gymbal.Report) -> dict[str, Any]:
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


def _print(facts: dict[str, Any], is_recorded: bool) -> None:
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
    speed = "steps a second, with video" if is_recorded else "steps a second"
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
