"""The Ray backend: workers as actors of the Ray that the caller has started."""

from __future__ import annotations

import sys
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from gymbal.core.errors import SimulatorError, UsageError, import_extra
from gymbal.core.spec import Spec
from gymbal.engines.backends import ray_actor
from gymbal.engines.backends.base import Backend, WorkerHandle
from gymbal.engines.backends.serialization import pack_request, unpack_answer
from gymbal.engines.buffers import StepBuffers

_SECONDS_TO_READ_A_MARKER = 20.0
"""Ray may have to start a process for that, on a node that is busy."""
_DEFAULT_OPTIONS = {"scheduling_strategy": "SPREAD", "enable_task_events": False}
"""Ray would report each step to its dashboard as a task, which slows the call."""
_RESERVED_OPTIONS = (
    "max_concurrency",
    "max_restarts",
    "max_task_retries",
    "lifetime",
    "name",
    "get_if_exists",
)
"""Options with which an actor would not live, die and take turns as a worker does."""


def attached_ray() -> Any:
    ray = import_extra("ray", "ray")
    if not ray.is_initialized():
        raise UsageError(
            'engine="ray" uses the Ray that you have started, and there is none: first call ray.init() '
            'for one on this machine, or ray.init(address="HOST:PORT") to join a cluster'
        )
    return ray


def attach(address: str) -> None:
    """Join a running cluster."""
    ray = import_extra("ray", "ray")
    if address in ("", "local"):  # Ray would start one
        raise UsageError("--ray takes the HOST:PORT of a running cluster, or auto: see `ray start --head`")
    try:
        ray.init(address=address, logging_level="error")
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise UsageError(f"no Ray cluster answers at {address}: {error}") from error


def cluster_cores() -> int:
    return max(int(attached_ray().cluster_resources().get("CPU", 0)), 1)


class _Actor(WorkerHandle):
    """One actor. Most of Ray's functions start a Ray if there is none, so each use first checks for one."""

    def __init__(self, ray: Any, actor_class: Any) -> None:
        self._ray, self._marker = ray, f"gymbal-{uuid.uuid4().hex}"
        super().__init__(partial(ray_actor.map_running, self._marker))
        self._actor = actor_class.remote(sys.path)
        self._node = self._actor.node.remote()
        self.buffers: StepBuffers = None  # type: ignore[assignment]
        self.answer: Any = None
        self._payload: Any = None
        self._closing: Any = None
        self._exit_reason: str | None = None
        self.wait = self._wait

    def send(self, message: bytes) -> None:
        payload = ray_actor.for_the_store(pack_request(self.buffers, self.pending, message))
        self.answer = self._use(self._actor.answer.remote, self.pending, payload)

    def _wait(self, milliseconds: float) -> bool:
        if self._payload is None:
            self._payload = self._use(self._fetch, milliseconds / 1000)
        return self._payload is not None or bool(self._exit_reason)

    def _fetch(self, seconds: float) -> Any:
        """The answer, or None if it does not come in time. One of Ray's calls both waits and fetches."""
        if not (seconds or self._ray.wait([self.answer], timeout=0)[0]):
            return None
        try:
            return self._ray.get(self.answer, timeout=seconds or None)
        except self._ray.exceptions.GetTimeoutError:
            return None

    def receive(self) -> bytes:
        payload, self._payload, self.answer = self._payload, None, None
        if self._exit_reason:
            raise EOFError
        return unpack_answer(self.buffers, self.pending, payload)

    def exit_reason(self) -> str | None:
        return self._exit_reason  # a death that is not yet known shows in the next answer

    def current_world(self) -> int:
        with suppress(Exception):  # its node may be gone
            if task := self._take_marker():
                return int(self._ray.get(task, timeout=_SECONDS_TO_READ_A_MARKER))
        return -1

    def ask_to_close(self) -> None:
        self._closing = self._use(self._actor.close.remote, self._marker)

    def is_closing(self) -> bool:
        return self.answer is None or self._wait(0)

    def close_error(self, seconds: float) -> SimulatorError | None:
        found = self._use(self._ray.wait, [self._closing], timeout=min(seconds, 2**21))
        if found and not found[0]:
            raise TimeoutError
        errors: list[SimulatorError] | None = self._use(self._ray.get, self._closing)
        if errors is not None:
            self._node = None  # it has removed its marker itself
        return errors[0] if errors and not self.pending else None

    def kill(self) -> None:
        with suppress(Exception):
            if self._ray.is_initialized():
                self._ray.kill(self._actor)
                self._take_marker()

    def _use(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The result of one of Ray's functions, or None if the actor or Ray has gone."""
        if not (self._exit_reason or self._ray.is_initialized()):
            self._exit_reason = "ended with the Ray that it ran on"
        try:
            return None if self._exit_reason else function(*args, **kwargs)
        except Exception as error:
            self._exit_reason = f"was lost ({type(error).__name__}: {ray_actor.last_line(error)})"
            return None

    def _take_marker(self) -> Any:
        """A task on the actor's node that reads the marker and removes it, the first time."""
        ray, (node, self._node) = self._ray, (self._node, None)
        if node is None or not ray.is_initialized():
            return None
        there = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(ray.get(node, timeout=0), False)
        task = ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=there)(ray_actor.take_marker)
        return task.remote(self._marker)


