"""mjlab's envs: Warp's arrays of the physics, and the tensors and counters of the managers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import warp

from gymbal.core.errors import SnapshotError
from gymbal.state.native import LEFT_OUT, Encoded, Native, Write

_NO_STATE = {"TorchArray", "WarpBridge", "EntityIndexing", "OffscreenRenderer", "SensorContext"}
"""Views of Warp's arrays, fixed indices, and what draws."""
_OF_THE_SCENE = {"Scene", "Entity", "EntityData", "Actuator", "Sensor"}


def find_native(cls: type) -> Native | None:
    names = {base.__name__ for base in cls.__mro__ if base.__module__.startswith("mjlab.")}
    if names & _NO_STATE:
        return LEFT_OUT
    if names & _OF_THE_SCENE:
        return _ScenePart()
    return _Simulation() if "Simulation" in names else None


class _ScenePart(Native):
    """An entity, an actuator or a sensor, but for the descriptions from which the model was built."""

    is_resource = True

    def attributes(self, obj: Any) -> Iterable[str]:
        return [name for name, value in vars(obj).items() if not _is_description(value)]


def _is_description(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_is_description, value.values() if isinstance(value, dict) else value))
    return type(value).__module__.partition(".")[0] in ("mujoco", "mujoco_warp", "warp")


class _Simulation(Native):
    """The physics. It is written in place, since tensors are views of it and CUDA's graphs point into it."""

    is_resource = True

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        arrays = dict(_arrays(obj.wp_data, "data"))
        arrays |= {name: getattr(obj.wp_model, name) for name in obj.expanded_fields}
        return {name: array.numpy().copy() for name, array in arrays.items()}

    def prepare_state(self, obj: Any, state: Encoded) -> Write:
        data = dict(_arrays(obj.wp_data, "data"))
        for name, array in data.items():
            if name not in state or state[name].shape[: array.ndim] != array.shape:
                raise SnapshotError(f"has another model or number of worlds: its {name} does not fit")
        fields = state.keys() - data.keys()

        def write() -> None:
            obj.expand_model_fields(tuple(fields - obj.expanded_fields))
            for name in obj.expanded_fields - fields:  # set for each world only since the snapshot
                getattr(obj.model, name)[:] = obj.get_default_field(name)
            for name, array in (data | {name: getattr(obj.wp_model, name) for name in fields}).items():
                array.assign(state[name])

        return write


def _arrays(struct: Any, path: str) -> Iterator[tuple[str, Any]]:
    for name in struct.__dataclass_fields__:
        value = getattr(struct, name)
        if isinstance(value, warp.array) and value.size:
            yield f"{path}.{name}", value
        elif hasattr(value, "__dataclass_fields__"):
            yield from _arrays(value, f"{path}.{name}")
