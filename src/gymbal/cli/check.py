"""The command `gymbal check`."""

from __future__ import annotations

from dataclasses import asdict
from importlib import metadata
from typing import Annotated, Any

import gymnasium
import typer

from gymbal.checks.examine import STEPS, examine
from gymbal.cli.addresses import load, look_up, names_a_file
from gymbal.cli.options import AsJson, Kwargs, argument, option, parse_kwargs
from gymbal.cli.terminal import count, print_json, say, stdout_to_stderr
from gymbal.core.errors import UsageError
from gymbal.sources._common.options import Options
from gymbal.sources.registry import kinds

_SOURCE_HELP = "An id, or FILE.py:NAME or module:NAME for a function or class that makes the simulator."


def check(
    source: Annotated[str, argument("SOURCE", _SOURCE_HELP)],
    kwargs: Kwargs = None,
    steps: Annotated[int, option("N", "The length of the longest run.")] = STEPS,
    legal_key: Annotated[str | None, option("KEY", "The entry of info that holds the action mask.")] = None,
    critic: Annotated[bool, typer.Option("--critic", help="Check PettingZoo's state() too.")] = False,
    hold_departed: Annotated[
        bool, typer.Option("--hold-departed", help="The simulator pays agents after they have left.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Test a simulator for the faults that train silently. The exit status is 1 if there are any."""
    env_kwargs = parse_kwargs(kwargs)
    with stdout_to_stderr():
        notes = examine(_resolve(source), env_kwargs, steps, Options(legal_key, critic, hold_departed))
    findings = list(notes.findings.values())
    if as_json:
        print_json({"source": source, "findings": list(map(asdict, findings)), "untested": notes.untested})
    else:
        for finding in findings:
            say(f"{finding}\n")
        for each in notes.untested:
            say(f"not tested: {each}")
        say(f"{source}: {count(len(findings), 'finding') if findings else 'no findings'}")
    raise typer.Exit(1 if findings else 0)


def _resolve(address: str) -> Any:
    """What `FILE.py:NAME` or `module:NAME` names. An id stays as it is."""
    place, _, name = address.rpartition(":")
    if names_a_file(address):
        raise UsageError(f"name the function or class that makes the simulator: {address}:NAME")
    is_module = _are_names(place) and _are_names(name) and not _is_prefix(place)
    if not (names_a_file(place) or is_module):
        return address
    module = load(place, "simulator")
    is_unversioned_id = any(known.rpartition("-v")[0] == name for known in gymnasium.registry)
    if name in gymnasium.registry or (is_unversioned_id and not hasattr(module, name)):
        return name
    return look_up(module, name, f"name in {place}")


def _are_names(dotted: str) -> bool:
    return all(part.isidentifier() for part in dotted.split("."))


def _is_prefix(place: str) -> bool:
    is_ours = any(kind.prefix == place for kind in kinds())
    return is_ours or bool(metadata.entry_points(group="gymbal.sources", name=place))
