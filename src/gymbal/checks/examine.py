"""`check`, which runs all the checks, in an order in which one fault gives one finding."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from gymbal.checks.autoreset import follow_autoreset
from gymbal.checks.clock import STAGES, Clock, OutOfTimeError
from gymbal.checks.compare import first_difference
from gymbal.checks.copies import Copy
from gymbal.checks.endings import check_last_observations
from gymbal.checks.findings import Finding, Notes, Stop
from gymbal.checks.independence import check_copies, check_rows
from gymbal.checks.limits import check_limit
from gymbal.checks.play import SEEDS, play
from gymbal.checks.restarts import check_restarts
from gymbal.checks.seeds import Baseline, check_repeats, check_variety
from gymbal.checks.snapshots import find_lost_state
from gymbal.checks.sources import Source, entries
from gymbal.checks.vector import VectorCopy
from gymbal.core.arguments import check_int
from gymbal.core.errors import SimulatorError, UsageError
from gymbal.core.step import Step
from gymbal.sources._common.options import Options

STEPS = 3000
"""Enough for three episodes of 1,000 steps, the longest that are usual."""
_SNAPSHOT_STEPS = 1100
"""Enough for one such episode."""
_LONG_RUN_SHARE = 0.2
"""The long run's share of the time that is left. The check of snapshots later takes twice as many steps."""
_STAGE_SHARE = 0.6
"""A later check's share of the time that is left."""


def check(
    source: Any,
    *,
    env_kwargs: Any = None,
    steps: int = STEPS,
    legal_key: str | None = None,
    critic: bool = False,
    hold_departed: bool = False,
) -> list[Finding]:
    """Test a simulator for faults that raise no error but harm learning, such as an ignored seed.

    It plays random legal actions in this process, and returns at most one `Finding` of each kind. A sound
    simulator gives an empty list. The global random generators are left as they were.

    >>> check("CartPole-v1")
    []

    Args:
        source: Anything that `make` takes, single or batched. A live simulator is played and left open, and
            neither snapshots nor state that copies share are then tested.
        env_kwargs: The simulator's arguments, as for `make`. Each different entry of a list is checked.
        steps: The length of the longest run, which looks for rare values and for the ends of episodes. It
            should cover three episodes.
        legal_key: The entry of info that holds the action mask.
        critic: Whether to check a PettingZoo env's `state()` too.
        hold_departed: Whether the simulator rewards agents after they have left, as for `make`.
    """
    notes = examine(source, env_kwargs, steps, Options(legal_key, critic, hold_departed))
    return list(notes.findings.values())


def examine(source: Any, env_kwargs: Any, steps: int, options: Options, clock: Clock | None = None) -> Notes:
    """The findings of `check`, together with what it could not test, also for lack of time."""
    steps, notes = check_int("steps", steps, 1), Notes(clock=clock or Clock())
    try:
        sources = {world: Source(*pair, options) for world, pair in entries(source, env_kwargs).items()}
        for done, (world, each) in enumerate(sources.items()):
            notes.prefix = f"Entry {world}: " if len(sources) > 1 else ""
            notes.generators.used.clear()
            with ExitStack() as closing, notes.clock.share(1 / (len(sources) - done)):
                try:
                    _examine(each, steps, notes, closing)
                except Stop as stop:
                    notes.find(stop.code, stop.seen, stop.traceback)
                    notes.skip("the remaining checks", f"they cannot go on after {stop.code}")
                except OutOfTimeError:
                    notes.run_out(", ".join(STAGES[STAGES.index(notes.clock.stage) :]), "the time ran out")
            if notes.generators.used:
                uses = " and ".join(f"{name} in {call}" for name, call in notes.generators.used.items())
                notes.find("global-generator", f"It draws from or reseeds a global generator: {uses}")
    finally:
        notes.generators.restore()
    return notes


