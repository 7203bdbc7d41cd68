"""`LatestStep`: the Step that a stack last gave out, kept for a snapshot."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gymbal._utils.copying import copy_containers
from gymbal.arrays.backend import copy, detach
from gymbal.arrays.tree import map_tree
from gymbal.core.errors import SnapshotError
from gymbal.core.step import Step, step_fields

_WATCHED_BYTES = 4096
_REWARDS = ("reward", "raw_reward")
_FLAGS = ("valid", "first", "terminated", "truncated", "crashed", "acting", "world_done")


class LatestStep:
    """A copy of the outermost layer's latest Step, whose arrays the caller may change meanwhile.

    A compiled step can be quicker than that copy. So until the first snapshot, such a stack keeps the Step
    itself, and the bytes of its observation, or of the first rows of a large one.
    """

    __slots__ = ("_bytes", "_parts", "copies", "depth", "step")

    def __init__(self) -> None:
        self.copies = True
        self.depth = 0
        """The number of wrappers in the layer that gave it. Layers further in keep nothing."""
        self.step: Step | Callable[[], Step] | None = None
        self._bytes: Any = None
        self._parts: tuple[Any, ...] | None = None

    def keep(self, step: Step, depth: int) -> None:
        self.step, self.depth = step, depth
        obs = step.observation
        if not self.copies:
            is_small = type(obs) is np.ndarray and obs.nbytes <= _WATCHED_BYTES
            self._bytes = obs.tobytes() if is_small else map_tree(_first_bytes, obs)
            return
        # fmt: off
        self._parts = (
            obs.copy() if type(obs) is np.ndarray else map_tree(copied, obs),
            None if step.legal is None else copied(step.legal),
            map_tree(copied, step.info) if step.info else {},
            # Bytes take a third of the time of arrays. On a device, each copy would be a kernel.
            None if type(step.reward) is not np.ndarray else (
                step.reward.tobytes(), step.raw_reward.tobytes(), step.valid.tobytes(), step.first.tobytes(),
                step.terminated.tobytes(), step.truncated.tobytes(), step.crashed.tobytes(),
                step.acting.tobytes(), step.world_done.tobytes(),
            ),
        )
        # fmt: on

    def keep_recipe(self, make: Callable[[], Step], depth: int) -> None:
        """Keep a function that makes the Step anew, as a restore has one."""
        self.step, self.depth, self.copies = make, depth, True

    def copy(self) -> Step:
        """The Step as it was given out, in arrays of its own. From now on, each Step is copied."""
        assert self.step is not None
        if not isinstance(self.step, Step):
            return self.step()
        fields = step_fields(self.step)
        if self._parts is not None:
            fields["observation"], fields["legal"], fields["info"], events = self._parts
            for name, data in zip(_REWARDS + _FLAGS, events or (), strict=False):
                fields[name] = np.frombuffer(
                    data, f"f{len(data) // len(fields[name])}" if name in _REWARDS else bool
                )
        elif self._bytes is not None:
            fields["observation"] = self._observation(fields["observation"])
        self.copies = True
        return Step(**map_tree(copied, fields))

    def _observation(self, obs: Any) -> Any:
        if type(obs) is np.ndarray and isinstance(self._bytes, bytes) and obs.nbytes == len(self._bytes):
            return np.frombuffer(self._bytes, obs.dtype).reshape(obs.shape)
        if map_tree(_first_bytes, obs) != self._bytes:
            self.copies = True
            raise SnapshotError(
                "the latest observation has been changed in place, and these compiled worlds keep no copy of "
                "it before their first snapshot: take one snapshot right after reset()"
            )
        return obs


def copied(x: Any) -> Any:
    """A copy of one field of a Step, or of one column of its info."""
    if type(x) is np.ndarray:
        return copy_containers(x) if x.dtype.hasobject else x.copy()
    return copy(detach(x)) if hasattr(x, "dtype") else copy_containers(x)


def _first_bytes(x: Any) -> bytes | int:
    """A value that changes when all of `x` is written. It does not wait for a device."""
    if type(x) is np.ndarray:
        return x[: _WATCHED_BYTES * len(x) // (x.nbytes or 1) or 1].tobytes()
    return 0 if x.is_inference() else int(x._version)
