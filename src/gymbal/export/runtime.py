"""An ONNX file, and running it with ONNX Runtime."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gymbal._utils.files import MOST_TENSOR_BYTES, read_start
from gymbal.arrays.backend import Array
from gymbal.core.errors import FormatError, UsageError, import_extra
from gymbal.transforms.spaces import root_of

PRODUCER = "gymbal"
POLICY = "policy/"
"""The prefix of every name within the policy of an exported graph."""
STATE, NEXT = "state.", "next_"
"""Row state is an input `state.KEY`, and comes back as the output `next_state.KEY`."""


def loses_fractions(given: np.dtype[Any], wanted: np.dtype[Any]) -> bool:
    """Whether floats are given where whole numbers are wanted."""
    return given.kind == "f" and wanted.kind != "f"


class Port(NamedTuple):
    """An input or an output of a graph."""

    dtype: np.dtype[Any]
    shape: tuple[Any, ...]
    """The shape of one row. None is a size that is left open."""

    def require(self, key: str, shape: tuple[int, ...], source: str) -> None:
        """Raise unless it takes rows of `shape`."""
        sizes = zip(self.shape, shape, strict=False)
        if len(self.shape) != len(shape) or any(size not in (None, given) for size, given in sizes):
            raise UsageError(
                f"the policy takes {key} with rows of shape {self.shape}, but {source} gives {shape}"
            )


class Model:
    """A graph that is ready to run. It gets a free batch axis, also if it was exported with a fixed one."""

    def __init__(self, proto: Any, name: str) -> None:
        self.proto, self.name, graph = proto, name, proto.graph
        self.has_pipeline: bool = proto.producer_name == PRODUCER
        weights = {each.name for each in graph.initializer}
        for each in [each for each in graph.input if each.name in weights]:
            graph.input.remove(each)
        del graph.value_info[:]
        self.inputs, self.outputs = (
            {each.name: self._port(each) for each in side} for side in (graph.input, graph.output)
        )
        traced = [node for node in graph.node if self.has_pipeline and not node.output[0].startswith(POLICY)]
        self.predictions = sorted({name for node in traced for name in node.input if name.startswith(POLICY)})
        """The policy's own outputs, before the pipeline's inverse. A call returns them too."""
        for each in self.predictions:
            graph.output.add(name=each)
        data = proto.SerializeToString()
        del graph.output[len(self.outputs) :]
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it reports to its maker
        runtime = import_extra("onnxruntime", "onnx")
        options = runtime.SessionOptions()
        options.log_severity_level = 4  # its errors are raised too
        try:
            self._session = runtime.InferenceSession(data, options, ["CPUExecutionProvider"])
        except Exception as error:  # they have no common base
            raise FormatError(f"ONNX Runtime cannot load {name}: {error}") from error

    @classmethod
    def load(cls, path: Path) -> Model:
        """Read an ONNX file, with any weights that lie beside it."""
        onnx = import_extra("onnx", "onnx")
        read_start(path, MOST_TENSOR_BYTES)
        try:
            proto = onnx.load(path, "protobuf")
        except Exception as error:  # protobuf's, ONNX's, or the system's for a file of weights
            raise FormatError(
                f"{path} is truncated, damaged or not ONNX, or lacks its weights: {error}"
            ) from error
        return cls(proto, str(path))

    def __call__(self, sample: dict[str, Array]) -> dict[str, Array]:
        """The outputs and the `predictions` by name, for a batch of inputs."""
        feed = {key: np.asarray(sample[key], port.dtype) for key, port in self.inputs.items()}
        try:
            return dict(zip([*self.outputs, *self.predictions], self._session.run(None, feed), strict=True))
        except Exception as error:
            rows = len(next(iter(sample.values())))
            raise UsageError(
                f"{self.name} fails on a batch of {rows}; was it exported with a dynamic first axis? {error}"
            ) from error

    def initial_state(self, rows: int) -> dict[str, Array]:
        """Zeros for each input that an output feeds. `next_observation` is a prediction, and feeds none."""
        return {
            key: np.zeros((rows, *port.shape), port.dtype)
            for key, port in self.inputs.items()
            if NEXT + key in self.outputs and None not in port.shape and root_of(key) != "observation"
        }

    def _port(self, value: Any) -> Port:
        tensor = value.type.tensor_type
        if not tensor.elem_type:
            raise UsageError(f"{value.name!r} of {self.name} is not a tensor")
        if tensor.shape.dim:
            tensor.shape.dim[0].dim_param = "batch"
        dtype = import_extra("onnx", "onnx").helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        return Port(dtype, tuple(size.dim_value or None for size in tensor.shape.dim[1:]))
