"""`Finalizer`, which completes a wrapper's files however the program ends, short of a kill."""

from __future__ import annotations

import ctypes
import os
import signal
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.util import Finalize

from gymbal.core.errors import UsageError

_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]
_open: set[Finalizer] = set()


class Finalizer:
    """A call of `finish`: at `close`, when `owner` is collected, at exit, or at a signal that would end us.

    `finish` must not refer to `owner`. If it raises, it may be called again. A forked child never calls it,
    unless the child is the first to use `owner`. At the program's end, a higher `priority` goes first.
    """

    def __init__(self, owner: object, finish: Callable[[], None], priority: int = 0) -> None:
        self._owner, self._name, self._finish = weakref.ref(owner), type(owner).__name__, finish
        self.priority, self._is_used = priority, False
        self._register()

    @property
    def is_open(self) -> bool:
        return self in _open

    def claim(self) -> None:
        """Note that this process uses the owner. Raises UsageError if it may not."""
        if self not in _open:
            if self._is_used:
                raise UsageError(
                    f"this {self._name} is closed, or is used by the process that forked this one"
                )
            self._register()
        self._is_used = True

    def close(self) -> None:
        if self in _open:
            self._finish()
            self._is_used = True
            self._at_exit.cancel()
            _open.discard(self)
            _update_handlers()

    def _register(self) -> None:
        # Unlike weakref's, this also runs in a child of multiprocessing, which skips `atexit`.
        self._at_exit = Finalize(self._owner(), self.close, exitpriority=self.priority)
        _open.add(self)
        _update_handlers()


def _update_handlers() -> None:
    """Handle the signals while a finalizer is open, but only those that the program leaves alone."""
    for number in _SIGNALS:
        if signal.getsignal(number) in (signal.SIG_DFL, _finish_and_die):
            with suppress(ValueError):  # only the main thread may
                signal.signal(number, _finish_and_die if _open else signal.SIG_DFL)


def _finish_and_die(number: int, _frame: object) -> None:
    if signal.getsignal(number) is not _finish_and_die:
        return  # a later handler has passed the signal on, and it is for that one to end the program
    signal.signal(number, signal.SIG_IGN)
    with ExitStack() as ending:
        ending.callback(signal.raise_signal, number)
        ending.callback(signal.signal, number, signal.SIG_DFL)
        for finalizer in sorted(_open, key=lambda each: each.priority):  # the stack runs backwards
            ending.callback(finalizer.close)


def _disown_in_child() -> None:
    while _open:
        # It must never be freed here, even at exit: PyAV would then write into the parent's open video.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_open.pop()))
    _update_handlers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_in_child)
