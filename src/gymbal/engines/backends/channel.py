"""Messages over a socket. Those of `multiprocessing` run several times as much Python."""

from __future__ import annotations

import math
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from gymbal.engines.backends import process_os

_HEADER = 8
_FIRST_READ = 2**14
_ALWAYS_FITS = 2**11
"""An empty socket takes a message of this size at once, whether or not the other end reads."""


class Channel:
    """One end of a connection. The two ends take turns, so at most one message is on its way."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self.wait = process_os.watch(connection)
        """Wait for some milliseconds at most, and tell whether there is something to receive."""
        self.close = connection.close

    def send(self, message: bytes, seconds: float = math.inf) -> None:
        """Raises TimeoutError if the other end does not take it within `seconds`."""
        framed = len(message).to_bytes(_HEADER) + message
        if len(framed) <= _ALWAYS_FITS:
            self._socket.sendall(framed)
        else:
            with self._time_limit(seconds):
                self._socket.sendall(framed)

    def receive(self, seconds: float = math.inf) -> bytes:
        """Raises EOFError if the other end has gone, and TimeoutError if a message stalls for `seconds`."""
        message = self._socket.recv(_FIRST_READ)
        if len(message) < _HEADER:
            message += self._read(_HEADER - len(message), seconds)
        if missing := _HEADER + int.from_bytes(message[:_HEADER]) - len(message):
            message += self._read(missing, seconds)
        return message[_HEADER:]

    def _read(self, size: int, seconds: float) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        with self._time_limit(seconds):
            while rest:
                if not (count := self._socket.recv_into(rest)):
                    raise EOFError
                rest = rest[count:]
        return data

    @contextmanager
    def _time_limit(self, seconds: float) -> Iterator[None]:
        # Only large messages have one: with a time limit, Python polls before each use of a socket.
        self._socket.settimeout(seconds if seconds < 2**31 else None)
        try:
            yield
        finally:
            self._socket.settimeout(None)
