"""Running an exported graph against the pipeline and the policy that it was made of."""

from __future__ import annotations

from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.arrays.masks import select
from gymbal.core.errors import UsageError
from gymbal.export.runtime import NEXT, Model
from gymbal.transforms.pipeline import Pipeline
from gymbal.transforms.spaces import Spaces, finite_bounds, under

_TOLERANCE = 1e-5
"""A share of a number's range, if that passes 1: float32 cannot tell 500 from 500.00001."""

_BATCHES, _STEPS = (1, 5), 6


def verify(whole: Model, pipeline: Pipeline, policy: Model, spaces: Spaces) -> None:
    """Raise unless `whole` gives the actions of the pipeline and the policy, for random samples."""
    rng = np.random.default_rng(0)
    pairs: dict[str, list[tuple[Array, Array]]] = {}
    for rows in _BATCHES:
        stream, state = pipeline.stream(rows), whole.initial_state(rows)
        for step in range(_STEPS):
            first = np.arange(rows) % _STEPS == step - 2  # some rows begin again
            state = {name: select(first, np.zeros_like(x), x) for name, x in state.items()}
            raw = {key: _draw(space, rows, rng) for key, space in spaces.items()}
            predicted = policy(stream(raw, first))
            expected = stream.inverse({key: predicted[key] for key in under("action", predicted)})
            results = whole(raw | state)
            state = {name: results[NEXT + name] for name in state}
            for key in under("action", expected):
                if results[key].shape != expected[key].shape:
                    raise UsageError(
                        f"the graph gives {key} of shape {results[key].shape}, not {expected[key].shape}"
                    )
                pairs.setdefault(key, []).append((results[key], expected[key]))
    for key, each in pairs.items():
        _require_close(key, *(np.concatenate(side, dtype=float) for side in zip(*each, strict=True)))


def _require_close(key: str, ours: Array, theirs: Array) -> None:
    is_finite = np.isfinite(theirs)
    if not is_finite.any():
        raise UsageError(f"the pipeline and the policy give no finite {key}, so the graph cannot be checked")
    scale = np.abs(theirs).max(axis=0, where=is_finite, initial=1)
    if not (is_close := np.isclose(ours / scale, theirs / scale, 0, _TOLERANCE, equal_nan=True)).all():
        raise UsageError(
            f"the graph gives {ours[~is_close][0]:.8g} for {key}, where the pipeline and the policy give "
            f"{theirs[~is_close][0]:.8g}. They may differ by {_TOLERANCE:g}, so neither may be random"
        )


def _draw(space: Any, rows: int, rng: np.random.Generator) -> Array:
    values = rng.uniform(*finite_bounds(space), (rows, *space.shape))
    return np.asarray(values if space.dtype.kind == "f" else values.round(), space.dtype)
