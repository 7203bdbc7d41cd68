"""The signals that give a worker process time to close simulators that have files to finish.

A worker that is stuck in a call gets SIGHUP, from the caller or from its own thread that has seen the caller
end. That makes it give up the call. Once it is closing, the short limit on an orphan's life is lifted.
"""

from __future__ import annotations

import signal
import sys
import threading
import time

if sys.platform == "win32":
    from gymbal.engines.backends import process_windows

_SECONDS_TO_GIVE_UP_A_CALL = 1.0
_MOST_SECONDS_TO_CLOSE = 600

_is_closing = threading.Event()


class HangUp(BaseException):
    """The caller no longer waits for the call that is running."""


def raise_on_hang_up() -> None:
    def hang_up(*_: object) -> None:
        if not _is_closing.is_set():
            raise HangUp

    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, hang_up)


def begin_closing() -> None:
    _is_closing.set()
    if sys.platform == "win32":
        process_windows.end_after(_MOST_SECONDS_TO_CLOSE)
    else:  # `follow_the_caller` has made SIGQUIT set a short alarm
        signal.signal(signal.SIGQUIT, signal.SIG_IGN)
        signal.alarm(_MOST_SECONDS_TO_CLOSE)


def wait_for_the_close() -> None:
    """Interrupt the main thread's call, and wait while it closes. An orphan's watching thread calls this."""
    if sys.platform != "win32":
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGHUP)
    if _is_closing.wait(_SECONDS_TO_GIVE_UP_A_CALL):
        time.sleep(_MOST_SECONDS_TO_CLOSE)
