"""`Limits`: the bounds of a robot's commands, and of the change from one to the next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium.spaces import Box
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Array
from gymbal.arrays.rotations import conjugate, from_quaternion, multiply, to_quaternion, whole_turns
from gymbal.core.errors import ControlError, UsageError, require_known
from gymbal.transforms.builtin.scaling import require_fit
from gymbal.transforms.numbers import check_numbers
from gymbal.transforms.rotation_dims import RotationDims, is_circle, turn_into_bounds
from gymbal.transforms.samples import Sample
from gymbal.transforms.spaces import Space, Spaces, bounds

MaxChange: TypeAlias = ArrayLike | Mapping[str, ArrayLike]
"""One number, one for each dimension, or a dict of those by key."""

_ROUNDS = 10
"""The most attempts to make a rotation valid again after a bound has clipped it."""


class Limits:
    """Keeps each command within the bounds of its space, and within `max_change` of the one before."""

    def __init__(self, spaces: Spaces, rotations: list[RotationDims], max_change: MaxChange | None) -> None:
        self._spaces, self._rotations = spaces, rotations
        self._max_change: Array | dict[str, Array] | None = None
        if isinstance(max_change, Mapping):
            self._max_change = {key: _check_change(each) for key, each in max_change.items()}
        elif max_change is not None:
            self._max_change = _check_change(max_change)
        self._changes: dict[str, _ChangeLimit] = {}
        self._start: Sample | None = None
        """The command that `reset` was given, until a chunk shows what it must look like."""
        self.last: Sample = {}
        """The latest command, from which `max_change` counts. It is empty before the first."""

    def reset(self, command: Any) -> None:
        """Go on from `command`, which is a dict, the array `action`, or None."""
        self._start, self.last = None, {}
        if command is not None:
            self._start = {}  # so that no chunk is admitted if the command is refused
            given = command if isinstance(command, Mapping) else {"action": command}
            self._start = {key: check_numbers(f"the command {key}", x) for key, x in given.items()}

    def admit(self, chunk: Sample) -> Sample:
        """The chunk within the bounds. Its arrays are `[n, ...]`."""
        # Without spaces, a policy's first chunk may be whole numbers by chance.
        were_whole = [key for key, limit in self._changes.items() if limit.dtype.kind != "f"]
        has_fractions = any(chunk[key].dtype.kind == "f" for key in were_whole)
        if self._max_change is not None and (has_fractions or not self._changes):
            self._changes = self._limits_for(chunk, self._max_change)
        if self._start is not None:
            self.last = {key: limit.as_start(self._start) for key, limit in self._changes.items()}
            self._start = None
        return {key: _clipped(x, self._spaces.get(key), self._rotations_of(key)) for key, x in chunk.items()}

    def command(self, chunk: Sample, place: int) -> Sample:
        """The next command, which comes as near as it may to that at `place` in an admitted chunk."""
        command, last, changes = {}, self.last, self._changes
        for key in chunk:
            target = chunk[key][place, ...]
            last[key] = x = changes[key](last[key], target) if key in changes and key in last else target
            command[key] = x.copy()
        return command

    def _rotations_of(self, key: str) -> list[RotationDims]:
        return [dims for dims in self._rotations if dims.key == key]

    def _limits_for(self, chunk: Sample, given: Array | dict[str, Array]) -> dict[str, _ChangeLimit]:
        # A flag, or a choice of a Discrete, has no distance from another.
        choices = [key for key, space in self._spaces.items() if not isinstance(space, Box)]
        keys = [key for key, x in chunk.items() if key not in choices and x.dtype != bool]
        if not keys:
            raise UsageError(f"max_change limits numbers, but the commands {list(chunk)} are choices")
        sizes = given if isinstance(given, dict) else dict.fromkeys(keys, given)
        require_known("command for max_change", sizes, keys)
        return {
            key: _ChangeLimit(key, size, chunk[key][0, ...], self._spaces.get(key), self._rotations_of(key))
            for key, size in sizes.items()
        }


class _ChangeLimit:
    """The limit of one key: for each number, and as an angle for each rotation."""

    def __init__(
        self, key: str, size: Array, like: Array, space: Space, rotations: list[RotationDims]
    ) -> None:
        require_fit("the numbers of max_change", size.shape, key, like.shape)
        self._key, self._space, self.dtype = key, space, like.dtype
        size = np.full(like.shape, size)
        self._angles = [dims for dims in rotations if dims.form == "angle"]
        self._turns = [(dims, _max_angle(dims, size)) for dims in rotations if dims.form != "angle"]
        for dims, _ in self._turns:
            size[..., list(dims.indices)] = np.inf
        if like.dtype.kind != "f" and (size < 1).any():
            raise UsageError(f"{key} is whole numbers, so it could never move by a max_change below 1")
        self._size = size.astype(like.dtype) if like.dtype.kind == "f" else np.floor(size)

    def __call__(self, last: Array, target: Array) -> Array:
        x = np.asarray(np.minimum(np.maximum(target, last - self._size), last + self._size), self.dtype)
        for dims in self._angles:
            x[..., list(dims.indices)] = self._next_angle(dims, last, target)
        for dims, most in self._turns:
            x[..., list(dims.indices)] = self._next_rotation(dims, most, last, target)
        return _clipped(x, self._space) if self._angles or self._turns else x

    def _next_angle(self, dims: RotationDims, last: Array, target: Array) -> Array:
        """The step the short way round, unless a bound lies on that way. It may pass the ends of a circle."""
        at = list(dims.indices)
        before, goal = (x[..., at].astype(float) * dims.gain + dims.offset for x in (last, target))
        low, high = np.array([[-np.inf], [np.inf]]) if self._space is None else dims.bounds_in(self._space)
        near, most = goal + whole_turns(before - goal), self._size[..., at] * np.abs(dims.gain)
        goal = np.where(is_circle(low, high) | ((low <= near) & (near <= high)), near, goal)
        angle = np.clip(goal, before - most, before + most)
        angle = np.where(is_circle(low, high), turn_into_bounds(angle, low, high), angle)
        return np.asarray((angle - dims.offset) / dims.gain)

    def _next_rotation(self, dims: RotationDims, most: float, last: Array, target: Array) -> Array:
        """The step the shortest way, as the numbers that are nearest to the last ones."""
        before, (turn, angle) = dims.read(last), _turn_between(dims, last, target)
        if (angle > most).any():
            turn = turn * (most / np.maximum(angle, most))
        for _ in range(_ROUNDS):
            free = dims.write(last, multiply(before, to_quaternion(turn, "rotvec")), self._space)
            x = _clipped(free, self._space, [dims])
            if (x == free).all() or (_turn_between(dims, last, x)[1] <= most).all():
                break
            turn = turn / 2  # a bound has bent the step, and made it longer
        return x[..., list(dims.indices)]

    def as_start(self, command: Sample) -> Array:
        """This key's part of the command before the first."""
        key, shape = self._key, self._size.shape
        if key not in command or command[key].shape != shape:
            came = {name: x.shape for name, x in command.items()}
            raise ControlError(f"the command that reset was given has {came}, but {key} has shape {shape}")
        start: Array = command[key]
        if not np.isfinite(start).all():
            raise ControlError(f"the command that reset was given holds NaN or infinity in {key}")
        if self._space is not None and not self._reaches_bounds(start):
            raise ControlError(
                f"the command that reset was given, {start}, is further than max_change from the bounds of "
                f"{key}, {self._space}: move the robot there first"
            )
        return np.asarray(start if self.dtype.kind == "f" else start.round(), self.dtype)

    def _reaches_bounds(self, start: Array) -> bool:
        for dims, _ in self._turns:  # such as a quaternion's other sign
            start = dims.write(start, dims.read(start), self._space)
        inside = np.clip(start, *bounds(self._space))
        is_near = [(_turn_between(dims, start, inside)[1] <= most).all() for dims, most in self._turns]
        return all(is_near) and bool((abs(start - inside) <= self._size).all())


