"""`Route`: what a plan did with one sample, to be done again with each sample like it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from numpy import ndarray

from gymbal.transforms.context import Context
from gymbal.transforms.samples import Sample

RouteStep: TypeAlias = tuple[str, str | None, Callable[..., Any]]
"""A stage's scope, and then a key and the function of its array, or None and a function of the sample."""


class Route:
    """The steps for samples of one form. To check and plan again would cost far more than the arithmetic.

    Without a sample it fits none, and so does a copy, whose functions would serve the original's state.
    """

    __slots__ = ("_form", "_size", "steps")

    def __init__(self, sample: Sample | None = None, steps: Sequence[RouteStep] = ()) -> None:
        self.steps = steps
        arrays = {key: x for key, x in (sample or {}).items() if hasattr(x, "dtype") and hasattr(x, "shape")}
        self._form = [(key, type(x), x.dtype, x.shape) for key, x in arrays.items()]
        self._size = len(arrays) if sample and len(arrays) == len(sample) else -1

    def fits(self, sample: Any) -> bool:
        """Whether `sample` has the same keys, and arrays of the same types, dtypes and shapes."""
        if type(sample) is not dict or len(sample) != self._size:
            return False
        for key, kind, dtype, shape in self._form:
            x: Any = sample.get(key)
            if type(x) is not kind or x.dtype is not dtype or x.shape != shape:
                return False
        return True

    def follow(self, sample: Sample, context: Context) -> None:
        """Take the steps, in place."""
        for scope, key, function in self.steps:
            context.scope = scope
            if key is None:
                function(sample, context)
            else:
                sample[key] = function(sample[key])

    def __reduce__(self) -> tuple[type[Route], tuple[()]]:
        return Route, ()


def numpy_route(sample: Mapping[str, Any], steps: list[RouteStep]) -> Route:
    """A route only for NumPy arrays, which need no conversion and cannot be traced."""
    return Route(dict(sample), steps) if all(type(x) is ndarray for x in sample.values()) else Route()
