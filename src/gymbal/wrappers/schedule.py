"""`Schedule`: when a policy is asked for a chunk, and how chunks that overlap become commands."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
from gymnasium.spaces import Box

from gymbal.arrays.backend import Array, Tensor, by_row, cast, dtype_of, namespace, to_device_of
from gymbal.arrays.coefficients import FLOAT32, FLOAT64
from gymbal.arrays.rotations import from_quaternion, to_quaternion
from gymbal.core.arguments import check_int
from gymbal.core.errors import UsageError, require_known
from gymbal.transforms.numbers import check_dimensions, check_real, float_for
from gymbal.transforms.rotation_dims import RotationDims
from gymbal.transforms.samples import Sample
from gymbal.transforms.spaces import Spaces

Newest: TypeAlias = Sequence[int] | Mapping[str, Sequence[int]]
"""Dimensions of the raw `action`, or those of each key."""

_TOTAL, _MEAN, _MATRIX = "total:", "mean:", "matrix:"


class Schedule:
    """The rules that `Chunked` and `Controller` share. It holds no state, and changes no array in place.

    Action `j` of a chunk is for `j` steps after the frame that it answers, whenever it arrives. A *queue* is
    a dict of arrays `[rows, n, ...]` that begin at the newest chunk's frame: the commands under their keys,
    and the running means behind them.
    """

    def __init__(
        self,
        execute: int | None,
        ensemble: float | None,
        newest: Newest,
        is_asynchronous: bool,
        spaces: Spaces,
        rotations: Sequence[RotationDims],
    ) -> None:
        self._execute = None if execute is None else check_int("execute", execute, 1)
        self._decay = None if ensemble is None else math.exp(check_real("ensemble", ensemble, -50, 50))
        self._spaces, self._newest = spaces, _check_newest(newest)
        self._rotations = [
            dims for dims in rotations if {*dims.indices}.isdisjoint(self._newest.get(dims.key, ()))
        ]
        for dims in rotations:  # a rotation is averaged whole or not at all, and never number by number
            self._newest[dims.key] = [*self._newest.get(dims.key, ()), *dims.indices]
        self.overlaps = is_asynchronous or ensemble is not None
        """Whether a chunk still counts once the policy has been asked for the next."""

    def interval(self, n: int) -> int:
        """The steps after which a policy with chunks of `n` is asked again, if it has answered by then."""
        if self._execute is None:
            return 1 if self.overlaps else n
        if self._execute > n:
            raise UsageError(f"execute is {self._execute}, but a chunk has only {n} actions")
        return self._execute

    def add(self, queue: Sample, chunk: Sample, elapsed: Tensor, read: Tensor | None = None) -> Sample:
        """The queue after a raw chunk, whose frame is `elapsed[row]` steps after that of `queue`.

        An empty dict is a queue without chunks. A row outside the mask `read` may hold any numbers.
        """
        if self._decay is None:
            return dict(chunk)
        require_known("action for newest", self._newest, chunk)
        like = next(iter(chunk.values()))
        xp, n = namespace(like), like.shape[1]
        before = {name: advance(x, elapsed, n) for name, x in queue.items() if name not in chunk}
        # The sum of all weights over that of the newest chunk. Its overflow rightly gives that no share.
        is_double = any(dtype_of(x) == FLOAT64 for x in chunk.values())
        zeros = to_device_of(np.zeros(like.shape[:2], FLOAT64 if is_double else FLOAT32), like)
        with np.errstate(over="ignore"):
            total = xp.asarray(before.get(_TOTAL, zeros)) * self._decay + 1
        result = {_TOTAL: total, **chunk}

        def mean_with(name: str, x: Tensor) -> Tensor:
            old = before.get(name, 0)
            result[name] = old + (x - old) / cast(by_row(total, x), dtype_of(x))
            return result[name]

        for key, x in chunk.items():
            dtype = dtype_of(x)
            if dtype.kind == "f" or isinstance(self._spaces.get(key), Box):
                mean = mean_with(_MEAN + key, cast(x, float_for(dtype)))
                mean = cast(mean if dtype.kind == "f" else xp.round(mean), dtype)
                result[key] = xp.where(to_device_of(self._is_newest(key, x.shape[2:]), x), x, mean)
        for number, dims in enumerate(self._rotations):
            # The rotation nearest to the mean of the matrices is their chordal mean, as in SciPy.
            x = result[dims.key]
            turns = dims.read(x if read is None else xp.where(by_row(read, x), x, math.nan))
            matrices = cast(from_quaternion(turns, "matrix"), float_for(dtype_of(x)))
            mean = to_quaternion(mean_with(f"{_MATRIX}{number}", matrices), "matrix")
            averaged = dims.write(x, mean, self._spaces.get(dims.key))
            result[dims.key] = xp.where(by_row(total > 1, x), averaged, x)
        return result

    def _is_newest(self, key: str, shape: tuple[int, ...]) -> Array:
        mask, dimensions = np.zeros(shape or 1, bool), self._newest.get(key, [])
        if max(dimensions, default=0) >= mask.shape[-1]:
            raise UsageError(f"newest has the dimensions {dimensions}, but {key} has shape {tuple(shape)}")
        mask[..., dimensions] = True
        return mask.reshape(shape)


def advance(x: Tensor, steps: Tensor, n: int) -> Tensor:
    """The `n` entries of each row of `x` from `steps[row]` on, with zeros past its end."""
    xp, (rows, length) = namespace(x), x.shape[:2]
    times = steps[:, None] + to_device_of(np.arange(n), x)
    is_inside = times < length
    taken = x[to_device_of(np.arange(rows)[:, None], x), xp.where(is_inside, times, 0)]
    return xp.where(by_row(is_inside, taken), taken, xp.zeros_like(taken))


def _check_newest(newest: Newest) -> dict[str, list[int]]:
    given = newest if isinstance(newest, Mapping) else {"action": newest}
    return {key: check_dimensions("newest", each) for key, each in given.items() if np.size(each)}
