"""`Discretize`: numbers as the indices of equal bins."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Array, Constant, Tensor, cast, dtype_of, namespace
from gymbal.arrays.coefficients import FLOAT32, FLOAT64
from gymbal.arrays.portable import bound
from gymbal.core.arguments import check_int
from gymbal.core.errors import UsageError, unknown
from gymbal.transforms.base import Keys
from gymbal.transforms.builtin.scaling import require_fit
from gymbal.transforms.builtin.vectors import VectorTransform
from gymbal.transforms.numbers import DtypeRestorer, check_finite, float_for, refuse_nan
from gymbal.transforms.spaces import NO_BOUND, Space, bounds, require_small

_INT64 = np.dtype(np.int64)
_FIRST_INDEX = {"uniform": 0, "openvla": 1}
_MOST_BINS = 2**16
_AS_WHOLE = DtypeRestorer(np.dtype(np.int32))


class _Bins:
    """The lower edge and the centre of each bin, as flat tables with one run for each dimension."""

    def __init__(self, low: Array, high: Array, count: int, intervals: int) -> None:
        if not np.all(low <= high):
            raise UsageError(f"Discretize needs low <= high, not {low} and {high}")
        low, high = np.broadcast_arrays(low, high)
        require_small((*low.shape, count))
        edges = np.linspace(low, high, intervals + 1, axis=-1)
        centres = ((edges[..., :-1] + edges[..., 1:]) / 2)[..., np.arange(count).clip(0, intervals - 1)]
        double = edges[..., :count].ravel()
        single = double.astype(FLOAT32)
        # Rounded up, a float32 edge parts float32 numbers just as the exact one does.
        single = np.where(single < double, np.nextafter(single, np.float32(np.inf)), single)
        density = intervals / np.where(high > low, high - low, np.inf)
        self.shape, self._last = low.shape, count - 1
        self._runs = Constant(np.arange(low.size).reshape(low.shape) * count)
        self._edges: dict[np.dtype[Any], Constant] = {FLOAT32: Constant(single), FLOAT64: Constant(double)}
        self._centres = {dtype: Constant(centres.ravel().astype(dtype)) for dtype in self._edges}
        self._scales = {
            dtype: [Constant(np.array(x, dtype)) for x in (low, density)] for dtype in self._edges
        }

    def find(self, x: Tensor) -> Tensor:
        """The index of each float's bin. Rounding can put the first guess one bin off."""
        edges, (low, density) = self._edges[dtype_of(x)], self._scales[dtype_of(x)]
        with np.errstate(over="ignore", invalid="ignore"):
            place = bound((x - low.to_device_of(x)) * density.to_device_of(x), 0, self._last - 1)
            guess = bound(cast(place, _INT64), 0, self._last - 1)
        is_below, is_above = x < self._look_up(edges, guess), x >= self._look_up(edges, guess + 1)
        return bound(guess - cast(is_below, _INT64) + cast(is_above, _INT64), 0, None)

    def centre(self, index: Tensor, dtype: np.dtype[Any]) -> Tensor:
        return self._look_up(self._centres[dtype], bound(index, 0, self._last))

    def _look_up(self, table: Constant, index: Tensor) -> Tensor:
        places = (index + self._runs.to_device_of(index)).reshape((-1,))
        return namespace(index).take(table.to_device_of(index), places, axis=0).reshape(index.shape)


class Discretize(VectorTransform):
    """Replaces each number by the int64 index of its bin. The inverse gives the bin's centre.

    Values outside the range go to the first or last bin. It needs spaces, unless both bounds are given.

    Args:
        keys: The arrays to discretize. Their space becomes a MultiDiscrete, or a Discrete for one number.
        bins: The number of indices.
        low: The start of the range, or one for each dimension. By default it is the space's bound, or -1
            for OpenVLA.
        high: Its end: by default the space's bound, or 1 for OpenVLA.
        convention: "uniform" has `bins` equal bins, counted from 0. "openvla" has `bins` edges, and counts
            from 1, so only `high` gets the last index. Its token is the vocabulary's size minus the index.

    >>> Discretize("action", 4, low=0, high=1)({"action": [0, 0.3, 0.5, 1]})["action"].tolist()
    [0, 1, 2, 3]
    """

    inverse_kind = "lossy"

    def __init__(
        self,
        keys: Keys,
        bins: int = 256,
        *,
        low: ArrayLike | None = None,
        high: ArrayLike | None = None,
        convention: str = "uniform",
    ) -> None:
        super().__init__(keys)
        if convention not in _FIRST_INDEX:
            raise unknown("convention", str(convention), _FIRST_INDEX)
        if check_int("bins", bins, 2) > _MOST_BINS:
            raise UsageError(f"{bins:,} bins are past the limit of {_MOST_BINS:,}")
        self._count, self._first = int(bins), _FIRST_INDEX[convention]
        if convention == "openvla":
            low, high = -1 if low is None else low, 1 if high is None else high
        self._low, self._high = (x if x is None else check_finite("low and high", x, 1) for x in (low, high))
        self._unbound: _Bins | None = None
        if self._low is not None and self._high is not None:
            self._unbound = self._bins_between(self._low, self._high)
        self.needs_space = self._unbound is None
        self._bins: dict[str, _Bins] = {}

    def space(self, space: Space, key: str) -> Space:
        sides = []
        for given, limit in zip((self._low, self._high), bounds(space), strict=True):
            if given is None and not (np.abs(limit, dtype=float) <= NO_BOUND).all():
                raise UsageError(f"Discretize needs a range, but {key} has no bounds: give `low` and `high`")
            sides.append(limit.astype(float) if given is None else given)
            require_fit("the bounds of Discretize", sides[-1].shape, key, space.shape)
        self._bins = self._bins | {key: self._bins_between(*sides)}
        if not space.shape:
            return Discrete(self._count, start=self._first)
        return MultiDiscrete(np.full(space.shape, self._count), start=np.full(space.shape, self._first))

    def forward(self, x: Tensor, key: str) -> Tensor:
        x = cast(x, float_for(dtype_of(x)))
        refuse_nan(x, key)
        return cast(self._bins_of(x, key).find(x) + self._first, _INT64)

    def backward(self, y: Tensor, key: str) -> Tensor:
        space = (self.spaces or {}).get(key)
        restore = DtypeRestorer(FLOAT32 if space is None else space.dtype, space)
        index = cast(_AS_WHOLE(y, key) if dtype_of(y).kind == "f" else y, _INT64)
        return restore(self._bins_of(y, key).centre(index - self._first, restore.float_dtype), key)

    def _bins_between(self, low: Array, high: Array) -> _Bins:
        return _Bins(low, high, self._count, self._count - self._first)

    def _bins_of(self, x: Tensor, key: str) -> _Bins:
        bins = self._bins.get(key, self._unbound)
        assert bins is not None
        require_fit("the bounds of Discretize", bins.shape, key, x.shape)
        return bins
