"""All the checks, in an order in which one fault gives one finding."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from gymbal.checks.autoreset import find_mode
from gymbal.checks.copies import Copy
from gymbal.checks.endings import check_last_observations
from gymbal.checks.findings import Finding, Notes, Stop
from gymbal.checks.generators import Globals
from gymbal.checks.independence import check_copies, check_rows
from gymbal.checks.limits import check_limit
from gymbal.checks.play import SEEDS, play
from gymbal.checks.restarts import check_restarts
from gymbal.checks.seeds import Script, check_repeats, check_variety
from gymbal.checks.sources import Source, entries
from gymbal.checks.vector import VectorCopy
from gymbal.core.arguments import check_int
from gymbal.sources._common.options import Options

STEPS = 3000
"""Enough for three episodes of 1,000 steps, the longest that are usual."""


def check(
    source: Any,
    *,
    env_kwargs: Any = None,
    steps: int = STEPS,
    legal_key: str | None = None,
    critic: bool = False,
    hold_departed: bool = False,
) -> list[Finding]:
    """Test a simulator for the faults that train silently. A sound one gives an empty list.

    `source` and the other arguments are those of `make`. `steps` is the length of the longest run, which
    looks for rare values and for the ends of episodes. A live simulator is played, and left open.

    >>> check("CartPole-v1")
    []
    """
    notes = examine(source, env_kwargs, steps, Options(legal_key, critic, hold_departed))
    return list(notes.findings.values())


def examine(source: Any, env_kwargs: Any, steps: int, options: Options) -> Notes:
    """`check`, with what could not be tested."""
    steps, notes, lent = check_int("steps", steps, 1), Notes(), Globals()
    try:
        sources = {world: Source(*pair, options) for world, pair in entries(source, env_kwargs).items()}
        for world, each in sources.items():
            notes.prefix = f"Entry {world}: " * (len(sources) > 1)
            lent.used.clear()
            with ExitStack() as closing:
                try:
                    _examine(each, lent, steps, notes, closing)
                except Stop as stop:
                    notes.find(*stop.args)
                    notes.skip("the remaining checks", f"they cannot go on after {stop.args[0]}")
            if lent.used:
                uses = " and ".join(f"{name} in {call}" for name, call in lent.used.items())
                notes.find("global-generator", f"It draws from or reseeds a global generator: {uses}")
    finally:
        lent.give_back()
    return notes


def _examine(source: Source, lent: Globals, steps: int, notes: Notes, closing: ExitStack) -> None:
    copy, twin, drew_when_built = _build(source, lent, notes, closing)
    if isinstance(copy, VectorCopy):
        # Only while both have the same past does a difference between them point to the seed.
        mode = find_mode(copy, lent, source.is_live, steps, notes)
        if isinstance(twin, VectorCopy):
            find_mode(twin, lent, source.is_live, steps, Notes())
        for each in copy, twin:
            if isinstance(each, VectorCopy):
                each.follow(mode)
    script, mirror = Script(copy, lent), Script(twin, lent) if twin else None
    tour = play(copy, lent, SEEDS[0], steps)
    # The replays then begin straight after an episode's last step.
    play(copy, lent, SEEDS[0], next((turn.step for turn in tour[0] if turn.is_last), 1))
    repeats = check_repeats(script, mirror, drew_when_built, notes)
    if repeats and not lent.used:
        check_variety(script, notes)
        if copy.spec.num_envs > 1:
            check_rows(copy, lent, notes)
        if twin:
            check_copies(copy, twin, lent, script.shared, notes)
        if isinstance(copy, VectorCopy) and not copy.can_interrupt and not notes.findings:
            check_restarts(copy, lent, tour, notes)
    else:
        notes.skip("identical or dependent worlds", "the seed must first fix an episode")
    if not twin:
        notes.skip("state that copies share", "there is only this live one; pass a function that makes it")
    check_last_observations(copy, lent, SEEDS[0], tour, notes)
    check_limit(copy, lent, tour, notes)


def _build(
    source: Source, lent: Globals, notes: Notes, closing: ExitStack
) -> tuple[Copy, Copy | None, list[str]]:
    """Two copies, and the global generators that building one draws from. That may be harmless."""
    lent.pin(91_574)
    copy = source.build(notes, closing)
    if source.is_live:
        return copy, None, []
    after_first = lent.marks()
    lent.pin(91_575)
    twin = source.build(notes, closing)
    if copy.unwrapped is twin.unwrapped:
        raise Stop("dependent-worlds", "The source returned the same simulator twice, so all worlds share it")
    drawn = lent.moved()
    for name in drawn:
        if after_first.get(name) == lent.marks()[name]:
            notes.find("global-generator", f"Building it reseeds a global generator: {name}")
    return copy, twin, drawn
