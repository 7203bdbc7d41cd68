"""The constants that MuJoCo derives from a model's masses, sizes and poses, kept right through a change."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np

INPUTS = re.compile(
    r"qpos(0|_spring)|body_(i?pos|i?quat|mass|inertia|gravcomp)|jnt_(pos|axis)|dof_armature|eq_data|wrap_prm"
    r"|geom_(size|pos|quat|margin|gap|contype|conaffinity|surfacevel|adhesion|fluid)|(site|cam)_(pos|quat)"
    r"|light_(pos|dir)|(tendon|actuator)_(armature|damping(poly)?)|tendon_(stiffness(poly)?|tensionref)"
    r"|actuator_(gear|cranklength)|flex_(radius|damping|edgedamping|edgestiffness)|hfield_size|pair_adhesion"
)
"""The fields of a model from which `mj_setConst` derives others."""
_BOUNDED = {"geom_size", "geom_pos", "geom_quat", "body_ipos", "body_iquat"}
_SCRATCH: dict[tuple[int, ...], Any] = {}
"""The latest MjData, by its model's sizes. To make one takes a hundred times as long as `mj_setConst`."""


def change_models(holders: Iterable[Any], change: Callable[[], None]) -> None:
    """Call `change`, and update each MjModel that it has changed. `holders` are, or directly hold, those."""
    if "mujoco" not in sys.modules:
        return change()
    import mujoco

    near = [part for holder in holders for part in (holder, getattr(holder, "__dict__", {}).get("model"))]
    parts = [part for each in near for part in (each, *getattr(each, "__dict__", {}).values())]
    models = {id(part): part for part in parts if isinstance(part, mujoco.MjModel)}.values()
    inputs = [{name: getattr(model, name) for name in _fields()[0]} for model in models]
    saved = [{name: array.tobytes() for name, array in arrays.items()} for arrays in inputs]
    change()
    for model, arrays, before in zip(models, inputs, saved, strict=True):
        if changed := {name for name, array in arrays.items() if array.tobytes() != before[name]}:
            try:
                _set_constants(model, changed)
            except mujoco.FatalError:  # MuJoCo refuses the values, and says what the model would need
                for name in changed:
                    arrays[name].flat = np.frombuffer(before[name], arrays[name].dtype)
                _set_constants(model, changed)
                raise
    return None


@cache
def _fields() -> tuple[list[str], list[str]]:
    """The inputs that this MuJoCo has, and the sizes of a model."""
    import mujoco

    probe = mujoco.MjModel.from_xml_string("<mujoco/>")
    sizes = [name for name in dir(probe) if name[0] == "n" and type(getattr(probe, name)) is int]
    return list(filter(INPUTS.fullmatch, dir(probe))), sizes


def _set_constants(model: Any, changed: set[str]) -> None:
    import mujoco

    # `mj_setConst` moves its MjData to the initial pose, so it must not get the simulator's.
    sizes = tuple(getattr(model, name) for name in _fields()[1])
    data = _SCRATCH.pop(sizes, None) or mujoco.MjData(model)
    is_old = tuple(map(int, mujoco.__version__.split(".")[:2])) < (4, 2)
    view = model.stat.extent, model.stat.center.copy()
    if is_old and changed & _BOUNDED:
        _set_bounds(model)
    mujoco.mj_resetData(model, data)
    mujoco.mj_setConst(model, data)
    if is_old:  # it forgets the XML's <statistic>, by which cameras are placed
        model.stat.extent, model.stat.center = view
    _SCRATCH.clear()
    _SCRATCH[sizes] = data


def _set_bounds(model: Any) -> None:
    """Update the geoms' bounding spheres and boxes. An older MuJoCo does not, and then misses contacts."""
    import mujoco

    kinds = mujoco.mjtGeom
    for geom, (x, y, z) in enumerate(model.geom_size):
        bounds = {
            kinds.mjGEOM_SPHERE: (x, (x, x, x)),
            kinds.mjGEOM_CAPSULE: (x + y, (x, x, x + y)),
            kinds.mjGEOM_CYLINDER: (np.hypot(x, y), (x, x, y)),
            kinds.mjGEOM_ELLIPSOID: (max(x, y, z), (x, y, z)),
            kinds.mjGEOM_BOX: (np.linalg.norm([x, y, z]), (x, y, z)),
        }
        if (kind := kinds(model.geom_type[geom])) in bounds:
            model.geom_rbound[geom], model.geom_aabb[geom, 3:] = bounds[kind]
    model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_MIDPHASE)  # its tree of boxes is out of date