class Actors(Backend):
    """Up to `count` actors. `options` are those of `ray.remote`, for each of them."""

    def __init__(self, count: int, options: Mapping[str, Any]) -> None:
        self._ray = attached_ray()
        if taken := [name for name in _RESERVED_OPTIONS if name in options]:
            raise UsageError(f"ray_options cannot set {taken[0]}: gymbal starts and ends the actors itself")
        try:
            self._actor_class = self._ray.remote(**{**_DEFAULT_OPTIONS, **options})(ray_actor.ShardActor)
        except (AssertionError, TypeError, ValueError) as error:
            raise UsageError(f"Ray refuses these ray_options: {error}") from error
        self._require_room(count, options)
        self._actors: dict[int, _Actor] = {}

    def launch(self, index: int) -> WorkerHandle:
        self._actors[index] = _Actor(attached_ray(), self._actor_class)
        return self._actors[index]

    def connect(self, index: int, spec: Spec, worlds: range, part: StepBuffers) -> Callable[[], StepBuffers]:
        self._actors[index].buffers = part
        return partial(_new_buffers, replace(spec, num_envs=len(worlds)))

    def wait_for_any(self, workers: Sequence[Any], milliseconds: float) -> None:
        with suppress(Exception):  # each worker then finds out for itself
            if self._ray.is_initialized():
                self._ray.wait([worker.answer for worker in workers], timeout=milliseconds / 1000)

    def release(self) -> None:
        self._actors.clear()

    def _require_room(self, count: int, options: Mapping[str, Any]) -> None:
        """Refuse resources that the cluster lacks, for which Ray would let an actor wait for ever."""
        named = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
        asked = {name: options.get(key) for name, key in named.items()} | dict(options.get("resources") or {})
        if asked["CPU"] is None and (asked["GPU"] is not None or options.get("resources")):
            asked["CPU"] = 1  # Ray's default for an actor that names another resource
        if not (needs := {name: amount for name, amount in asked.items() if amount}):
            return
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        room = sum(min(int(node.get(name, 0) / needs[name] + 1e-9) for name in needs) for node in nodes)
        if room < count:
            raise UsageError(
                f"each of the {count} workers asks for {needs}, but the cluster's {len(nodes)} nodes have "
                f"room for {room}: ask for less in ray_options, or add nodes first"
            )


def _new_buffers(spec: Spec) -> StepBuffers:
    return StepBuffers.view(spec, bytearray(StepBuffers.size(spec)), range(spec.num_envs))
