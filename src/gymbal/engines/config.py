"""The arguments of `make` that concern workers, and the engine that follows from them."""

from __future__ import annotations

import math
import pickle
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

from gymbal._utils.resources import cpu_count
from gymbal.core.arguments import check_int
from gymbal.core.errors import UsageError, unknown
from gymbal.engines.backends.messages import dump
from gymbal.engines.backends.process import Processes
from gymbal.engines.backends.ray import Actors, cluster_cores
from gymbal.engines.constants import ConstantsHook, ModuleConstants, collect_constants
from gymbal.engines.engine import Engine
from gymbal.engines.first_ready import FirstReady
from gymbal.engines.pool import Pool, Timeouts
from gymbal.engines.shard_server import Builder

_MOST_WORKERS_PER_CORE = 32
_CORES = {"process": cpu_count, "ray": cluster_cores}


@dataclass(frozen=True)
class EngineConfig:
    """The checked arguments of `make` that concern workers."""

    workers: int
    ray_options: Mapping[str, Any] | None
    """The options of each actor, or None if the workers are processes."""
    processes_per_actor: int | None
    wait_for: int
    timeouts: Timeouts

    @classmethod
    def check(
        cls,
        *,
        workers: object,
        engine: object,
        ray_options: object,
        processes_per_actor: object,
        wait_for: object,
        timeout: float | None,
        startup_timeout: float | None,
    ) -> EngineConfig:
        if not isinstance(engine, str) or engine not in _CORES:
            raise unknown("engine", str(engine), list(_CORES))
        if engine != "ray" and not (ray_options is None and processes_per_actor is None):
            raise UsageError('ray_options and processes_per_actor are for engine="ray"')
        processes = None
        if processes_per_actor is not None:
            processes = check_int("processes_per_actor", processes_per_actor, 1)
        if workers == "auto":
            workers = max(_CORES[engine]() // (processes or 1), 1)
        count = check_int("workers (or 'auto')", workers, 0)
        if engine == "ray" and not count:
            raise UsageError('engine="ray" needs workers: give their number, or "auto"')
        if not (ray_options is None or isinstance(ray_options, Mapping)):
            raise UsageError(f"ray_options must be a dict, such as {{'num_cpus': 1}}, not {ray_options!r}")
        if (awaited := count if wait_for is None else check_int("wait_for", wait_for, 1)) > count:
            raise UsageError(f"wait_for counts workers, so it cannot be {wait_for} with workers={count}")
        for name, given in (("timeout", timeout), ("startup_timeout", startup_timeout)):
            if given is not None and not (isinstance(given, Real) and given > 0):
                raise UsageError(f"{name} must be a positive number of seconds or None, not {given!r}")
        seconds = float(timeout or math.inf)
        timeouts = Timeouts(seconds, float(startup_timeout or max(3 * seconds, 30)))
        return cls(count, (ray_options or {}) if engine == "ray" else None, processes, awaited, timeouts)

    def start(self, builder: Builder, num_envs: int | None, tolerates_faults: bool) -> Engine:
        """Start the workers, and build the batch in them."""
        count, timeouts = min(self.workers, num_envs or self.workers), self.timeouts
        processes = count * min(self.processes_per_actor or 1, math.ceil((num_envs or 2**31) / count))
        cores = cpu_count() if self.ray_options is None else cluster_cores()
        if processes > (most := _MOST_WORKERS_PER_CORE * cores):
            raise UsageError(f"{processes:,} workers are too many for these cores: the limit is {most}")
        get_builder: Callable[[], Builder] = partial(_load, dump(builder, "the source"), collect_constants())
        if self.processes_per_actor:
            get_builder = partial(PoolBuilder, get_builder, processes // count, timeouts, tolerates_faults)
            timeouts = timeouts.around()
        backend = Processes(count) if self.ray_options is None else Actors(count, self.ray_options)
        pool = Pool(get_builder, backend, count, timeouts)
        with ExitStack() as undo:
            undo.callback(pool.close)
            copies, copy_size = pool.probe()
            arguments = pool, _split(range(copies), count), copy_size, tolerates_faults
            engine = FirstReady(*arguments, self.wait_for) if self.wait_for < count else Engine(*arguments)
            if engine.spec.learns:
                raise UsageError(
                    "a pipeline that learns inside a worker would teach only that worker's copy, and yours "
                    "would stay as it is: put Transformed(..., learn=True) around the whole batch"
                )
            undo.pop_all()
        return engine


class PoolBuilder:
    """The builder in a Ray actor whose shard is itself an engine, over `count` processes of its machine."""

    def __init__(
        self, get_builder: Callable[[], Builder], count: int, timeouts: Timeouts, tolerates_faults: bool
    ) -> None:
        self._pool = Pool(get_builder, Processes(count), count, timeouts)
        self._tolerates_faults = tolerates_faults

    def probe(self) -> tuple[int, int]:
        return self._pool.probe()

    def build(self, copies: range, copy_size: int, running: memoryview) -> Engine:
        shares = _split(copies, self._pool.count)
        self._pool.launch([index for index in self._pool.missing() if index < len(shares)])
        return Engine(self._pool, shares, copy_size, self._tolerates_faults)


def _split(copies: range, workers: int) -> list[range]:
    """Each worker's share of the copies, as even as they go. There are fewer shares if copies are few."""
    count = min(workers, len(copies))
    return [copies[len(copies) * i // count : len(copies) * (i + 1) // count] for i in range(count)]


def _load(pickled: bytes, constants: dict[str, ModuleConstants]) -> Builder:
    """Unpickle the builder in a worker, whose modules then have the caller's constants."""
    hook = ConstantsHook(constants)
    hook.apply_to_loaded()
    sys.meta_path.insert(0, hook)
    builder: Builder = pickle.loads(pickled)
    hook.apply_to_loaded()  # one module may have changed another as it was imported
    return builder
