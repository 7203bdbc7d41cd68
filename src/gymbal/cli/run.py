"""The command `gymbal run`."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import gymbal
from gymbal._utils.files import as_path, require_writable
from gymbal.cli import terminal
from gymbal.cli.addresses import find_source
from gymbal.cli.options import AsJson, Kwargs, Ray, Source, choose_engine, option, parse_kwargs
from gymbal.cli.plot import Plot, plot_run
from gymbal.cli.policies import bind, load_policy
from gymbal.cli.run_summary import print_summary, summarise
from gymbal.core.step import Policy
from gymbal.datasets.folder import remove_dataset


def run(
    source: Source,
    envs: Annotated[int | None, option("N", "Worlds.  [default: 1]", min=1)] = None,
    workers: Annotated[str | None, option("W", "Workers, or auto.  [default: 0, or auto with --ray]")] = None,
    ray: Ray = None,
    on_error: Annotated[str, option("raise|restart", "What to do when a simulator fails.")] = "raise",
    episodes: Annotated[
        int | None, option("K", "Episodes.  [default: one for each world, and at least 10]", min=1)
    ] = None,
    seed: Annotated[int | None, option("S", "The seed of the worlds and the random policy.", min=0)] = None,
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
        str | None, option("lerobot|minari", "The format of --record.  [default: lerobot]", "--format")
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
    worker_count: Any = int(workers) if workers.isdecimal() and len(workers) < 10 else workers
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
                workers=worker_count,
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
    facts = {"source": source, "envs": num_envs, "episodes": episodes}
    facts |= summarise(report, seconds, may_crash=on_error == "restart")
    if as_json:
        terminal.print_json(facts)
    else:
        print_summary(facts, has_video=bool(video))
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
