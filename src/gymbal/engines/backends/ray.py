"""Workers as actors of the Ray that the caller has started."""

from __future__ import annotations

import sys
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from gymbal.core.errors import UsageError, import_extra
from gymbal.core.spec import Spec
from gymbal.engines.backends import ray_actor
from gymbal.engines.backends.base import Backend, WorkerHandle
from gymbal.engines.backends.serialization import open_answer, pack_request
from gymbal.engines.buffers import StepBuffers

_SECONDS_TO_READ_A_MARKER = 5.0
_OURS = ("max_concurrency", "max_restarts", "max_task_retries", "lifetime", "name", "get_if_exists")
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
    """Most of Ray's functions start a Ray if there is none, so each use first asks whether there is."""

    def __init__(self, ray: Any, maker: Any) -> None:
        self._ray, self._marker = ray, f"gymbal-{uuid.uuid4().hex}"
        super().__init__(partial(ray_actor.map_marker, self._marker))
        self._actor = maker.remote(sys.path)
        self._node = self._actor.node.remote()
        self.board: StepBuffers | None = None
        self.answer: Any = None
        self._closing: Any = None
        self._fate = ""
        self.wait = self._wait

    def send(self, message: bytes) -> None:
        parcel = ray_actor.for_the_store(pack_request(self.board, self.owes, message))
        self.answer = self._use(self._actor.answer.remote, self.owes, parcel)

    def _wait(self, milliseconds: float) -> bool:
        found = self._use(self._ray.wait, [self.answer], timeout=milliseconds / 1000)
        return bool(self._fate or found[0])

    def receive(self) -> bytes:
        parcel, self.answer = self._use(self._ray.get, self.answer), None
        if self._fate:
            raise EOFError
        return open_answer(self.board, self.owes, parcel)

    def has_ended(self) -> bool:
        return bool(self._fate)  # else it shows in the next answer

    def fate(self) -> str:
        return self._fate

    def running(self) -> int:
        with suppress(Exception):  # its node may be gone
            if task := self._take_marker():
                return int(self._ray.get(task, timeout=_SECONDS_TO_READ_A_MARKER))
        return -1

    def ask_to_close(self) -> None:
        self._closing = self._use(self._actor.close.remote, self._marker)

    def end(self, deadline: float) -> bytes:
        error = None
        try:
            if self._closing is not None:
                error = self._use(self._ray.get, self._closing, timeout=max(deadline - time.monotonic(), 0))
        finally:
            with suppress(Exception):
                if self._ray.is_initialized():
                    self._ray.kill(self._actor)
                    if error is None:
                        self._take_marker()
        return b"" if self.owes else error or b""

    def hang_up(self) -> None:
        pass

    def _use(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """None, if the actor or Ray has gone."""
        if not (self._fate or self._ray.is_initialized()):
            self._fate = "ended with the Ray that it ran on"
        try:
            return None if self._fate else function(*args, **kwargs)
        except Exception as error:
            self._fate = f"was lost ({type(error).__name__}: {ray_actor.gist(error)})"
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
    """`options` are those of `ray.remote`, for each actor."""

    def __init__(self, count: int, options: Mapping[str, Any]) -> None:
        self._ray = attached_ray()
        if taken := [name for name in _OURS if name in options]:
            raise UsageError(f"ray_options cannot set {taken[0]}: gymbal starts and ends the actors itself")
        try:
            self._maker = self._ray.remote(**{"scheduling_strategy": "SPREAD", **options})(ray_actor.Shard)
        except (AssertionError, TypeError, ValueError) as error:
            raise UsageError(f"Ray refuses these ray_options: {error}") from error
        self._require_room(count, options)
        self._actors: dict[int, _Actor] = {}

    def launch(self, index: int) -> WorkerHandle:
        self._actors[index] = _Actor(attached_ray(), self._maker)
        return self._actors[index]

    def allocate(self, size: int) -> Any:
        return bytearray(size)

    def connect(self, index: int, board: StepBuffers, spec: Spec, worlds: slice) -> Callable[[], StepBuffers]:
        self._actors[index].board = board.part(worlds)
        return partial(StepBuffers.lay_out, replace(spec, num_envs=worlds.stop - worlds.start), bytearray)

    def wait_for_any(self, workers: Sequence[Any], milliseconds: float) -> None:
        with suppress(Exception):  # each worker then finds out for itself
            if self._ray.is_initialized():
                self._ray.wait([worker.answer for worker in workers], timeout=milliseconds / 1000)

    def release(self) -> None:
        self._actors.clear()

    def _require_room(self, count: int, options: Mapping[str, Any]) -> None:
        """Ray would let an actor wait for ever."""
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
