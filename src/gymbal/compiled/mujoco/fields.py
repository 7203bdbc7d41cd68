"""The fields of `MjData` and `MjModel` that each world of a simulator keeps."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.compiled.mujoco.library import (
    DATA_FIELDS,
    MODEL_FIELDS,
    constants,
    field_of,
    model_numbers,
    mujoco,
    unsupported,
)
from gymbal.compiled.simulator import Simulator
from gymbal.core.errors import UsageError, require_known, unknown

STATE = (
    *("time", "qpos", "qvel", "act", "history", "plastic", "qacc_warmstart", "plugin_state"),
    *("ctrl", "qfrc_applied", "xfrc_applied", "eq_active", "mocap_pos", "mocap_quat", "userdata"),
)
"""MuJoCo's integration state. All other fields of `MjData` follow from it."""
READABLE_DATA = DATA_FIELDS - {"plugin", "plugin_data"}  # these belong to one MjData
READABLE_MODEL = MODEL_FIELDS | model_numbers()
# Other integers are sizes, addresses and ids, and with a wrong one MuJoCo would leave its memory.
_SAFE_INTEGERS = (
    *("limited", "group", "contype", "conaffinity", "priority"),
    *("active", "active0", "iterations", "disableactuator"),
)


class Part(NamedTuple):
    """Some fields of an `MjData` or an `MjModel`, and the field of a world's record that holds them."""

    home: str
    paths: Sequence[str]


class Kept(NamedTuple):
    """What a world keeps of MuJoCo's structs."""

    data: Part
    """The state, and the derived fields that the simulator's functions name."""
    own: Part
    """The simulator's `model_fields`."""
    read_only: Part
    """The other fields of the model that its functions name."""
    applied: Part
    """The world's own fields as `mj_setConst` last saw them."""
    derived: Part
    """What `mj_setConst` then made of them."""


def kept_fields(simulator: Simulator) -> Kept:
    from gymbal.compiled.codegen.fingerprint import attribute_names  # Numba is slow to import

    names = attribute_names(simulator.reset, simulator.step, simulator.observe, simulator.legal)
    model, data = simulator.model, mujoco.MjData(simulator.model)
    size = sum(field_of(data, name).size for name in STATE)
    if size != mujoco.mj_stateSize(model, mujoco.mjtState.mjSTATE_INTEGRATION):
        raise unsupported("its state has parts that gymbal does not know")
    own, (inputs, outputs) = sorted(set(simulator.model_fields)), constants()
    applied = [path for path in own if path in inputs or path.startswith("opt.")]
    named = {path for path in READABLE_MODEL if names.issuperset(path.split("."))} | {"opt.timestep"}
    return Kept(
        data=Part("data", [*STATE, *sorted(READABLE_DATA.intersection(names).difference(STATE))]),
        own=Part("model", own),
        read_only=Part("model", sorted(named.difference(own))),
        applied=Part("_applied", applied),
        derived=Part("_derived", sorted(outputs.difference(own)) if applied else []),
    )


def check_model_fields(model: Any, model_fields: Sequence[str]) -> None:
    require_known("field for model_fields", model_fields, sorted(MODEL_FIELDS))
    inputs, outputs = constants()
    for path in model_fields:
        if path in outputs - inputs:
            raise UsageError(f"MuJoCo derives {path} from other fields: name those in model_fields")
        if field_of(model, path).dtype.kind != "f" and not path.endswith(_SAFE_INTEGERS):
            raise UsageError(f"{path} is part of the model's structure, so it cannot differ among worlds")


def describe_missing(owner: str, name: str) -> str:
    """Why `owner`, which is "world.data", "world.model" or "world.model.opt", has no attribute `name`."""
    is_data, prefix = owner == "world.data", "opt." if owner.endswith(".opt") else ""
    theirs = None if prefix else getattr(mujoco.MjData if is_data else mujoco.MjModel, name, None)
    if theirs is None:
        known = [path.removeprefix(prefix) for path in (READABLE_DATA if is_data else READABLE_MODEL)]
        return str(unknown(f"attribute of {owner}", name, sorted(known), "see MuJoCo's reference"))
    if callable(theirs):
        advice = (
            f"find an id outside the functions, as in `model.{name}(NAME).id`, and index an array with it"
        )
    elif is_data:
        advice = "only arrays of a fixed size are there. For contacts, read cfrc_ext, or a contact sensor"
    else:
        advice = "read it from your MjModel into a global"
    return f"{owner} has no {name}: {advice}"


def source_of(model: Any, data: Any, part: Part, path: str) -> Array:
    """A view of the memory in which MuJoCo has one field of a part."""
    field = field_of(data if part.home == "data" else model, path)
    if path == "bvh_aabb":  # those of meshes follow, which are many and never change
        return field[: (model.body_bvhadr + model.body_bvhnum).max(initial=0)]
    return field


def record_fields(model: Any, kept: Kept) -> list[tuple[str, Any]]:
    """The fields that a world's record gains, as NumPy's structured dtypes declare them."""
    data, homes = mujoco.MjData(model), dict[str, dict[str, Array]]()
    for part in kept:
        homes.setdefault(part.home, {}).update(
            {path: source_of(model, data, part, path) for path in part.paths}
        )
    return [("_job", np.int64), *((home, _nested(fields.items())) for home, fields in homes.items())]


def model_digest(model: Any) -> int:
    """A number that differs among models which differ in more than their names and looks."""
    shapes = ("mesh_vert", "hfield_data")
    arrays = [
        field_of(model, path).tobytes() for path in (*sorted(MODEL_FIELDS), *shapes) if _is_physics(path)
    ]
    return int.from_bytes(hashlib.sha256(b"".join(arrays)).digest()[:7])


def _is_physics(path: str) -> bool:
    return not (path.startswith(("name", "path", "cam_", "light_", "mat_", "tex_")) or path.endswith("_rgba"))


def _nested(fields: Iterable[tuple[str, Array]]) -> list[Any]:
    """A structured dtype like these arrays, in which "opt.gravity" is a field of a field."""
    flat, inner = [], dict[str, list[tuple[str, Array]]]()
    for path, array in fields:
        first, _, rest = path.partition(".")
        if rest:
            inner.setdefault(first, []).append((rest, array))
        else:
            flat.append((path, array.dtype, array.shape))
    return [*flat, *((name, _nested(parts)) for name, parts in inner.items())]
