"""`LatestStep`: the Step that a stack last gave out, kept for a snapshot."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from gymbal._utils.copying import copy_containers
from gymbal.arrays.backend import Array, Tensor, copy, detach, is_jax
from gymbal.arrays.tree import Tree, map_tree
from gymbal.core.errors import SnapshotError
from gymbal.core.step import Step, step_fields
from gymbal.core.text import holds_text

_FEW_BYTES = 8192
_FLAGS = ("valid", "first", "terminated", "truncated", "crashed", "acting", "world_done")


class LatestStep:
    """A copy of the outermost layer's latest Step, whose arrays the caller may change meanwhile.

    A simulator that is a batch itself can step sooner than a large observation is copied. So until the first
    snapshot, only the first rows of one are kept, which show whether it has been changed.
    """

    __slots__ = ("_bytes", "_obs", "_rest", "copies_rest", "depth", "most_bytes", "step")

    def __init__(self) -> None:
        self.most_bytes = _FEW_BYTES
        """How much of each array of the observation is copied."""
        self.copies_rest = True
        """Whether the other fields are, which takes as long as a small compiled step."""
        self.depth = 0
        """The number of wrappers in the layer that gave it. Layers further in keep nothing."""
        self.step: Step | Callable[[], Step] | None = None
        self._obs: Any = None
        self._bytes = b""
        self._rest: tuple[Any, ...] | None = None

    def copy_all(self) -> None:
        """Keep all of each later Step."""
        self.most_bytes, self.copies_rest = sys.maxsize, True

    def copy_least(self) -> None:
        """Keep only the first rows of each later observation."""
        self.most_bytes, self.copies_rest = _FEW_BYTES, False

    def keep(self, step: Step, depth: int) -> None:
        """Copy `step`, which the layer at `depth` is about to give out."""
        self.step, self.depth = step, depth
        self._obs = obs = step.observation
        if type(obs) is not ndarray or obs.dtype.hasobject:
            self._obs = map_tree(self._keep_leaf, obs)
        elif obs.nbytes <= self.most_bytes:
            self._bytes = obs.tobytes()
        else:
            self._bytes = _first_rows(obs)
        if not self.copies_rest:
            self._rest = None
            return
        # fmt: off
        self._rest = (
            None if step.legal is None else copied(step.legal),
            copied_tree(step.info) if step.info else {},
            # Bytes take a third of the time of arrays. On a device, each copy would be a kernel.
            None if type(step.reward) is not ndarray else (
                step.reward.dtype, step.raw_reward.dtype,
                step.reward.tobytes(), step.raw_reward.tobytes(), step.valid.tobytes(), step.first.tobytes(),
                step.terminated.tobytes(), step.truncated.tobytes(), step.crashed.tobytes(),
                step.acting.tobytes(), step.world_done.tobytes(),
            ),
        )
        # fmt: on

    def keep_recipe(self, make: Callable[[], Step], depth: int) -> None:
        """Keep a function that makes the Step anew, as a restore has one."""
        self.step, self.depth = make, depth
        self.copy_all()

    def copy(self) -> Step:
        """The Step as it was given out, in arrays of its own."""
        assert self.step is not None
        self.copy_all()
        if not isinstance(self.step, Step):
            return self.step()
        fields, is_flat = step_fields(self.step), type(self._obs) is ndarray
        fields["observation"] = (
            _as_it_was(self._obs, self._bytes) if is_flat else map_tree(operator.call, self._obs)
        )
        if self._rest is not None:
            fields["legal"], fields["info"], events = self._rest
            if events is not None:
                reward_dtype, raw_dtype, reward, raw_reward, *flags = events
                fields["reward"] = np.frombuffer(reward, reward_dtype)
                fields["raw_reward"] = np.frombuffer(raw_reward, raw_dtype)
                fields |= {name: np.frombuffer(data, bool) for name, data in zip(_FLAGS, flags, strict=True)}
        return Step(**copied_tree(fields))

    def _keep_leaf(self, x: Tensor) -> Callable[[], Tensor]:
        """A function that gives `x` as it is now. It never waits for a device."""
        if type(x) is ndarray and (x.nbytes <= self.most_bytes or holds_text(x)):
            kept = x.copy()
            return lambda: kept
        if is_jax(x) or not hasattr(x, "nbytes"):  # it cannot change, or a check further out refuses it
            return lambda: x
        if x.nbytes <= self.most_bytes:
            kept = copied(x)
            return lambda: kept
        mark = _first_rows(x)
        return lambda: _as_it_was(x, mark)


def copied(x: Any) -> Any:
    """A copy of one field of a Step, or of one column of its info."""
    if type(x) is ndarray:
        return copy_containers(x) if x.dtype.hasobject else x.copy()
    return copy(detach(x)) if hasattr(x, "dtype") else copy_containers(x)


def copied_tree(tree: Tree) -> Tree:
    """`copied` for each leaf. An info has many small columns, so those of numbers take no further call."""
    if type(tree) is not dict:
        return map_tree(copied, tree)
    return {
        name: x.copy() if type(x) is ndarray and not x.dtype.hasobject else copied_tree(x)
        for name, x in tree.items()
    }


def _first_rows(x: Tensor) -> Any:
    """The bytes of an array's first rows, or torch's count of the changes to a tensor."""
    if isinstance(x, ndarray):
        return x[: _FEW_BYTES * len(x) // x.nbytes or 1].tobytes()
    return 0 if x.is_inference() else x._version


def _as_it_was(x: Array, kept: Any) -> Array:
    if isinstance(kept, bytes) and len(kept) == x.nbytes:
        return np.frombuffer(kept, x.dtype).reshape(x.shape)
    if _first_rows(x) != kept:
        raise SnapshotError(
            "the latest observation has been changed in place, and this batch keeps no copy of so large "
            "a one before its first snapshot: take one snapshot right after reset()"
        )
    return x
