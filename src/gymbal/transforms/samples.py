"""Samples: flat dicts of arrays, with dotted keys, and their checks."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import product
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from array_api_compat import is_array_api_obj

from gymbal.arrays.backend import Array, Tensor, is_numpy
from gymbal.arrays.tree import Tree
from gymbal.batch.layout import Layout
from gymbal.core.errors import UsageError
from gymbal.core.text import TEXT, TEXT_ADVICE, is_text
from gymbal.transforms.spaces import ROOTS, Space, Spaces, all_under, root_of, under

Sample: TypeAlias = dict[str, Any]

_WORD = re.compile(r"[^\W\d_]+|\d+")
_MOST_KEY_SETS = 64


def as_array(value: Any, key: str, space: Space = None) -> Tensor:
    """Plain numbers become a NumPy array, of the space's dtype if that holds them."""
    if not is_numpy(value) and is_array_api_obj(value):
        return value
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        array = None
    if array is None or array.dtype.kind not in "biuf":
        raise _not_numbers(value, key)
    if space is None or is_numpy(value):
        return array
    with np.errstate(all="ignore"):
        cast = array.astype(space.dtype)
    return cast if space.dtype.kind == "f" or (cast == array).all() else array


def as_text(value: Any, key: str) -> Array:
    """A string, or a list or array of them, as an array of objects."""
    if not is_strings(value):
        raise UsageError(f"{key} must be a string or an array of strings, not {reprlib.repr(value)}")
    return np.asarray(value, TEXT)


def is_strings(value: Any) -> bool:
    """Whether `value` is a string, or a list or array of them."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "UTO" and all(isinstance(entry, str) for entry in value.flat)
    if isinstance(value, list | tuple):
        return bool(value) and all(map(is_strings, value))
    return isinstance(value, str)


def as_array_or_text(value: Any, key: str) -> Tensor:
    return as_text(value, key) if is_strings(value) else as_array(value, key)


class Hop(NamedTuple):
    """One stage's keys, in the direction of travel."""

    nests: Sequence[str]
    """The keys that it was built with. Once it is bound, `reads` has the arrays under them."""
    reads: list[str]
    writes: list[str]

    def moves(self) -> list[tuple[str, str]]:
        """Each key that it reads, with a new key that comes of it."""
        reads = list(dict.fromkeys(self.reads))
        pairs = (
            zip(reads, self.writes, strict=True)
            if len(reads) == len(self.writes)
            else product(reads, self.writes)
        )
        return [(old, new) for old, new in pairs if not all_under(reads, [new])]


class SampleCheck:
    """Refuses a sample that would pass through a pipeline raw, or that does not fit its spaces.

    `flow` has the spaces between the stages, in the direction of travel.
    """

    def __init__(self, hops: Sequence[Hop], flow: Sequence[Spaces]) -> None:
        self._hops, self._spaces = hops, flow[0]
        self._read = [key for hop in hops for key in hop.reads]
        self._bound = {key for spaces in flow for key in spaces}
        self._accepted: set[tuple[str, ...]] = set()

    def check(self, sample: Mapping[str, Any], leading: tuple[int, ...] | None = None) -> Sample:
        """A dict of our own. Its arrays end in the shapes of their spaces, and begin with any `leading`."""
        if not isinstance(sample, Mapping):
            raise UsageError(
                f"a sample is a dict of arrays, such as {{'action': x}}, not {type(sample).__name__}"
            )
        keys = tuple(_dotted_keys(sample))
        is_flat = keys == tuple(sample)
        if not is_flat or keys not in self._accepted:
            self._check_keys(keys, sample)
            if len(self._accepted) < _MOST_KEY_SETS and is_flat:
                self._accepted.add(keys)
        result = dict(sample)
        for key, value in sample.items():
            if key in self._spaces:
                result[key] = fit_to_space(value, key, self._spaces[key], leading)
            elif key == "reward" and key in self._read:  # it needs no space
                result[key] = as_array(value, key)
        return result

    def _check_keys(self, keys: tuple[str, ...], sample: Mapping[str, Any]) -> None:
        for key in sample:
            parts = [name for name in under(str(key), self._spaces or self._read) if name != key]
            if parts and not self._knows(key) and not all_under(parts, sample):
                raise UsageError(f"a sample is flat: in place of {key!r}, give {list(dict.fromkeys(parts))}")
            if isinstance(sample[key], Mapping) and root_of(str(key)) in map(root_of, self._read):
                raise _not_numbers(sample[key], key)
            dotted = str(key).replace("/", ".")
            if dotted not in keys and not self._knows(key) and all_under(self._read, [dotted]):
                raise _would_pass_raw(dotted, key)
        self._require_no_shortcut(keys)
        written = {key for hop in self._hops for key in hop.writes}
        present = list(keys)
        for nests, reads, writes in self._hops:
            for wanted in reads:
                if not under(wanted, present):
                    # A sample may come with a key under its new name already.
                    suspects = [key for key in present if key not in written or key not in keys]
                    self._require_no_stranger(wanted, suspects, nests)
            if all_under(reads, present):
                present += writes
        bound_roots = set(map(root_of, self._spaces))
        could_be_meant = [key for key in keys if self._knows(key) or root_of(key) in {*ROOTS} - bound_roots]
        if self._read and keys and not could_be_meant:
            raise UsageError(
                f"the pipeline takes {list(self._spaces or dict.fromkeys(self._read))}, "
                f"but the sample has none of them: its keys are {list(keys)}"
            )

    def _require_no_stranger(self, wanted: str, keys: list[str], nests: Sequence[str]) -> None:
        """Refuse an unknown key that is spelt like the missing one, or lies in the same named nest."""
        neighbours = all_under([nest for nest in nests if under(nest, [wanted])], keys)
        for key in keys:
            if not self._knows(key) and (key in neighbours or _resembles(key, wanted)):
                raise _would_pass_raw(wanted, key)

    def _require_no_shortcut(self, keys: tuple[str, ...]) -> None:
        """Refuse a key under a later name, which would miss a stage that takes its earlier one."""
        present, written = list(keys), list[str]()
        for hop in self._hops:
            for old, new in hop.moves():
                if under(old, present):
                    present.append(new)
                elif earlier := [key for key in written if under(key, [old]) or under(old, [key])]:
                    for key in under(new, keys):
                        if key not in self._spaces and not all_under(earlier, [key]):
                            raise _would_pass_raw(old, key)
            written += hop.writes

    def _knows(self, key: str) -> bool:
        return (
            key in self._bound
            or key in self._read
            or (not self._bound and bool(all_under(self._read, [key])))
        )


