"""Fixed maps of each number: `Scale`, `Rescale`, `Clip` and `Cast`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gymbal.arrays.backend import Constant, Tensor, cast, dtype_of
from gymbal.arrays.coefficients import FLOAT32, FLOAT64, Affine
from gymbal.arrays.portable import PORTABLE, bound
from gymbal.core.errors import UsageError
from gymbal.transforms.base import Keys, Transform
from gymbal.transforms.context import NEVER, Context
from gymbal.transforms.numbers import DtypeRestorer, check_numbers, check_real, float_for, survives_float32
from gymbal.transforms.spaces import Spaces, bounds, box


def affine_space(space: Any, affine: Affine, dtype: np.dtype[Any]) -> Any:
    """Rounding keeps order, so the bounds of the results are the results for the bounds."""
    with np.errstate(over="ignore"):
        one, other = (PORTABLE.affine(side, affine, dtype) for side in bounds(space))
    return box(np.minimum(one, other), np.maximum(one, other), space.shape, dtype)


def require_fit(what: str, shape: tuple[int, ...], key: str, target: tuple[int, ...]) -> None:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    if len(shape) > len(target) or any(ours not in (1, theirs) for ours, theirs in pairs):
        raise UsageError(f"{key} has shape {tuple(target)}, but {what} have shape {shape}")


class Retyping(Transform):
    """Its inverse restores the dtype of the space, or else the one that it first saw."""

    def __init__(self, keys: Keys) -> None:
        super().__init__(keys)
        self._raws: dict[str, DtypeRestorer] = {}

    def _note(self, x: Tensor, key: str) -> None:
        if key not in self._raws:
            self._raws[key] = DtypeRestorer(dtype_of(x))

    def _image(self, spaces: Spaces) -> Spaces:
        self._raws = {key: DtypeRestorer(space.dtype, space) for key, space in self._bound.items()}
        return super()._image(spaces)

    def _state(self) -> Any:
        return {key: raw.dtype for key, raw in self._raws.items()} if self.spaces is None else {}

    def _restore(self, state: Any) -> None:
        self._raws |= {key: DtypeRestorer(dtype) for key, dtype in state.items()}


class Scale(Retyping):
    """To float32, and times `factor`. The inverse restores the dtype.

    >>> scale = Scale("pixels", 1 / 255)
    >>> scale.inverse(scale({"pixels": np.array([0, 7, 255], np.uint8)}))
    {'pixels': array([  0,   7, 255], dtype=uint8)}
    """

    inverse_kind = "exact"

    def __init__(self, keys: Keys, factor: float) -> None:
        super().__init__(keys)
        check_real("the size of factor", abs(check_real("factor", factor)), 1e-30, 1e30)
        self._there, self._back = Affine.of(gain=factor), Affine.of(divisor=factor)

    def space(self, space: Any, key: str) -> Any:
        if not survives_float32(space):
            self.inverse_kind = "lossy"
        return affine_space(space, self._there, FLOAT32)

    def _encode(self, x: Tensor, key: str, call: Context) -> Tensor:
        self._note(x, key)
        return call.body(x).affine(x, self._there, FLOAT32)

    def _decode(self, y: Tensor, key: str, call: Context) -> Tensor:
        raw = self._raws.get(key) or DtypeRestorer(FLOAT32)
        return raw(call.body(y).affine(y, self._back, float_for(raw.dtype)), key)


class Cast(Retyping):
    """To `dtype`. A cast to integers rounds and saturates, both ways."""

    inverse_kind = "lossy"

    def __init__(self, keys: Keys, dtype: DTypeLike) -> None:
        super().__init__(keys)
        try:
            self._target = DtypeRestorer(np.dtype(dtype))
        except (TypeError, ValueError) as error:
            raise UsageError(f"dtype must be one of NumPy's for real numbers, not {dtype!r}") from error

    def space(self, space: Any, key: str) -> Any:
        with np.errstate(over="ignore"):
            low, high = (self.forward(side, key) for side in bounds(space))
        return box(low, high, space.shape, self._target.dtype)

    def forward(self, x: Tensor, key: str) -> Tensor:
        self._note(x, key)
        return _convert(x, self._target, key)

    def backward(self, y: Tensor, key: str) -> Tensor:
        return _convert(y, self._raws[key], key) if key in self._raws else y

    def _image(self, spaces: Spaces) -> Spaces:
        self.inverse_kind = "exact" if all(map(self._holds, self._bound.values())) else "lossy"
        return super()._image(spaces)

    def _holds(self, space: Any) -> bool:
        target = self._target.dtype
        if space.dtype.kind == "f":
            return bool(np.can_cast(space.dtype, target))
        low, high = (side.ravel().tolist() for side in bounds(space))
        if target.kind == "f":
            return bool(max(map(abs, low + high)) <= 2 ** (np.finfo(target).nmant + 1))
        least, most = (0, 1) if target.kind == "b" else (np.iinfo(target).min, np.iinfo(target).max)
        return bool(least <= min(low) and max(high) <= most)


def _convert(x: Tensor, raw: DtypeRestorer, key: str) -> Tensor:
    return cast(x, raw.dtype) if np.can_cast(dtype_of(x), raw.dtype) else raw(x, key)


class Rescale(Transform):
    """Maps the space's bounds to [-1, 1]. Equal bounds map to 0, and every value comes back to them."""

    inverse_kind = "exact"
    needs_space = True

    def _image(self, spaces: Spaces) -> Spaces:
        self._maps = {
            key: (*_between(space, key), DtypeRestorer(space.dtype, space))
            for key, space in self._bound.items()
        }
        self.inverse_kind = "exact" if all(map(survives_float32, self._bound.values())) else "lossy"
        return super()._image(spaces)

    def space(self, space: Any, key: str) -> Any:
        return box(-1, 1, space.shape, float_for(space.dtype))

    def _encode(self, x: Tensor, key: str, call: Context) -> Tensor:
        there, _, raw = self._maps[key]
        return call.body(x).affine(x, there, float_for(raw.dtype))

    def _decode(self, y: Tensor, key: str, call: Context) -> Tensor:
        _, back, raw = self._maps[key]
        return raw(call.body(y).affine(y, back, float_for(raw.dtype)), key)


