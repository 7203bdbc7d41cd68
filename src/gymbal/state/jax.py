"""The Natives of JAX's arrays and keys, which a restore makes anew on the default device."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from gymbal.core.errors import SnapshotError
from gymbal.state.arrays import copy_of
from gymbal.state.native import Encoded, Native


class _Arrays(Native):
    """Arrays by their bytes, since NumPy lacks some of JAX's dtypes, and keys by their numbers."""

    is_immutable = True

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        if obj.is_deleted():
            raise SnapshotError("is a JAX array that has been deleted or donated")
        if jax.numpy.issubdtype(obj.dtype, jax.dtypes.prng_key):
            return {"key": np.array(jax.random.key_data(obj)), "kind": str(jax.random.key_impl(obj))}
        data = copy_of(np.asarray(obj).ravel().view(np.uint8))
        return {"data": data, "dtype": obj.dtype.name, "shape": list(obj.shape), "is_weak": obj.weak_type}

    def make(self, cls: type, live: Any, state: Encoded, parts: list[Any]) -> Any:
        if "key" in state:
            return jax.random.wrap_key_data(state["key"].copy(), impl=state["kind"])
        data = state["data"].copy().view(jax.numpy.dtype(state["dtype"])).reshape(state["shape"])
        if state["is_weak"]:  # only Python's numbers give a weak type, which gives way in arithmetic
            return _weak(data)
        made = jax.numpy.asarray(data)
        if made.dtype != data.dtype:
            raise SnapshotError(f"was a JAX array of {data.dtype}, which needs `jax_enable_x64`")
        return made


def _weak(data: Any) -> Any:
    values, places = np.unique(data, return_inverse=True)
    return jax.numpy.stack([jax.numpy.asarray(x) for x in values.tolist()])[places.reshape(data.shape)]


def find_native(cls: type) -> Native | None:
    return _Arrays() if cls.__name__ in ("ArrayImpl", "PRNGKeyArray") else None
