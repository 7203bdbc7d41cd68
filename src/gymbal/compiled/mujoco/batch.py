"""The batch of a compiled simulator that has a MuJoCo model."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, reduce
from operator import getitem, mul
from typing import Any

import numba
import numpy as np
from numba import types

from gymbal.arrays.backend import Array
from gymbal.batch.results import picture
from gymbal.compiled.attributes import read_field
from gymbal.compiled.codegen import moves, record_loops
from gymbal.compiled.codegen.kernels import record_constants
from gymbal.compiled.codegen.templates import fill_templates
from gymbal.compiled.fields import Field
from gymbal.compiled.mujoco.fields import (
    READABLE_MODEL,
    check_model_fields,
    kept_fields,
    model_digest,
    record_fields,
)
from gymbal.compiled.mujoco.library import field_of, mujoco
from gymbal.compiled.mujoco.physics import FORWARD, RESTART, Scratch
from gymbal.compiled.mujoco.rendering import Renderer, camera_settings
from gymbal.compiled.mujoco.threads import ARGUMENTS, Threads, without_threads
from gymbal.compiled.mujoco.world import SimulationType, plain_world_at
from gymbal.compiled.plan import Plan
from gymbal.compiled.record_batch import RecordBatch
from gymbal.compiled.threads import most_threads
from gymbal.core.arguments import Seeds
from gymbal.core.errors import SnapshotError, UsageError, as_simulator_error, unknown
from gymbal.core.world_state import WorldState


def with_physics(reset: Callable[[Any], None]) -> Callable[[Any], None]:
    """A reset that begins at the model's initial state, and ends with the derived fields up to date."""

    def reset_simulation(world: Any) -> None:
        world._restart()
        reset(world)
        world.forward()

    return reset_simulation


class MujocoBatch(RecordBatch):
    """The worlds of a simulator with a `model`. Each record also holds its part of MuJoCo's structs."""

    def __init__(self, plan: Plan) -> None:
        self._kept = kept_fields(plan.simulator)
        self._cameras = [camera_settings(plan.simulator, each) for each in plan.settings]
        self._renderer: Renderer | None = None
        super().__init__(plan, record_fields(plan.simulator.model, self._kept))

    def _load_kernel(self) -> Callable[..., int]:
        simulator, table, is_plain = self._simulator, self._table, numba.config.DISABLE_JIT
        threads = 1 if is_plain else min(most_threads(), self.spec.num_envs)
        scratches = [Scratch(simulator.model, self._kept, table.dtype) for _ in range(threads)]
        self._scratch = scratches[0]
        self._scratch.fill(self._records())
        constants = record_constants(simulator, table.dtype)
        constants |= {"WORLD": SimulationType(table.dtype), "reset": with_physics(simulator.reset)}
        if is_plain:
            constants["world_at"] = plain_world_at
        templates = fill_templates([moves, record_loops], constants, ["run"])
        if is_plain:
            return without_threads(templates.compile("run"), table, self._scratch)
        signature = [types.int64, types.int64, *ARGUMENTS]
        signature[4] = numba.from_dtype(self._action_dtype)[::1]
        return Threads(templates.address("run", *signature), table, scratches)

    def _records(self) -> Array:
        return self._table.array.reshape(self.spec.num_envs, -1).view(np.uint8)

    def rebuild(self, where: Array) -> Array:
        for world in np.flatnonzero(where):  # this takes back a change to a field outside `model_fields`
            self._scratch.serve(self._records()[world], RESTART)
        return super().rebuild(where)

    def _identify(self) -> tuple[str, dict[str, str]]:
        name, versions = super()._identify()
        return name, versions | {"mujoco": mujoco.__version__}

    @cached_property
    def _model_digest(self) -> int:
        return model_digest(self._simulator.model)

    def _get_state(self, episodes: bool) -> WorldState:
        return super()._get_state(episodes) | {"model": np.full(self.spec.num_envs, self._model_digest)}

    def _prepare_state(
        self, state: WorldState, where: Array, seeds: Seeds, episodes: bool
    ) -> Callable[[], None]:
        write = super()._prepare_state(state, where, seeds, episodes)
        if "model" not in state or (np.asarray(state["model"])[where] != self._model_digest).any():
            raise SnapshotError("the snapshot's worlds have another MuJoCo model than these")
        return write

    def _rpc(self, method: str, args: tuple[Any, ...], where: Array) -> list[Any]:
        name, fields = args[0], self._simulator.fields
        if (method, name) == ("get_attr", "dt") and "frame_skip" in fields and "dt" not in fields:
            timesteps = self._rpc(method, ("model.opt.timestep",), where)
            return list(map(mul, timesteps, read_field(self._table, "frame_skip", where)))
        if method == "call" or not name.startswith(("data.", "model.")):
            return super()._rpc(method, args, where)
        home, _, path = name.partition(".")
        if path in (self._kept.data if home == "data" else self._kept.own).paths:
            column = reduce(getitem, path.split("."), self._table.field(home))[:, 0]
            if method == "get_attr":
                return list(column[where] if column.ndim > 1 else column[where].tolist())
            column[where] = Field(column.dtype, column.shape[1:]).convert(name, args[1])
            return []
        self._require_model_field(name)
        if method == "get_attr":
            return [self._read_model(path, world) for world in np.flatnonzero(where).tolist()]
        check_model_fields(self._simulator.model, [path])
        takes_fields = "model_fields" in self._simulator.built_from
        way_out = f"env_kwargs={ {'model_fields': [path]} }" if takes_fields else f"{path!r} in model_fields"
        raise UsageError(f"all worlds share {name}: to set it, make the simulator with {way_out}")

    def _require_model_field(self, name: str) -> None:
        model = self._simulator.model
        arrays = [each for each in dir(model) if isinstance(getattr(model, each, None), np.ndarray)]
        known = [f"model.{path}" for path in sorted(READABLE_MODEL.union(arrays))]
        if name not in known:
            rule = "of its data, a world has the state and the derived fields that its functions read"
            known += [f"data.{path}" for path in self._kept.data.paths]
            raise UsageError(f"{unknown('attribute', name, known)} ({rule})")

    def _read_model(self, path: str, world: int) -> Any:
        """A field outside `model_fields`. It differs among worlds only if MuJoCo derives it from those."""
        model = self._simulator.model
        if path in self._kept.derived.paths:
            model = self._scratch.model
            if not self._scratch.serve(self._records()[world].copy(), FORWARD):
                raise UsageError(f"world {world} has no model.{path}: {self._scratch.describe_problem()}")
        value = field_of(model, path)
        return value.copy() if value.ndim else value.item()

    def _render(self, world: int) -> Array:
        if self._renderer is None:
            self._renderer = Renderer(self._simulator, self._kept, self._table.dtype)
        camera = self._cameras[world % len(self._cameras)]
        try:
            frame = self._renderer.render(self._records()[world], self._table.read_world(world), camera)
        except Exception as error:
            raise as_simulator_error(error, world, "render") from error
        return picture(frame, world)

    def _close(self) -> None:
        if self._renderer is not None:
            self._renderer.close()
        del self._kernel, self._renderer, self._scratch
        super()._close()
