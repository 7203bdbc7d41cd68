"""The arithmetic of rotations, over the array API. Every form is converted through a unit quaternion.

A quaternion is `[..., 4]`, with x, y, z and w. Numbers that stand for no rotation, such as a quaternion of
zeros, give NaN. There is no matrix product here, since accelerators round those to fewer bits.
"""

from __future__ import annotations

import math
from functools import reduce
from itertools import product

import numpy as np

from gymbal.arrays.backend import Tensor, dtype_of, namespace
from gymbal.arrays.portable import bound
from gymbal.core.errors import UsageError

_WIDTHS = {"quat_xyzw": 4, "quat_wxyz": 4, "rotvec": 3, "matrix": 9, "6d_rows": 6, "6d_columns": 6}
_SEQUENCES = [a + b + c for a, b, c in product("xyz", repeat=3) if a != b != c]
_EULER_FORMS = [f"euler_{axes}" for lower in _SEQUENCES for axes in (lower, lower.upper())]
_SQUARINGS = 10
"""Enough to find the nearest rotation of any matrix but one whose rows are nearly parallel."""


def width_of(form: str) -> int:
    """The number of dimensions that a rotation has in this form."""
    if form not in [*_WIDTHS, *_EULER_FORMS]:
        raise UsageError(
            f"a rotation's form must be one of {list(_WIDTHS)}, or Euler angles as in SciPy, such as "
            f"'euler_xyz' (fixed axes) or 'euler_ZYX' (moving axes), not {form!r}"
        )
    return _WIDTHS.get(form, 3)


def bounds_of(form: str) -> tuple[list[float], list[float]]:
    """The least and greatest numbers that `from_quaternion` gives."""
    if form in _EULER_FORMS:
        least = 0 if form[-3] == form[-1] else -math.pi / 2
        return [-math.pi, least, -math.pi], [math.pi, least + math.pi, math.pi]
    most = math.pi if form == "rotvec" else 1.0
    return [-most] * _WIDTHS[form], [most] * _WIDTHS[form]


def to_quaternion(x: Tensor, form: str) -> Tensor:
    """The unit quaternion of floats `[..., width]`, which need not be normalised. Its sign stays.

    A matrix gives its nearest rotation, and the two vectors of a 6D form go through Gram-Schmidt.
    """
    if form == "quat_xyzw":
        return unit(x)
    if form == "quat_wxyz":
        return unit(_join(x[..., 1:], x[..., :1]))
    if form == "rotvec":
        return _from_rotvec(x)
    if form == "matrix":
        return _from_matrix(unit(x) * math.sqrt(3), _SQUARINGS)
    if form == "6d_rows":
        return _from_matrix(_gram_schmidt(x[..., :3], x[..., 3:]), 0)
    if form == "6d_columns":
        return conjugate(to_quaternion(x, "6d_rows"))
    return _from_euler(x, form[-3:])


def from_quaternion(q: Tensor, form: str) -> Tensor:
    """A unit quaternion in another form. Only a quaternion shows the sign of `q`."""
    if form == "quat_xyzw":
        return q
    if form == "quat_wxyz":
        return _join(q[..., 3:], q[..., :3])
    if form == "rotvec":
        return _to_rotvec(canonical(q))
    if form == "matrix":
        return _to_matrix(q)
    if form == "6d_rows":
        return _to_matrix(q)[..., :6]
    if form == "6d_columns":
        return _to_matrix(conjugate(q))[..., :6]
    return _to_euler(canonical(q), form[-3:])


def canonical(q: Tensor) -> Tensor:
    """The one of `q` and `-q` in which the first of w, x, y and z that is not 0 is positive."""
    xp, (x, y, z, w) = namespace(q), _split(q)
    leading = reduce(lambda later, part: xp.where(part == 0, later, part), (z, y, x, w))
    return xp.where(leading < 0, -q, q)


