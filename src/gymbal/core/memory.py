"""Refusing a batch that would not fit in memory."""

from __future__ import annotations

from pathlib import Path

import psutil

from gymbal.core.errors import UsageError

# psutil reports the machine's memory, but a container is killed at its own limit (cgroup v2 or v1).
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))

ARRAY_COPIES = 6
"""How many copies of a row's arrays may exist at once, among the batch, an engine and the caller."""


def available_memory() -> int:
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    return min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit.isdigit())])


def require_memory(num_envs: int, bytes_each: int, available: int) -> None:
    if num_envs * bytes_each > available:
        raise UsageError(
            f"{num_envs:,} worlds need about {num_envs * bytes_each // 2**20:,} MiB of memory, but "
            f"{available // 2**20:,} MiB are available: at most {available // bytes_each:,} worlds fit"
        )