def _between(space: Any, key: str) -> tuple[Affine, Affine]:
    work = float_for(space.dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        low, high = (side.astype(work) for side in bounds(space))
        half = (high - low) / work.type(2)
    if not np.isfinite(half).all():
        raise UsageError(f"Rescale needs finite bounds, but {key} is {space}: put a Clip before it")
    there = Affine.of(centre=low, divisor=np.where(half > 0, half, 1), offset=np.where(half > 0, -1, 0))
    while (is_past := half + half + low > high).any():  # or 1 would come back just outside the space
        half = np.where(is_past, np.nextafter(half, np.zeros_like(half)), half)
    return there, Affine.of(centre=-1, gain=half, offset=low)


class Clip(Transform):
    """Bounds a value, in the same way in both directions. The bounds are by default the space's."""

    inverse_kind = "lossy"

    def __init__(self, keys: Keys, low: ArrayLike | None = None, high: ArrayLike | None = None) -> None:
        super().__init__(keys)
        self._low = None if low is None else check_numbers("low", low)
        self._high = None if high is None else check_numbers("high", high)
        self.needs_space = low is None and high is None
        self._open = _limits(-np.inf if low is None else self._low, np.inf if high is None else self._high)
        self._is_fractional = bool((self._open.tables[FLOAT64] != self._open.tables[FLOAT64].round()).any())
        self._limits: dict[str, Affine] = {}
        self._whole: dict[Any, list[Constant]] = {}
        """The limits in each integer dtype."""

    def space(self, space: Any, key: str) -> Any:
        require_fit("the bounds of Clip", self._open.shape, key, space.shape)
        least, most = bounds(space)
        # A side that is left to the space gives way to the one that was given.
        low = np.minimum(least, self._open.tables[FLOAT64][5]) if self._low is None else self._low
        high = np.maximum(most, low) if self._high is None else self._high
        self._limits = {**self._limits, key: _limits(low, high)}
        if not hasattr(space, "low") and self.needs_space:
            return space
        least, most = (self._encode(side, key, Context(NEVER)) for side in (least, most))
        return box(least, most, space.shape, space.dtype)

    def _encode(self, x: Tensor, key: str, call: Context) -> Tensor:
        limits, dtype = self._limits.get(key), dtype_of(x)
        if limits is None:
            limits = self._open
            require_fit("the bounds of Clip", limits.shape, key, x.shape)
        if dtype.kind != "f" and (
            self._is_fractional if self.spaces is None else self.spaces[key].dtype.kind == "f"
        ):
            x = cast(x, dtype := FLOAT32 if self.spaces is None else self.spaces[key].dtype)
        if dtype.kind == "f":
            return call.body(x).affine(x, limits, dtype)
        if (limits, dtype) not in self._whole:
            *_, low, high = limits.tables[FLOAT64]
            self._whole[limits, dtype] = [
                Constant(DtypeRestorer(dtype)(side, key)) for side in (np.ceil(low), np.floor(high))
            ]
        return bound(x, *(side.to_device_of(x) for side in self._whole[limits, dtype]))

    def _decode(self, y: Tensor, key: str, call: Context) -> Tensor:
        return self._encode(y, key, call)

    def _prepare(self, key: str, call: Context, is_forward: bool) -> Callable[[Tensor], Tensor]:
        like = call.example(self._bound[key])
        if like.dtype.kind != "f":
            return super()._prepare(key, call, is_forward)
        return call.body(like).prepare_affine(like, self._limits[key], like.dtype)


def _limits(low: Any, high: Any) -> Affine:
    try:
        are_ordered = np.all(low <= high)
    except ValueError:
        are_ordered = np.False_
    if not are_ordered:
        raise UsageError(f"Clip needs low <= high, not {low} and {high}")
    return Affine.of(low=low, high=high)
