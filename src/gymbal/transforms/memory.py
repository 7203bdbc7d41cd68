"""`StreamContext`: the context of samples that come in their order, with the state of each row."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy import ndarray

from gymbal.arrays import hashing
from gymbal.arrays.backend import (
    Array,
    Tensor,
    blank,
    copy,
    in_float64,
    is_jax,
    is_numpy,
    jit_on_jax,
    namespace,
    to_device_of,
)
from gymbal.arrays.buffer_pool import LEAST_BYTES, Recycling
from gymbal.arrays.masks import has_all, has_any, select
from gymbal.core.errors import UsageError
from gymbal.transforms.context import NEVER, Context, seed_words

HAS_BEGUN, OUTPUT = ".has_begun", "output."
_STAGE, _SEED, _DRAWS = "stage", "seed", "draws."


class StreamContext(Context):
    """A context whose `state` holds arrays `[rows, ...]`. Without `rows` they lack that axis.

    | name | array |
    |---|---|
    | `stage3.NAME` | What that stage remembered. |
    | `stage3.NAME.has_begun` | Whether it has in this episode, if it uses `recall`. |
    | `seed`, `draws.stage3.` | The row's seed, and the number of that stage's draws since. |
    | `output.KEY` | The row's last output. |
    """

    def __init__(self, rows: int | None, has_large_arrays: bool = False) -> None:
        # Without rows there is no Numba, so that a robot never waits for a compiler.
        super().__init__(NEVER if rows is None else 1)
        self.rows, self.has_memory = rows, True
        self.index: slice | Array | None = None
        """The rows that the arrays hold, or None for all, as always on a device."""
        self.state: dict[str, Tensor] = {}
        self.has_changed = False
        """Whether `state` was written since this was last set to False."""
        self._unchanged: dict[str, Tensor] = {}
        self.echoed: tuple[Array, Array] | None = None
        """The last result of `with_echo`, and the array of `state` that has its copy."""
        if rows and has_large_arrays:
            self._empty = Recycling(rows)

    def recall(self, name: str, initial: Tensor, *, copy: bool = True) -> Tensor:
        if initial is None:
            raise UsageError(f"recall({name!r}) needs an `initial` array, for the rows that have nothing yet")
        name, index = self.scope + name, self.index
        value = self.state.get(name)
        if self.rows is not None:
            has_begun = self.state.get(name + HAS_BEGUN)
            if has_begun is None:
                has_begun = self.state[name + HAS_BEGUN] = np.full(self.rows, value is not None)
            if value is not None and index is not None:
                value, has_begun = value[index], has_begun[index]
            if value is None or (type(has_begun) is ndarray and not has_any(has_begun)):
                value = None
            elif type(has_begun) is not ndarray or not has_all(has_begun):
                return _where(has_begun, value, initial)
        if value is None:
            value = initial
        return _copied(value) if copy else value

    def peek(self, name: str) -> Tensor | None:
        value = self.state.get(self.scope + name)
        return value if value is None or self.index is None else value[self.index].copy()

    def remember(self, name: str, value: Tensor | None) -> None:
        name, state = self.scope + name, self.state
        if value is state.get(name):
            return
        self._note_change()
        if value is None:
            del state[name]
            state.pop(name + HAS_BEGUN, None)
            return
        self.write(name, value)
        if name + HAS_BEGUN in state:
            self._set_rows(name + HAS_BEGUN)

    def undo(self) -> None:
        """Take back the changes since `has_changed` was False. It cannot undo writes through an `index`."""
        self.state.clear()
        self.state.update(self._unchanged)
        self.has_changed = False

    def write(self, name: str, value: Tensor) -> Tensor:
        """Copy the valid rows of `value` into the state. Returns the array of all rows."""
        whole = self.state.get(name)
        if self.index is not None:
            if whole is None:
                whole = blank((self.rows or 0, *value.shape[1:]), value.dtype)
            elif whole.dtype is not value.dtype:
                whole = whole.astype(np.result_type(whole, value))
            whole[self.index] = value
        elif self.valid is not None:
            whole = _where(self.valid, value, whole)
        else:
            whole = value.copy() if type(value) is ndarray else _copied(value)
        self.state[name] = whole
        return whole

    def begin_episodes(self, first: Tensor | None = None, rows: slice | Array | None = None) -> None:
        """Forget what the rows in the mask `first` have remembered. With None, forget all but the seeds.

        `rows` is an index of the same rows, if one is at hand, which is quicker.
        """
        state = self.state
        if first is None:
            for name in [name for name in state if not name.startswith((_SEED, _DRAWS))]:
                del state[name]
            return
        self._note_change()
        for name, value in state.items():
            if not name.startswith(_STAGE) or name + HAS_BEGUN in state:
                continue
            if type(first) is ndarray and type(value) is ndarray:
                value[first if rows is None else rows] = 0
            else:
                state[name] = _where(~first, to_device_of(value, first), None)

    def seed(self, seeds: Sequence[int | None], salt: str, agents: int = 1, where: Tensor = None) -> None:
        """Restart the draws of each world in `where` that has a seed. Its rows are its `agents`."""
        if is_jax(seeds):
            is_seeded = np.ones(len(seeds), bool)
        else:
            if where is not None and not is_jax(where):
                chosen, where = where.tolist(), None
                seeds = [seed if is_chosen else None for seed, is_chosen in zip(seeds, chosen, strict=True)]
            is_seeded = np.array([seed is not None for seed in seeds])
        is_seeded = (is_seeded if where is None else where & is_seeded).repeat(agents)
        by_agent = np.stack([np.zeros(agents), np.arange(agents)], axis=1).astype(np.int32)
        words = seed_words(seeds, salt).repeat(agents, axis=0) ^ np.tile(by_agent, (len(seeds), 1))
        if self.rows is None:
            words, is_seeded = words[0], is_seeded[0, ...]
        self.state[_SEED] = namespace(is_seeded).where(
            is_seeded[..., None], words, self.state.get(_SEED, words)
        )
        for name, count in self.state.items():
            if name.startswith(_DRAWS):
                self.state[name] = _where(~is_seeded, count, None)

    def row_numbers(self) -> Array | None:
        if self.rows is None:
            return None
        return np.arange(self.rows)[slice(None) if self.index is None else self.index]

    def uniform(self, like: Tensor) -> Tensor:
        if _SEED not in self.state:
            self.seed([None] * (self.rows or 1), "")
        name, words = _DRAWS + self.scope, self.state[_SEED]
        count = self.state.setdefault(name, np.zeros(words.shape[:-1], np.int32))
        self.state[name] = count = to_device_of(count, like)
        if self.index is not None:
            words, count = words[self.index], count[self.index]
        result = hashing.uniform(to_device_of(words, like), count, like, self.scope)
        self._note_change()
        self.write(name, count + 1)
        return result

    def with_echo(self, key: str, shape: tuple[int, ...], compute: Callable[[Array | None], Array]) -> Array:
        last = self.state.get(OUTPUT + key)
        has_all_rows = self.index is None and self.valid is None
        if not has_all_rows or type(last) is not ndarray or (last.shape, last.dtype) != (shape, np.float32):
            return compute(None)
        self._note_change()
        self.echoed = compute(last), last
        return self.echoed[0]

    def keep_output(self, last: Array, y: Array) -> None:
        """Copy `y` into `last`, unless `with_echo` has done so."""
        if self.echoed is None or self.echoed[0] is not y or self.echoed[1] is not last:
            last[...] = y

    def all_rows(self, whole: Array) -> Array:
        """A copy of an array of all rows, for the caller to keep."""
        if whole.nbytes < LEAST_BYTES:
            return whole.copy()
        result = self._empty(whole.shape, whole.dtype)
        result[...] = whole
        return result

    def _note_change(self) -> None:
        if not self.has_changed:
            self._unchanged, self.has_changed = self.state.copy(), True

    def _set_rows(self, name: str) -> None:
        """Set a mask in the valid rows."""
        if self.index is not None:
            self.state[name][self.index] = True
        elif self.valid is not None:
            self.state[name] = to_device_of(self.state[name], self.valid) | self.valid
        else:
            self.state[name] = np.ones(self.rows or 0, bool)


def _copied(value: Tensor) -> Tensor:
    if is_numpy(value):
        return value.copy()
    if isinstance(value, int | float):
        return value
    with in_float64(value):
        return copy(value)


def _where(rows: Tensor, value: Tensor, other: Tensor | None) -> Tensor:
    """`value` in the rows of the mask, and `other` or zeros in the rest."""
    with in_float64(value):
        return _select_or_blank(rows, value, other)


@jit_on_jax
def _select_or_blank(rows: Tensor, value: Tensor, other: Tensor | None) -> Tensor:
    if other is None:
        other = blank((), value.dtype) if hasattr(value.dtype, "kind") else namespace(value).zeros_like(value)
    return select(rows, value, other)