def twin(x: Tensor, form: str) -> Tensor:
    """The other numbers for the same rotation: a quaternion's negative, or the turn the other way round."""
    xp = namespace(x)
    if form == "rotvec":
        is_zero, angle = _length(x)
        return xp.where(is_zero, x, x - x * (math.tau / angle))
    if form in _EULER_FORMS:
        first, middle, last = _split(x)
        return _join(first + math.pi, (0.0 if form[-3] == form[-1] else math.pi) - middle, last + math.pi)
    return -x if form.startswith("quat") else x


def conjugate(q: Tensor) -> Tensor:
    """The inverse of a unit quaternion."""
    return _join(-q[..., :3], q[..., 3:])


def multiply(p: Tensor, q: Tensor) -> Tensor:
    """The rotation by `q`, and then by `p`."""
    u, s, v, t = p[..., :3], p[..., 3:], q[..., :3], q[..., 3:]
    return _join(s * v + t * u + _cross(u, v), s * t - _dot(u, v))


def rotate(q: Tensor, vector: Tensor) -> Tensor:
    """The vector `[..., 3]`, turned by a unit quaternion."""
    twice = 2 * _cross(q[..., :3], vector)
    return vector + q[..., 3:] * twice + _cross(q[..., :3], twice)


def unit(x: Tensor) -> Tensor:
    """The vectors along the last axis, with length 1. Zeros give NaN."""
    xp = namespace(x)
    largest = xp.max(xp.abs(x), axis=-1, keepdims=True)
    x = x / xp.where(largest > 0, largest, math.nan)  # or the squares could overflow
    return x / xp.sqrt(_dot(x, x))


def whole_turns(angle: Tensor) -> Tensor:
    """The multiple of 2 pi that is nearest to `angle`."""
    return namespace(angle).round(angle / math.tau) * math.tau


def wrap(angle: Tensor) -> Tensor:
    """The same angle, from -pi to pi."""
    return bound(angle - whole_turns(angle), -math.pi, math.pi)


def _split(x: Tensor) -> list[Tensor]:
    """Each dimension as `[..., 1]`. Without that axis, NumPy 1 would compute one rotation in float64."""
    return [x[..., index : index + 1] for index in range(x.shape[-1])]


def _join(*parts: Tensor) -> Tensor:
    return namespace(parts[0]).concat(parts, axis=-1)


def _dot(u: Tensor, v: Tensor) -> Tensor:
    return namespace(u).sum(u * v, axis=-1, keepdims=True)


def _cross(u: Tensor, v: Tensor) -> Tensor:
    (a, b, c), (x, y, z) = _split(u), _split(v)
    return _join(b * z - c * y, c * x - a * z, a * y - b * x)


def _length(vector: Tensor) -> tuple[Tensor, Tensor]:
    """Where the length is lost in rounding, and the length, which is 1 there to keep gradients finite."""
    xp, square = namespace(vector), _dot(vector, vector)
    is_zero = square < (1e-24 if dtype_of(vector) == np.float64 else 1e-12)
    return is_zero, xp.sqrt(xp.where(is_zero, 1.0, square))


def _from_rotvec(vector: Tensor) -> Tensor:
    xp, (is_zero, angle) = namespace(vector), _length(vector)
    scale = xp.where(is_zero, 0.5, xp.sin(angle / 2) / angle)
    return _join(vector * scale, xp.where(is_zero, 1.0, xp.cos(angle / 2)))


def _to_rotvec(q: Tensor) -> Tensor:
    xp, (is_zero, sine) = namespace(q), _length(q[..., :3])
    scale = xp.where(is_zero, 2.0, 2 * xp.atan2(sine, q[..., 3:]) / sine)
    return bound(q[..., :3] * scale, -math.pi, math.pi)


def _gram_schmidt(first: Tensor, second: Tensor) -> Tensor:
    """The matrix `[..., 9]` with the first row along `first`, and the second in the plane of both."""
    first = unit(first)
    third = _cross(first, unit(second))
    is_parallel, length = _length(third)
    second = _cross(third, first) / namespace(first).where(is_parallel, math.nan, length)
    return _join(first, second, _cross(first, second))