def _check_change(value: object) -> Array:
    size = check_numbers("max_change", value)
    if not (size > 0).all():
        raise UsageError(f"max_change must be above 0, and is infinity for no limit, not {value!r}")
    return size


def _max_angle(dims: RotationDims, size: Array) -> float:
    """The least limit among a rotation's dimensions, in radians. `size` gives an angle's in its own unit."""
    return float((size[..., list(dims.indices)] * (np.abs(dims.gain) if _is_angles(dims) else 1)).min())


def _is_angles(dims: RotationDims) -> bool:
    return dims.form.startswith(("angle", "rotvec", "euler"))


def _turn_between(dims: RotationDims, before: Array, after: Array) -> tuple[Array, Array]:
    """The rotation vector from one command to another, and its angle."""
    turn = from_quaternion(multiply(conjugate(dims.read(before)), dims.read(after)), "rotvec")
    return turn, np.linalg.norm(turn, axis=-1, keepdims=True)


def _clipped(x: Array, space: Space, rotations: Sequence[RotationDims] = ()) -> Array:
    """`x` within the bounds. A quaternion or a matrix that they have cut is made a rotation again."""
    if space is None:
        return x
    inside = np.asarray(np.clip(x, *bounds(space)), space.dtype)
    for dims in rotations:
        if not _is_angles(dims) and (inside != x)[..., list(dims.indices)].any():
            for _ in range(_ROUNDS):
                inside = _clipped(dims.write(inside, dims.read(inside)), space)
    return inside
