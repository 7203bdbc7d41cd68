"""`OnnxPolicy`: an ONNX file as the policy of a Controller."""

from __future__ import annotations

import os

import numpy as np

from gymbal._utils.files import as_path
from gymbal.arrays.backend import Array
from gymbal.core.errors import UsageError, import_extra
from gymbal.export.commands import read_commands
from gymbal.export.runtime import NEXT, POLICY, Model, loses_fractions
from gymbal.robot.planner import require_finite
from gymbal.robot.sensors import missing_sensor
from gymbal.transforms.pipeline import Pipeline
from gymbal.transforms.rotation_dims import RotationDims
from gymbal.transforms.samples import Sample
from gymbal.transforms.spaces import under


class OnnxPolicy:
    """A bare policy, or a graph that `to_onnx` wrote, with its state for one robot."""

    def __init__(self, path: str | os.PathLike[str], pipeline: Pipeline) -> None:
        self._model = model = Model.load(as_path(path))
        if model.has_pipeline and pipeline.transforms:
            raise UsageError(f"{model.name} has a pipeline in it already: pass None as the pipeline")
        self.spaces, self._rotations = read_commands(model)
        self._model_spaces = self.spaces | (pipeline.output_spaces or {})
        self._actions = under("action", model.outputs)
        if not self._actions:
            raise UsageError(f"{model.name} gives {list(model.outputs)}, but a policy gives 'action'")
        self._state = model.initial_state(1)
        self.has_pipeline, self.has_state = model.has_pipeline, bool(self._state)
        if self.has_state:  # the nodes that make the next state, which are seldom the policy's
            extractor = import_extra("onnx.utils", "onnx").Extractor(model.proto)
            part = extractor.extract_model(list(model.inputs), [NEXT + key for key in self._state])
            self._state_model = Model(part, model.name)

    def __call__(self, sample: Sample) -> Sample:
        results = self._run(self._model, sample)
        for name in self._model.predictions:  # the inverse in the graph might hide it
            require_finite(results[name], name.removeprefix(POLICY))
        return {key: self._as_chunk(results[key][0], key) for key in self._actions}

    def rotations(self) -> list[RotationDims]:
        """The rotations in the raw action, as the pipeline in the graph declared them."""
        if self._rotations is None:
            raise UsageError(
                f"{self._model.name} does not say where its action's rotations are, which ensemble and "
                "max_change need: pass the pipeline and the bare policy instead"
            )
        return self._rotations

    def observe(self, sample: Sample) -> None:
        """Take a frame into the state, without computing actions."""
        self._run(self._state_model, sample)

    def reset_rows(self, mask: Array) -> None:
        self._state = self._model.initial_state(1)

    def _run(self, model: Model, sample: Sample) -> dict[str, Array]:
        feed = dict(self._state)
        for key in [key for key in model.inputs if key not in feed]:
            if key not in sample:
                raise missing_sensor(key, sample)
            x, port = np.asarray(sample[key]), model.inputs[key]
            port.require(key, x.shape, "the robot")
            if loses_fractions(x.dtype, port.dtype):
                raise UsageError(f"{model.name} takes {key} as {port.dtype}, but the robot gives {x.dtype}")
            feed[key] = x[None]
        results = model(feed)
        self._state = {key: results[NEXT + key] for key in self._state}
        return results

    def _as_chunk(self, y: Array, key: str) -> Array:
        """A graph may give a single action, which is a chunk of one."""
        if key in self._model_spaces:
            return y[None] if y.shape == self._model_spaces[key].shape else y
        if y.ndim == 1 and y.dtype.kind != "f":
            raise UsageError(f"{key} may be one action or a chunk of them: give the pipeline its space")
        return y[None] if y.ndim < 2 else y
