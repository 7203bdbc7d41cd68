"""`Backlog`: results that were on their way at a snapshot, and that a restored batch still owes its caller.

Under `wait_for` a simulator may be a step and a reset ahead of its caller, and after a restart a crashed step
may be pending. The engine saves such results with their worlds. After a restore, on whichever engine, the
batch that holds the simulators gives them out in place of these worlds' next step and reset.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.arrays.masks import has_all
from gymbal.arrays.tree import map_tree
from gymbal.batch.faults import Fault
from gymbal.batch.layout import Layout
from gymbal.batch.steps import idle_step, merge_parts
from gymbal.core.arguments import ResetOptions, Seeds, WorldOptions, options_of
from gymbal.core.errors import SimulatorError
from gymbal.core.spec import Spec
from gymbal.core.step import Step, step_fields
from gymbal.core.world_state import WorldState
from gymbal.state import Encoded, decode, encode, get_state
from gymbal.state.file import pack

BACKLOG = "batch.backlog"
"""The key in a `WorldState` of each world's `Owed`, or None."""

_NAME = "a step in flight"


@dataclass
class Start:
    """A world's next reset, made already. It counts only for a reset with the same arguments."""

    step: Step | None = None
    """None if it failed, or if the world only waits for a reset."""
    seed: int | None = None
    options: str | None = None
    """Their digest."""
    problem: str | None = None
    """Why it failed."""


@dataclass
class Owed:
    """What one world owes. Each Step has the rows of that world alone."""

    shown: Step
    """What the caller sees of the world until it is moved."""
    step: Step | None = None
    start: Start | None = None

    def encode(self) -> Encoded:
        start = self.start and vars(self.start) | {"step": _encode(self.start.step)}
        return {"shown": _encode(self.shown), "step": _encode(self.step), "start": start}

    @classmethod
    def decode(cls, saved: Encoded) -> Owed:
        start = saved["start"] and Start(**saved["start"] | {"step": _decode(saved["start"]["step"])})
        return cls(Step(**decode(saved["shown"], _NAME)), _decode(saved["step"]), start)


def add_backlog(state: WorldState, owed: Mapping[int, Owed], num_envs: int) -> WorldState:
    """`state`, with results that come before any that it holds already."""
    if not owed:
        return state
    entries = list(state.get(BACKLOG) or [None] * num_envs)
    for world, own in owed.items():
        parts = {name: part for name, part in own.encode().items() if part is not None}
        entries[world] = (entries[world] or {"step": None, "start": None}) | parts
    return state | {BACKLOG: entries}


def read_backlog(state: WorldState, where: Array, seeds: Seeds) -> dict[int, Owed]:
    """What the worlds in `where` owe. One that gets a seed must draw its next episode anew."""
    entries = state.get(BACKLOG) or ()
    owed = {world: Owed.decode(saved) for world, saved in enumerate(entries) if saved and where[world]}
    for world, own in owed.items():
        if own.start and seeds and seeds[world] is not None:
            own.start = Start()
    return owed


def one_world(step: Step, world: int) -> Step:
    """The rows of one world of `step`, as views."""
    num_envs = len(step.world_done)

    def take(array: Array | None) -> Array | None:
        size = 0 if array is None else len(array) // num_envs
        return None if array is None else array[world * size : (world + 1) * size]

    return Step(**map_tree(take, step_fields(step)))


def digest_options(options: WorldOptions) -> str:
    """Text by which the options of two resets can be compared, also in another process."""
    tree, arrays = pack(get_state(options, "options", episodes=False))
    return hashlib.sha256(tree.tobytes() + arrays.tobytes()).hexdigest()


class Backlog:
    """The results that the worlds in `owed` give before their simulators move again."""

    def __init__(self, spec: Spec, owed: dict[int, Owed]) -> None:
        self._spec, self.owed = spec, owed
        self._observations = Layout("observation", spec.observation_space)

    def step(self, step_others: Callable[[Array], Step], where: Array) -> Step:
        """The Step of the worlds in `where`. `step_others` gets the mask of those that owe nothing."""
        given, later = {}, dict(self.owed)
        for world in self._worlds_in(where):
            own = later.pop(world)
            if own.step is not None:
                given[world] = own.step
            if own.start is not None:
                later[world] = Owed(idle_step(own.step or own.shown), None, own.start)
        return self._join(step_others, where, given, later)

    def reset(
        self,
        reset_others: Callable[[Array], Step],
        where: Array,
        arguments: tuple[Seeds, ResetOptions],
        faults: list[Fault] | None,
    ) -> Step:
        """The Step of a reset. One that had failed is added to `faults`, or without those is made again."""
        seeds, options = arguments
        given, problems = {}, {}
        for world in self._worlds_in(where):
            start, seed = self.owed[world].start, seeds[world] if seeds else None
            own = options_of(options, world)
            if start is None or start.seed != seed or start.options != digest_options(own):
                continue
            if start.step is not None:
                given[world] = start.step
            elif start.problem is not None and faults is not None:
                given[world], problems[world] = self.owed[world].shown, start.problem
        later = {world: own for world, own in self.owed.items() if not where[world]}
        step = self._join(reset_others, where, given, later)
        if faults is not None:
            faults += [Fault.of_one_world(SimulatorError(text, w), True) for w, text in problems.items()]
        return step

    def _worlds_in(self, where: Array) -> list[int]:
        return [world for world in self.owed if where[world]]

    def _join(
        self, move: Callable[[Array], Step], where: Array, given: dict[int, Step], later: dict[int, Owed]
    ) -> Step:
        """One Step of `given`, of the worlds that still owe `later`, and of moving the others in `where`."""
        parts = {world: own.shown for world, own in later.items()} | given
        held = np.zeros_like(where)
        held[list(parts)] = True
        agents = len(self._spec.agents)
        if has_all(held):  # a simulator that cannot pause would lose its episodes
            fields = map_tree(
                lambda x: x if x is None else np.concatenate([x] * len(held)), _arrays(parts[0])
            )
            infos = []
        else:
            others, rows = move(where & ~held), np.flatnonzero(~held.repeat(agents))
            fields = map_tree(lambda x: x if x is None else x.copy(), _arrays(others))
            infos = [(others.info, rows, rows)]
        step, self.owed = Step(**fields), later  # only now, since `move` may refuse
        targets = self._flatten(step)
        for world, part in parts.items():
            for target, own in zip(targets, self._flatten(part), strict=True):
                target[world * len(own) : (world + 1) * len(own)] = own
            infos.append((part.info, np.arange(agents), np.arange(agents) + world * agents))
        step.info = merge_parts([part for part in infos if part[0]], self._spec.rows)
        return step

    def _flatten(self, step: Step) -> list[Array]:
        fields = _arrays(step)
        observation = self._observations.flatten(fields.pop("observation"))
        return [*observation, *(array for array in fields.values() if array is not None)]


def _arrays(step: Step) -> dict[str, Any]:
    """The fields of a Step, but for its info."""
    return {name: value for name, value in step_fields(step).items() if name != "info"}


def _encode(step: Step | None) -> Encoded:
    # As views, the arrays would bring along the other worlds' rows.
    return step and encode(map_tree(lambda x: x if x is None else x.copy(), step_fields(step)), _NAME)


def _decode(saved: Encoded) -> Step | None:
    return None if saved is None else Step(**decode(saved, _NAME))
