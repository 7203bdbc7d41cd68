"""A simulator's pytrees: as dicts of plain arrays, which a snapshot can hold and index, and as spaces."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from gymbal.core.errors import SimulatorError


class Packing:
    """A converter between pytrees like `example` and dicts of arrays, by dotted name."""

    def __init__(self, example: Any) -> None:
        paths, self._structure = jax.tree_util.tree_flatten_with_path(example)
        self.names = [".".join(map(_name, path)) for path, _ in paths]
        self._typed_keys = [_is_key(leaf) for _, leaf in paths]

    def pack(self, tree: Any) -> dict[str, jax.Array]:
        leaves, structure = jax.tree.flatten(tree)
        if structure != self._structure:  # type: ignore[operator]
            raise SimulatorError(f"step gave a state of {structure}, but reset gave {self._structure}")
        arrays = [jax.random.key_data(x) if _is_key(x) else jnp.asarray(x) for x in leaves]
        # A weak type would give way to the next step's, and that would compile again.
        return {name: x.astype(x.dtype) for name, x in zip(self.names, arrays, strict=True)}

    def unpack(self, arrays: Mapping[str, jax.Array]) -> Any:
        pairs = zip(self.names, self._typed_keys, strict=True)
        leaves = [
            jax.random.wrap_key_data(arrays[name]) if is_key else arrays[name] for name, is_key in pairs
        ]
        return jax.tree.unflatten(self._structure, leaves)


def space_of(example: Any) -> spaces.Space[Any]:
    """The space of all values of an array's shape and dtype, or a Dict of such spaces."""
    if isinstance(example, dict):
        return spaces.Dict({name: space_of(part) for name, part in example.items()})
    shape, dtype = example.shape, example.dtype
    if dtype.kind in "iu":
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    return spaces.Box(0, 1, shape, dtype) if dtype.kind == "b" else spaces.Box(-np.inf, np.inf, shape, dtype)


def _name(part: Any) -> str:
    return str(next(getattr(part, field) for field in ("name", "key", "idx") if hasattr(part, field)))


def _is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and bool(jnp.issubdtype(x.dtype, jax.dtypes.prng_key))
