"""Builders: the objects that make a batch's shards, in the caller or in its workers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any, cast

from gymbal._utils.resources import available_memory
from gymbal.batch.base import BatchEnv
from gymbal.batch.memory import GrowthWatch, array_bytes, require_memory
from gymbal.compiled.build import build_batch, check_plan
from gymbal.compiled.plan import Plan
from gymbal.core.env import Env
from gymbal.core.errors import SimulatorError, UsageError, as_simulator_error
from gymbal.engines.backends.inline import Inline
from gymbal.engines.engine import Engine
from gymbal.engines.pool import Pool, Timeouts
from gymbal.sources._common.game import Game
from gymbal.sources._common.options import BatchedFactory, Maker, Options
from gymbal.sources._common.serial import Serial
from gymbal.sources._common.serial_multi_agent import SerialMultiAgent
from gymbal.sources.gymnasium.single import registry_hint
from gymbal.sources.registry import Part, build


@dataclass
class PerWorldBuilder:
    """The builder of copies of simulators: all from one maker, or one world from each of several."""

    makers: Sequence[Maker]
    num_envs: int | None
    options: Options
    in_workers: bool
    is_spread: bool = False
    """The shards may be on other machines, each with its own memory."""
    available: int = field(default_factory=available_memory)
    _first: Part | None = None

    def probe(self) -> tuple[int, int]:
        self._first = first = self._make(0, 0)
        try:
            copy_size = first.spec.num_envs if len(self.makers) == 1 else 1
            num_envs = self.num_envs or copy_size
            if num_envs % copy_size:
                raise UsageError(
                    f"num_envs is {num_envs}, which is no multiple of the {copy_size} worlds of one copy"
                )
            require_memory(num_envs, array_bytes(first.spec), self.available)
        except UsageError:
            _abandon([first])
            raise
        return num_envs // copy_size, copy_size

    def build(self, copies: range, copy_size: int, running: memoryview) -> BatchEnv:
        parts: list[Part] = []
        if self.is_spread:
            watch = GrowthWatch(len(copies) * copy_size, available_memory())
        else:
            watch = GrowthWatch(self.num_envs or copy_size, self.available)
        with ExitStack() as undo:
            undo.callback(_abandon, parts)
            for copy in copies:
                running[0] = world = len(parts) * copy_size
                parts.append(self._first if copy == 0 and self._first else self._make(copy, world))
                if parts[-1].spec.num_envs != copy_size:
                    raise UsageError(
                        f"copy {copy} has {parts[-1].spec.num_envs} worlds, but must have {copy_size}"
                    )
                watch.note(len(parts) * copy_size)
            running[0], self._first = -1, None
            shard = self._join(parts, copies, copy_size, running)
            undo.pop_all()
        return shard

    def _make(self, copy: int, world: int) -> Part:
        options = replace(self.options, num_envs=(self.num_envs or 1) if len(self.makers) == 1 else 1)
        try:
            return build(self.makers[copy % len(self.makers)], options)
        except UsageError:
            raise
        except Exception as error:
            failure = as_simulator_error(error, world, "making the simulator")
            hint = registry_hint(error) if self.in_workers else ""
            raise SimulatorError(failure.problem + hint, failure.world, failure.traceback) from error

    def _join(self, parts: list[Part], copies: range, copy_size: int, running: memoryview) -> BatchEnv:
        """One batch from the simulators of these copies."""
        restarts = self.options.restarts
        if any(isinstance(part, Env) and not isinstance(part, BatchEnv) for part in parts):
            if restarts:
                raise UsageError(
                    'on_error="restart" takes NumPy arrays: put gymbal.ToNumpy around the simulator'
                )
            if len(parts) > 1 or self.in_workers:
                raise UsageError(
                    "a batch on a device cannot be joined to others or put in a worker: make one batch of "
                    "all the worlds, or put gymbal.ToNumpy around each"
                )
            return cast(BatchEnv, parts[0])
        outer = (part if isinstance(part, Env) else part.env for part in parts)
        simulators = {id(getattr(simulator, "unwrapped", simulator)) for simulator in outer}
        if len(simulators) < len(parts):
            raise UsageError("two worlds got the same simulator object: each needs one of its own")
        shards = self._group(parts, copies.start, copy_size)
        first, *others = shards.values()
        if not others and (first.tolerates_faults or not restarts):
            return first
        builder = _InlineBuilder(shards, self._remake_shard, len(copies), copy_size)
        pool = Pool(lambda: builder, Inline(running), len(shards), Timeouts())
        pool.launch(range(len(shards)))
        return Engine(pool, list(shards), copy_size, restarts)

    def _group(self, parts: list[Part], first: int, copy_size: int) -> dict[range, BatchEnv]:
        """The shards of the copies from `first` on, by their copies. Neighbours share a loop if they can."""
        shards: dict[range, BatchEnv] = {}
        for _, group in groupby(parts, lambda part: (isinstance(part, BatchEnv), isinstance(part, Game))):
            run: list[Any] = list(group)
            copies = range(first, first + len(run))
            remake = partial(self._remake_world, first) if self.options.restarts else None
            if isinstance(run[0], BatchEnv):
                shards |= {range(copy, copy + 1): part for copy, part in zip(copies, run, strict=True)}
            elif isinstance(run[0], Game):
                shards[copies] = SerialMultiAgent(run, first * copy_size, remake)
            else:
                shards[copies] = Serial(run, self.options.legal_key, first * copy_size, remake)
            first = copies.stop
        return shards

    def _remake_world(self, first: int, world: int) -> Part:
        return self._make(first + world, 0)

    def _remake_shard(self, copies: range, copy_size: int) -> BatchEnv:
        parts = [self._make(copy, index * copy_size) for index, copy in enumerate(copies)]
        return next(iter(self._group(parts, copies.start, copy_size).values()))


@dataclass
class _InlineBuilder:
    """The builder of shards that exist already. One that is asked for again has failed, and is made anew."""

    shards: dict[range, BatchEnv]
    remake: Callable[[range, int], BatchEnv]
    copies: int
    copy_size: int

    def probe(self) -> tuple[int, int]:
        return self.copies, self.copy_size

    def build(self, copies: range, copy_size: int, running: memoryview) -> BatchEnv:
        return self.shards.pop(copies) if copies in self.shards else self.remake(copies, copy_size)


@dataclass
class CompiledBuilder:
    """The builder of one compiled simulator, with the same settings for all worlds or some for each."""

    plan: Plan

    @property
    def num_envs(self) -> int:
        return self.plan.num_envs

    def probe(self) -> tuple[int, int]:
        check_plan(self.plan)
        return self.num_envs, 1

    def build(self, copies: range, copy_size: int, running: memoryview) -> BatchEnv:
        settings = self.plan.settings
        own = settings[copies.start : copies.stop] if len(settings) > 1 else settings
        return build_batch(self.plan._replace(num_envs=len(copies), settings=own))


@dataclass
class BatchedBuilder:
    """The builder of one natively batched simulator for each shard."""

    simulator: BatchedFactory
    num_envs: int
    options: Options
    in_workers: bool

    def probe(self) -> tuple[int, int]:
        return self.num_envs, 1

    def build(self, copies: range, copy_size: int, running: memoryview) -> BatchEnv:
        whole = PerWorldBuilder(
            [partial(self.simulator.make, len(copies))], len(copies), self.options, self.in_workers
        )
        return whole.build(range(1), len(copies), running)


def _abandon(parts: list[Part]) -> None:
    for part in parts:
        with suppress(Exception):  # the error that stopped the build is the one to report
            part.close()
