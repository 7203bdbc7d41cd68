"""`Scratch`: a nameless temporary file that a dataset shares with its workers."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import context, reduction
from typing import IO, Any

from gymbal.core.errors import GymbalError

if sys.platform != "win32":
    import fcntl

IS_SHARED = sys.platform != "win32"
"""On Windows each process has a file of its own."""
_SLOT_BYTES = 8
_MOST_IN_MEMORY = 2**27
_GET_SEALS = 1034
"""Linux's F_GET_SEALS, which only a file in memory answers. Some builds of Python lack the name."""


class NoRoomError(GymbalError):
    """A temporary file cannot or may not grow."""


class Scratch:
    """A file that begins with `slots` numbers, at first 0. It is gone with the last process that has it.

    A forked or spawned worker shares it, and any other copy starts empty. One thread may use it at a time.
    """

    def __init__(self, slots: int, inherited: Any = None) -> None:
        self._slots = slots
        with _writing():
            if inherited is None:
                self._file = _create_file()
                self._file.truncate((slots + 1) * _SLOT_BYTES)
            else:
                self._file = open(inherited.detach(), "r+b", buffering=0)  # noqa: SIM115
        self._descriptor = self._file.fileno()
        weakref.finalize(self, self._file.close)

    def __getitem__(self, slot: int) -> int:
        return int.from_bytes(self.read(slot * _SLOT_BYTES, _SLOT_BYTES))

    def __setitem__(self, slot: int, number: int) -> None:
        self.write(slot * _SLOT_BYTES, number.to_bytes(_SLOT_BYTES))

    def __reduce__(self) -> tuple[type[Scratch], tuple[int, Any]]:
        is_for_worker = IS_SHARED and context.get_spawning_popen() is not None
        return Scratch, (self._slots, reduction.DupFd(self._descriptor) if is_for_worker else None)

    @contextmanager
    def locked(self, slot: int) -> Iterator[None]:
        """Keep other processes from this slot. The system frees the lock of one that dies."""
        if not IS_SHARED:
            yield
            return
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX, 1, slot)
        try:
            yield
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, slot)

    def allocate(self, size: int) -> int:
        """The offset of so many new bytes. The file leaves more of its disk free than it takes."""
        with self.locked(self._slots), _writing():
            offset = os.fstat(self._descriptor).st_size
            free = shutil.disk_usage(self._descriptor if IS_SHARED else tempfile.gettempdir()).free - size
            if offset + size > (min(free, _MOST_IN_MEMORY) if _is_in_memory(self._file) else free):
                raise NoRoomError("a Dataset's temporary file has reached its limit")
            self._file.truncate(offset + size)
        return offset

    def read(self, offset: int, size: int) -> bytes:
        if IS_SHARED:
            return os.pread(self._descriptor, size, offset)
        self._file.seek(offset)
        return self._file.read(size)

    def write(self, offset: int, data: bytes) -> None:
        with _writing():
            while data:
                if IS_SHARED:
                    written = os.pwrite(self._descriptor, data, offset)
                else:
                    self._file.seek(offset)
                    written = self._file.write(data)
                offset, data = offset + written, data[written:]


def _create_file() -> IO[bytes]:
    """A nameless file. Many systems keep /tmp in memory, and /var/tmp for what is large."""
    file = tempfile.TemporaryFile(buffering=0, prefix="gymbal-")  # noqa: SIM115
    if _is_in_memory(file) and "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK):
        file.close()
        return tempfile.TemporaryFile(buffering=0, prefix="gymbal-", dir="/var/tmp")
    return file


def _is_in_memory(file: IO[bytes]) -> bool:
    if sys.platform == "linux":
        with suppress(OSError):
            fcntl.fcntl(file, _GET_SEALS)
            return True
    return False


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NoRoomError(
            f"a Dataset cannot write its temporary file: {error.strerror}. Set TMPDIR to a folder with room"
        ) from error
