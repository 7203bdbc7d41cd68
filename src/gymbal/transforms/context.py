"""`Context`: what a transform is told about the call that it serves, and the tools that it gets."""

from __future__ import annotations

import secrets
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gymbal.arrays import hashing
from gymbal.arrays.backend import Array, Tensor, is_jax, to_device_of
from gymbal.arrays.portable import PORTABLE, Portable
from gymbal.arrays.tracing import is_under_jit
from gymbal.core.errors import UsageError

_NUMBA_DTYPES = frozenset(np.dtype(code) for code in "bBhHiIqQfd")
NEVER = 99
"""More axes than any array has."""


class NoMemoryError(UsageError):
    """A transform asked for row state in a call that has none."""


class Context:
    """The second argument of `Transform.apply` and `invert`. This base class serves a plain batch.

    In a stream with rows and in an Env, the first axis of each array is the rows. Only valid rows change
    their state. With NumPy, `apply` is given only those.
    """

    def __init__(self, numba_axes: int = 2) -> None:
        """NumPy arrays of at least `numba_axes` axes go to Numba."""
        self.has_memory = False
        """Whether samples come in their order, so that `recall` and `remember` work."""
        self.learns = False
        """Whether a transform that learns should do so from this sample."""
        self.is_training = False
        """Whether the call learns, or would but for `evaluate`."""
        self.is_training_data = False
        """Whether the sample is a dataset's, read for training. Nothing learns from it."""
        self.is_env = False
        """Whether the sample is an Env's, and not a robot's, a dataset's or a graph's."""
        self.is_episode = False
        """Whether the first axis is time, along which one key may be longer than another."""
        self.first: Tensor | None = None
        """The mask of the rows that begin an episode, or None if none does."""
        self.valid: Tensor | None = None
        """The mask of the rows to learn from, or None for all that were given."""
        self.rows: int | None = None
        """The size of a stream with rows, or of an Env."""
        self.scope = ""
        """The plan's name for the stage that is running."""
        self.history_scopes: frozenset[str] = frozenset()
        """The names of the stages whose results a later stage keeps as history."""
        self.portable = PORTABLE
        """The primitives for all but NumPy's batches."""
        self._numba_axes = numba_axes
        self._empty: Callable[[tuple[int, ...], np.dtype[Any]], Array] = np.empty

    @property
    def augments(self) -> bool:
        """Whether a transform that augments, such as a random crop, should do so now."""
        return self.learns or self.is_training_data

    @property
    def feeds_history(self) -> bool:
        """Whether a later stage, such as a `Stack`, keeps what this one gives now for the next samples."""
        return self.has_memory and self.scope in self.history_scopes

    def recall(self, name: str, initial: Tensor, *, copy: bool = True) -> Tensor:
        """A copy of what this transform last remembered under `name`, in each row's current episode.

        A row that has nothing yet gets its part of `initial`. Without `copy`, the result may be the state
        itself, and is `initial` itself if no row has anything: neither change it nor hand it on.
        """
        return self.peek(name)

    def peek(self, name: str) -> Tensor | None:
        """The state itself, uncopied for speed. Later calls overwrite it, and a row without any holds zeros.

        If no row has anything the result may be None, which must lead to the same numbers as zeros.
        """
        raise NoMemoryError(
            "needs history: use pipeline.stream(), pipeline.replay(episode), update(sample, episode=True) "
            "or Transformed. A transform of your own must also set `history`"
        )

    def remember(self, name: str, value: Tensor | None) -> None:
        """Keep a copy of `value`, which has the sample's rows, until their episodes end. None forgets it."""
        self.peek(name)

    def row_numbers(self) -> Array | None:
        """The number of each row that was given, or None if the call has no rows."""
        return None

    def uniform(self, like: Tensor) -> Tensor:
        """Random float32 numbers between 0 and 1, of the shape of `like` and on its device."""
        if is_under_jit(like):
            raise UsageError("under jax.jit every call would draw the same: use replay(episode, seed=...)")
        words = to_device_of(seed_words([None])[0], like)
        return hashing.uniform(words, to_device_of(np.zeros((), np.int32), like), like)

    def normal(self, like: Tensor) -> Tensor:
        """Standard normal float32 numbers, of the shape of `like` and on its device."""
        return hashing.as_normal(self.uniform(like), self.uniform(like))

    def primitives(self, x: Tensor) -> Portable:
        """The array primitives for `x`: Numba's for a NumPy batch, and else those over the array API."""
        if type(x) is np.ndarray and x.ndim >= self._numba_axes and x.dtype in _NUMBA_DTYPES and x.size:
            from gymbal.arrays.compiled import Compiled

            return Compiled(self._empty)
        return self.portable

    def with_echo(self, key: str, shape: tuple[int, ...], compute: Callable[[Array | None], Array]) -> Array:
        """`compute(echo)`, a float32 result for `key`, which also fills the array `echo` unless it is None.

        A batch keeps its last output. A large one is bound by its passes through memory, so a kernel that
        writes both copies at once saves time.
        """
        return compute(None)


class EpisodeContext(Context):
    """The context of a whole episode at once. It notes a read of `first`, which has no mask here.

    No one mask would fit, since the keys may differ in length. Such stages must be run frame by frame.
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_episode, self.was_first_read = True, False

    @property
    def first(self) -> Tensor | None:
        self.was_first_read = True
        return None

    @first.setter
    def first(self, mask: Tensor | None) -> None:
        pass


def seed_words(seeds: Sequence[int | None] | Tensor, salt: str = "") -> Tensor:
    """Two int32 words for each seed, random for None. Different salts give unrelated draws."""
    if is_jax(seeds):  # they are traced, and below 2**31
        return seed_words([0], salt) ^ (np.array([1, 0], np.int32) * seeds[:, None])  # type: ignore[call-overload]
    mixed = zlib.crc32(salt.encode()) << 32
    numbers = [secrets.randbits(64) if seed is None else (seed ^ mixed) % 2**64 for seed in seeds]
    return np.array(numbers, np.uint64).view(np.int32).reshape(-1, 2)
