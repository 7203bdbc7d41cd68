"""Worker processes on Windows, where a job object stands in for a process group."""

from __future__ import annotations

import ctypes
import os
import socket
import subprocess
import sys
from ctypes import byref, c_void_p

assert sys.platform == "win32"

_kernel = ctypes.WinDLL("kernel32")
_kernel.CreateJobObjectW.restype = _kernel.CreateThread.restype = _kernel.OpenProcess.restype = c_void_p
_SYNCHRONIZE, _CREATE_SUSPENDED, _EXECUTE_ONLY_ONCE = 0x100000, 4, 8
_countdown: int | None = None
"""A thread that only sleeps, from the end of the caller on."""


class Worker(subprocess.Popen[bytes]):
    """A Python process that reads the socket `theirs` from its stdin, in a job with all that it starts."""

    def __init__(
        self, arguments: list[str], environment: dict[str, str], ours: socket.socket, theirs: socket.socket
    ) -> None:
        # In a virtual environment `sys.executable` only starts the real one, which would not get the
        # socket. This is how `multiprocessing` goes past it.
        program = getattr(sys, "_base_executable", sys.executable)
        if program != sys.executable:
            environment = {**environment, "__PYVENV_LAUNCHER__": sys.executable}
        super().__init__([program, *arguments], stdin=subprocess.PIPE, bufsize=0, env=environment)
        self._job = subprocess.Handle(_job_of(self.pid) or 0)
        _kernel.AssignProcessToJobObject(c_void_p(self._job), c_void_p(self._handle))
        for end in (ours, theirs):  # a socket pair is TCP here, which would hold back small messages
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        assert self.stdin is not None
        self.stdin.write(theirs.share(self.pid).hex().encode() + b"\n")

    def kill(self) -> None:
        _kernel.TerminateJobObject(c_void_p(self._job), 1)
        super().kill()


def follow_the_caller(seconds: float) -> None:
    """End this worker's job some seconds after its parent has ended.

    Only Windows' own functions run, so it works while a simulator holds the interpreter's lock. A thread
    that waited for the end of stdin would also keep libraries such as SciPy's from loading.
    """
    global _countdown
    milliseconds = c_void_p(int(1000 * seconds))
    _countdown = _kernel.CreateThread(None, c_void_p(0), _kernel.Sleep, milliseconds, _CREATE_SUSPENDED, None)
    _call_after(_kernel.OpenProcess(_SYNCHRONIZE, False, os.getppid()), _kernel.ResumeThread, _countdown)
    _call_after(_countdown, _kernel.TerminateJobObject, _job_of(os.getpid()))


def end_after(seconds: int) -> None:
    """Stop the countdown of `follow_the_caller`, and end this worker's job after `seconds` instead."""
    _kernel.SuspendThread(c_void_p(_countdown))
    _call_after(_countdown, _kernel.TerminateJobObject, _job_of(os.getpid()), 1000 * seconds)


def _call_after(handle: int | None, function: object, argument: int | None, milliseconds: int = -1) -> None:
    """Have Windows call `function(argument)` when a process or thread ends, or the time is up."""
    _kernel.RegisterWaitForSingleObject(
        byref(c_void_p()), c_void_p(handle), function, c_void_p(argument), milliseconds, _EXECUTE_ONLY_ONCE
    )


def _job_of(pid: int) -> int | None:
    """A new handle of a worker's job, which the first call creates."""
    handle: int | None = _kernel.CreateJobObjectW(None, f"gymbal-worker-{pid}")
    return handle