def _from_matrix(matrix: Tensor, squarings: int) -> Tensor:
    """The quaternion of the rotation nearest to a matrix.

    For a rotation, `outer` is 4 q q^T. For any other matrix, its powers approach that of the nearest.
    """
    xp = namespace(matrix)
    xx, xy, xz, yx, yy, yz, zx, zy, zz = _split(matrix)
    rows = [
        _join(1 + xx - yy - zz, xy + yx, xz + zx, zy - yz),
        _join(xy + yx, 1 - xx + yy - zz, yz + zy, xz - zx),
        _join(xz + zx, yz + zy, 1 - xx - yy + zz, yx - xy),
        _join(zy - yz, xz - zx, yx - xy, 1 + xx + yy + zz),
    ]
    outer = xp.stack(rows, axis=-2)
    for _ in range(squarings):
        outer = xp.sum(outer[..., None] * outer[..., None, :, :], axis=-2)
        outer = outer / xp.max(outer, axis=(-2, -1), keepdims=True)
    best = outer[..., 3, :]
    for index in range(3):  # each row is a multiple of q, and the longest has the least rounding
        row = outer[..., index, :]
        best = xp.where(_dot(row, row) > _dot(best, best), row, best)
    return unit(best)


def _to_matrix(q: Tensor) -> Tensor:
    x, y, z, w = _split(q)
    halves = _join(
        *(0.5 - y * y - z * z, x * y - z * w, x * z + y * w),
        *(x * y + z * w, 0.5 - x * x - z * z, y * z - x * w),
        *(x * z - y * w, y * z + x * w, 0.5 - x * x - y * y),
    )
    return bound(2 * halves, -1.0, 1.0)


def _from_euler(angles: Tensor, axes: str) -> Tensor:
    xp, turns = namespace(angles), []
    for axis, half in zip(axes.lower(), _split(angles / 2), strict=True):
        vector = [xp.sin(half) if name == axis else xp.zeros_like(half) for name in "xyz"]
        turns.append(_join(*vector, xp.cos(half)))
    return reduce(multiply, turns if axes.isupper() else turns[::-1])


def _to_euler(q: Tensor, axes: str) -> Tensor:
    """The method of Bernardes and Viollet (2022). At gimbal lock the last angle is 0, as in SciPy."""
    xp, parts, is_intrinsic = namespace(q), _split(q), axes.isupper()
    i, j, last = map("xyz".index, axes.lower()[::-1] if is_intrinsic else axes)
    sign = 1 if j == (i + 1) % 3 else -1
    a, b, c, d = parts[3], parts[i], parts[j], sign * parts[3 - i - j]
    if i != last:  # a quarter turn about the middle axis makes the outer axes the same
        a, b, c, d = a - c, b + d, c + a, d - b
    lacks_sum, cosine, half_sum = _polar(_join(a, b))
    lacks_difference, sine, half_difference = _polar(_join(c, d))
    way = 1 if is_intrinsic else -1
    half_sum = xp.where(lacks_sum, way * half_difference, half_sum)
    half_difference = xp.where(lacks_difference, way * half_sum, half_difference)
    first, middle, third = half_sum - half_difference, 2 * xp.atan2(sine, cosine), half_sum + half_difference
    if i != last:
        middle, third = middle - math.pi / 2, sign * third
    return wrap(_join(third, middle, first) if is_intrinsic else _join(first, middle, third))


def _polar(point: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Where a point `[..., 2]` is too near the origin to have an angle; its length; and its angle."""
    xp, (is_zero, length) = namespace(point), _length(point)
    x, y = _split(xp.where(is_zero, 1.0, point))
    return is_zero, xp.where(is_zero, 0.0, length), xp.atan2(y, x)
