"""Messages over a socket. Those of `multiprocessing` run several times as much Python."""

from __future__ import annotations

import socket

from gymbal.engines.backends import process_os

_HEADER = 8
_FIRST_READ = 2**14


class Channel:
    """The two ends take turns, so at most one message is on its way."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self.wait = process_os.watch(connection)
        """`milliseconds ->` whether there is something to receive."""
        self.close = connection.close

    def send(self, message: bytes) -> None:
        self._socket.sendall(len(message).to_bytes(_HEADER) + message)

    def receive(self) -> bytes:
        """Raises EOFError if the other end has gone."""
        message = self._socket.recv(_FIRST_READ)
        if len(message) < _HEADER:
            message += self._read(_HEADER - len(message))
        if missing := _HEADER + int.from_bytes(message[:_HEADER]) - len(message):
            message += self._read(missing)
        return message[_HEADER:]

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := self._socket.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return data
