"""`OpenFiles`: the files and decoders that a dataset keeps open between reads."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, Protocol, TypeVar

from gymbal.arrays.backend import Array

MOST_OPEN = 32
_MOST_THREADS = 8


class Closable(Protocol):
    """A file, or anything else that has `close`."""

    def close(self) -> None: ...


Opened = TypeVar("Opened", bound=Closable)
_ALL: weakref.WeakSet[OpenFiles] = weakref.WeakSet()


class OpenFiles:
    """At most `MOST_OPEN` files, of which the least recently used is closed first. A copy has none open."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Held by the thread that uses the files."""
        self._entries_lock = threading.Lock()
        self._entries: dict[Hashable, tuple[Hashable, Any]] = {}
        weakref.finalize(self, _close_all, self._entries)
        _ALL.add(self)

    def get(self, name: Hashable, open: Callable[[], Opened], slot: Hashable = None) -> Opened:
        """The open file of this name, or else `open()`. Of the files with one `slot`, only one is open."""
        slot = name if slot is None else slot
        with self._entries_lock:
            held, file = self._entries.pop(slot, (None, None))
            if held != name:
                if file is not None:
                    file.close()
                elif len(self._entries) >= MOST_OPEN:
                    self._entries.pop(next(iter(self._entries)))[1].close()
                file = open()
            self._entries[slot] = name, file
        opened: Opened = file
        return opened

    def map(self, decode: Callable[[str], Array], cameras: Sequence[str]) -> list[Array]:
        """`decode` for each camera, in threads. They are too few to close each other's files."""
        if not 1 < len(cameras) <= _MOST_THREADS:
            return list(map(decode, cameras))
        pool = self.get("threads", _Threads)
        others = [pool.submit(decode, camera) for camera in cameras[1:]]
        try:
            first = decode(cameras[0])
        finally:
            wait(others)
        return [first, *(other.result() for other in others)]

    def close(self) -> None:
        with self.lock:
            _close_all(self._entries)

    def __reduce__(self) -> tuple[type[OpenFiles], tuple[()]]:
        return OpenFiles, ()


class _Threads(ThreadPoolExecutor):
    """A pool that is closed with the files."""

    def __init__(self) -> None:
        super().__init__(_MOST_THREADS - 1, "gymbal-video")

    def close(self) -> None:
        self.shutdown(wait=False)  # it is idle, and the collector may call this in one of its own threads


def _close_all(entries: dict[Hashable, tuple[Hashable, Any]]) -> None:
    while entries:
        entries.popitem()[1][1].close()


def _before_fork() -> None:
    """A forked worker would share each file's position with its parent, and lack a decoder's threads."""
    for files in list(_ALL):
        files.close()


def _after_fork() -> None:
    for files in _ALL:
        files.lock, files._entries_lock = threading.RLock(), threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
