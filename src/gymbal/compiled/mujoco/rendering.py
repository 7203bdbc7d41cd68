"""Pictures of a world through MuJoCo, with the renderer and the arguments of Gymnasium's MuJoCo envs."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.compiled.mujoco.fields import Kept
from gymbal.compiled.mujoco.library import mujoco
from gymbal.compiled.mujoco.physics import Scratch
from gymbal.compiled.simulator import RENDER_ARGUMENTS, Simulator
from gymbal.core.arguments import check_int
from gymbal.core.errors import UsageError, require_known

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
    free = given.pop("default_camera_config", {})
    require_known("setting of the free camera", free, _FREE_CAMERA)
    given["default_cam_config"] = {name: np.array(x) if name == "lookat" else x for name, x in free.items()}
    return given | {side: check_int(side, given.get(side, 480), 1) for side in ("width", "height")}


class Renderer:
    """A model and a data of their own, in which one world after another is drawn."""

    def __init__(self, simulator: Simulator, kept: Kept, world: np.dtype[Any]) -> None:
        self._draw, self._scratch = simulator.render, Scratch(copy.copy(simulator.model), kept, world)
        self._views: dict[str, Any] = {}

    def render(self, record: Array, fields: dict[str, Any], camera: dict[str, Any]) -> Array:
        """The picture of the world with this record, whose public `fields` a user's `render` gets."""
        model, data = self._scratch.model, self._scratch.data
        self._scratch.load(record)
        mujoco.mj_fwdPosition(model, data)
        if self._draw is not None:
            return self._draw(SimpleNamespace(**fields | {"model": model, "data": data}))
        from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer  # it loads OpenGL

        if (view := self._views.get(repr(camera))) is None:
            model.vis.global_.offwidth, model.vis.global_.offheight = camera["width"], camera["height"]
            view = self._views[repr(camera)] = MujocoRenderer(model, data, **camera)
        _make_current(view)
        frame: Array = view.render("rgb_array")
        return frame

    def close(self) -> None:
        while self._views:
            _make_current(view := self._views.popitem()[1])
            view.close()


def _make_current(view: Any) -> None:
    """Gymnasium draws with whichever context is current, which may be another env's."""
    if view.viewer is not None:
        view.viewer.make_context_current()
