"""Augmentation of pictures: `RandomCrop` and `ColorJitter`. They draw only while `context.augments`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gymbal.arrays.backend import Constant, Tensor, cast, dtype_of, is_numpy, namespace, to_device_of
from gymbal.arrays.coefficients import FLOAT32
from gymbal.core.errors import UsageError
from gymbal.transforms.base import Keys, Transform, bound_spaces
from gymbal.transforms.builtin.images import (
    LUMA,
    check_size,
    height_axis,
    resized_shape,
    spare_pixels,
    window,
)
from gymbal.transforms.builtin.shapes import leading
from gymbal.transforms.context import Context
from gymbal.transforms.numbers import check_real
from gymbal.transforms.samples import Sample
from gymbal.transforms.spaces import NO_BOUND, Space, bounds, box

# A colour is its grey and the rest. Saturation scales the rest, and hue turns it about the axis of greys.
_GREY = np.outer(np.ones(3), LUMA)
_COLOUR = np.eye(3) - _GREY
_QUARTER_TURN = _COLOUR @ np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
_PARTS = Constant(np.array([_GREY, _COLOUR, _QUARTER_TURN], FLOAT32))


class _Augmentation(Transform):
    """A random change of pictures, with one draw for all keys and frames of a sample."""

    needs_space = True
    _draws: int

    def _augment(self, frames: Tensor, draws: Tensor, key: str) -> Tensor:
        """The new pictures. `frames` is `[samples, ...]`, and `draws` is `[samples, _draws]`."""
        raise NotImplementedError

    def apply(self, sample: Sample, context: Context) -> None:
        drawn: dict[tuple[int, ...], Tensor] = {}
        for key in self.keys_in(sample):
            x, shape = sample[key], bound_spaces(self)[key].shape
            if not context.augments or not math.prod(x.shape):
                sample[key] = self.forward(x, key)
                continue
            rows = leading(x, len(shape))
            if rows not in drawn:
                corner = x[(..., *[0] * (len(shape) - 1), slice(1))]
                drawn[rows] = _draw(namespace(x).broadcast_to(corner, (*rows, self._draws)), context)
            y = self._augment(x.reshape((-1, *shape)), drawn[rows].reshape((-1, self._draws)), key)
            sample[key] = y.reshape((*rows, *y.shape[1:]))


def _draw(like: Tensor, context: Context) -> Tensor:
    """Uniform numbers. Frames that a later stage keeps cannot change, so an episode has one draw."""
    draws = context.uniform(like)
    if context.feeds_history:
        draws = context.recall("draws", draws)
        context.remember("draws", draws)
    return draws


class RandomCrop(_Augmentation):
    """Cuts a rectangle out of each picture: at a random place in training, and otherwise in the middle.

    Training is a `Dataset` or `replay` with `training=True`, `update`, or `Transformed` with `learn=True`.
    All keys and stacked frames of a sample share one draw. It needs spaces, and has no inverse.

    Args:
        keys: The pictures, with channels first or last.
        size: The rectangle's (height, width), or one number for both.
    """

    _draws = 2

    def __init__(self, keys: Keys, size: int | Sequence[int]) -> None:
        super().__init__(keys)
        self._size = check_size(size)

    def space(self, space: Space, key: str) -> Space:
        axis, spare = self._room(key)
        if min(spare) < 0:
            raise UsageError(f"{self!r} reaches outside {key}, which has shape {space.shape}")
        low, high = bounds(space)
        low, high = low.min((axis, axis + 1), keepdims=True), high.max((axis, axis + 1), keepdims=True)
        return box(low, high, resized_shape(space, axis, self._size), space.dtype)

    def forward(self, x: Tensor, key: str) -> Tensor:
        axis, (rows, columns) = self._room(key)
        return x[window(axis, rows // 2, columns // 2, self._size)]

    def _room(self, key: str) -> tuple[int, list[int]]:
        """The axis of the height, and how many rows and columns are cut off."""
        space = bound_spaces(self)[key]
        axis = height_axis(space, key)
        return axis, spare_pixels(space, axis, self._size)

    def _augment(self, frames: Tensor, draws: Tensor, key: str) -> Tensor:
        axis, spare = self._room(key)
        top, left = (cast(draws[:, n] * (spare[n] + 1), np.dtype(np.int32)) for n in range(2))
        if is_numpy(frames):  # to copy each window is several times as fast as to gather its pixels
            corners = zip(frames, top.tolist(), left.tolist(), strict=True)
            return np.stack([x[window(axis, row, column, self._size)] for x, row, column in corners])
        stacks = frames.reshape((len(frames), -1, *frames.shape[axis:]))
        grid = np.ix_(*map(range, (*stacks.shape[:2], *self._size)))
        samples, layers, rows, columns = (to_device_of(index, frames) for index in grid)
        cut = stacks[samples, layers, rows + top[:, None, None, None], columns + left[:, None, None, None]]
        return cut.reshape((*frames.shape[:axis], *cut.shape[2:]))


class ColorJitter(_Augmentation):
    """Changes the colours of pictures at random in training, and otherwise not at all. The dtype stays.

    Training is as for `RandomCrop`. An amount that is left out is 0, but if all four are, they are 0.2, 0.2,
    0.2 and 0.05. It needs spaces, and its inverse does nothing.

    Args:
        keys: RGB pictures from 0 to their space's bound. Grey ones take only `brightness` and `contrast`.
        brightness: How far the factor of brightness may be from 1.
        contrast: The same for contrast.
        saturation: The same for saturation.
        hue: How far colours may turn either way, as a share of the colour wheel, up to 0.5.
    """

    inverse_kind = "lossy"
    _draws = 4

    def __init__(
        self,
        keys: Keys,
        brightness: float | None = None,
        contrast: float | None = None,
        saturation: float | None = None,
        hue: float | None = None,
    ) -> None:
        super().__init__(keys)
        given = {"brightness": brightness, "contrast": contrast, "saturation": saturation, "hue": hue}
        self._reach = [
            check_real(name, 0 if value is None else value, 0, 0.5 if name == "hue" else 1)
            for name, value in given.items()
        ]
        if all(value is None for value in given.values()):
            self._reach = [0.2, 0.2, 0.2, 0.05]
        self._tops: dict[str, float] = {}

    def space(self, space: Space, key: str) -> Space:
        low, high = bounds(space)
        if low.min() < 0 or high.max() > NO_BOUND:
            raise UsageError(
                f"ColorJitter takes pictures from 0 to a bound, but {key} is {space}: put it before Normalize"
            )
        if not self._is_rgb(key) and (any(self._reach[2:]) or space.shape[-1] in (2, 4)):
            raise UsageError(
                f"ColorJitter takes RGB, or grey for brightness and contrast alone, but {key} has shape "
                f"{space.shape}"
            )
        self._tops = self._tops | {key: float(high.max())}
        return box(0, high.max(), space.shape, space.dtype)

    def forward(self, x: Tensor, key: str) -> Tensor:
        return x

    def backward(self, y: Tensor, key: str) -> Tensor:
        return y

    def _is_rgb(self, key: str) -> bool:
        space = bound_spaces(self)[key]
        return len(space.shape) > 2 and space.shape[-1 if height_axis(space, key) == -3 else -3] == 3

    def _augment(self, frames: Tensor, draws: Tensor, key: str) -> Tensor:
        """The four changes are one linear map of each pixel, so the picture is rounded and clipped once."""
        xp, dtype, axis = namespace(frames), dtype_of(frames), height_axis(bound_spaces(self)[key], key)
        shifts = [(2 * draws[:, n, None, None, None] - 1) * reach for n, reach in enumerate(self._reach)]
        brightness, contrast, saturation = (1 + shift for shift in shifts[:3])
        x, pixels = cast(frames, FLOAT32), math.prod(frames.shape[axis:][:2])
        if not self._is_rgb(key):
            greys = x.reshape((len(x), -1, pixels, 1))
            y = greys * (brightness * contrast)
        else:
            grey, colour, turned = _PARTS.to_device_of(x)
            hue = xp.cos(math.tau * shifts[3]) * colour + xp.sin(math.tau * shifts[3]) * turned
            matrix = brightness * contrast * (grey + saturation * hue)
            if axis == -3:
                x = x.reshape((len(x), -1, pixels, 3))
                y, greys = _product(x, xp.matrix_transpose(matrix)), _product(x, grey[0][:, None])
            else:
                x = x.reshape((len(x), -1, 3, pixels))
                y, greys = _product(matrix, x), _product(grey[:1], x)
        rounding = 0 if dtype.kind == "f" else 0.5
        y += brightness * (1 - contrast) * xp.mean(greys, axis=(-2, -1), keepdims=True) + rounding
        return cast(y.clip(0, self._tops[key]), dtype).reshape(frames.shape)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` over three channels. A device's own may keep only three digits, as under TF32 or autocast."""
    if is_numpy(a) and is_numpy(b):
        return a @ b
    red, green, blue = (a[..., :, n : n + 1] * b[..., n : n + 1, :] for n in range(3))
    return red + green + blue
