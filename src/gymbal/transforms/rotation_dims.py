"""`RotationDims`: the dimensions of an array that hold one rotation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Array, Tensor, cast, dtype_of, is_numpy, namespace, to_device_of
from gymbal.arrays.coefficients import FLOAT64
from gymbal.arrays.portable import bound
from gymbal.arrays.rotations import from_quaternion, to_quaternion, twin, whole_turns, width_of
from gymbal.core.errors import UsageError
from gymbal.transforms.numbers import check_dimensions, float_for
from gymbal.transforms.spaces import NO_BOUND, Space, bounds

_SLACK = 0.004
"""The most, in radians, by which a bound is taken to be rounded, as 3.14 is."""


@dataclass(frozen=True)
class RotationDims:
    """The dimensions of a key that hold one rotation. `Transform.rotations` gives a list of them.

    `x[..., indices] * gain + offset` is the rotation in `form`, which is one of `Rotation`'s, or "angle" for
    one number in radians. An angle is read as a turn about z.
    """

    key: str
    """The dotted key of the array."""
    form: str
    """How the numbers stand for a rotation, such as "quat_xyzw"."""
    indices: Sequence[int]
    """Their places along the last axis."""
    gain: float | Sequence[float] = 1.0
    """The factor that takes them to the units of `form`, or one for each."""
    offset: float | Sequence[float] = 0.0
    """What is added after that."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "indices", tuple(check_dimensions("indices", self.indices)))
        if len(self.indices) != (width := 1 if self.form == "angle" else width_of(self.form)):
            raise UsageError(f"a rotation as {self.form!r} has {width} dimensions, not {self.indices}")

    def read(self, x: Tensor) -> Tensor:
        """The unit quaternions `[..., 4]`, as x, y, z and w, of the key's array. NumPy's are float64."""
        numbers = self._numbers(x)
        if self.form == "angle":
            return read_rotation(numbers * _constant([0, 0, 1], numbers), "rotvec", self.key)
        return read_rotation(numbers, self.form, self.key)

    def write(self, x: Tensor, quaternion: Tensor, space: Space = None) -> Tensor:
        """A copy of `x` with this rotation, as the numbers that are nearest to those that were there.

        If those would leave the key's `space`, and others for the same rotation would not, it has the others.
        """
        xp, old, at = namespace(x), self._numbers(x), list(self.indices)
        if self.form == "angle":
            new = from_quaternion(quaternion, "rotvec")[..., 2:]
        else:
            new = from_quaternion(quaternion, self.form)
        new = _nearest(xp.broadcast_to(new, old.shape), old, self.form)
        if space is not None:
            low, high = self.bounds_in(space)
            new = turn_into_bounds(new, low, high) if self.form.startswith(("angle", "euler")) else new
            fitted = fit_bounds(new, self.form, low, high)
            new = xp.where(_excess(fitted, low, high) <= _SLACK, fitted, new)
        new = (new - _constant(self.offset, old)) / _constant(self.gain, old)
        width = x.shape[-1]
        order = [width + at.index(index) if index in at else index for index in range(width)]
        new = cast(new if dtype_of(x).kind == "f" else xp.round(new), dtype_of(x))
        return xp.concat([x, new], axis=-1)[..., order]

    def bounds_in(self, space: Space) -> tuple[Array, Array]:
        """The bounds of these dimensions of the key's space, in the units of `form`."""
        ends = [
            side[..., list(self.indices)].astype(float) * self.gain + self.offset for side in bounds(space)
        ]
        return np.minimum(*ends), np.maximum(*ends)

    def _numbers(self, x: Tensor) -> Tensor:
        numbers = cast(x[..., list(self.indices)], FLOAT64 if is_numpy(x) else float_for(dtype_of(x)))
        return numbers * _constant(self.gain, numbers) + _constant(self.offset, numbers)


def _constant(value: ArrayLike, like: Tensor) -> Tensor:
    return to_device_of(np.asarray(value, dtype_of(like)), like)


def _nearest(new: Tensor, old: Tensor, form: str) -> Tensor:
    """Of all the numbers for the rotation `new`, those that are nearest to `old`."""
    xp = namespace(old)
    if form.startswith("quat"):
        others = [new, twin(new, form)]
    elif form == "rotvec":
        angle, before = (xp.linalg.vector_norm(each, axis=-1, keepdims=True) for each in (new, old))
        axis = xp.where(angle > 1e-12, new, old) / xp.where(angle > 1e-12, angle, before.clip(1e-12))
        return axis * (angle + whole_turns(xp.sum(axis * old, axis=-1, keepdims=True) - angle))
    elif form.startswith("euler"):
        others = [each + whole_turns(old - each) for each in (new, twin(new, form))]
    else:
        return new + whole_turns(old - new) if form == "angle" else new
    first, second = (xp.linalg.vector_norm(each - old, axis=-1, keepdims=True) for each in others)
    return xp.where(second < first, others[1], others[0])


def read_rotation(x: Tensor, form: str, key: str) -> Tensor:
    """`to_quaternion`, which for NumPy raises if finite numbers stand for no rotation."""
    q = to_quaternion(x, form)
    if is_numpy(x) and np.isnan(q).any():
        is_void = np.isnan(q).any(axis=-1) & np.isfinite(x).all(axis=-1)
        if is_void.any():
            raise UsageError(f"{key} holds {x[is_void][0].tolist()}, which as {form!r} is no rotation")
    return q


def fit_bounds(x: Tensor, form: str, low: Array, high: Array) -> Tensor:
    """Of the numbers for the rotation `x`, those that are least outside the bounds. A tie goes to `x`."""
    xp, choices = namespace(x), [x, twin(x, form)]
    if form.startswith("euler"):
        middle = _constant((_finite(low) + _finite(high)) / 2, x)
        is_open = to_device_of((low < -NO_BOUND) | (high > NO_BOUND), x)
        choices = [
            xp.where((_distances(each, low, high) > 0) & ~is_open, each - whole_turns(each - middle), each)
            for each in choices
        ]
    first, second = (_excess(each, low, high) for each in choices)
    return xp.where(second + _SLACK < first, choices[1], choices[0])


def turn_into_bounds(angles: Tensor, low: Array, high: Array) -> Tensor:
    """The angles, of which any outside its bounds goes round by whole turns, if that takes it inside.

    Bounds that are more than a turn apart are those of a joint that counts turns, which never goes round.
    """
    low, high = _finite(low), _finite(high)
    turned = angles - whole_turns(angles - _constant((low + high) / 2, angles))
    helps = (_distances(angles, low, high) > 0) & (_distances(turned, low, high) <= _SLACK)
    return namespace(angles).where(
        helps & to_device_of(high - low < math.tau + _SLACK, angles), turned, angles
    )


def is_circle(low: Array, high: Array) -> Array:
    """Where the bounds of an angle are one turn apart, so that they stand for the same place."""
    return np.asarray(abs(_finite(high) - _finite(low) - math.tau) < _SLACK)


def _finite(side: Array) -> Array:
    return side.astype(float).clip(-NO_BOUND, NO_BOUND)


def _distances(x: Tensor, low: Array, high: Array) -> Tensor:
    """How far each number is outside its bounds. It is negative inside them."""
    return namespace(x).maximum(_constant(_finite(low), x) - x, x - _constant(_finite(high), x))


def _excess(x: Tensor, low: Array, high: Array) -> Tensor:
    """How far the furthest number of each rotation is outside its bounds, or 0."""
    return bound(namespace(x).max(_distances(x, low, high), axis=-1, keepdims=True), 0, None)
