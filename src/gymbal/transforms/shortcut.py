"""A robot sends the same arrays at every tick, and to check them again costs far more than the arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from gymbal.arrays.backend import Tensor
from gymbal.arrays.coefficients import Affine, working_dtype
from gymbal.arrays.portable import Portable, bound
from gymbal.transforms.base import Transform
from gymbal.transforms.builtin.keys import Rename
from gymbal.transforms.builtin.normalize import Normalize
from gymbal.transforms.builtin.scaling import Clip, Rescale, Scale
from gymbal.transforms.context import NEVER, Context
from gymbal.transforms.samples import Sample

Steps: TypeAlias = list[tuple[Callable[[Tensor, Any], Tensor], Any]]
"""Each function, and its second argument."""

_TERMS: list[Callable[[Tensor, Any], Tensor]] = [
    np.subtract,
    np.multiply,
    np.divide,
    np.add,
    lambda x, low: bound(x, low, None),
    lambda x, high: bound(x, None, high),
]


class Shortcut:
    """One direction of a pipeline, as bare NumPy calls, for samples like the last that it was shown."""

    def __init__(self, keeps: bool = False) -> None:
        self._keeps = keeps
        self._routes: list[tuple[str, str, tuple[int, ...], np.dtype[Any], Steps]] = []
        self._size = -1
        self._spaces: Any = None
        self._kept: dict[str, tuple[bytes, np.dtype[Any], tuple[int, ...]]] = {}

    def take(self, sample: Any, spaces: Any) -> Sample | None:
        """`spaces` are the pipeline's, which may have been bound since."""
        if type(sample) is not dict or len(sample) != self._size or spaces is not self._spaces:
            return None
        result, kept = {}, {}
        for source, target, shape, dtype, steps in self._routes:
            x = sample.get(source)
            if type(x) is not np.ndarray or x.dtype is not dtype or x.shape != shape:
                return None
            for function, term in steps:
                x = function(x, term)
            result[target] = x
            if self._keeps:
                kept[target] = x.tobytes(), x.dtype, shape  # cheaper than a copy
        self._kept = kept
        return result

    def latest(self) -> Sample | None:
        """If it `keeps`: what `take` gave last."""
        kept = self._kept.items()
        return {
            key: np.frombuffer(data, dtype).reshape(shape).copy() for key, (data, dtype, shape) in kept
        } or None

    def learn(self, pipeline: Transform, way: Callable[[Sample, Context], None], sample: Any) -> None:
        """`way` has just taken `sample`. It is kept if every result comes of affine maps alone."""
        if not all(type(x) is np.ndarray and x.ndim for x in sample.values()):
            return
        if not all(map(_is_fixed, pipeline._stages())):
            return
        given = {key: x.view() for key, x in sample.items()}  # two keys may hold one array
        log, result = _Log(given), dict(given)
        way(result, log)
        origins = {target: log.origins.get(id(y)) for target, y in result.items()}
        routes = [(each[0], target, each[1]) for target, each in origins.items() if each]
        if len(routes) == len(result) and {source for source, *_ in routes} == given.keys():
            self._routes = [(key, to, given[key].shape, given[key].dtype, steps) for key, to, steps in routes]
            self._size, self._spaces = len(given), pipeline._inputs

    def __reduce__(self) -> tuple[Any, ...]:
        return Shortcut, (self._keeps,), {"_kept": self._kept}


def _is_fixed(stage: Transform) -> bool:
    """An unbound Scale has yet to see the dtype that its inverse restores."""
    return type(stage) in (Normalize, Rescale, Clip, Rename) or (type(stage) is Scale and bool(stage.spaces))


class _Log(Context, Portable):
    """It notes of each array from which key it comes, and by which steps."""

    def __init__(self, sample: Sample) -> None:
        super().__init__(NEVER)
        self.origins: dict[int, tuple[str, Steps]] = {id(x): (key, []) for key, x in sample.items()}
        self._results: list[Tensor] = []
        """While they live, no other array has their ids."""

    def body(self, x: Tensor) -> Portable:
        return self

    def affine(self, x: Tensor, affine: Affine, dtype: np.dtype[Any]) -> Tensor:
        self._results.append(y := super().affine(x, affine, dtype))
        if origin := self.origins.get(id(x)):
            work = working_dtype(x.dtype, dtype)
            steps: Steps = [(np.ndarray.astype, work)] * (x.dtype != work)
            steps += [
                (each, term.value) for each, term in zip(_TERMS, affine.terms[work], strict=True) if term
            ]
            steps += [(np.ndarray.astype, dtype)] * (dtype != work)
            self.origins[id(y)] = origin[0], origin[1] + steps
        return y