def _examine(source: Source, steps: int, notes: Notes, closing: ExitStack) -> None:
    begin = notes.clock.begin
    begin("building")
    notes.clock.tick()
    copy, twin, drew_when_built = _build(source, notes, closing)
    if isinstance(copy, VectorCopy):
        begin("the autoreset mode")
        follow_autoreset(copy, twin, steps, notes)
    begin("the first episodes")
    baseline = Baseline(copy)
    twin_baseline = Baseline(twin, like=baseline) if twin else None
    if not baseline.is_whole:
        more = f"seeds other than the {len(baseline.openings)} tried"
        notes.run_out(more, "the first episodes had used their share of the time")
    if baseline.is_short:  # another run would get little further, and a reset may take many seconds
        long_run, played = baseline.openings[0][0], min(baseline.long, steps)
    else:
        begin("the long run")
        long_run = play(copy, SEEDS[0], steps, is_due=notes.clock.timer(_LONG_RUN_SHARE))
        played = copy.steps
        # The replays then begin straight after an episode's last step.
        play(copy, SEEDS[0], next((frame.step for frame in long_run[0] if frame.is_last), 1))
    if played < steps:
        rest = f"what comes after step {played:,} of {steps:,}"
        notes.run_out(rest, "the long run had used its share of the time")
    if check_repeats(baseline, twin_baseline, drew_when_built, notes) and not notes.generators.used:
        with _stage("identical worlds", notes):
            check_variety(baseline, notes)
        with _stage("dependent worlds", notes):
            if copy.spec.num_envs > 1:
                check_rows(copy, notes)
            if twin:
                check_copies(copy, twin, baseline.shared, notes)
            if isinstance(copy, VectorCopy) and not (copy.can_interrupt or notes.findings):
                check_restarts(copy, long_run, notes)
    else:
        notes.skip("identical or dependent worlds", "the seed must first fix an episode")
    if not twin:
        notes.skip("state that copies share", "there is only this live one; pass a function that makes it")
    with _stage("last observations", notes):
        check_last_observations(copy, long_run, notes)
    with _stage("the time limit", notes):
        check_limit(copy, long_run, notes)
    if source.is_live:
        notes.skip("snapshots", "there is no second copy to restore one into")
    elif not (notes.findings or notes.generators.used):  # any other fault would show here again
        begin("snapshots")
        _check_snapshots(source, min(played, _SNAPSHOT_STEPS), notes)


@contextmanager
def _stage(name: str, notes: Notes) -> Iterator[None]:
    """A check that is given up once it has used its share of the time, so that the later ones still run."""
    notes.clock.begin(name)
    try:
        with notes.clock.share(_STAGE_SHARE):
            yield
    except OutOfTimeError:
        notes.run_out(name, "the check had used its share of the time")


def _check_snapshots(source: Source, steps: int, notes: Notes) -> None:
    def compare(one: Step, other: Step) -> str | None:  # info may hold the time of day
        notes.clock.tick()
        return first_difference(replace(one, info={}), replace(other, info={}))

    try:
        with source.build_env() as env, source.build_env() as new:
            if seen := find_lost_state(env, new, steps, SEEDS[0], compare, notes.clock.tick):
                notes.find("lost-state", seen)
    except UsageError as refusal:
        notes.skip("snapshots", str(refusal))
    except SimulatorError as error:  # unlike a Copy, `make` follows no mask that was not declared
        notes.skip("snapshots", f"under `make`, {error.problem}. If it has a mask in info, pass legal_key")


def _build(source: Source, notes: Notes, closing: ExitStack) -> tuple[Copy, Copy | None, list[str]]:
    """Two copies, and the global generators that building one draws from. That may be harmless."""
    generators = notes.generators
    generators.pin(91_574)
    copy = source.build(notes, closing)
    if source.is_live:
        return copy, None, []
    after_first = generators.digests()
    generators.pin(91_575)
    twin = source.build(notes, closing)
    if copy.unwrapped is twin.unwrapped:
        raise Stop("dependent-worlds", "The source returned the same simulator twice, so all worlds share it")
    for name in generators.moved():
        if after_first.get(name) == generators.digests()[name]:
            notes.find("global-generator", f"Building it reseeds a global generator: {name}")
    return copy, twin, generators.moved()
