"""The program of a worker process."""

from __future__ import annotations

import time
from contextlib import suppress

from gymbal.engines.backends import process_os
from gymbal.engines.backends.channel import Channel
from gymbal.engines.shard_server import ShardServer

# Waking a sleeping process costs as much as many cheap steps, so a worker that has a core to itself looks
# out for its next request for this long before it sleeps.
_POLL_SECONDS = 0.002


def main(descriptor: str, cores: int) -> None:
    channel = Channel(process_os.connect(descriptor))
    process_os.follow_the_caller()
    servant = ShardServer()
    with suppress(EOFError, OSError):
        while True:
            deadline = time.perf_counter() + _POLL_SECONDS * (0 < servant.workers <= cores)
            while not channel.wait(0) and time.perf_counter() < deadline:
                process_os.give_way()
            channel.send(servant.answer(channel.receive()))
    if error := servant.close():
        with suppress(OSError):
            channel.send(error)
