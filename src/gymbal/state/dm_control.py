"""Snapshots of dm_control's `Physics`. Its suite's envs and tasks are otherwise plain objects."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gymbal.core.errors import SnapshotError
from gymbal.state.native import LEFT_OUT, Encoded, Native, Write

_OF_ITS_DATA = {"_data", "_named", "_warnings", "_warnings_before", "_new_warnings"}
_OF_DRAWING = {"_contexts", "_contexts_lock"}
_VIEWS = ("dm_control.mujoco.index", "dm_control._render")
"""The modules of named views, such as `physics.named.data.qpos`, and of OpenGL's contexts."""


def find_native(cls: type) -> Native | None:
    bases = {f"{base.__module__}.{base.__name__}" for base in cls.__mro__}
    if "dm_control.composer.environment.Environment" in bases:
        return _ComposerNative()
    if "dm_control.mujoco.engine.Physics" in bases:
        return _PhysicsNative()
    return LEFT_OUT if cls.__module__.startswith(_VIEWS) else None


class _PhysicsNative(Native):
    """The Native of a `Physics`: its `MjData`, and the attributes that a subclass adds."""

    is_resource = True

    def parts(self, obj: Any) -> list[Any]:
        return [obj.data.ptr]

    def attributes(self, obj: Any) -> Iterable[str]:
        return [name for name in vars(obj) if name not in _OF_ITS_DATA | _OF_DRAWING]

    def make(self, cls: Any, live: Any, state: Encoded, parts: list[Any]) -> Any:
        from dm_control.mujoco.wrapper import MjData

        if live is not None and live.data.ptr is parts[0]:
            return live
        physics = cls.__new__(cls)
        physics.__setstate__(MjData(parts[0]))
        return physics

    def prepare_state(self, obj: Any, state: Encoded) -> Write | None:
        # OpenGL keeps a copy of the terrain, which a new context takes from the model.
        return obj._free_rendering_contexts if obj._contexts and obj.model.nhfield else None


class _ComposerNative(Native):
    """The Native of a composer's env, of which only the generator can be saved."""

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        if episodes:
            raise SnapshotError("is an env of dm_control's composer, which edits its model's XML as it runs")

    def attributes(self, obj: Any) -> Iterable[str]:
        return ["_random_state"]
