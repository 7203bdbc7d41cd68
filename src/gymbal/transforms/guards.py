"""Guards against a stage that writes into its input."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from array_api_compat import is_torch_array

from gymbal.arrays.backend import Tensor
from gymbal.core.errors import UsageError
from gymbal.transforms.context import Context
from gymbal.transforms.samples import Sample
from gymbal.transforms.spaces import all_under

if TYPE_CHECKING:
    from gymbal.transforms.base import Transform


def run_watched(
    stage: Transform, cleared: set[str], method: Callable[..., object], sample: Sample, context: Context
) -> None:
    """Call `method(sample, context)`, and raise if it returns its result or writes into an input.

    An input is compared only until its key is in `cleared`, since that takes a copy.
    """
    new = set(sample) - cleared
    watched = all_under(stage.keys + stage.extra_keys + stage.out_keys, new) if new else []
    given = {key: sample[key] for key in watched}
    marks = {key: _mark(x) for key, x in given.items()}
    result = method(sample, context)
    if result is not None and result is not sample:
        raise UsageError(f"{stage!r}: `apply` and `invert` must set the entries of `sample`, and return None")
    for key, x in given.items():
        if _mark(x) != marks[key]:
            raise UsageError(
                f"{stage!r} changed {key} in place, which is its caller's: write x = x * 2, not x *= 2"
            )
        if sample.get(key) is x and isinstance(x, np.ndarray) and not x.any():
            new.remove(key)  # zeros, such as a reset's reward, would hide a `*=`
    cleared.update(new)


def _mark(x: Tensor) -> object:
    """A value that changes if `x` is written. It does not wait for a device."""
    if isinstance(x, np.ndarray):
        return x.tobytes()
    return x._version if is_torch_array(x) and not x.is_inference() else None
