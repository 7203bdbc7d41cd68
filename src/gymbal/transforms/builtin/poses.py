"""Transforms of rotations and poses within a vector: `Rotation` and `RelativePose`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
from gymnasium.spaces import Box

from gymbal.arrays.backend import Array, Tensor, cast, dtype_of, namespace
from gymbal.arrays.portable import ArrayFunction
from gymbal.arrays.rotations import (
    bounds_of,
    canonical,
    conjugate,
    from_quaternion,
    multiply,
    rotate,
    to_quaternion,
    unit,
    width_of,
)
from gymbal.core.errors import UsageError
from gymbal.transforms.base import Keys
from gymbal.transforms.builtin.relative import Anchored
from gymbal.transforms.builtin.vectors import VectorTransform
from gymbal.transforms.context import Context
from gymbal.transforms.numbers import check_dimensions, float_for
from gymbal.transforms.rotation_dims import RotationDims, fit_bounds, read_rotation
from gymbal.transforms.spaces import Space, bounds, box

_POSITION = 3
_ANCHOR = _POSITION + 4
"""An anchor has a position and a unit quaternion for each arm."""


class _Spans:
    """Equally wide runs of a vector's dimensions, one for each arm."""

    def __init__(self, starts: list[int], width: int) -> None:
        if any(later - earlier < width for earlier, later in pairwise(sorted(starts))):
            raise UsageError(f"the starts {starts} overlap, since each begins {width} dimensions")
        self.starts, self.width = starts, width

    def cut(self, x: Tensor, key: str) -> list[Tensor]:
        if not x.ndim or x.shape[-1] < max(self.starts) + self.width:
            raise UsageError(
                f"{key} has shape {tuple(x.shape)}, but needs {self.width} dimensions "
                f"from dimension {max(self.starts)} on"
            )
        return [x[..., start : start + self.width] for start in self.starts]

    def replace(self, x: Tensor, parts: Sequence[Tensor]) -> Tensor:
        """`x` with these parts in place of its spans. They may have another width."""
        pieces, end = [], 0
        for arm in np.argsort(self.starts):
            pieces += [x[..., end : self.starts[arm]], parts[arm]]
            end = self.starts[arm] + self.width
        return namespace(x).concat([each for each in (*pieces, x[..., end:]) if each.shape[-1]], axis=-1)

    def image(self, space: Space, key: str, lows: Sequence[Array], highs: Sequence[Array]) -> Box:
        """The space after `replace`, for parts within these bounds."""
        if not isinstance(space, Box) or space.dtype.kind != "f":
            raise UsageError(f"a rotation needs a Box of floats, but {key} is {space}")
        self.cut(space.low, key)
        low, high = (
            self.replace(side, [np.broadcast_to(part, (*side.shape[:-1], len(part))) for part in parts])
            for side, parts in ((space.low, lows), (space.high, highs))
        )
        return box(low, high, low.shape, float_for(space.dtype))


def _reader(context: Context, key: str) -> Callable[[Tensor, str], Tensor]:
    """The inverse's reader of rotations. A row that does not act may hold zeros, which must not raise."""
    return to_quaternion if context.rows else lambda y, form: read_rotation(y, form, key)


def _to_raw(q: Tensor, form: str, space: Space, start: int) -> Tensor:
    """A rotation in its raw form, as the numbers that its space holds, such as angles from 0 to 2 pi."""
    x = from_quaternion(q, form)
    if space is None:
        return x
    low, high = (side[..., start : start + width_of(form)] for side in bounds(space))
    least, most = bounds_of(form)
    return x if (low <= least).all() and (high >= most).all() else fit_bounds(x, form, low, high)


class Rotation(VectorTransform):
    """Converts a rotation within a vector from one form to another. The other dimensions stay.

    The forms are "quat_xyzw", "quat_wxyz", "rotvec", "matrix" (row by row), "6d_rows" and "6d_columns" (the
    matrix's first two, end to end), and Euler angles as in SciPy, such as "euler_xyz" or "euler_ZYX". Angles
    are radians. Both directions normalise what they read, and give quaternions with w >= 0.

    Args:
        keys: The vectors.
        source: The raw form.
        target: The model's form. If it is `source`, this only tells a `Controller` where the rotation is.
        start: The dimension of the raw vector at which the rotation begins, or one for each arm.

    >>> rotation = Rotation("pose", "quat_wxyz", "6d_rows", start=1)
    >>> rotation({"pose": [7, 0, -2, 0, 0]})["pose"].tolist() == [7, 1, 0, 0, 0, -1, 0]
    True
    """

    inverse_kind = "lossy"  # the same rotation comes back, but not its sign, length or whole turns

    def __init__(self, keys: Keys, source: str, target: str, start: int | Sequence[int] = 0) -> None:
        super().__init__(keys)
        self._source, self._target = source, target
        starts, growth = sorted(check_dimensions("start", start)), width_of(target) - width_of(source)
        self._before = _Spans(starts, width_of(source))
        self._after = _Spans([at + arm * growth for arm, at in enumerate(starts)], width_of(target))

    def rotations(self) -> list[RotationDims]:
        spans = [range(start, start + self._before.width) for start in self._before.starts]
        return [RotationDims(key, self._source, span) for key in self.spaces or self.keys for span in spans]

    def space(self, space: Space, key: str) -> Space:
        lows, highs = ([np.array(side)] * len(self._before.starts) for side in bounds_of(self._target))
        return self._before.image(space, key, lows, highs)

    def forward(self, x: Tensor, key: str) -> Tensor:
        x = cast(x, float_for(dtype_of(x)))
        turns = [canonical(read_rotation(part, self._source, key)) for part in self._before.cut(x, key)]
        return self._before.replace(x, [from_quaternion(q, self._target) for q in turns])

    def prepare_inverse(self, like: Tensor, key: str, context: Context) -> ArrayFunction:
        read, space = _reader(context, key), (self.spaces or {}).get(key)

        def backward(y: Tensor) -> Tensor:
            y = cast(y, float_for(dtype_of(y)))
            parts = [
                _to_raw(canonical(read(part, self._target)), self._source, space, start)
                for part, start in zip(self._after.cut(y, key), self._before.starts, strict=True)
            ]
            x = self._after.replace(y, parts)
            return x if space is None else cast(x, space.dtype)

        return backward


