"""A backend whose workers run in the test's own process, on a schedule and a clock that the test controls."""

import random
import sys

import pytest

from gymbal.batch.base import new_marker
from gymbal.engines import config, pool
from gymbal.engines.backends.inline import Inline, InlineWorker


class Stop(BaseException):
    """The end of a worker. It keeps the current world, which the unwinding of the stack would clear."""

    worker = None

    def __init__(self, is_dead):
        self.is_dead, self.world = is_dead, Stop.worker.marker[0]


def crash(*_):
    """A fault that ends its worker, as a segmentation fault would."""
    raise Stop(is_dead=True)


def freeze(*_):
    """A fault after which its worker never answers."""
    raise Stop(is_dead=False)


class Schedule:
    def __init__(self):
        self.now = 0.0
        self.workers = []
        """All that were launched, in order."""
        self.trips = []
        """The name of each request."""
        self.delay = lambda: 0
        """The seconds that the next request takes."""

    def monotonic(self):
        return self.now

    def make_uneven(self):
        draw = random.Random(0)
        self.delay = lambda: draw.choice([0, 0, 0.1, 0.5])


class ScriptedWorker(InlineWorker):
    """It answers once its delay is over, unless it `is_held` or `is_dead`."""

    def __init__(self, schedule):
        super().__init__(new_marker())
        self.schedule, self.is_held, self.is_dead, self.answers = schedule, False, False, []
        self.marker = new_marker()
        self.map_running, self.wait = lambda: self.marker, self._wait

    def send(self, message):
        super().send(message)
        self.schedule.trips.append(message[0])
        self.due = self.schedule.now + self.schedule.delay()

    def _wait(self, milliseconds):
        if not (self.answers or self.is_dead or self.is_held) and self.schedule.now >= self.due:
            Stop.worker = self
            try:
                self.answers.append(super().receive())
            except Stop as stop:
                self.is_dead, self.is_held, self.marker[0] = stop.is_dead, True, stop.world
        if not (is_ready := bool(self.answers or self.is_dead)):
            self.schedule.now += milliseconds / 1000
        return is_ready

    def receive(self):
        if self.is_dead:
            raise EOFError
        return self.answers.pop()

    def exit_reason(self):
        return "was killed by the script" if self.is_dead else None

    def current_world(self):
        return self.marker[0]

    def kill(self):
        self.is_dead = True


class ScriptedBackend(Inline):
    is_inline = False

    def __init__(self, schedule):
        self.schedule = schedule

    def launch(self, index):
        self.schedule.workers.append(ScriptedWorker(self.schedule))
        return self.schedule.workers[-1]

    def wait_for_any(self, workers, milliseconds):
        self.schedule.now += milliseconds / 1000


@pytest.fixture
def schedule(monkeypatch):
    """`make` gives scripted workers in place of processes and of Ray's actors."""
    script = Schedule()
    for backend in ("Processes", "Actors"):
        monkeypatch.setattr(config, backend, lambda *_: ScriptedBackend(script))
    monkeypatch.setattr(config, "cluster_cores", lambda: 2)
    monkeypatch.setattr(config, "collect_constants", dict)
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    monkeypatch.setattr(pool, "time", script)
    return script
