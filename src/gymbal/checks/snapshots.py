"""The check that a snapshot holds all of the state: a new copy must go on from it as the original did."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from operator import methodcaller
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, TypeAlias

from gymbal._policy import random_policy
from gymbal.arrays.convert import to_numpy
from gymbal.checks.state import reachable_state
from gymbal.core.env import Env
from gymbal.core.errors import SimulatorError, SnapshotError
from gymbal.core.snapshot import Snapshot
from gymbal.core.step import Step

Compare: TypeAlias = Callable[[Step, Step], "str | None"]
"""A function that gives the first difference between two Steps in words, or None."""

_OPENING = 6
"""The steps before all worlds are reset. What outlives an episode shows after that."""
_WINDOW = 12
"""The calls that are compared after each snapshot but one, which is followed to the end of the run."""
_MOST_NAMES = 3


class _Call(NamedTuple):
    """One call of a run, and what it gave."""

    repeat: Callable[[Env], Step]
    step: Step


def find_lost_state(
    env: Env, new: Env, steps: int, seed: int, compare: Compare, tick: Callable[[], None] = lambda: None
) -> str | None:
    """What shows that snapshots of `env` lack some of its state, in words. Returns None if nothing does.

    `new` is a copy that was never played. If `env` refuses to be saved, its SnapshotError is raised.
    `tick` is called for each call of the original's run.
    """
    calls: list[_Call] = []
    saved: dict[int, Snapshot] = {}
    has_ended = False
    followed_to_end = _OPENING * 3 // 2
    for index, call in enumerate(_play(env, steps, seed)):
        tick()
        calls.append(call)
        is_first_end = not has_ended and to_numpy(call.step.world_done).any()
        has_ended = has_ended or is_first_end
        if is_first_end or index in (_OPENING // 2, followed_to_end):
            saved[index] = env.snapshot()
    # From the latest back, so that `new` is never where a snapshot was taken.
    for index in reversed(saved):
        end = len(calls) if index == followed_to_end else index + _WINDOW
        if problem := _follow(new, _through_a_file(saved[index]), calls[index:end], compare):
            names = _not_restored(env, new, steps, seed, index)[:_MOST_NAMES]
            cause = f". It did not bring back {', '.join(names)}" if names else ""
            return f"After a snapshot was restored into a new copy, {problem}{cause}"
    return None


def _play(env: Env, steps: int, seed: int) -> Iterator[_Call]:
    """Play random actions, with one unseeded reset of all worlds soon after the start."""
    policy = random_policy(env.spec, seed)

    def call(repeat: Callable[[Env], Step]) -> _Call:
        return _Call(repeat, repeat(env))

    for reset_seed, count in (seed, _OPENING), (None, steps):
        yield (latest := call(methodcaller("reset", seed=reset_seed)))
        for _ in range(count):
            if (done := to_numpy(latest.step.world_done)).any():
                yield (latest := call(methodcaller("reset", where=done)))
            else:
                yield (latest := call(methodcaller("step", policy(latest.step))))


def _through_a_file(saved: Snapshot) -> Snapshot:
    with TemporaryDirectory() as folder:
        saved.save(path := Path(folder) / "snapshot.safetensors")
        return Snapshot.load(path)


def _follow(env: Env, saved: Snapshot, calls: list[_Call], compare: Compare) -> str | None:
    """The first way in which `env` parts from `calls`, after it is restored to the first of them."""
    for count, (repeat, step) in enumerate(calls):
        when = f"{count} calls later" if count > 1 else "in the next call" if count else "at once"
        try:
            echo = repeat(env) if count else env.restore(saved)
        except Exception as error:  # the original raised nothing here
            problem = error.problem if isinstance(error, SimulatorError) else repr(error)
            return f"it raised {when}: {problem}"
        if difference := compare(step, echo):
            return f"{difference} {when}"
    return None


def _not_restored(env: Env, new: Env, steps: int, seed: int, index: int) -> list[str]:
    """The names of the data that are not as they were, once a snapshot at the call `index` is restored."""
    for count, _ in enumerate(_play(env, steps, seed)):
        if count == index:
            before, saved = reachable_state(env), env.snapshot()
    try:
        new.restore(saved)
    except (SnapshotError, SimulatorError):
        return []
    after = reachable_state(new)
    names = dict.fromkeys(datum.name for path, datum in before.items() if after.get(path) != datum)
    # Gymnasium only notes the seed there, so it is never the cause.
    return [name for name in names if not name.endswith("._np_random_seed")]
