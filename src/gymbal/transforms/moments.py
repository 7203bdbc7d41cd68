"""`Moments`: a running mean and variance that can be saved, and merged with those of its copies."""

from __future__ import annotations

import hashlib
import math
import os
import secrets
import weakref
import zlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array, Tensor
from gymbal.arrays.buffer_pool import LEAST_BYTES
from gymbal.arrays.coefficients import FLOAT32, FLOAT64, LEAST_COUNT, Running
from gymbal.arrays.portable import PORTABLE, ArrayFunction
from gymbal.arrays.tracing import carried_run, is_carrying_state, is_jitting, is_tracer
from gymbal.core.errors import UsageError
from gymbal.stats.moments import merge
from gymbal.transforms.context import Context
from gymbal.transforms.numbers import check_real

_NEGATIVE = np.array([[-1], [1], [-1]])
"""To merge with a table times this is to take its data out."""
_MOST_ORIGINS = 16
_LIVING: weakref.WeakSet[Moments] = weakref.WeakSet()


class Moments(Running):
    """A running mean and variance, for a transform that learns.

    Each object that learns is a *source*, and so is each of its copies. A ledger has every source's count,
    and the latest sources' own moments, so that `merge` counts what two objects have in common once.

    Args:
        shape: The shape of one row's array.
        clip: The limit on the size of its results, or None for none.
        centre: Whether the mean is removed. If not, values pass unchanged until they vary.
    """

    def __init__(self, shape: tuple[int, ...], clip: float | None = None, centre: bool = True) -> None:
        super().__init__(shape, math.inf if clip is None else check_real("clip", clip, 1e-30), centre)
        self._adopt(self.table, {}, {})
        self._origins: dict[int, dict[str, Any]] = {}
        """The latest states from which a run of `to_jax` may have begun, by a number that the run carries."""
        self._traced_origin: Tensor = None

    @property
    def stats(self) -> dict[str, Any]:
        """A copy of the count, mean, var and std, in float64."""
        count, mean, squares = self.host_table()
        var = (squares / np.maximum(count, LEAST_COUNT)).reshape(self.shape)
        return {"count": count[0], "mean": mean.reshape(self.shape), "var": var, "std": np.sqrt(var)}

    def prepare(self, like: Tensor, key: str, context: Context) -> ArrayFunction:
        """A result for `Transform.prepare`: `(x - mean) / sqrt(var + 1e-8)` as float32.

        While `context.learns`, the function first learns from the rows of `x` that are valid and finite.
        """
        if tuple(like.shape)[max(like.ndim - len(self.shape), 0) :] != self.shape:
            raise UsageError(f"{key} has shape {tuple(like.shape)}, but its moments have {self.shape}")
        size = math.prod(like.shape) if context.rows is None else context.rows * math.prod(like.shape[1:])
        standardize = context.primitives(like).prepare_standardize(like, self, size)
        is_large = type(like) is np.ndarray and 4 * size >= LEAST_BYTES

        def apply(x: Tensor) -> Tensor:
            if is_large:
                y = context.with_echo(key, x.shape, partial(standardize, x, context.learns, context.valid))
            else:
                y = standardize(x, context.learns, context.valid, None)
            # `update` shows no output, so it may begin with rows that are not finite.
            if not self.has_learned and math.prod(x.shape) and not (context.learns and context.rows is None):
                self.require_learned()
            return y

        return apply

    def unstandardize(self, y: Tensor, dtype: np.dtype[Any] = FLOAT32) -> Tensor:
        """The inverse of `prepare`'s function: float64 if `y` or `dtype` is, and else float32."""
        self.require_learned()
        return PORTABLE.unstandardize(y, self, dtype)

    def require_learned(self) -> None:
        """Raise if it has no data."""
        if not self._has_data():
            raise UsageError(
                "the running moments have never learned from a finite value: "
                "call pipeline.update(batch), or train under Transformed(env, pipeline, learn=True)"
            )

    def get_state(self) -> dict[str, Any]:
        """A copy of the table and the ledger. `to_jax` gets JAX's widest float and the ledger's number."""
        if not is_carrying_state():
            return self._saved()
        from gymbal.arrays.jax import widest_float

        if is_tracer(self.table):
            return {"table": self.table_in(widest_float()), "origin": self._traced_origin}
        self.is_compiled_in = self.is_compiled_in or is_jitting()
        origin = zlib.crc32(self._source.encode() + self.host_table().tobytes())
        self._origins[origin] = self._origins.pop(origin) if origin in self._origins else self._saved()
        self._origins = dict(list(self._origins.items())[-_MOST_ORIGINS:])
        return {"table": self.table_in(widest_float()), "origin": np.uint32(origin)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Take what `get_state` gave. A table without a ledger is one source, known by its content."""
        if is_tracer(state["table"]):  # the trace will put all of this back
            self._has_data()
            self.table, self.derived, self.is_compiled_in = state["table"], {}, False
            self._traced_origin = state.get("origin")
            return
        table = np.array(state["table"], FLOAT64)
        if is_carrying_state():
            table = table if len(table) == 3 else table[:3] + table[3:]
            origin = int(state.get("origin", -1))
            if past := self._origins.pop(origin, None):
                self._origins[origin] = past
                if np.array_equal(table[0], past["table"][0]):  # the run has learned nothing
                    return
                source, part = (
                    f"{origin:08x}-{carried_run()}",
                    merge(np.array([table, past["table"] * _NEGATIVE])),
                )
                state = {
                    "counts": past["counts"] | {source: part[0, 0]},
                    "parts": past["parts"] | {source: part},
                }
        name = hashlib.sha256(table.tobytes()).hexdigest()[:16]
        counts = {source: float(count) for source, count in state.get("counts", {name: table[0, 0]}).items()}
        parts = {
            source: np.asarray(part, FLOAT64) for source, part in state.get("parts", {name: table}).items()
        }
        is_sound = all(
            each.shape == self._settled.shape and np.isfinite(each).all() for each in (table, *parts.values())
        )
        if not is_sound or (table[::2] < 0).any() or not parts.keys() <= counts.keys():
            raise UsageError("the running moments are negative, not finite, or of the wrong shape")
        self._adopt(table, counts, parts)

    def merge(self, other: Moments) -> None:
        """Take in the data that `other` has seen and this has not."""
        self._settle()
        other._settle()
        if self._counts.keys().isdisjoint(other._counts):
            tables: list[Array] | None = [self._settled, other._settled]
        else:
            tables = self._tables_with(other) or other._tables_with(self)
        if tables is None:
            raise UsageError(
                "these moments share some history, but too many copies have learned since to tell how much: "
                "merge more often, and copy the result"
            )
        table = merge(np.array(tables))
        table[2] = np.maximum(table[2], 0)
        counts = self._counts | {source: other._counts[source] for source in other._ahead_of(self)}
        parts = {
            source: part
            for side in (self, other)
            for source, part in side._parts.items()
            if side._counts[source] == counts[source]
        }
        self._adopt(table, counts, parts)

    def __getstate__(self) -> dict[str, Any]:
        return {"shape": self.shape, "clip": self.limit, "centre": self.is_centred, "state": self.get_state()}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        Moments.__init__(self, saved["shape"], saved["clip"], saved["centre"])
        self.set_state(saved["state"])

    def _saved(self) -> dict[str, Any]:
        self._settle()
        return {"table": self._settled.copy(), "counts": dict(self._counts), "parts": dict(self._parts)}

    def _has_data(self) -> bool:
        """Bring `has_learned` up to date. A traced table has data if the one that it stands for had."""
        self.has_learned = self.has_learned or (not is_tracer(self.table) and bool(self.table[0].any()))
        return self.has_learned

    def _adopt(self, table: Array, counts: dict[str, float], parts: dict[str, Array]) -> None:
        room = min(max(2**21 // max(table.size, 1), 16), 1024)  # 16 MB, for all but pictures
        self._settled, self._counts, self._parts = table, counts, dict(list(parts.items())[-room:])
        self._source, self._process = secrets.token_hex(8), os.getpid()
        self.replace(table.copy())
        _LIVING.add(self)

    def _settle(self) -> None:
        """Enter in the ledger what was learned since the last time."""
        table = self.host_table()
        if not table.size or table[0, 0] <= self._settled[0, 0]:
            return
        if self._process != os.getpid():  # a forked child is a copy
            self._source, self._process = secrets.token_hex(8), os.getpid()
        before = self._parts.get(self._source, np.zeros_like(table))
        part = merge(np.array([table, self._settled * _NEGATIVE, before]))
        self._settled, self._parts[self._source], self._counts[self._source] = table, part, float(part[0, 0])

    def _ahead_of(self, other: Moments) -> list[str]:
        return [source for source, count in self._counts.items() if count > other._counts.get(source, -1)]

    def _tables_with(self, other: Moments) -> list[Array] | None:
        """The tables whose merge is all the data of both, or None if the ledgers lack one."""
        tables = [self._settled]
        for source in other._ahead_of(self):
            if source not in other._parts or (source in self._counts and source not in self._parts):
                return None
            tables.append(other._parts[source])
            if source in self._parts:
                tables.append(self._parts[source] * _NEGATIVE)
        return tables


def _settle_all() -> None:
    for moments in list(_LIVING):
        if isinstance(moments.table, np.ndarray):  # a forked child cannot use a device
            moments._settle()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_settle_all)