class RelativePose(Anchored):
    """Expresses a position and the rotation after it in the frame of another pose, the anchor.

    A chunk of actions `[..., n, width]` shares one anchor. A stream keeps the latest for the inverse.

    Args:
        keys: The vectors, usually "action". Their other dimensions stay.
        to: The key of the vector that holds the anchor.
        rotation: The form of the rotation, as in `Rotation`. It stays in that form.
        start: The dimension at which the position begins, or one for each arm.
        to_start: `start` for the key `to`, where it differs.
        to_rotation: `rotation` for the key `to`, where it differs.

    >>> relative = RelativePose("action", to="pose", rotation="quat_xyzw")
    >>> relative({"pose": [1, 0, 0, 0, 0, 1, 0], "action": [3, 0, 0, 0, 0, 1, 0]})["action"].tolist()
    [-2.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0]
    """

    inverse_kind = "lossy"

    def __init__(
        self,
        keys: Keys,
        to: str,
        rotation: str,
        start: int | Sequence[int] = 0,
        *,
        to_start: int | Sequence[int] | None = None,
        to_rotation: str | None = None,
    ) -> None:
        super().__init__(keys, to)
        self._form, self._to_form = rotation, rotation if to_rotation is None else to_rotation
        starts = check_dimensions("start", start)
        to_starts = starts if to_start is None else check_dimensions("to_start", to_start)
        if len(to_starts) != len(starts):
            raise UsageError(f"start and to_start need one entry for each arm, not {starts} and {to_starts}")
        self._poses = _Spans(starts, _POSITION + width_of(self._form))
        self._anchors = _Spans(to_starts, _POSITION + width_of(self._to_form))

    def rotations(self) -> list[RotationDims]:
        spans = [range(start + _POSITION, start + self._poses.width) for start in self._poses.starts]
        return [RotationDims(key, self._form, span) for key in self.spaces or self.keys for span in spans]

    def _image(self, space: Box, anchor_space: Space, key: str) -> Space:
        low, high = (self._poses.cut(side.astype(float), key) for side in bounds(space))
        least, most = (self._anchors.cut(side.astype(float), self._to) for side in bounds(anchor_space))
        lows, highs, turn = [], [], bounds_of(self._form)
        for arm in range(len(low)):
            ahead = high[arm][..., :_POSITION] - least[arm][:_POSITION]
            behind = most[arm][:_POSITION] - low[arm][..., :_POSITION]
            reach = np.linalg.norm(np.maximum(ahead, behind), axis=-1).max() * 1.00001  # for rounding
            lows.append(np.array([-reach] * _POSITION + turn[0]))
            highs.append(np.array([reach] * _POSITION + turn[1]))
        return self._poses.image(space, key, lows, highs)

    def _pick(self, state: Tensor) -> Tensor:
        parts = []
        for pose in self._anchors.cut(state, self._to):
            parts += [pose[..., :_POSITION], read_rotation(pose[..., _POSITION:], self._to_form, self._to)]
        return namespace(state).concat(parts, axis=-1)

    def _subtract(self, x: Tensor, anchor: Tensor, key: str) -> Tensor:
        x, anchor = self._align(x, anchor, key)
        parts = []
        for arm, pose in enumerate(self._poses.cut(x, key)):
            origin, frame = _frame_of(anchor, arm)
            back = conjugate(frame)
            q = canonical(unit(multiply(back, read_rotation(pose[..., _POSITION:], self._form, key))))
            both = rotate(back, pose[..., :_POSITION] - origin), from_quaternion(q, self._form)
            parts.append(namespace(x).concat(both, axis=-1))
        return self._poses.replace(x, parts)

    def _add(self, y: Tensor, anchor: Tensor, key: str, context: Context) -> Tensor:
        y, anchor = self._align(y, anchor, key)
        read, space, parts = _reader(context, key), (self.spaces or {}).get(key), []
        for arm, pose in enumerate(self._poses.cut(y, key)):
            origin, frame = _frame_of(anchor, arm)
            # A quaternion gets the anchor's sign, so that a small motion is a small change in the command.
            q = unit(multiply(frame, canonical(read(pose[..., _POSITION:], self._form))))
            turn = _to_raw(q, self._form, space, self._poses.starts[arm] + _POSITION)
            parts.append(namespace(y).concat([origin + rotate(frame, pose[..., :_POSITION]), turn], axis=-1))
        return self._poses.replace(y, parts)


def _frame_of(anchor: Tensor, arm: int) -> tuple[Tensor, Tensor]:
    """One arm's position and quaternion. A row that was never valid holds zeros, which count as no turn."""
    xp, pose = namespace(anchor), anchor[..., arm * _ANCHOR : (arm + 1) * _ANCHOR]
    is_unset = xp.max(xp.abs(pose[..., _POSITION:]), axis=-1, keepdims=True) == 0
    w = xp.where(is_unset, 1.0, pose[..., -1:])
    return pose[..., :_POSITION], xp.concat([pose[..., _POSITION:-1], w], axis=-1)
