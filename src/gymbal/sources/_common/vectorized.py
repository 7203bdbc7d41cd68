"""What the Envs over a natively batched NumPy simulator share. Each world has one row."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.arrays.masks import has_any
from gymbal.batch.base import Advance, BatchEnv
from gymbal.batch.layout import Leaf
from gymbal.batch.results import REWARD, flag, require_no_extra_parts, stack
from gymbal.core.arguments import Seeds
from gymbal.core.errors import SimulatorError, UsageError, as_simulator_error
from gymbal.core.spec import Spec
from gymbal.core.step import FLAGS, Info, Step, one_row_each
from gymbal.transforms.spaces import nearest_zero

T = TypeVar("T")

Played: TypeAlias = tuple[list[Array], Array, Array, Info]
"""New arrays for all worlds: observation leaves, reward, the two flags as `[2, worlds]`, and info."""

_OUTCOME = REWARD, flag("terminated"), flag("truncated")


class Batch(BatchEnv):
    lockstep = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._all = np.arange(spec.num_envs)
        self._latest = self.observations.zeros(spec.num_envs)
        self._live = np.zeros(spec.num_envs, bool)
        self._calm = np.array([[name in ("valid", "acting")] * spec.num_envs for name in FLAGS])
        self._unread = [nearest_zero(leaf.space) for leaf in self.check_actions.layout.leaves]
        """For a world that must be sent an action although its caller gave none."""

    @abstractmethod
    def _play(self, actions: list[Array], moving: Array) -> Played:
        """Step the worlds in `moving`. Info has only their rows, and other rows elsewhere are not read."""

    @abstractmethod
    def _start(self, seeds: Seeds, where: Array, options: dict[str, Any] | None) -> Info:
        """Restart the worlds in `where`, and write what they show into `_latest`."""

    def _reset(self, seeds: Seeds, where: Array, options: dict[str, Any] | None) -> Step:
        read = [seed if chosen else None for seed, chosen in zip(seeds or (), where, strict=False)]
        is_seeded = any(seed is not None for seed in read)
        info = self._start(read if is_seeded else None, where, options) if where.any() else {}
        self._live |= where
        return self._report(where.copy(), where.copy(), *self._nothing(), info)

    def _step(self, actions: list[Array], where: Array) -> Step:
        moving = where & self._live
        reward, ends = self._nothing()
        info: Info = {}
        if moving.any():
            seen, paid, ended, info = self._play(actions, moving)
            reward[moving], ends = paid[moving], ended & moving
            for latest, leaf in zip(self._latest, seen, strict=True):
                latest[moving] = leaf[moving]
        self._live &= ~(ends[0] | ends[1]) & (where | self.spec.can_pause)
        return self._report(moving, np.zeros_like(moving), reward, ends, info)

    def _advance(self, actions: list[Array]) -> Advance:
        final, reward, ends, info = self._play(actions, self._live)
        for latest, leaf in zip(self._latest, final, strict=True):
            latest[...] = leaf
        flags, reset_info = self._calm.copy(), {}
        if has_any(ends):
            flags[:2] = ends
            flags[2:4] = done = ends[0] | ends[1]
            reset_info = self._start(None, done, None)
        return self._latest, final, reward, flags, None, info, reset_info

    def _take_seen(self, seen: Any, worlds: Array, is_fresh: bool = False) -> list[Array]:
        """Checked leaves of our own. With `is_fresh` the simulator keeps no hold on them."""
        try:
            arrays = self.observations.flatten(seen)
        except LookupError as error:
            raise SimulatorError(str(error)) from None
        if self.observations.tuples:
            require_no_extra_parts(self.observations, [seen], [0])
        pairs = zip(self.observations.leaves, arrays, strict=True)
        return [_take(leaf, array, worlds, is_fresh) for leaf, array in pairs]

    def _take_outcome(self, outcome: Any, worlds: Array) -> tuple[Array, Array]:
        """`outcome` is (reward, terminated, truncated)."""
        # The flags are copied when they are joined.
        reward, *ends = (_take(*pair, worlds, True) for pair in zip(_OUTCOME, outcome, strict=True))
        return reward, np.array(ends)

    def _nothing(self) -> tuple[Array, Array]:
        return np.zeros(len(self._all), np.float32), np.zeros((2, len(self._all)), bool)

    def _report(self, valid: Array, first: Array, reward: Array, ends: Array, info: Info) -> Step:
        observation = self.observations.build_copy(self._latest)
        return one_row_each(observation, reward, valid, first, ends, self._live, info=info)


def guard(doing: str, do: Callable[..., T], *args: Any, passes: tuple[type[Exception], ...] = ()) -> T:
    """A batched simulator does not say which world failed, so its first takes the blame."""
    try:
        return do(*args)
    except passes:
        raise
    except Exception as error:
        raise as_simulator_error(error, 0, doing) from error


def require_int32(seeds: Seeds, taker: str) -> None:
    for seed in seeds or ():
        if seed is not None and seed >= 2**31:
            raise UsageError(f"{taker} takes seeds below 2**31, not {seed}")


def _take(leaf: Leaf, values: Any, worlds: Array, is_fresh: bool) -> Array:
    if not isinstance(values, np.ndarray | list | tuple):
        raise SimulatorError(f"{leaf.key} is {type(values).__name__}, not a NumPy array")
    count = values.shape[:1] if isinstance(values, np.ndarray) else (len(values),)
    if count != worlds.shape:
        raise SimulatorError(f"{leaf.key} has {sum(count)} rows, not one for each of {len(worlds)} worlds")
    is_whole = (
        is_fresh and type(values) is np.ndarray and values.dtype == leaf.dtype and leaf.dtype.kind != "f"
    )
    if is_whole and np.shape(values)[1:] == leaf.shape:  # no value can be wrong, so a copy would buy nothing
        return np.asarray(values)
    return stack(leaf, values, worlds)
