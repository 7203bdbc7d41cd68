"""The nodes of an ONNX graph, while it is written."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gymbal.arrays.backend import Array

LEAST_OPSET = 13


class Node(NamedTuple):
    """One operator, with the names of its inputs and outputs."""

    operator: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: dict[str, Any]


class Graph:
    """The nodes and constants that have been written so far."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.nodes: list[Node] = []
        self.constants: dict[str, Array] = {}

    def add(self, operator: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        """Add a node. Returns the name of its result."""
        output = output or f"gymbal/{operator}_{len(self.nodes)}"
        self.nodes.append(Node(operator, inputs, [output], attributes))
        return output

    def constant(self, value: ArrayLike, dtype: DTypeLike = np.int64) -> str:
        """Add a constant. Returns its name."""
        name = f"gymbal/constant_{len(self.constants)}"
        with np.errstate(over="ignore"):  # a bound may be past float32
            self.constants[name] = np.array(value, dtype)
        return name

    def needs(self, outputs: Iterable[str]) -> set[str]:
        """These names, and all that they are computed from."""
        needed = set(outputs)
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
        return needed
