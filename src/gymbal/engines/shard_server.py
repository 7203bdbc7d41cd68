"""The worker's side of an engine: it builds one shard, and carries out the engine's requests on it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from gymbal.arrays.backend import Array
from gymbal.arrays.masks import has_any
from gymbal.batch.base import BatchEnv, new_marker
from gymbal.batch.faults import Fault
from gymbal.batch.layout import Layout
from gymbal.core.arguments import ResetOptions, Seeds
from gymbal.core.errors import SimulatorError, UsageError, as_simulator_error
from gymbal.core.spec import Spec
from gymbal.core.step import Step
from gymbal.core.world_state import WorldState
from gymbal.engines.buffers import StepBuffers
from gymbal.engines.info_codec import PackedInfo, pack_info

Request: TypeAlias = tuple[Any, ...]
"""The name of a method of `ShardServer`, and then its arguments."""
Reply: TypeAlias = tuple[PackedInfo | None, PackedInfo | None, list[Fault], list[list[str]]] | None
"""What a step or reset has beside its numbers: each Step's info, the faults, and the text. None if empty."""

STEP_AND_RESET: Request = ("step_and_reset", None, None)
"""The usual request, which has no seeds and no options."""
STEP: Request = ("step",)
MOVES = ("reset", "step", "step_and_reset")
"""The requests that use the buffers, and whose answer is a `Reply`."""
CLOSING = -2
"""The current world of a worker that has begun to close its simulators."""


class Builder(Protocol):
    """The maker of a batch's shards. A batch is copies of a simulator, each of one or more worlds."""

    def probe(self) -> tuple[int, int]:
        """The number of copies, and the worlds in each. It may build copy 0, which `build` then uses."""

    def build(self, copies: range, copy_size: int, running: memoryview) -> BatchEnv:
        """The shard of these copies. Worlds are counted from its first, in errors and in `running`."""


class ShardServer:
    """One shard, and the requests that an engine may make of it. They begin: load, build, attach."""

    def __init__(self) -> None:
        self.shard: BatchEnv = None  # type: ignore[assignment]
        self.buffers: StepBuffers = None  # type: ignore[assignment]
        self.workers = 0
        """The number of workers in the batch, once it is attached."""
        self._running = new_marker()
        self._is_new = True
        """No world has been reset yet, so the shard would refuse to step."""

    def serve(self, request: Request) -> Any:
        """The answer to a request. An error is returned, not raised."""
        try:
            return getattr(self, request[0])(*request[1:])
        except (UsageError, SimulatorError) as error:
            return error
        except Exception as error:
            return as_simulator_error(error, 0, f"a worker's {request[0]}")

    def load(self, get_builder: Callable[[], Builder], map_running: Callable[[], memoryview]) -> None:
        self._running = map_running()
        self._builder = get_builder()

    def probe(self) -> tuple[int, int]:
        return self._builder.probe()

    def build(self, copies: range, copy_size: int) -> tuple[Spec, bool, tuple[str, dict[str, str]]]:
        """The new shard's spec, whether it `tolerates_faults`, and the result of its `identify`."""
        self.shard = shard = self._builder.build(copies, copy_size, self._running)
        shard.running = self._running
        shard.warm_up()
        return shard.spec, shard.tolerates_faults, shard.identify()

    def attach(self, map_buffers: Callable[[], StepBuffers], spec: Spec, workers: int) -> None:
        """Take the buffers, which are laid out by `spec`, the whole batch's."""
        self.buffers, self.workers = map_buffers(), workers
        # Equal Dict spaces may list their keys in different orders, and the shard wants its own.
        actions = Layout("action", spec.action_space).build(self.buffers.actions)
        self._actions = self.shard.check_actions.layout.flatten(actions)

    def reset(self, seeds: Seeds, options: ResetOptions) -> Reply:
        if self._is_new and not has_any(self.buffers.where):
            self.buffers.step.write_done()
            return None
        step = self.shard.reset(seed=seeds, where=self.buffers.where, options=options)
        self._is_new = False
        return self._reply(step)

    def step(self) -> Reply:
        if self._is_new:
            self.buffers.step.write_done()
            return None
        actions = [leaf.copy() for leaf in self._actions]  # a simulator may keep its action
        return self._reply(self.shard.step_validated(actions, self.buffers.where.copy()))

    def step_and_reset(self, seeds: Seeds, options: ResetOptions) -> Reply:
        if self._is_new:
            self.buffers.step.write_done()
            start, self._is_new = self.shard.reset(seed=seeds, options=options), False
            return self._reply(None, start)
        actions = [leaf.copy() for leaf in self._actions]
        return self._reply(*self.shard.step_and_reset_validated(actions, seeds, options))

    def render(self, world: int) -> Array:
        return self.shard.render(world)

    def rpc(self, method: str, args: tuple[Any, ...], where: Array) -> list[Any]:
        return self.shard.rpc_validated(method, args, where)

    def rebuild(self, where: Array) -> Array:
        self.shard.replace_backlog(where, {})
        return self.shard.rebuild(where)

    def get_state(self, episodes: bool) -> WorldState:
        return self.shard.get_state_validated(episodes)

    def prepare_state(self, state: WorldState, where: Array, seeds: Seeds, episodes: bool) -> None:
        """Check a state, which `write_state` then writes if all shards have agreed."""
        self._write_state = self.shard.prepare_state_validated(state, where, seeds, episodes)

    def write_state(self, episodes: bool) -> None:
        self._write_state()
        del self._write_state
        self._is_new &= not episodes

    def close(self) -> SimulatorError | None:
        """Close the simulators, and return the error if one of them raised."""
        self._running[0] = CLOSING
        try:
            if self.shard is not None:
                self.shard.close()
        except SimulatorError as error:
            return error
        return None

    def _reply(self, step: Step | None, start: Step | None = None) -> Reply:
        info = start_info = None
        if step is not None:
            self.buffers.step.write(step)
            info = pack_info(step.info) if step.info else None
        if start is not None:
            self.buffers.start.write(start)
            start_info = pack_info(start.info) if start.info else None
        if self.shard.faults:
            if start is None:
                self.buffers.start.write_idle(self.buffers.step)
        elif not (info or start_info or self.buffers.step.texts):
            return None
        faults = self.shard.take_faults() if self.shard.faults else []
        return info, start_info, faults, self.buffers.read_texts() if self.buffers.step.texts else []
