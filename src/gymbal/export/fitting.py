"""Fitting a pipeline to a policy, which must take what the pipeline gives, and give what it takes back."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.errors import UsageError
from gymbal.core.text import is_text
from gymbal.export.runtime import Model, loses_fractions
from gymbal.export.symbols import ROWS
from gymbal.transforms.base import connect, plan_of
from gymbal.transforms.builtin.scaling import Retyping
from gymbal.transforms.numbers import range_of
from gymbal.transforms.pipeline import Pipeline
from gymbal.transforms.spaces import Space, Spaces, box, root_of, under


def sensors(spaces: Spaces | None) -> Spaces:
    """The spaces of all keys but the action, the reward and any text."""
    return {
        key: space
        for key, space in (spaces or {}).items()
        if root_of(key) not in ("action", "reward") and not is_text(space)
    }


def fit(pipeline: Pipeline, policy: Model) -> tuple[Pipeline, dict[str, Array]]:
    """The pipeline, bound, and an example of the policy's actions."""
    if policy.has_pipeline:
        raise UsageError(f"{policy.name} has a pipeline in it already: give the bare policy")
    if not under("action", policy.outputs):
        raise UsageError(f"the policy's output must be named 'action', not {list(policy.outputs)}")
    for stage in pipeline.transforms:
        stage.check_env(None)
    has_sensors = bool(sensors(pipeline.spaces))
    missing = {} if has_sensors else _spaces_of(policy, pipeline)
    offered = sensors(pipeline.output_spaces) if has_sensors else missing
    for key, port in policy.inputs.items():
        if key not in offered:
            raise UsageError(f"the policy takes {key!r}, but the pipeline gives {list(offered)}: name it so")
        port.require(key, offered[key].shape, "the pipeline")
        if has_sensors and loses_fractions(offered[key].dtype, port.dtype):
            raise UsageError(
                f"the policy takes {key} as {port.dtype}, but the pipeline gives {offered[key].dtype}"
            )
    results = policy({key: np.zeros((ROWS, *offered[key].shape)) for key in policy.inputs})
    actions = {key: results[key] for key in under("action", results)}
    if not under("action", pipeline.spaces or {}):
        missing |= {key: _widest_space(y.shape[2:] or y.shape[1:], y.dtype) for key, y in actions.items()}
    if missing and "reward" in pipeline.keys and "reward" not in (pipeline.spaces or {}):
        missing["reward"] = _widest_space((), np.dtype(np.float32))
    if missing:
        pipeline = _bind_a_copy(pipeline, missing)
    _require_actions(pipeline, actions)
    return pipeline, actions


def _spaces_of(policy: Model, pipeline: Pipeline) -> Spaces:
    """The sensors' spaces for an unbound pipeline: the policy's shapes, in the dtypes that the stages saw."""
    raw_dtypes = {
        key: dtype
        for stage in reversed(pipeline.transforms)
        if isinstance(stage, Retyping)
        for key, dtype in stage.get_state().items()
    }
    for key, port in policy.inputs.items():
        if None in port.shape:
            raise UsageError(f"the policy leaves the shape of {key} open: bind the pipeline to its spaces")
    return {
        key: _widest_space(port.shape, raw_dtypes.get(key, port.dtype)) for key, port in policy.inputs.items()
    }


def _widest_space(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Space:
    return box(*range_of(dtype), shape, dtype)


def _bind_a_copy(pipeline: Pipeline, spaces: Spaces) -> Pipeline:
    for stage in pipeline.transforms:
        if stage.needs_space and stage.spaces is None:
            raise UsageError(f"{stage!r} needs spaces: bind the pipeline before you export it")
    bound = copy.deepcopy(pipeline)
    try:
        connect(bound, (pipeline.spaces or {}) | spaces)
    except UsageError as error:
        raise UsageError(
            f"the pipeline has no spaces, and does not fit the policy's: {error}. Bind it, or rename those"
        ) from error
    return bound


def _require_actions(pipeline: Pipeline, actions: dict[str, Array]) -> None:
    plan_of(pipeline).for_control()
    spaces = pipeline.output_spaces or {}
    if set(wanted := under("action", spaces)) != actions.keys():
        raise UsageError(f"the policy gives {list(actions)}, but the pipeline takes back {wanted}")
    for key, y in actions.items():
        space = spaces[key]
        if y.shape[:1] != (ROWS,) or space.shape not in (y.shape[1:], y.shape[2:]):
            raise UsageError(
                f"for {ROWS} rows, the policy gives {key} of shape {y.shape}, "
                f"but each row must have {space.shape}, or a chunk of those"
            )
        if loses_fractions(y.dtype, space.dtype):
            raise UsageError(
                f"the policy gives {key} as {y.dtype}, but that is {space}: let it choose, by argmax"
            )
