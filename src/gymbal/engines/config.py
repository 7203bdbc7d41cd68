"""What `make` was told of workers, and the engine that follows from it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from gymbal._utils.resources import cpu_count
from gymbal.core.arguments import check_int
from gymbal.core.errors import UsageError, unknown
from gymbal.engines.backends.process import Processes
from gymbal.engines.backends.ray import Actors, cluster_cores
from gymbal.engines.first_ready import FirstReady
from gymbal.engines.remote import RemoteEngine
from gymbal.engines.shard_server import Recipe

_MOST_WORKERS_PER_CORE = 32
_CORES = {"process": cpu_count, "ray": cluster_cores}


@dataclass(frozen=True)
class EngineConfig:
    count: int
    ray_options: Mapping[str, Any] | None
    """None for processes."""
    wait_for: int
    timeouts: tuple[float, float]

    @classmethod
    def check(
        cls, workers: Any, engine: Any, ray_options: Any, wait_for: Any, timeout: Any, startup_timeout: Any
    ) -> EngineConfig:
        if str(engine) not in _CORES:
            raise unknown("engine", str(engine), list(_CORES))
        count = _CORES[engine]() if workers == "auto" else check_int("workers (or 'auto')", workers, 0)
        if engine == "ray":
            if not count:
                raise UsageError('engine="ray" needs workers: give their number, or "auto"')
            if not isinstance(ray_options := {} if ray_options is None else ray_options, Mapping):
                raise UsageError(
                    f"ray_options must be a dict, such as {{'num_cpus': 1}}, not {ray_options!r}"
                )
        elif ray_options is not None:
            raise UsageError('ray_options are for engine="ray"')
        if wait_for is not None and check_int("wait_for", wait_for, 1) > count:
            raise UsageError(f"wait_for counts workers, so it cannot be {wait_for} with workers={count}")
        for name, given in (("timeout", timeout), ("startup_timeout", startup_timeout)):
            if given is not None and not (isinstance(given, Real) and float(given) > 0):
                raise UsageError(f"{name} must be a positive number of seconds or None, not {given!r}")
        seconds = float(timeout or math.inf)
        timeouts = seconds, float(startup_timeout or max(3 * seconds, 30))
        return cls(count, ray_options, int(wait_for or count), timeouts)

    def start(self, recipe: Recipe, num_envs: int | None, tolerates_faults: bool) -> RemoteEngine:
        count, is_local = min(self.count, num_envs or self.count), self.ray_options is None
        if count > (most := _MOST_WORKERS_PER_CORE * (cpu_count() if is_local else cluster_cores())):
            raise UsageError(f"{count:,} workers are too many for these cores: the limit is {most}")
        site = Processes(count) if self.ray_options is None else Actors(count, self.ray_options)
        arguments = recipe, site, count, self.timeouts, tolerates_faults
        return FirstReady(self.wait_for, *arguments) if self.wait_for < count else RemoteEngine(*arguments)
