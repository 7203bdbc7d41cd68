"""A pipeline with row state."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from array_api_compat import is_array_api_obj

from gymbal.core.arguments import check_int
from gymbal.core.errors import UsageError
from gymbal.core.masks import has_all, has_any, rows_of
from gymbal.core.recycling import LEAST_BYTES, Recycling
from gymbal.ops.arrays import Tensor, beside, copy, dtype_of, is_numpy, to_host
from gymbal.transforms.base import Transform
from gymbal.transforms.call import NEVER, Call
from gymbal.transforms.samples import Sample, as_array, checked
from gymbal.transforms.spaces import under


class Stream:
    """Takes samples in their order: of one robot, or with `rows`, of a batch. See `Pipeline.stream`."""

    def __init__(
        self, pipeline: Transform, rows: int | None, stages: Sequence[Transform] | None = None
    ) -> None:
        self._pipeline = pipeline
        self._leading = () if rows is None else (check_int("rows", rows, 1),)
        # Without a batch axis there is no Numba, so that a robot never waits for a compiler.
        self._call = Call(NEVER if rows is None else 1, has_memory=True, rows=rows)
        ends = [*(pipeline._inputs or {}).values(), *(pipeline._outputs or {}).values()]
        if rows and any(4 * rows * math.prod(space.shape) >= LEAST_BYTES for space in ends):
            self._call.empty = Recycling(rows)
        self._is_live = stages is not None
        """Its samples are an Env's, whose invalid rows are repeats already."""
        self._stages = pipeline._stages() if stages is None else stages
        self._latest: Sample | None = None

    def __call__(self, sample: Mapping[str, Any], first: Any = None, valid: Any = None) -> Sample:
        """`first` marks the rows that begin an episode. A row that is not `valid` changes nothing.

        It repeats its last output (zeros before one), or has reward 0.
        """
        taken = checked(sample, self._pipeline._inputs, self._leading)
        first, valid = (self._mask(*given) for given in (("first", first), ("valid", valid)))
        if self._leading:
            return self._run_rows(taken, first, valid)
        if valid is not None and not valid:
            if self._latest is None:
                raise UsageError("a stream without rows has nothing to repeat before its first valid sample")
            return _copied(self._latest) | (
                {"reward": 0 * self._latest["reward"]} if "reward" in self._latest else {}
            )
        if first is not None and first:
            self.reset()
        self._pipeline._forward(taken, self._call)
        self._latest = _copied(taken)
        return taken

    def inverse(self, sample: Mapping[str, Any]) -> Sample:
        result = checked(sample, self._pipeline._outputs)
        self._pipeline._inverse(result, self._call)
        return result

    def reset(self) -> None:
        """Forget the state of every row."""
        self._call.memory, self._latest = {}, None

    def _mask(self, name: str, given: Any) -> Tensor | None:
        if given is None:
            return None
        mask = as_array(given, name)
        if dtype_of(mask).kind != "b" or tuple(mask.shape) != self._leading:
            raise UsageError(
                f"{name} must be bool of shape {self._leading}, not {mask.dtype} of shape {tuple(mask.shape)}"
            )
        return mask

    def _has_rows(self, value: Any) -> bool:
        return bool(is_array_api_obj(value) and value.shape[:1] == self._leading)

    def _run_rows(self, sample: Sample, first: Any, valid: Any) -> Sample:
        for key in [name for nest in self._pipeline.keys for name in under(nest, sample)]:
            sample[key] = x = as_array(sample[key], key)
            if tuple(x.shape[:1]) != self._leading:
                raise UsageError(
                    f"{key} has shape {tuple(x.shape)}, but the stream has {self._call.rows} rows"
                )
        arrays = {key: x for key, x in sample.items() if self._has_rows(x)}
        other = next((x for x in arrays.values() if not is_numpy(x)), None)
        if other is None:
            first, valid = (mask if mask is None else to_host(mask) for mask in (first, valid))
        else:
            first, valid = (mask if mask is None else beside(mask, other) for mask in (first, valid))
        return self._advance(sample, first, valid, other is None)

    def _advance(self, given: Sample, first: Any, valid: Any, is_on_host: bool) -> Sample:
        """`given` is checked, and the masks lie beside its arrays."""
        call = self._call
        if not is_on_host:
            call.chosen, call.first, call.valid, source = None, first, valid, given
        elif valid is None or has_all(valid):
            call.chosen, call.valid, source = None, None, given
            call.first = first if first is not None and has_any(first) else None
        else:
            call.chosen = chosen = rows_of(valid)
            call.first, call.valid = None if first is None else first[chosen], None
            source = {
                key: x[chosen] if isinstance(x, np.ndarray) and x.shape[:1] == self._leading else x
                for key, x in given.items()
            }
        sample = source.copy()
        for stage in self._stages:
            stage._forward(sample, call)
        for key, y in sample.items():
            if y is source.get(key) and (
                self._is_live or not self._has_rows(given[key]) or is_numpy(y) != is_on_host
            ):
                sample[key] = given[key]
            elif key == "reward":
                sample[key] = call.spread(y)
            else:
                sample[key] = call.repeat(key, y)
        return sample


def _copied(sample: Sample) -> Sample:
    return {key: copy(value) if is_array_api_obj(value) else value for key, value in sample.items()}
