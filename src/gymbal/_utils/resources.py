"""The cores and the memory that this process may use."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

# psutil reports the machine's memory, but a container is killed at its own limit (cgroup v2 or v1).
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def available_memory() -> int:
    """The bytes that this process may still allocate."""
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    return min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit.isdigit())])


def cpu_count() -> int:
    """The cores that this process may use, given its affinity and any container's quota."""
    import loky

    return int(loky.cpu_count())


@contextmanager
def pause_collector() -> Iterator[None]:
    """Collect no garbage meanwhile. Where many lasting objects are made, that would take much of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
