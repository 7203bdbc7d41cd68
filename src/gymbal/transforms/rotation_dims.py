"""`RotationDims`: the dimensions of an array that hold one rotation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array, Tensor, dtype_of, is_numpy, namespace, to_device_of
from gymbal.arrays.rotations import from_quaternion, to_quaternion, whole_turns, width_of
from gymbal.core.errors import UsageError
from gymbal.transforms.numbers import check_dimensions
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

    def read(self, x: Array) -> Array:
        """The unit quaternions `[..., 4]`, as x, y, z and w, of the key's NumPy array."""
        if self.form == "angle":
            return read_rotation(self._numbers(x) * [0, 0, 1], "rotvec", self.key)
        return read_rotation(self._numbers(x), self.form, self.key)

    def write(self, x: Array, quaternion: Array, space: Space = None) -> None:
        """Put a rotation into `x`, in place, as the numbers that are nearest to those that are there.

        With the key's `space`, an angle that would leave its bounds goes round by a whole turn.
        """
        old, at = self._numbers(x), list(self.indices)
        if self.form == "angle":
            new = from_quaternion(quaternion, "rotvec")[..., 2:]
        else:
            new = from_quaternion(quaternion, self.form)
        new = (_nearest(np.broadcast_to(new, old.shape), old, self.form) - self.offset) / self.gain
        if space is not None and self.form.startswith(("angle", "euler")):
            low, high = (side[..., at].astype(float).clip(-NO_BOUND, NO_BOUND) for side in bounds(space))
            turns = whole_turns((new - (low + high) / 2) * self.gain) / self.gain
            new = np.where(((new < low) | (new > high)) & (high - low < NO_BOUND), new - turns, new)
        x[..., at] = new

    def _numbers(self, x: Array) -> Array:
        numbers: Array = x[..., list(self.indices)].astype(float) * self.gain + self.offset
        return numbers


def _nearest(new: Array, old: Array, form: str) -> Any:
    """Of all the numbers for the rotation `new`, those that are nearest to `old`."""
    if form.startswith("quat"):
        others = [new, -new]
    elif form == "rotvec":
        angle, before = (np.linalg.norm(each, axis=-1, keepdims=True) for each in (new, old))
        axis = np.where(angle > 1e-12, new, old) / np.where(angle > 1e-12, angle, before.clip(1e-12))
        return axis * (angle + whole_turns((axis * old).sum(-1, keepdims=True) - angle))
    elif form.startswith("euler"):
        twin = new * [1, -1, 1] + [math.pi, 0 if form[-3] == form[-1] else math.pi, math.pi]
        others = [each + whole_turns(old - each) for each in (new, twin)]
    else:
        return new + whole_turns(old - new) if form == "angle" else new
    first, second = (np.linalg.norm(each - old, axis=-1, keepdims=True) for each in others)
    return np.where(second < first, others[1], others[0])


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
