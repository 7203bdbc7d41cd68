"""The checks of each observation and reward, as the simulator returns it."""

from __future__ import annotations

import reprlib
from collections import deque
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.arrays.convert import to_numpy
from gymbal.arrays.tree import Tree
from gymbal.batch.actions import integer_bounds
from gymbal.batch.layout import Layout, Leaf
from gymbal.batch.results import SCALAR_REWARD
from gymbal.checks.compare import fingerprint
from gymbal.checks.findings import Notes, Stop
from gymbal.core.text import ANY_TEXT

# To compare large observations is slow, and a buffer that is reused shows early.
_KEPT, _CALLS_WITH_KEEPING = 8, 400


class DataChecker:
    """The checks of each observation and reward. It keeps the latest, to see if they are overwritten."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._kept: deque[tuple[Layout, Tree, list[bytes], str]] = deque(maxlen=_KEPT)
        self._calls = 0

    def observe(self, layout: Layout, tree: Tree, when: str, valid: Array | None = None) -> list[Array]:
        """Copies of an observation's leaves in their spaces' dtypes, as `[rows, ...]`.

        `tree` is one row's, or with `valid` a batch, of which only those rows are judged.
        """
        try:
            parts = layout.flatten(tree)
        except LookupError as error:
            raise Stop("outside-space", f"{when}, {error}") from None
        leaves = [self._leaf(*pair, when, valid) for pair in zip(layout.leaves, parts, strict=True)]
        self._calls += 1
        if self._calls <= _CALLS_WITH_KEEPING:
            self._check_kept()
            self._kept.append((layout, tree, _contents(layout, tree), when))
        return leaves

    def reward(self, reward: Any, rows: int, when: str) -> Array:
        amounts = numbers("reward", reward, rows, when).astype(float)
        if not (is_finite := np.isfinite(amounts)).all():
            self._notes.find("not-finite", f"{when}, reward is {_format(amounts[is_finite.argmin()])}")
        return amounts

    def _check_kept(self) -> None:
        for layout, tree, before, when in self._kept:
            for leaf, old, new in zip(layout.leaves, before, _contents(layout, tree), strict=True):
                if old != new:
                    seen = f"{leaf.key}, as returned {when[0].lower()}{when[1:]}, was overwritten later"
                    self._notes.find("reused-buffer", f"The {seen}: the simulator reuses its buffer")

    def _text(self, leaf: Leaf, value: Any, when: str, valid: Array | None) -> Array:
        texts = np.array([value] if valid is None else value, object)
        is_whole = texts.shape == (1 if valid is None else len(valid),)
        if not (is_whole and all(isinstance(text, str) for text in texts)):
            wanted = "a string" if valid is None else "a string for each row"
            raise Stop("wrong-dtype", f"{when}, {leaf.key} is {reprlib.repr(value)}, not {wanted}")
        for text in texts if valid is None else texts[valid]:
            if leaf.space != ANY_TEXT and text not in leaf.space:
                problem = f"{leaf.key} is {reprlib.repr(text)}, outside its space {leaf.space}"
                self._notes.find("outside-space", f"{when}, {problem}")
        return texts

    def _leaf(self, leaf: Leaf, value: Any, when: str, valid: Array | None) -> Array:
        if leaf.is_text:
            return self._text(leaf, value, when, valid)
        array, shape = _as_numbers(value), leaf.shape if valid is None else (len(valid), *leaf.shape)
        if array is None:
            raise Stop("wrong-dtype", f"{when}, {leaf.key} is {reprlib.repr(value)}, not {leaf.dtype}")
        if array.shape != shape:
            problem = f"{leaf.key} has shape {array.shape}, but its space says {shape}"
            raise Stop("outside-space", f"{when}, {problem}")
        bounds: tuple[Any, Any] = getattr(leaf.space, "low", None), getattr(leaf.space, "high", None)
        is_box = bounds[0] is not None
        # Python's own numbers have no width, and a choice may come as any integer.
        is_exact = is_box and hasattr(value, "dtype")
        if array.dtype != leaf.dtype and (is_exact or (array.dtype.kind == "f" and leaf.dtype.kind != "f")):
            problem = f"{leaf.key} has dtype {array.dtype}, but its space says {leaf.dtype}"
            self._notes.find("wrong-dtype", f"{when}, {problem}")
        array = array[None] if valid is None else array
        with np.errstate(all="ignore"):
            cast = array.astype(leaf.dtype)
        judged = cast if leaf.dtype.kind == "f" else array  # rounding may carry a number across its bound
        low, high = bounds if is_box else integer_bounds(leaf.space) or (0, 1)
        is_finite = np.isfinite(judged)
        is_outside = is_finite & ((judged < low) | (high < judged))
        for code, wrong in ("not-finite", ~is_finite), ("outside-space", is_outside):
            if valid is not None:
                wrong[~valid] = False
            if wrong.any():
                row, *index = np.argwhere(wrong)[0].tolist()
                place = f"{leaf.key}{index or ''}{'' if valid is None else f' of row {row}'}"
                seen = f"{when}, {place} is {_format(array[(row, *index)])}"
                if code == "outside-space":
                    ends = (_format(np.broadcast_to(x, leaf.shape)[tuple(index)]) for x in (low, high))
                    seen += f", outside its space's bounds of {' to '.join(ends)}"
                self._notes.find(code, seen)
        return cast


def numbers(name: str, value: Any, count: int, when: str) -> Array:
    """`value` as a new flat array of `count` numbers."""
    array = _as_numbers(value)
    if array is None or array.size != count:
        wanted = "one number" if count == 1 else f"{count} numbers"
        if name == "reward" and array is not None and array.size > count:
            wanted += f": {SCALAR_REWARD}"
        raise Stop("bad-result", f"{when}, {name} is {reprlib.repr(value)}, not {wanted}")
    return array.flatten()


def _as_numbers(value: Any) -> Array | None:
    try:
        array = np.asarray(to_numpy(value))
        if array.dtype == object and value is not None:
            array = array.astype(float)  # a Fraction
    except (ValueError, TypeError, RuntimeError, OverflowError):
        return None
    return array if array.dtype.kind in "biuf" else None


def _contents(layout: Layout, tree: Tree) -> list[bytes]:
    try:
        return [fingerprint(part) for part in layout.flatten(tree)]
    except LookupError:  # the simulator has emptied its dict
        return [b""] * len(layout.leaves)


def _format(number: Any) -> str:
    return "NaN" if number != number else str(number)
