"""`RotationDims`: the dimensions of an array that hold one rotation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Tensor, cast, dtype_of, is_numpy, namespace, to_device_of
from gymbal.arrays.coefficients import FLOAT64
from gymbal.arrays.rotations import from_quaternion, to_quaternion, whole_turns, width_of
from gymbal.core.errors import UsageError
from gymbal.transforms.numbers import check_dimensions, float_for
from gymbal.transforms.spaces import NO_BOUND, Space, bounds


@dataclass(frozen=True)
class RotationDims:
    """The dimensions of a key that hold one rotation. `Transform.rotations` gives a list of them.

    `x[..., indices] * gain + offset` is the rotation in `form`, which is one of `Rotation`'s, or "angle" for
    one number in radians. An angle is read as a turn about z.
    """

    key: str
    form: str
    indices: Sequence[int]
    gain: float | Sequence[float] = 1.0
    offset: float | Sequence[float] = 0.0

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

        With the key's `space`, an angle that would leave its bounds goes round by a whole turn.
        """
        xp, old, at = namespace(x), self._numbers(x), list(self.indices)
        if self.form == "angle":
            new = from_quaternion(quaternion, "rotvec")[..., 2:]
        else:
            new = from_quaternion(quaternion, self.form)
        gain, offset = _constant(self.gain, old), _constant(self.offset, old)
        new = (_nearest(xp.broadcast_to(new, old.shape), old, self.form) - offset) / gain
        if space is not None and self.form.startswith(("angle", "euler")):
            sides = (side[..., at].astype(float).clip(-NO_BOUND, NO_BOUND) for side in bounds(space))
            low, high = (_constant(side, old) for side in sides)
            turns = whole_turns((new - (low + high) / 2) * gain) / gain
            new = xp.where(((new < low) | (new > high)) & (high - low < NO_BOUND), new - turns, new)
        width = x.shape[-1]
        order = [width + at.index(index) if index in at else index for index in range(width)]
        new = cast(new if dtype_of(x).kind == "f" else xp.round(new), dtype_of(x))
        return xp.concat([x, new], axis=-1)[..., order]

    def _numbers(self, x: Tensor) -> Tensor:
        numbers = cast(x[..., list(self.indices)], FLOAT64 if is_numpy(x) else float_for(dtype_of(x)))
        return numbers * _constant(self.gain, numbers) + _constant(self.offset, numbers)


def _constant(value: ArrayLike, like: Tensor) -> Tensor:
    return to_device_of(np.asarray(value, dtype_of(like)), like)


def _nearest(new: Tensor, old: Tensor, form: str) -> Tensor:
    """Of all the numbers for the rotation `new`, those that are nearest to `old`."""
    xp = namespace(old)
    if form.startswith("quat"):
        others = [new, -new]
    elif form == "rotvec":
        angle, before = (xp.linalg.vector_norm(each, axis=-1, keepdims=True) for each in (new, old))
        axis = xp.where(angle > 1e-12, new, old) / xp.where(angle > 1e-12, angle, before.clip(1e-12))
        return axis * (angle + whole_turns(xp.sum(axis * old, axis=-1, keepdims=True) - angle))
    elif form.startswith("euler"):
        half_turns = [math.pi, 0 if form[-3] == form[-1] else math.pi, math.pi]
        twin = new * _constant([1, -1, 1], new) + _constant(half_turns, new)
        others = [each + whole_turns(old - each) for each in (new, twin)]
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


def turn_into_bounds(angles: Tensor, low: Any = -math.inf, high: Any = math.inf) -> Tensor:
    """The angles, of which any outside its bounds goes round by whole turns. The default is -pi to pi."""
    is_open = np.logical_or(low < -NO_BOUND, high > NO_BOUND)
    sides = np.where(is_open, -math.pi, low), np.where(is_open, math.pi, high)
    low, high = (to_device_of(side.astype(dtype_of(angles)), angles) for side in sides)
    is_outside = (angles < low) | (angles > high)
    return namespace(angles).where(is_outside, angles - whole_turns(angles - (low + high) / 2), angles)
