"""What a transform is told about the call that it serves."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from gymbal.arrays.backend import Tensor, by_row, copy, detach, in_float64, namespace
from gymbal.arrays.portable import PORTABLE, Portable

_NUMBA_DTYPES = frozenset(np.dtype(code) for code in "bBhHiIqQfd")
NEVER = 99
"""More axes than any array has."""


class Context:
    """A stream keeps one, and fills it in anew for each sample.

    NumPy arrays of at least `least_axes` axes go to Numba. `rows` is the size of a batched stream.
    """

    def __init__(self, least_axes: int = 2, *, has_memory: bool = False, rows: int | None = None) -> None:
        self.least_axes = least_axes
        self.memory: dict[Hashable, Tensor] | None = {} if has_memory else None
        """Row state."""
        self.rows = rows
        self.is_training = False
        """It is a call that learns, or would but for `evaluate`."""
        self.learns = False
        self.is_episode = False
        """The first axis is time, and one key may be longer than another."""
        self.first: Tensor | None = None
        self.chosen: Any = None
        """With NumPy, the arrays hold only the valid rows. This is their index, or None for all."""
        self.valid: Tensor | None = None
        """On a device, counting those rows would wait for it. So the arrays hold all, and this masks them."""
        self.empty: Any = np.empty
        self._compiled: Portable | None = None

    def body(self, x: Tensor) -> Portable:
        """The primitives for `x`."""
        if (
            type(x) is not np.ndarray
            or x.ndim < self.least_axes
            or x.dtype not in _NUMBA_DTYPES
            or not x.size
        ):
            return PORTABLE
        if self._compiled is None:
            from gymbal.arrays.compiled import Compiled

            self._compiled = Compiled(self.empty)
        return self._compiled

    def example(self, space: Any) -> Tensor:
        """An array like those of a plain step."""
        return np.empty((self.rows or 0, *space.shape), space.dtype)

    def recall(self, name: Hashable) -> Tensor | None:
        """The state of this call's rows: None at first, and zeros for a row that has had none."""
        assert self.memory is not None
        state = self.memory.get(name)
        return state if state is None or self.chosen is None else state[self.chosen]

    def remember(self, name: Hashable, state: Tensor) -> Tensor:
        """Keep `state`, which nothing else may hold, for the valid rows. Returns that of all rows."""
        assert self.memory is not None
        whole = self.memory.get(name)
        if self.chosen is not None:
            whole = np.zeros((self.rows or 0, *state.shape[1:]), state.dtype) if whole is None else whole
            if whole.dtype is not state.dtype:
                whole = whole.astype(np.result_type(whole, state))
            whole[self.chosen] = state
        elif self.valid is not None:
            with in_float64(state):
                xp = namespace(state)
                whole = xp.where(
                    by_row(self.valid, state), state, xp.zeros_like(state) if whole is None else whole
                )
        else:
            whole = state
        self.memory[name] = whole
        return whole

    def repeat(self, key: str, y: Tensor) -> Tensor:
        """The output `y` for all rows, where an invalid row has its last one again."""
        assert self.memory is not None
        if self.chosen is not None:
            whole = self.remember(key, y)
            out = self.empty(whole.shape, whole.dtype)
            out[...] = whole
            return out
        if self.valid is not None:
            y = self.remember(key, y)
        last = self.memory.get(key)
        if (
            type(last) is np.ndarray
            and last.dtype is y.dtype
            and last.shape == y.shape
            and self.valid is None
        ):
            last[...] = y
        else:
            self.memory[key] = copy(detach(y))
        return y

    def spread(self, y: Tensor) -> Tensor:
        """The output `y` for all rows, where an invalid row has 0."""
        if self.chosen is None:
            return y if self.valid is None else namespace(y).where(by_row(self.valid, y), y, 0)
        whole = np.zeros((self.rows or 0, *y.shape[1:]), y.dtype)
        whole[self.chosen] = y
        return whole
