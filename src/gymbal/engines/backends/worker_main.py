"""The program of a worker process."""

from __future__ import annotations

import pickle
import time
from contextlib import suppress

from gymbal.engines.backends import hang_up, process_os
from gymbal.engines.backends.channel import Channel
from gymbal.engines.backends.messages import answer_message
from gymbal.engines.shard_server import ShardServer

# Waking a sleeping process costs as much as many cheap steps, so a worker that has a core to itself looks
# out for its next request for this long before it sleeps.
_POLL_SECONDS = 0.002


def main(descriptor: str, cores: int) -> None:
    channel = Channel(process_os.connect(descriptor))
    hang_up.raise_on_hang_up()
    process_os.follow_the_caller()
    server = ShardServer()
    with suppress(EOFError, OSError, hang_up.HangUp):
        while True:
            if 0 < server.workers <= cores:
                deadline = time.perf_counter() + _POLL_SECONDS
                while not channel.wait(0) and time.perf_counter() < deadline:
                    process_os.give_way()
            channel.send(answer_message(server, channel.receive()))
    hang_up.begin_closing()
    if error := server.close():
        with suppress(OSError):
            channel.send(pickle.dumps(error))
