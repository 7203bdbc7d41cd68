"""Pictures of a world through MuJoCo, with the renderer and the arguments of Gymnasium's MuJoCo envs."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from numbers import Integral
from types import SimpleNamespace
from typing import Any

import numpy as np

from gymbal._utils.opengl import draw_with
from gymbal.arrays.backend import Array
from gymbal.compiled.mujoco.fields import Kept
from gymbal.compiled.mujoco.library import copy_model, mujoco
from gymbal.compiled.mujoco.physics import FORWARD, Scratch
from gymbal.compiled.simulator import RENDER_ARGUMENTS, Simulator
from gymbal.core.arguments import check_int
from gymbal.core.errors import SimulatorError, UsageError, require_known

_FREE_CAMERA = (
    "azimuth",
    "distance",
    "elevation",
    "lookat",
    "orthographic",
    "trackbodyid",
    "type",
    "fixedcamid",
)


def camera_settings(simulator: Simulator, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of Gymnasium's `MujocoRenderer`, from a simulator's `camera` and its `env_kwargs`."""
    model, camera = simulator.model, simulator.camera
    given = {name: settings[name] for name in RENDER_ARGUMENTS if settings.get(name) is not None}
    if "camera_name" in given and "camera_id" in given:
        raise UsageError("give camera_name or camera_id, not both")
    if isinstance(camera, Mapping):
        given.setdefault("default_camera_config", camera)
    elif camera is not None and not {"camera_id", "default_camera_config"} & given.keys():
        given.setdefault("camera_name", camera)
    if "camera_name" in given:
        require_known(
            "camera", [given["camera_name"]], (model.camera(each).name for each in range(model.ncam))
        )
    if check_int("camera_id", given.get("camera_id", -1), -1) >= model.ncam:
        raise UsageError(f"camera_id is {given['camera_id']}, but the model has {model.ncam} cameras")
    _check_visual_options(given.get("visual_options", {}))
    check_int("max_geom", given.get("max_geom", 1), 1)
    free = given.pop("default_camera_config", {})
    require_known("setting of the free camera", free, _FREE_CAMERA)
    given["default_cam_config"] = {name: np.array(x) if name == "lookat" else x for name, x in free.items()}
    return given | {side: check_int(side, given.get(side, 480), 1) for side in ("width", "height")}


def _check_visual_options(options: Any) -> None:
    flags, count = mujoco.mjtVisFlag, int(mujoco.mjtVisFlag.mjNVISFLAG)
    if not isinstance(options, Mapping) or not all(
        isinstance(flag, flags | Integral) and 0 <= int(flag) < count and shown in (False, True)
        for flag, shown in options.items()
    ):
        example = "{mujoco.mjtVisFlag.mjVIS_CONTACTFORCE: True}"
        raise UsageError(f"visual_options must be a dict of flags, such as {example}, not {options!r}")


class Renderer:
    """A model and a data of their own, in which one world after another is drawn."""

    def __init__(self, simulator: Simulator, kept: Kept, world: np.dtype[Any]) -> None:
        self._simulator, self._scratch = simulator, Scratch(copy.copy(simulator.model), kept, world)
        self._views: dict[str, Any] = {}

    def render(self, record: Array, fields: dict[str, Any], camera: dict[str, Any]) -> Array:
        """The picture of the world with this record, whose public `fields` a user's `render` gets."""
        model, data, draw = self._scratch.model, self._scratch.data, self._simulator.render
        if draw is not None:  # undo its writes, in place because it may keep a renderer of these objects
            copy_model(model, self._simulator.model)
            mujoco.mj_resetData(model, data)
        if not self._scratch.serve(record.copy(), FORWARD):
            raise SimulatorError(self._scratch.describe_problem())
        mujoco.mj_rnePostConstraint(model, data)
        mujoco.mj_subtreeVel(model, data)
        if draw is not None:
            return draw(SimpleNamespace(**fields | {"model": model, "data": data}))
        from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer  # it loads OpenGL

        if (view := self._views.get(repr(camera))) is None:
            view = self._views[repr(camera)] = MujocoRenderer(model, data, **camera)
        model.vis.global_.offwidth, model.vis.global_.offheight = camera["width"], camera["height"]
        frame: Array = draw_with(view, lambda: view.render("rgb_array"))
        return frame

    def close(self) -> None:
        while self._views:
            if (view := self._views.popitem()[1]).viewer is not None:
                view.viewer.make_context_current()  # else it would delete another env's buffers
            view.close()
