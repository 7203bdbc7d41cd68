"""Transforms that change which keys there are: `Concat`, `Rename` and `Select`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np

from gymbal.arrays.backend import cast, dtype_of, namespace
from gymbal.arrays.coefficients import FLOAT32
from gymbal.core.errors import UsageError
from gymbal.transforms.base import Keys, Transform, bound_spaces, check_keys
from gymbal.transforms.context import Context
from gymbal.transforms.numbers import DtypeRestorer, survives_float32
from gymbal.transforms.samples import Sample
from gymbal.transforms.spaces import Spaces, bounds, box, root_of, under

Pairs: TypeAlias = tuple[tuple[str, str], ...]


class Concat(Transform):
    """Joins arrays along their last axis, under one key. It needs spaces. The inverse splits them again.

    A single number counts as a vector of one. If any part is a float, so is the whole.

    Args:
        keys: The parts, in their order. A sample must have all of them or none.
        out: The key that replaces them.
    """

    inverse_kind = "exact"
    needs_space = True

    def __init__(self, keys: Keys, out: str) -> None:
        super().__init__(keys)
        if not isinstance(out, str) or not out:
            raise UsageError(f"out must be one key, not {out!r}")
        self._out, self.out_keys = out, (out,)

    def map_spaces(self, spaces: Spaces) -> Spaces:
        parts = bound_spaces(self)
        shapes = {key: space.shape or (1,) for key, space in parts.items()}
        if len({shape[:-1] for shape in shapes.values()}) > 1:
            raise UsageError(
                f"Concat joins along the last axis, so it cannot take {shapes}: Flatten them first"
            )
        rest = {key: space for key, space in spaces.items() if key not in parts}
        if self._out in rest:
            raise UsageError(f"Concat would overwrite {self._out!r}")
        dtypes = [space.dtype for space in parts.values()]
        floats = [dtype for dtype in dtypes if dtype.kind == "f"]
        self._dtype = (
            np.result_type(*floats, np.float32) if 0 < len(floats) < len(dtypes) else np.result_type(*dtypes)
        )
        if self._dtype.kind == "f" and not all(map(survives_float32, parts.values())):
            self.inverse_kind = "lossy"
        edges = pairwise(accumulate((shape[-1] for shape in shapes.values()), initial=0))
        self._cuts = {
            key: (slice(begin, end) if space.shape else begin, DtypeRestorer(space.dtype, space))
            for (key, space), (begin, end) in zip(parts.items(), edges, strict=True)
        }
        low, high = (
            self._join(dict(zip(parts, sides, strict=True)))
            for sides in zip(*map(bounds, parts.values()), strict=True)
        )
        return rest | {self._out: box(low, high, low.shape, self._dtype)}

    def _join(self, sample: Sample) -> Any:
        dtype = self._dtype
        if dtype.kind != "f":  # an array that is not of its space's dtype must not wrap
            came = [dtype_of(sample[key]) for key in bound_spaces(self)]
            dtype = FLOAT32 if any(each.kind == "f" for each in came) else np.result_type(dtype, *came)
        arrays = [cast(sample[key], dtype) for key in bound_spaces(self)]
        arrays = [
            x if space.shape else x[..., None]
            for x, space in zip(arrays, bound_spaces(self).values(), strict=True)
        ]
        if len({(tuple(x.shape[:-1]), namespace(x)) for x in arrays}) > 1:
            shapes = {key: tuple(sample[key].shape) for key in bound_spaces(self)}
            raise UsageError(f"Concat needs arrays of one library with equal leading axes, not {shapes}")
        return namespace(arrays[0]).concat(arrays, axis=-1)

    def apply(self, sample: Sample, context: Context) -> None:
        parts = bound_spaces(self)
        missing = [key for key in parts if key not in sample]
        if len(missing) == len(parts):
            return
        if missing:
            raise UsageError(f"{self!r} needs all of its keys or none, but the sample lacks {missing}")
        if self._out in sample and self._out not in parts:
            raise UsageError(f"Concat would overwrite {self._out!r}")
        joined = self._join(sample)
        for key in parts:
            del sample[key]
        sample[self._out] = joined

    def invert(self, sample: Sample, context: Context) -> None:
        if self._out in sample:
            joined = sample.pop(self._out)
            for key, (cut, restore) in self._cuts.items():
                if key in sample:
                    raise UsageError(f"the inverse of Concat would overwrite {key!r}")
                part = joined[..., cut]
                sample[key] = part if dtype_of(part) == restore.dtype else restore(part, key)


class Rename(Transform):
    """Renames keys. The inverse names them back.

    Args:
        names: `{old: new}`. If `old` is a nest, all keys under it move.

    >>> Rename({"observation.pixels": "camera"})({"observation.pixels.top": 1}).keys()
    dict_keys(['camera.top'])
    """

    inverse_kind = "exact"
    takes_text = True

    def __init__(self, names: Mapping[str, str]) -> None:
        if not isinstance(names, Mapping):
            raise UsageError(f"Rename takes a dict of old and new keys, not {names!r}")
        super().__init__(check_keys(list(names), "the old keys"))
        self.out_keys = check_keys(list(names.values()), "the new keys")
        self._forward = tuple(zip(self.keys, self.out_keys, strict=True))
        self._backward = tuple((new, old) for old, new in self._forward)

    def map_spaces(self, spaces: Spaces) -> Spaces:
        # Only what moved comes back, though other keys may share its new nest.
        self._backward = tuple((_renamed(key, self._forward), key) for key in bound_spaces(self))
        return _move(spaces, self._forward)

    def apply(self, sample: Sample, context: Context) -> None:
        _replace(sample, _move(sample, self._forward))

    def invert(self, sample: Sample, context: Context) -> None:
        _replace(sample, _move(sample, self._backward))


@lru_cache(1024)
def _renamed(key: str, names: Pairs) -> str:
    matches = [(old, new) for old, new in names if under(old, [key])]
    old, new = max(matches, key=lambda pair: len(pair[0]), default=(key, key))
    return new + key[len(old) :] if matches else key


def _move(given: Mapping[str, Any], names: Pairs) -> dict[str, Any]:
    moved: dict[str, Any] = {}
    for key, value in given.items():
        if (new := _renamed(key, names)) in moved:
            raise UsageError(f"Rename would give two keys the name {new!r}")
        moved[new] = value
    return moved


def _replace(sample: Sample, result: Sample) -> None:
    sample.clear()
    sample |= result


class Select(Transform):
    """Keeps `keys`, and drops all others. The inverse cannot bring those back.

    The action and the reward stay too, unless `keys` names a part of them.
    """

    inverse_kind = "lossy"
    takes_text = True

    def _keep(self, given: Mapping[str, Any]) -> dict[str, Any]:
        wanted = (*self.keys, *({"action", "reward"} - set(map(root_of, self.keys))))
        kept = {name for key in wanted for name in under(key, given)}
        return {key: value for key, value in given.items() if key in kept}

    def map_spaces(self, spaces: Spaces) -> Spaces:
        return self._keep(spaces)

    def apply(self, sample: Sample, context: Context) -> None:
        _replace(sample, self._keep(sample))

    def invert(self, sample: Sample, context: Context) -> None:
        pass  # the keys that were kept are unchanged
