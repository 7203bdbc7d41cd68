"""Transforms of pictures: `Resize`, `Crop`, `Grayscale`, `ChannelsFirst` and `FloatImage`.

A picture is its space's last axes: H x W x C if the last has at most 4 entries, and else H x W.
So channels may come first, and frames may be stacked before them.
"""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from array_api_compat import is_torch_array

from gymbal.arrays.backend import Constant, Tensor, cast, dtype_of, namespace
from gymbal.arrays.coefficients import FLOAT32, Affine, Taps
from gymbal.arrays.portable import PORTABLE, bound
from gymbal.core.arguments import check_int
from gymbal.core.errors import UsageError, unknown
from gymbal.transforms.base import Keys, Transform
from gymbal.transforms.builtin.resize_weights import METHODS, resizing
from gymbal.transforms.context import Context
from gymbal.transforms.numbers import DtypeRestorer, check_real
from gymbal.transforms.samples import Sample
from gymbal.transforms.spaces import Space, Spaces, bounds, box

_MOST_CHANNELS = 4
_LONGEST_SIDE = 16_384
LUMA = 0.299, 0.587, 0.114  # ITU-R BT.601
_TO_GREY = Taps([[0], [1], [2]], [[weight] for weight in LUMA])
_TO_UNIT, _TO_BYTES = Affine.of(divisor=255), DtypeRestorer(np.dtype(np.uint8))


def height_axis(space: Space, key: str) -> int:
    """The axis of a picture's height, counted from the end."""
    if len(space.shape) < 2:
        raise UsageError(f"{key} is no picture: it has shape {space.shape}")
    return -3 if len(space.shape) > 2 and space.shape[-1] <= _MOST_CHANNELS else -2


def window(axis: int, top: int, left: int, size: Sequence[int]) -> tuple[Any, ...]:
    """The index of a rectangle in a picture whose height is at `axis`."""
    return (..., slice(top, top + size[0]), slice(left, left + size[1]), *[slice(None)] * (-axis - 2))


def spare_pixels(space: Space, axis: int, size: Sequence[int]) -> list[int]:
    """The numbers of rows and columns that a crop to `size` cuts off."""
    return [side - cut for side, cut in zip(space.shape[axis:], size, strict=False)]


def resized_shape(space: Space, axis: int, size: Sequence[int]) -> tuple[int, ...]:
    """The shape of a space whose pictures have become `size`."""
    return (*space.shape[:axis], *size, *space.shape[axis:][2:])


def check_size(size: Any) -> tuple[int, int]:
    """A picture's size as (height, width)."""
    sides = (size, size) if isinstance(size, Integral) else size
    if not isinstance(sides, Sequence) or len(sides) != 2:
        raise UsageError(f"size must be (height, width) or one number for both, not {size!r}")
    height, width = (check_int("a side", side, 1) for side in sides)
    if max(height, width) > _LONGEST_SIDE:
        raise UsageError(f"the size {size} is past the limit of {_LONGEST_SIDE:,} a side")
    return height, width


class _Range:
    """The values that a mix of a picture's pixels may take. Rounding could otherwise pass them."""

    def __init__(self, space: Space) -> None:
        low, high = bounds(space)
        self.low, self.high, self._raw = low.min(), high.max(), DtypeRestorer(space.dtype)

    def __call__(self, mixed: Tensor, key: str, given: Tensor) -> Tensor:
        if not self._raw.is_float and dtype_of(given).kind == "f":  # a dataset's pictures often are
            return cast(mixed, dtype_of(given))
        return self._raw(bound(mixed, float(self.low), float(self.high)), key)


