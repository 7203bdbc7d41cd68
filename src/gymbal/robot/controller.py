"""`Controller`: one raw sample in and one raw command out, from a policy that gives chunks."""

from __future__ import annotations

import math
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, Self

from numpy import ndarray
from numpy.typing import ArrayLike

from gymbal.core.errors import ControlError, UsageError
from gymbal.robot.onnx import OnnxPolicy
from gymbal.robot.planner import ChunkPolicy, Planner
from gymbal.robot.sensors import SensorCheck, Times
from gymbal.robot.worker import Worker, fulfil
from gymbal.transforms.base import Transform
from gymbal.transforms.numbers import check_real
from gymbal.transforms.pipeline import Pipeline
from gymbal.transforms.samples import Sample
from gymbal.wrappers.limits import Limits, MaxChange
from gymbal.wrappers.schedule import Newest, Schedule

_MOST_SECONDS = 1e6


class _Request(NamedTuple):
    """A call of the policy whose answer has not been taken."""

    answer: Future[tuple[Sample, float]]
    """The raw chunk, and the time at which it was ready."""
    step: int
    time: float


class Controller:
    """Plays a policy's chunks on a robot: each call takes the raw sensors, and returns one raw command.

    Call it once in each period of the control loop. A fault raises `ControlError`, and gives no command.

    Args:
        pipeline: What takes the sensors to the model's units, and a chunk back. If it has spaces, sensors and
            chunks are checked against them, and commands keep to the action's bounds.
        policy: A function from a sample in the model's units to a chunk `[n, ...]`, or an ONNX file. Neither
            the sample nor the chunk has a batch axis. For a nested action it returns a dict of chunks.
        execute: The number of actions after which the policy is asked again. By default that is the whole
            chunk, but 1 with `ensemble` or `asynchronous`.
        ensemble: `m`, to average the chunks that cover a step with the weights `exp(-m * i)`, oldest first.
        asynchronous: Whether the old chunk plays on while the policy runs. Then only the first call waits.
        max_change: The most by which a command may differ from the last, in raw units: one number, one for
            each dimension, or a dict of those by key. For a rotation it limits the angle.
        newest: The dimensions that `ensemble` leaves to the newest chunk, or a dict of them by key.
        max_age: The seconds after which a sensor's reading is too old.
        hold: The seconds for which the last command is repeated when a chunk has run out.
        timeout: The seconds that the policy may take. With None, a synchronous one runs in this thread.
        clock: The function that gives the time in seconds.

    >>> from gymbal import transforms as T
    >>> pipeline = Pipeline([T.Relative("action", to="observation")])
    >>> with Controller(pipeline, lambda sample: [[1.0], [2.0]]) as robot:
    ...     [robot({"observation": [at]})["action"].tolist() for at in (10.0, 20.0, 30.0)]
    [[11.0], [12.0], [31.0]]
    """

    def __init__(
        self,
        pipeline: Transform | Sequence[Transform] | None,
        policy: ChunkPolicy | str | os.PathLike[str],
        execute: int | None = None,
        ensemble: float | None = None,
        asynchronous: bool = False,
        max_change: MaxChange | None = None,
        *,
        newest: Newest = (),
        max_age: float | None = None,
        hold: float = 0,
        timeout: float | None = 30,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.pipeline = pipeline if isinstance(pipeline, Pipeline) else Pipeline(pipeline or [])
        spaces, find_rotations, observe = self.pipeline.spaces or {}, self.pipeline.rotations, None
        if isinstance(policy, str | os.PathLike):
            policy = graph = OnnxPolicy(policy, self.pipeline)
            spaces = graph.spaces | spaces
            observe = graph.observe if graph.has_state else None
            find_rotations = graph.rotations if graph.has_pipeline else find_rotations
        try:
            rotations = find_rotations()
        except UsageError:
            if ensemble is not None or max_change is not None:
                raise
            rotations = []  # the bounds can do without them
        if not callable(policy):
            raise UsageError(f"policy must be a function or an ONNX file's path, not {type(policy).__name__}")
        if not callable(clock):
            raise UsageError(f"clock must be a function that gives the time in seconds, not {clock!r}")
        self._clock, self._is_asynchronous = clock, bool(asynchronous)
        self._hold = check_real("hold", hold, 0, _MOST_SECONDS)
        self._timeout = None if timeout is None else check_real("timeout", timeout, 0, _MOST_SECONDS)
        max_age = None if max_age is None else check_real("max_age", max_age, 0, _MOST_SECONDS)
        self._schedule = Schedule(execute, ensemble, newest, self._is_asynchronous, spaces, rotations)
        self._sensors = SensorCheck(spaces, max_age, clock)
        self._limits = Limits(spaces, rotations, max_change)
        self._planner = Planner(self.pipeline, spaces, self._schedule, policy, observe)
        self._worker = Worker() if asynchronous or timeout is not None else None
        self._request: _Request | None = None
        self._timed_out: Future[Any] | None = None
        self._is_closed = False
        self._commands = self._chunks = self._ran_out = self._max_delay = 0
        self._latency = self._max_latency = math.nan
        self._total_latency = 0.0
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Drop the chunk, the history and any answer on its way. The next call waits for a new chunk."""
        if self._request is not None:
            self._request.answer.cancel()
        self._planner, self._request = self._planner.for_next_episode(), None
        self._frames: deque[Sample] = deque()
        self._chunk: Sample = {}
        self._step = self._next_request = self._chunk_start = self._chunk_end = 0
        self._ran_out_at: float | None = None

    def __call__(self, sensors: Mapping[str, Any], times: Times = None) -> Sample:
        """The raw command for this step, as a dict of arrays such as `{"action": x}`.

        Args:
            sensors: One raw sample, without a batch axis. Its buffers may be overwritten after the call.
            times: When the sensors were read, by `clock`: one number, or a dict by key or nest. `max_age`
                needs it.

        Raises:
            ControlError: A sensor is bad or too old, the policy has failed or hangs, or the chunk has run
                out.
        """
        frame = self._sensors.check(sensors, times)
        if self._request is not None:
            self._take_answer(self._request)
        step = self._step
        is_due = step >= self._next_request and self._request is None
        if is_due or self._frames.maxlen != 1:
            # The caller may overwrite its buffers before the policy's thread reads them.
            self._frames.append({key: x.copy() if type(x) is ndarray else x for key, x in frame.items()})
        if is_due:
            self._ask(frame)
        self._step = step + 1
        if step >= self._chunk_end:
            return self._repeat_last()
        self._commands += 1
        self._ran_out_at = None
        return self._limits.command(self._chunk, step - self._chunk_start)

    def reset(self, command: ArrayLike | Mapping[str, ArrayLike] | None = None) -> None:
        """Begin a new episode: drop the history, the chunks and any answer that is on its way.

        Args:
            command: The command before the first, from which `max_change` counts. It is usually where the
                robot stands: the array `action`, or a dict by key. Without it, only the bounds limit the
                first command.
        """
        self._start_afresh()
        self._timed_out = None
        self._limits.reset(command)

    @property
    def pending(self) -> float | None:
        """The seconds since the policy was asked, or None if no answer is awaited."""
        return None if self._request is None else self._clock() - self._request.time

    def wait(self) -> None:
        """Wait until the answer that is on its way is ready for the next call, for at most `timeout`."""
        if self._request is not None:
            wait([self._request.answer], self._timeout)

    def summary(self) -> dict[str, float]:
        """Counts and latencies over all episodes, which tell whether the policy keeps up.

        `commands` and `chunks` count those, and `ran_out` the calls that found no action. `latency` (the
        latest), `mean_latency` and `max_latency` are the seconds from a frame to its chunk. `max_delay` is
        the most calls by which a chunk was late, and is the `delay` to give `Chunked`.
        """
        return {
            "commands": self._commands,
            "chunks": self._chunks,
            "ran_out": self._ran_out,
            "latency": self._latency,
            "mean_latency": self._total_latency / self._chunks if self._chunks else math.nan,
            "max_latency": self._max_latency,
            "max_delay": self._max_delay,
        }

    def close(self) -> None:
        """End the policy's thread. Leaving a `with` block does so too."""
        self._start_afresh()
        self._is_closed = True
        if self._worker is not None:
            self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _ask(self, frame: Sample) -> None:
        frames, planner, step, clock = list(self._frames), self._planner, self._step, self._clock
        self._frames.clear()
        if self._is_closed:
            raise UsageError("the controller is closed")
        if self._timed_out is not None and not self._timed_out.done():
            raise ControlError(
                f"the policy hangs: it is still in the call that passed timeout={self._timeout:g} s"
            )
        self._request = request = _Request(Future(), step, clock())
        submit = fulfil if self._worker is None else self._worker.submit
        submit(request.answer, lambda: (planner.plan(frames, step), clock()))
        if step == 0 or not self._is_asynchronous:
            self._take_answer(request, waits=True)
        if step == 0:
            self._sensors.expect(frame)
            self._frames = deque(maxlen=min(planner.history() + 1, sys.maxsize))

    def _take_answer(self, request: _Request, waits: bool = False) -> None:
        try:
            if waits:
                self.wait()
            if request.answer.done():
                self._begin_chunk(request)
            elif waits or (self._timeout is not None and self._clock() - request.time > self._timeout):
                self._timed_out = request.answer
                raise ControlError(
                    f"the policy hangs: it has not answered within timeout={self._timeout:g} s"
                )
        except BaseException:  # after Ctrl-C too, or the answer would later be played as if it were new
            self._start_afresh()
            raise

    def _begin_chunk(self, request: _Request) -> None:
        chunk, ready_at = request.answer.result()
        length = len(next(iter(chunk.values())))
        self._next_request = request.step + self._schedule.interval(length)
        self._chunk, self._request = self._limits.admit(chunk), None
        self._chunk_start, self._chunk_end = request.step, request.step + length
        self._latency = ready_at - request.time
        self._max_latency = max(self._latency, self._max_latency if self._chunks else 0)
        self._total_latency += self._latency
        self._max_delay = max(self._max_delay, self._step - request.step)
        self._chunks += 1

    def _repeat_last(self) -> Sample:
        now = self._clock()
        self._ran_out += 1
        if self._ran_out_at is None:
            self._ran_out_at = now
        if now - self._ran_out_at >= self._hold:
            held = f", and the last command was held for {self._hold:g} s" if self._hold else ""
            raise ControlError(
                f"the chunk has run out of actions before the policy answered{held}: "
                "the policy is too slow or hangs. Use longer chunks, a smaller execute, or hold="
            )
        self._commands += 1
        return {key: x.copy() for key, x in self._limits.last.items()}
