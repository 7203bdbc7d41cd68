"""The command `gymbal check`."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Annotated

import typer

from gymbal.checks.clock import STAGES, Clock
from gymbal.checks.examine import STEPS, examine
from gymbal.cli.addresses import find_source
from gymbal.cli.options import AsJson, Kwargs, Source, option, parse_kwargs
from gymbal.cli.terminal import count, print_json, progress_bar, say, stdout_to_stderr
from gymbal.core.errors import UsageError
from gymbal.sources._common.options import Options

_SECONDS_BETWEEN_LINES = 5


def check(
    source: Source,
    kwargs: Kwargs = None,
    steps: Annotated[int, option("N", "The length of the longest run.")] = STEPS,
    seconds: Annotated[float, option("S", "The time that it may take, or inf.")] = 120,
    legal_key: Annotated[str | None, option("KEY", "The entry of info that holds the action mask.")] = None,
    critic: Annotated[bool, typer.Option("--critic", help="Check PettingZoo's state() too.")] = False,
    hold_departed: Annotated[
        bool, typer.Option("--hold-departed", help="The simulator rewards agents after they have left.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Test a simulator for the faults that train silently. The exit status is 1 if there are any."""
    if not seconds > 0:
        raise UsageError(f"--seconds must be above 0, not {seconds:g}")
    env_kwargs, options = parse_kwargs(kwargs), Options(legal_key, critic, hold_departed)
    with stdout_to_stderr(), _showing_progress() as show:
        notes = examine(find_source(source), env_kwargs, steps, options, Clock(seconds, show))
    findings = list(notes.findings.values())
    if as_json:
        print_json({"source": source, "findings": list(map(asdict, findings)), "untested": notes.untested})
    else:
        for finding in findings:
            say(f"{finding}\n")
        for each in notes.untested:
            say(f"not tested: {each}")
        summary = count(len(findings), "finding") if findings else "no findings"
        if notes.is_cut_short:
            summary += f" in what {seconds:g} seconds allowed; for the rest, raise --seconds"
        say(f"{source}: {summary}")
    raise typer.Exit(1 if findings else 0)


@contextmanager
def _showing_progress() -> Iterator[Callable[[str, int], None]]:
    """A function that shows the stage: in a bar on a terminal, and elsewhere in a line every few seconds."""
    with progress_bar() as bar:
        task, due = bar.add_task(STAGES[0], total=len(STAGES)), time.monotonic() + _SECONDS_BETWEEN_LINES

        def show(stage: str, calls: int) -> None:
            nonlocal due
            text = f"{stage}, after {count(calls, 'call')}"
            bar.update(task, description=text, completed=STAGES.index(stage))
            if bar.disable and time.monotonic() >= due:
                print(f"checking {text}", file=sys.stderr, flush=True)
                due = time.monotonic() + _SECONDS_BETWEEN_LINES

        yield show
