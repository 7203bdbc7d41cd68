"""Checks of the small arguments: counts, worlds, masks and seeds."""

from __future__ import annotations

import reprlib
from collections import UserList
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Array, Tensor, dtype_of, is_jax, to_host
from gymbal.arrays.convert import to_device
from gymbal.arrays.masks import BOOL, all_true
from gymbal.arrays.tracing import is_tracer
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec

Seed: TypeAlias = int | Sequence[int | None] | Array | None
Seeds: TypeAlias = list[int | None] | None
"""One seed for each world, or None if no world has one. Under a JAX trace it may be an int32 array."""
WorldOptions: TypeAlias = dict[str, Any] | None
"""What a reset passes on to one simulator."""
ResetOptions: TypeAlias = WorldOptions | list[WorldOptions]
"""The same options for all worlds, or a list with those of each."""

# Odd, so that no two worlds of a run share a seed, and large, so that runs with nearby seeds do not.
_SEED_STRIDE = 2654435761


def check_int(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UsageError(f"{name} must be an integer of at least {least}, not {reprlib.repr(value)}")
    return int(value)


def check_world(world: object, num_envs: int) -> int:
    index = check_int("world", world, 0)
    if index >= num_envs:
        raise UsageError(f"there is no world {index}: the batch has worlds 0 to {num_envs - 1}")
    return index


def check_where(where: ArrayLike | None, num_envs: int) -> Array:
    """A new `[num_envs]` bool array from the `where` of a call. None chooses all worlds."""
    if where is None:
        return all_true(num_envs)
    try:
        mask = np.array(where) if type(where) is np.ndarray else to_host(where)
    except ValueError:
        mask = np.array(where, object)
    if mask.dtype != BOOL or mask.shape != (num_envs,):
        raise UsageError(
            f"where must be a bool mask of shape ({num_envs},), not {mask.dtype} of shape {mask.shape}"
        )
    return mask


def device_where(where: ArrayLike | None, spec: Spec) -> Tensor:
    """`check_where`, with the mask on the batch's device. One that is on a device already is not read."""
    if spec.device is None:
        return check_where(where, spec.num_envs)
    fits = getattr(where, "shape", None) == (spec.num_envs,) and dtype_of(where).kind == "b"
    is_tensor = fits and not isinstance(where, np.ndarray)
    return to_device(where if is_tensor else check_where(where, spec.num_envs), spec.device)


def world_seeds(seed: Seed, num_envs: int) -> Seeds:
    """A seed or None for each world, from the `seed` of a reset. It is None if `seed` is.

    A JAX key stands for an int. A traced seed gives an array of the numbers that its value would give.
    """
    if seed is None:
        return None
    if is_jax(seed):
        from gymbal.arrays.jax import as_number

        number = as_number(seed)
        if is_tracer(number):
            return cast(Seeds, _spread_traced(number, num_envs))
        seed = to_host(number)
    given = seed.tolist() if isinstance(seed, np.ndarray) else seed
    if not isinstance(given, Sequence) or isinstance(given, str | bytes):
        return list(SpreadSeeds(check_int("seed", given, 0), num_envs))
    if len(given) != num_envs:
        raise UsageError(f"seed needs one entry for each of the {num_envs} worlds, but has {len(given)}")
    return [None if each is None else check_int("a seed", each, 0) for each in given]


def _spread_traced(seed: Tensor, num_envs: int) -> Tensor:
    if seed.dtype.kind not in "iu" or seed.shape not in ((), (num_envs,)):
        raise UsageError(f"seed must be a key, an integer, or one for each world, not {seed.aval}")
    if seed.shape:
        return seed
    offsets = SpreadSeeds(0, num_envs).to_array().astype(np.uint32)
    return ((seed.astype(np.uint32) + offsets) & 2**31 - 1).astype(np.int32)


class SpreadSeeds(UserList[int]):
    """The seed of each world, from one seed for all. The list is built only once it is read.

    For thousands of compiled worlds, building it takes longer than a restore, which reads `to_array`.
    """

    def __init__(self, seed: int, num_envs: int) -> None:
        self.seed, self._num_envs = seed, num_envs

    @cached_property
    def data(self) -> list[int]:  # type: ignore[override]
        lows: list[int] = self._low_bits().tolist()
        high_bits = self.seed - self.seed % 2**31
        return [high_bits + low for low in lows] if high_bits else lows

    def to_array(self) -> Array:
        """The seeds as uint64, or OverflowError."""
        return self._low_bits() + np.array(self.seed - self.seed % 2**31, np.uint64)

    def __len__(self) -> int:
        return self._num_envs

    def __contains__(self, seed: object) -> bool:
        return seed is not None and seed in self.data

    def __getitem__(self, index: Any) -> Any:
        return self.data[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self.data)

    def copy(self) -> SpreadSeeds:
        return SpreadSeeds(self.seed, self._num_envs)

    def _low_bits(self) -> Array:
        spread = np.arange(self._num_envs, dtype=np.uint64) * _SEED_STRIDE + self.seed % 2**31
        return spread & 2**31 - 1


def check_options(options: object, num_envs: int) -> ResetOptions:
    if not isinstance(options, list | tuple):
        return _check_world_options(options)
    if len(options) != num_envs:
        raise UsageError(f"options must be a dict, or {num_envs} of them, one a world, not {len(options)}")
    return list(map(_check_world_options, options))


def _check_world_options(options: object) -> WorldOptions:
    if options is None or isinstance(options, dict):
        return options
    if not isinstance(options, Mapping):
        raise UsageError(f"options must be a dict, not {type(options).__name__}")
    return dict(options)


def options_of(options: ResetOptions, world: int) -> WorldOptions:
    """The options of one world."""
    return options[world] if isinstance(options, list) else options


def check_each(values: Any, where: Array) -> list[Any]:
    """The `values` of `set_attr(each=True)`, as a list with an entry for each world."""
    is_listed = isinstance(values, Sequence) and not isinstance(values, str | bytes)
    if not (is_listed or getattr(values, "ndim", 0) > 0):
        raise UsageError(f"with each=True, set_attr takes a list or an array, not {reprlib.repr(values)}")
    if len(values) == len(where):
        return list(values)
    if len(values) != np.count_nonzero(where):
        raise UsageError(f"set_attr needs a value for each of the {len(where)} worlds, not {len(values)}")
    remaining = iter(values)
    return [next(remaining) if is_chosen else None for is_chosen in where.tolist()]


def check_call(args: object, kwargs: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if not isinstance(args, Sequence) or isinstance(args, str | bytes):
        raise UsageError(f"args must be a list or tuple, not {type(args).__name__}: for one, write [value]")
    kwargs = {} if kwargs is None else kwargs
    if not isinstance(kwargs, Mapping) or not all(isinstance(name, str) for name in kwargs):
        raise UsageError(f"kwargs must be a dict of names and values, not {reprlib.repr(kwargs)}")
    return tuple(args), dict(kwargs)
