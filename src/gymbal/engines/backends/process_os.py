"""Starting and ending worker processes, and sharing memory with them, on each operating system."""

from __future__ import annotations

import ctypes
import mmap
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from gymbal.core.errors import UsageError
from gymbal.engines.backends import hang_up

if sys.platform == "win32":
    from gymbal.engines.backends import process_windows

Handle: TypeAlias = Any
"""What another process needs to map a block of shared memory."""

_THREAD_LIMITS = ("OMP", "OPENBLAS", "MKL", "NUMEXPR", "NUMBA")

# After the caller has gone, this is the time to finish a call.
_ORPHAN_SECONDS = 2.0

# Ctrl-C is the caller's to handle. A simulator's programs would inherit SIG_IGN. `-c` keeps `__main__` out.
# gymbal's modules live as long as the worker, so looking for garbage in them only delays its start and end.
_BOOT = (
    "import gc, signal, sys; signal.signal(signal.SIGINT, lambda *_: None); "
    "_, descriptor, cores, *sys.path[:] = sys.argv; del sys.argv[1:]; "
    "gc.disable(); from gymbal.engines.backends.worker_main import main; gc.freeze(); gc.enable(); "
    "main(descriptor, int(cores))"
)


def launch(handles: Sequence[Handle], cores: int) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Start a worker in a new interpreter. Its stdin is a pipe that ends when this process does."""
    ours, theirs = socket.socketpair()
    environment = {**os.environ, "VECLIB_MAXIMUM_THREADS": "1"}
    environment.update({f"{library}_NUM_THREADS": "1" for library in _THREAD_LIMITS})
    arguments = ["-c", _BOOT, str(theirs.fileno()), str(cores), *map(str, sys.path)]
    with ours, theirs:
        ours.setblocking(True)
        theirs.setblocking(True)
        if sys.platform == "win32":
            return process_windows.Worker(arguments, environment, ours, theirs), ours.dup()
        process = subprocess.Popen(
            [sys.executable, *arguments],
            stdin=subprocess.PIPE,
            bufsize=0,
            env=environment,
            pass_fds=(theirs.fileno(), *handles),
            process_group=0,
        )
        return process, ours.dup()


def kill(process: subprocess.Popen[bytes]) -> None:
    """Kill a worker, with the programs that its simulators started and can no longer close."""
    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()


def connect(descriptor: str) -> socket.socket:
    """The worker's end of the connection that `launch` made."""
    if sys.platform == "win32":
        return socket.fromshare(bytes.fromhex(input()))
    os.set_inheritable(int(descriptor), False)  # or a simulator's child would hide this process's death
    return socket.socket(fileno=int(descriptor))


def follow_the_caller() -> None:
    """End this worker soon after the caller's process, even while a simulator is stuck."""
    if sys.platform == "win32":
        process_windows.follow_the_caller(_ORPHAN_SECONDS)
        return

    def follow() -> None:
        while os.read(0, 1):
            pass
        time.sleep(_ORPHAN_SECONDS)
        hang_up.wait_for_the_close()
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=follow, daemon=True).start()
    if sys.platform == "linux":
        import fcntl

        # That thread never runs if the simulator holds the interpreter's lock. So the end of stdin also
        # sends signal 3, whose handler is C's `alarm`: it gets the 3, and so kills us 3 seconds later.
        libc = ctypes.CDLL(None)
        libc.signal(int(signal.SIGQUIT), libc.alarm)
        fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGQUIT)
        fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)


def watch(*connections: socket.socket) -> Callable[[float], object]:
    """A function that waits some milliseconds for data, and tells whether there is any."""
    if sys.platform == "win32":
        return lambda milliseconds: select.select(connections, [], [], milliseconds / 1000)[0]
    poller = select.poll()  # `select` fails on a descriptor past 1,023
    for connection in connections:
        poller.register(connection, select.POLLIN)
    return poller.poll


def new_block() -> Handle:
    """Shared memory without a name in any file system, so that even SIGKILL leaves nothing behind."""
    if sys.platform == "win32":
        return f"gymbal-{uuid.uuid4()}"
    if hasattr(os, "memfd_create"):
        return os.memfd_create("gymbal")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def map_block(handle: Handle, size: int) -> mmap.mmap:
    try:
        if sys.platform == "win32":
            return mmap.mmap(-1, size, tagname=handle)
        # Each page is written now. One that found no room at its first use would be a bus error.
        while (length := os.fstat(handle).st_size) < size:
            os.pwrite(handle, bytes(min(size - length, 2**20)), length)
        return mmap.mmap(handle, size)
    except OSError as error:
        raise UsageError(
            f"the workers need {size:,} bytes of shared memory, which the system refuses ({error.strerror}): "
            "free some, or use fewer worlds or workers=0"
        ) from error


def release_block(handle: Handle) -> None:
    """The memory goes when its last mapping does."""
    if sys.platform != "win32":
        os.close(handle)


def describe_exit(code: int) -> str:
    """How a process ended. Windows reports a crash as a large status, such as 0xC0000005."""
    names = {-member.value: member.name for member in signal.Signals}
    if code < 0 and code in names:
        return f"was killed by {names[code]}"
    return f"crashed with status 0x{code:X}" if code >= 0xC0000000 else f"exited with status {code}"


give_way = getattr(os, "sched_yield", lambda: time.sleep(0))
"""Let another process have this core, if one wants it."""