class _Resizing:
    """The weights and margins that resize one key."""

    def __init__(
        self, space: Space, axis: int, size: tuple[int, int], is_letterbox: bool, method: str
    ) -> None:
        height, width = old = space.shape[axis:][:2]
        new = size
        if is_letterbox and height * size[1] > width * size[0]:
            new = size[0], max(1, width * size[0] // height)
        elif is_letterbox:
            new = max(1, height * size[1] // width), size[1]
        self.axis, self.range = axis, _Range(space)
        self.forward = [resizing(*sides, method) for sides in zip(old, new, strict=True)]
        self.backward = [resizing(*sides, method) for sides in zip(new, old, strict=True)]
        self.margins = [
            ((whole - part) // 2, (whole - part + 1) // 2) for whole, part in zip(size, new, strict=True)
        ]
        self.window = window(axis, self.margins[0][0], self.margins[1][0], new)

    def apply(self, x: Tensor, taps: list[Taps], key: str, context: Context) -> Tensor:
        y = x
        for axis, each in enumerate(taps, self.axis):
            y = context.primitives(y).resample(y, axis, each)
        return self.range(y, key, x)


class Resize(Transform):
    """Resizes pictures, and keeps their dtype. It needs spaces. The inverse resizes back.

    A picture is the last axes of its space: H x W x C if the last has at most 4 entries, and otherwise H x W.
    So channels may come first, and frames may be stacked.

    Args:
        keys: The pictures.
        size: The new (height, width), or one number for both.
        mode: "stretch", or "letterbox", which keeps the proportions and centres the picture.
        method: "bilinear", which is antialiased as in Pillow; "area"; or "nearest".
        pad: The value of a letterbox's borders.
    """

    inverse_kind = "lossy"
    needs_space = True

    def __init__(
        self,
        keys: Keys,
        size: int | Sequence[int],
        mode: str = "stretch",
        *,
        method: str = "bilinear",
        pad: float = 0,
    ) -> None:
        super().__init__(keys)
        for kind, name, known in (("mode", mode, ("stretch", "letterbox")), ("method", method, METHODS)):
            if name not in known:
                raise unknown(kind, str(name), known)
        self._size, self._is_letterbox, self._method = check_size(size), mode == "letterbox", method
        self._pad = check_real("pad", pad)

    def map_spaces(self, spaces: Spaces) -> Spaces:
        self._plans: dict[str, tuple[_Resizing, Constant]] = {}
        return super().map_spaces(spaces)

    def space(self, space: Space, key: str) -> Space:
        axis = height_axis(space, key)
        pad = DtypeRestorer(space.dtype)(np.array(self._pad), key)
        if space.dtype.kind != "f" and pad != self._pad:
            raise UsageError(f"pad is {self._pad}, which the {space.dtype} of {key} cannot hold")
        plan = _Resizing(space, axis, self._size, self._is_letterbox, self._method)
        self._plans[key] = plan, Constant(pad)
        ends = [plan.range.low, plan.range.high, *([pad] if self._is_letterbox else [])]
        return box(min(ends), max(ends), resized_shape(space, axis, self._size), space.dtype)

    def apply(self, sample: Sample, context: Context) -> None:
        for key in self.keys_in(sample):
            plan, fill = self._plans[key]
            y = plan.apply(sample[key], plan.forward, key, context)
            xp, pad = namespace(y), cast(fill.to_device_of(y), dtype_of(y))
            for axis, margins in enumerate(plan.margins, y.ndim + plan.axis):
                if any(margins):
                    shapes = [(*y.shape[:axis], margin, *y.shape[axis + 1 :]) for margin in margins]
                    before, after = (xp.broadcast_to(pad, shape) for shape in shapes)
                    y = xp.concat([before, y, after], axis=axis)
            sample[key] = y

    def invert(self, sample: Sample, context: Context) -> None:
        for key in self.keys_in(sample):
            plan, _ = self._plans[key]
            sample[key] = plan.apply(sample[key][plan.window], plan.backward, key, context)


class Crop(Transform):
    """Cuts a fixed rectangle out of each picture. It needs spaces, and has no inverse.

    Args:
        keys: The pictures, with channels first or last.
        size: The rectangle's (height, width), or one number for both.
        top: Its first row. By default it is centred vertically.
        left: Its first column. By default it is centred horizontally.
    """

    needs_space = True

    def __init__(
        self, keys: Keys, size: int | Sequence[int], *, top: int | None = None, left: int | None = None
    ) -> None:
        super().__init__(keys)
        self._size = check_size(size)
        self._corner = [None if at is None else check_int("top and left", at, 0) for at in (top, left)]
        self._windows: dict[str, tuple[Any, ...]] = {}

    def space(self, space: Space, key: str) -> Space:
        axis = height_axis(space, key)
        spare = spare_pixels(space, axis, self._size)
        top, left = (room // 2 if at is None else at for at, room in zip(self._corner, spare, strict=True))
        if not (0 <= top <= spare[0] and 0 <= left <= spare[1]):
            raise UsageError(f"{self!r} reaches outside {key}, which has shape {space.shape}")
        self._windows = self._windows | {key: window(axis, top, left, self._size)}
        low, high = (self.forward(side, key) for side in bounds(space))
        return box(low, high, low.shape, space.dtype)

    def forward(self, x: Tensor, key: str) -> Tensor:
        return x[self._windows[key]]


class Grayscale(Transform):
    """Turns pictures grey, as `0.299 R + 0.587 G + 0.114 B` in the same dtype.

    It needs spaces, and has no inverse.

    Args:
        keys: RGB or RGBA pictures, with channels first or last.
        keep_dim: Whether the axis of channels stays, with one entry.
    """

    needs_space = True

    def __init__(self, keys: Keys, *, keep_dim: bool = False) -> None:
        super().__init__(keys)
        self._keep_dim = keep_dim
        self._plans: dict[str, tuple[int, _Range]] = {}

    def space(self, space: Space, key: str) -> Space:
        axis = -1 if height_axis(space, key) == -3 else -3
        if len(space.shape) < 3 or space.shape[axis] not in (3, 4):
            raise UsageError(f"Grayscale takes RGB or RGBA, but {key} has shape {space.shape}")
        values, shape = _Range(space), list(space.shape)
        self._plans = self._plans | {key: (axis, values)}
        shape[axis : axis + 1 or None] = [1] if self._keep_dim else []
        return box(values.low, values.high, tuple(shape), space.dtype)

    def apply(self, sample: Sample, context: Context) -> None:
        for key in self.keys_in(sample):
            (axis, values), x = self._plans[key], sample[key]
            y = values(context.primitives(x).resample(x, axis, _TO_GREY), key, x)
            sample[key] = y if self._keep_dim else namespace(y).squeeze(y, axis=axis)


class ChannelsFirst(Transform):
    """Turns pictures of H x W x C into C x H x W, which torch's convolutions take. It needs spaces."""

    inverse_kind = "exact"
    needs_space = True

    def space(self, space: Space, key: str) -> Space:
        if len(space.shape) < 3:
            raise UsageError(f"ChannelsFirst takes H x W x C, but {key} has shape {space.shape}")
        low, high = (self.forward(side, key) for side in bounds(space))
        return box(low, high, low.shape, space.dtype)

    def forward(self, x: Tensor, key: str) -> Tensor:
        return _packed(namespace(x).moveaxis(x, -1, -3))

    def backward(self, y: Tensor, key: str) -> Tensor:
        return _packed(namespace(y).moveaxis(y, -3, -1))


class FloatImage(Transform):
    """Turns H x W x C pictures of uint8 into C x H x W of float32 from 0 to 1.

    It divides by 255, and so gives the same bits as LeRobot. The inverse is exact.
    """

    inverse_kind = "exact"

    def space(self, space: Space, key: str) -> Space:
        low, high = (self.forward(side, key) for side in bounds(space))
        return box(low, high, low.shape, FLOAT32)

    def forward(self, x: Tensor, key: str) -> Tensor:
        if dtype_of(x) != np.uint8 or x.ndim < 3 or x.shape[-1] > _MOST_CHANNELS:
            raise UsageError(
                f"FloatImage takes H x W x C of uint8, but {key} is {x.dtype} of shape {tuple(x.shape)}"
            )
        return PORTABLE.affine(_packed(namespace(x).moveaxis(x, -1, -3)), _TO_UNIT, FLOAT32)

    def backward(self, y: Tensor, key: str) -> Tensor:
        return _TO_BYTES(_packed(namespace(y).moveaxis(y, -3, -1)) * 255, key)


def _packed(x: Tensor) -> Tensor:
    """The array in C's order, which torch's `view` needs."""
    if isinstance(x, np.ndarray):
        return np.ascontiguousarray(x)
    return x.contiguous() if is_torch_array(x) else x
