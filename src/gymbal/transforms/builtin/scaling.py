"""Fixed maps of each number: `Scale`, `Rescale`, `Clip` and `Cast`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gymbal.arrays.backend import Constant, Tensor, cast, dtype_of
from gymbal.arrays.coefficients import FLOAT32, FLOAT64, Affine
from gymbal.arrays.portable import PORTABLE, ArrayFunction, bound
from gymbal.core.errors import UsageError
from gymbal.transforms.base import Keys, Transform, bound_spaces
from gymbal.transforms.context import NEVER, Context
from gymbal.transforms.numbers import (
    DtypeRestorer,
    check_numbers,
    check_real,
    float_for,
    range_of,
    survives_float32,
)
from gymbal.transforms.spaces import Space, Spaces, bounds, box


def affine_space(space: Space, affine: Affine, dtype: np.dtype[Any]) -> Any:
    """The space after a map. Rounding keeps order, so its bounds are the results for the bounds."""
    with np.errstate(over="ignore"):
        one, other = (PORTABLE.affine(side, affine, dtype) for side in bounds(space))
    return box(np.minimum(one, other), np.maximum(one, other), space.shape, dtype)


def require_fit(what: str, shape: tuple[int, ...], key: str, target: tuple[int, ...]) -> None:
    """Raise unless `shape` broadcasts to `target`."""
    pairs = zip(shape[::-1], target[::-1], strict=False)
    if len(shape) > len(target) or any(ours not in (1, theirs) for ours, theirs in pairs):
        raise UsageError(f"{key} has shape {tuple(target)}, but {what} have shape {shape}")


def prepare_way_back(
    like: Tensor, key: str, context: Context, affine: Affine, restore: DtypeRestorer
) -> ArrayFunction:
    """The function that maps by `affine`, and then restores the raw dtype."""
    function = context.primitives(like).prepare_affine(like, affine, restore.float_dtype)
    return function if restore.dtype == restore.float_dtype else lambda y: restore(function(y), key)


class Retyping(Transform):
    """A transform whose inverse restores the dtype of the space, or else the one that it first saw."""

    def __init__(self, keys: Keys) -> None:
        super().__init__(keys)
        self._restorers: dict[str, DtypeRestorer] = {}

    def _note(self, x: Tensor, key: str) -> None:
        if key not in self._restorers:
            self._restorers[key] = DtypeRestorer(dtype_of(x))

    def map_spaces(self, spaces: Spaces) -> Spaces:
        self._restorers = {
            key: DtypeRestorer(space.dtype, space) for key, space in bound_spaces(self).items()
        }
        return super().map_spaces(spaces)

    def get_state(self) -> dict[str, np.dtype[Any]]:
        return {key: restore.dtype for key, restore in self._restorers.items()} if self.spaces is None else {}

    def set_state(self, state: dict[str, np.dtype[Any]]) -> None:
        self._restorers |= {key: DtypeRestorer(dtype) for key, dtype in state.items()}


class Scale(Retyping):
    """Casts arrays to float32, and multiplies them by a factor.

    The inverse divides, and restores the dtype of the space, or else the first dtype that it saw.

    Args:
        keys: The arrays to scale, which may include "reward".
        factor: One number other than 0, or one for each dimension.

    >>> scale = Scale("pixels", 1 / 255)
    >>> scale.inverse(scale({"pixels": np.array([0, 7, 255], np.uint8)}))
    {'pixels': array([  0,   7, 255], dtype=uint8)}
    """

    inverse_kind = "exact"

    def __init__(self, keys: Keys, factor: ArrayLike) -> None:
        super().__init__(keys)
        factors = check_numbers("factor", factor)
        if not factors.ndim:
            self.linear_gain = float(np.float32(check_real("factor", factor, -1e30, 1e30)))
        for size in np.abs(factors).min(), np.abs(factors).max():
            check_real("the size of factor", float(size), 1e-30, 1e30)
        self._forward, self._backward = Affine.of(gain=factors), Affine.of(divisor=factors)

    def space(self, space: Space, key: str) -> Space:
        require_fit("the factors of Scale", self._forward.shape, key, space.shape)
        if not survives_float32(space):
            self.inverse_kind = "lossy"
        return affine_space(space, self._forward, FLOAT32)

    def prepare(self, like: Tensor, key: str, context: Context) -> ArrayFunction:
        require_fit("the factors of Scale", self._forward.shape, key, like.shape)
        self._note(like, key)
        return context.primitives(like).prepare_affine(like, self._forward, FLOAT32)

    def prepare_inverse(self, like: Tensor, key: str, context: Context) -> ArrayFunction:
        require_fit("the factors of Scale", self._forward.shape, key, like.shape)
        if key not in self._restorers:  # it has yet to see the dtype, which may be known at a later call
            as_floats = DtypeRestorer(FLOAT32)
            return lambda y: prepare_way_back(
                y, key, context, self._backward, self._restorers.get(key, as_floats)
            )(y)
        return prepare_way_back(like, key, context, self._backward, self._restorers[key])


class Cast(Retyping):
    """Casts arrays to another dtype. A cast to integers rounds and saturates, in both directions.

    The inverse restores the dtype of the space, or else the first dtype that it saw.

    Args:
        keys: The arrays to cast.
        dtype: A NumPy dtype of real numbers, also for tensors and JAX arrays.
    """

    inverse_kind = "lossy"

    def __init__(self, keys: Keys, dtype: DTypeLike) -> None:
        super().__init__(keys)
        try:
            self._target = DtypeRestorer(np.dtype(dtype))
        except (TypeError, ValueError) as error:
            raise UsageError(f"dtype must be one of NumPy's for real numbers, not {dtype!r}") from error

    def space(self, space: Space, key: str) -> Space:
        with np.errstate(over="ignore"):
            low, high = (self.forward(side, key) for side in bounds(space))
        return box(low, high, space.shape, self._target.dtype)

    def forward(self, x: Tensor, key: str) -> Tensor:
        self._note(x, key)
        return _convert(x, self._target, key)

    def backward(self, y: Tensor, key: str) -> Tensor:
        return _convert(y, self._restorers[key], key) if key in self._restorers else y

    def map_spaces(self, spaces: Spaces) -> Spaces:
        self.inverse_kind = "exact" if all(map(self._holds, bound_spaces(self).values())) else "lossy"
        return super().map_spaces(spaces)

    def _holds(self, space: Space) -> bool:
        target = self._target.dtype
        if space.dtype.kind == "f":
            return bool(np.can_cast(space.dtype, target))
        low, high = (side.ravel().tolist() for side in bounds(space))
        if target.kind == "f":
            return bool(max(map(abs, low + high)) <= 2 ** (np.finfo(target).nmant + 1))
        least, most = range_of(target)
        return bool(least <= min(low) and max(high) <= most)


def _convert(x: Tensor, restore: DtypeRestorer, key: str) -> Tensor:
    return cast(x, restore.dtype) if np.can_cast(dtype_of(x), restore.dtype) else restore(x, key)


class Rescale(Transform):
    """Maps the bounds of each key's space to [-1, 1]. They must be finite. The inverse maps them back.

    It does not clip. Equal bounds map to 0, and every value comes back to them. It keeps float64, and gives
    float32 for any other input.
    """

    inverse_kind = "exact"
    needs_space = True

    def map_spaces(self, spaces: Spaces) -> Spaces:
        self._maps = {
            key: (*_between(space, key), DtypeRestorer(space.dtype, space))
            for key, space in bound_spaces(self).items()
        }
        self.inverse_kind = "exact" if all(map(survives_float32, bound_spaces(self).values())) else "lossy"
        return super().map_spaces(spaces)

    def space(self, space: Space, key: str) -> Space:
        return box(-1, 1, space.shape, float_for(space.dtype))

    def prepare(self, like: Tensor, key: str, context: Context) -> ArrayFunction:
        forward, _, restore = self._maps[key]
        return context.primitives(like).prepare_affine(like, forward, restore.float_dtype)

    def prepare_inverse(self, like: Tensor, key: str, context: Context) -> ArrayFunction:
        _, backward, restore = self._maps[key]
        return prepare_way_back(like, key, context, backward, restore)


def _between(space: Space, key: str) -> tuple[Affine, Affine]:
    work = float_for(space.dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        low, high = (side.astype(work) for side in bounds(space))
        half = (high - low) / work.type(2)
    if not np.isfinite(half).all():
        raise UsageError(f"Rescale needs finite bounds, but {key} is {space}: put a Clip before it")
    forward = Affine.of(centre=low, divisor=np.where(half > 0, half, 1), offset=np.where(half > 0, -1, 0))
    while (is_past := half + half + low > high).any():  # or 1 would come back just outside the space
        half = np.where(is_past, np.nextafter(half, np.zeros_like(half)), half)
    return forward, Affine.of(centre=-1, gain=half, offset=low)


class Clip(Transform):
    """Clips arrays to bounds, in the same way in both directions.

    It needs spaces, unless a bound is given. Without spaces, a fractional bound makes integers float32.

    Args:
        keys: The arrays to clip, which may include "reward".
        low: The lower bound, or one for each dimension. By default it is the space's.
        high: The upper bound, likewise.
    """

    inverse_kind = "lossy"

    def __init__(self, keys: Keys, low: ArrayLike | None = None, high: ArrayLike | None = None) -> None:
        super().__init__(keys)
        self._low = None if low is None else check_numbers("low", low)
        self._high = None if high is None else check_numbers("high", high)
        self.needs_space = low is None and high is None
        self._open = _limits(-np.inf if low is None else self._low, np.inf if high is None else self._high)
        self._is_fractional = bool((self._open.tables[FLOAT64] != self._open.tables[FLOAT64].round()).any())
        self._limits: dict[str, Affine] = {}
        self._whole_limits: dict[tuple[Affine, np.dtype[Any]], list[Constant]] = {}

    def space(self, space: Space, key: str) -> Space:
        require_fit("the bounds of Clip", self._open.shape, key, space.shape)
        least, most = bounds(space)
        # A side that is left to the space gives way to the one that was given.
        low = np.minimum(least, self._open.tables[FLOAT64][5]) if self._low is None else self._low
        high = np.maximum(most, low) if self._high is None else self._high
        self._limits = {**self._limits, key: _limits(low, high)}
        if not hasattr(space, "low") and self.needs_space:
            return space
        least, most = (self.prepare(side, key, Context(NEVER))(side) for side in (least, most))
        return box(least, most, space.shape, space.dtype)

    def prepare(self, like: Tensor, key: str, context: Context) -> ArrayFunction:
        limits, dtype = self._limits.get(key, self._open), dtype_of(like)
        require_fit("the bounds of Clip", limits.shape, key, like.shape)
        if dtype.kind != "f":
            wanted = FLOAT32 if self._is_fractional else dtype
            wanted = wanted if self.spaces is None else self.spaces[key].dtype
            dtype = wanted if wanted.kind == "f" else dtype
        if dtype.kind == "f":
            return context.primitives(like).prepare_affine(like, limits, dtype)
        if (limits, dtype) not in self._whole_limits:
            *_, least, most = limits.tables[FLOAT64]
            sides = np.ceil(least), np.floor(most)
            self._whole_limits[limits, dtype] = [Constant(DtypeRestorer(dtype)(side, key)) for side in sides]
        low, high = self._whole_limits[limits, dtype]
        return lambda x: bound(x, low.to_device_of(x), high.to_device_of(x))

    prepare_inverse = prepare


def _limits(low: Any, high: Any) -> Affine:
    try:
        are_ordered = np.all(low <= high)
    except ValueError:
        are_ordered = np.False_
    if not are_ordered:
        raise UsageError(f"Clip needs low <= high, not {low} and {high}")
    return Affine.of(low=low, high=high)