def fit_to_space(value: Any, key: str, space: Space, leading: tuple[int, ...] | None) -> Tensor:
    """`value` as an array of the right shape. Where `leading` is empty, an action may be `[n, ...]`."""
    if isinstance(value, str) and is_text(space) and not leading:
        return value
    array = as_text(value, key) if is_text(space) else as_array(value, key, space)
    shape = tuple(array.shape)
    if leading is None:
        if shape[max(len(shape) - len(space.shape), 0) :] != space.shape:
            raise UsageError(f"{key} has shape {shape}, but its space says {space.shape}")
    elif shape != (*leading, *space.shape):
        is_window = not leading and root_of(key) == "action" and shape[1:] == space.shape
        if not is_window:
            raise UsageError(f"{key} has shape {shape}, but it should be {(*leading, *space.shape)}")
    return array


def as_sample(layout: Layout, tree: Tree) -> Sample:
    """The arrays of a tree by dotted key."""
    return {layout.root: tree} if layout.is_flat else {leaf.key: leaf.pick(tree) for leaf in layout.leaves}


def as_tree(layout: Layout, sample: Sample) -> Tree:
    """The tree of a layout's arrays in a sample."""
    return layout.build([sample[leaf.key] for leaf in layout.leaves])


def _dotted_keys(sample: Mapping[Any, Any], prefix: str = "") -> Iterator[str]:
    for key, value in sample.items():
        if isinstance(value, Mapping):
            yield from _dotted_keys(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}"


def _resembles(key: str, wanted: str) -> bool:
    """Whether `key` is `wanted`, or lies under it, but for its root, case, separators or a few letters."""
    if wanted.partition(".")[2] == key:
        return True
    words = _WORD.findall(wanted.lower())
    parts = re.split("[./]", key.lower())
    for count in range(1, len(parts) + 1):
        given = _WORD.findall(".".join(parts[:count]))
        if len(given) == len(words) and all(map(_is_alike, given, words)):
            return True
    return False


def _is_alike(one: str, other: str) -> bool:
    shorter, longer = sorted((one, other), key=len)
    if len(shorter) < 3 or shorter.isdigit():  # cam_a is no misspelling of cam_b
        return one == other
    return longer.startswith(shorter) or SequenceMatcher(None, one, other).ratio() >= 0.8


def _would_pass_raw(wanted: str, key: str) -> UsageError:
    return UsageError(
        f"the pipeline reads {wanted!r}, but the sample has {key!r}, which would pass raw: "
        "rename it, or leave it out"
    )


def _not_numbers(value: Any, key: str) -> UsageError:
    if isinstance(value, Mapping):
        return UsageError(
            f"a sample is flat: in place of {key!r}, give {[f'{key}.{name}' for name in value]}"
        )
    advice = f": if it is text, {TEXT_ADVICE}" if is_strings(value) else ""
    return UsageError(f"{key} must be an array of numbers, not {reprlib.repr(value)}{advice}")
