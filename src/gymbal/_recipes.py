"""How a batch is built, shard by shard, here or in workers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, cast

from gymbal._utils.resources import available_memory
from gymbal.batch.base import BatchEnv
from gymbal.batch.memory import GrowthWatch, array_bytes, require_memory
from gymbal.compiled.batch import CompiledBatch, bytes_per_world
from gymbal.compiled.fault_tolerant import FaultTolerantBatch
from gymbal.compiled.simulator import Simulator
from gymbal.core.errors import SimulatorError, UsageError, as_simulator_error
from gymbal.engines.local import LocalEngine
from gymbal.sources._common.game import Game
from gymbal.sources._common.options import BatchedFactory, Maker, Options
from gymbal.sources._common.serial import Serial
from gymbal.sources._common.serial_multi_agent import SerialMultiAgent
from gymbal.sources.device_env import DeviceEnv
from gymbal.sources.gymnasium.single import registry_hint
from gymbal.sources.registry import Part, build


@dataclass
class PerWorldBuilder:
    """Copies of simulators, all from one maker, or one world from each."""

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
            each = first.spec.num_envs if len(self.makers) == 1 else 1
            num_envs = self.num_envs or each
            if num_envs % each:
                raise UsageError(
                    f"num_envs is {num_envs}, which is no multiple of the {each} worlds of one copy"
                )
            require_memory(num_envs, array_bytes(first.spec), self.available)
        except UsageError:
            _abandon([first])
            raise
        return num_envs // each, each

    def build(self, copies: range, each: int, running: memoryview) -> BatchEnv:
        parts: list[Part] = []
        if self.is_spread:
            watch = GrowthWatch(len(copies) * each, available_memory())
        else:
            watch = GrowthWatch(self.num_envs or each, self.available)
        with ExitStack() as undo:
            undo.callback(_abandon, parts)
            for copy in copies:
                running[0] = world = len(parts) * each
                parts.append(self._first if copy == 0 and self._first else self._make(copy, world))
                if parts[-1].spec.num_envs != each:
                    raise UsageError(
                        f"copy {copy} has {parts[-1].spec.num_envs} worlds, but must have {each}"
                    )
                watch.note(len(parts) * each)
            running[0], self._first = -1, None
            shard = self._join(parts, copies.start, each)
            undo.pop_all()
        return shard

    def _make(self, copy: int, world: int) -> Part:
        try:
            return build(self.makers[copy % len(self.makers)], self.options)
        except UsageError:
            raise
        except Exception as error:
            failure = as_simulator_error(error, world, "making the simulator")
            hint = registry_hint(error) if self.in_workers else ""
            raise SimulatorError(failure.problem + hint, failure.world, failure.traceback) from error

    def _join(self, parts: list[Part], first: int, each: int) -> BatchEnv:
        """`parts` are the copies from number `first` on."""
        restarts = self.options.restarts
        if any(isinstance(part, DeviceEnv) for part in parts):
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
        outer = (part if isinstance(part, BatchEnv) else part.env for part in parts)
        simulators = {id(getattr(simulator, "unwrapped", simulator)) for simulator in outer}
        if len(simulators) < len(parts):
            raise UsageError("two worlds got the same simulator object: each needs one of its own")
        shards = self._group(parts, first, each)
        if len(shards) == 1 and (shards[0].tolerates_faults or not restarts):
            return shards[0]
        return LocalEngine(
            shards, first * each, partial(self._remake_shard, first, each) if restarts else None
        )

    def _group(self, parts: list[Part], copy: int, each: int) -> list[BatchEnv]:
        """Neighbours that one loop can step make one shard."""
        shards: list[BatchEnv] = []
        for _, group in groupby(parts, lambda part: (isinstance(part, BatchEnv), isinstance(part, Game))):
            run: list[Any] = list(group)
            if isinstance(run[0], BatchEnv):
                shards += run
            else:
                remake = partial(self._remake_world, copy) if self.options.restarts else None
                if isinstance(run[0], Game):
                    shards.append(SerialMultiAgent(run, copy * each, remake))
                else:
                    shards.append(Serial(run, self.options.legal_key, copy * each, remake))
            copy += len(run)
        return shards

    def _remake_world(self, first: int, world: int) -> Part:
        return self._make(first + world, 0)

    def _remake_shard(self, first: int, each: int, worlds: slice) -> BatchEnv:
        parts = [self._make(first + world // each, world) for world in range(worlds.start, worlds.stop, each)]
        return self._group(parts, first + worlds.start // each, each)[0]


@dataclass
class CompiledBuilder:
    """One compiled simulator, with the same settings for all worlds or some for each."""

    simulator: Simulator
    num_envs: int
    settings: Sequence[Mapping[str, Any]]
    restarts: bool

    def probe(self) -> tuple[int, int]:
        require_memory(self.num_envs, bytes_per_world(self.simulator), available_memory())
        return self.num_envs, 1

    def build(self, copies: range, each: int, running: memoryview) -> BatchEnv:
        settings = self.settings[copies.start : copies.stop] if len(self.settings) > 1 else self.settings
        return (FaultTolerantBatch if self.restarts else CompiledBatch)(self.simulator, len(copies), settings)


@dataclass
class BatchedBuilder:
    """One natively batched simulator for each shard."""

    simulator: BatchedFactory
    num_envs: int
    options: Options
    in_workers: bool

    def probe(self) -> tuple[int, int]:
        return self.num_envs, 1

    def build(self, copies: range, each: int, running: memoryview) -> BatchEnv:
        whole = PerWorldBuilder(
            [partial(self.simulator.make, len(copies))], len(copies), self.options, self.in_workers
        )
        return whole.build(range(1), len(copies), running)


def _abandon(parts: list[Part]) -> None:
    for part in parts:
        with suppress(Exception):  # the error that stopped the build is the one to report
            part.close()
