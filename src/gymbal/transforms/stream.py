"""A pipeline with row state."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from array_api_compat import is_array_api_obj

from gymbal.arrays.backend import Tensor, copy, dtype_of, is_numpy, namespace, to_device_of, to_host
from gymbal.arrays.buffer_pool import LEAST_BYTES, Recycling
from gymbal.arrays.masks import has_all, has_any, rows_of
from gymbal.core.arguments import check_int
from gymbal.core.errors import UsageError
from gymbal.transforms.base import Transform
from gymbal.transforms.context import NEVER, Context
from gymbal.transforms.samples import Sample, as_array, checked
from gymbal.transforms.shortcut import Shortcut
from gymbal.transforms.spaces import under


class Stream:
    """Takes samples in their order: of one robot, or with `rows`, of a batch. See `Pipeline.stream`."""

    def __init__(
        self, pipeline: Transform, rows: int | None, stages: Sequence[Transform] | None = None
    ) -> None:
        self._pipeline = pipeline
        self._leading = () if rows is None else (check_int("rows", rows, 1),)
        # Without a batch axis there is no Numba, so that a robot never waits for a compiler.
        self._call = Context(NEVER if rows is None else 1, has_memory=True, rows=rows)
        ends = [*(pipeline._inputs or {}).values(), *(pipeline._outputs or {}).values()]
        if rows and any(4 * rows * math.prod(space.shape) >= LEAST_BYTES for space in ends):
            self._call.empty = Recycling(rows)
        self._is_live = stages is not None
        """Its samples are an Env's, whose invalid rows are repeats already."""
        self._stages = pipeline._stages() if stages is None else stages
        self._written = {key for stage in self._stages if stage.spaces is not None for key in stage._writes()}
        self._unpaid = bytes(4 * (rows or 0))
        self._latest: Sample | None = None
        self._libraries: dict[str, str] = {}
        self._there, self._back = Shortcut(keeps=True), Shortcut()

    def __call__(self, sample: Mapping[str, Any], first: Any = None, valid: Any = None) -> Sample:
        """`first` marks the rows that begin an episode. A row that is not `valid` changes nothing.

        It repeats its last output (zeros before one), or has reward 0.
        """
        is_plain = (first is None or first is False) and valid is None
        if is_plain and (result := self._there.take(sample, self._pipeline._inputs)):
            self._latest = None  # the shortcut has it
            return result
        taken = checked(sample, self._pipeline._ends()[0], self._leading)
        first, valid = (self._mask(*given) for given in (("first", first), ("valid", valid)))
        arrays = self._take_arrays(taken)
        if self._leading:
            return self._run_rows(taken, arrays, first, valid)
        if valid is not None and not valid:
            if (latest := self._there.latest() if self._latest is None else _copied(self._latest)) is None:
                raise UsageError("a stream without rows has nothing to repeat before its first valid sample")
            return latest | {key: namespace(y).zeros_like(y) for key, y in latest.items() if key == "reward"}
        if first is not None and first:
            self._call.memory = {}
        raw = taken.get("reward")
        self._pipeline._forward(taken, self._call)
        if first is not None and first and "reward" in arrays and "reward" in taken:
            taken["reward"] = _unless_unearned(taken["reward"], raw, raw == 0)
        self._latest = _copied(taken)
        if is_plain:
            self._there.learn(self._pipeline, self._pipeline._forward, sample)
        return taken

    def inverse(self, sample: Mapping[str, Any], given: Mapping[str, Any] | None = None) -> Sample:
        """Relative actions are anchored on each row's latest sample, or else on the raw one `given`."""
        if given is None and (result := self._back.take(sample, self._pipeline._inputs)):
            return result
        result, call = checked(sample, self._pipeline._ends()[1]), self._call
        if given is not None:
            call = self._pipeline._anchored(given, Context(call.least_axes, has_memory=True, rows=call.rows))
        self._pipeline._inverse(result, call)
        if given is None and not self._leading:
            self._back.learn(self._pipeline, self._pipeline._inverse, sample)
        return result

    def reset(self) -> None:
        """Forget the state of every row."""
        self._call.memory, self._latest, self._libraries = {}, None, {}
        self._there = Shortcut(keeps=True)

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

    def _take_arrays(self, sample: Sample) -> Sample:
        """Those that a stage reads. Each key keeps to the library in which it first came."""
        names = [name for nest in self._pipeline.keys for name in under(nest, sample)]
        arrays = {key: as_array(sample[key], key) for key in names if not isinstance(sample[key], str)}
        for key, x in arrays.items():
            if self._libraries.setdefault(key, library := namespace(x).__name__) != library:
                raise UsageError(f"{key} came from another array library before: reset() the stream first")
            if self._leading and tuple(x.shape[:1]) != self._leading:
                raise UsageError(
                    f"{key} has shape {tuple(x.shape)}, but the stream has {self._call.rows} rows"
                )
        if "reward" in sample:
            arrays["reward"] = as_array(sample["reward"], "reward")
        sample |= arrays
        return arrays

    def _run_rows(self, sample: Sample, arrays: Sample, first: Any, valid: Any) -> Sample:
        if len({namespace(x) for x in arrays.values()}) > 1:
            kinds = {key: type(x).__name__ for key, x in arrays.items()}
            raise UsageError(f"a stream with rows needs arrays of one library, not {kinds}")
        other = next((x for x in arrays.values() if not is_numpy(x)), None)
        if other is None:
            first, valid = (mask if mask is None else to_host(mask) for mask in (first, valid))
        else:
            first, valid = (mask if mask is None else to_device_of(mask, other) for mask in (first, valid))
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
            if (
                y is source.get(key)
                and key not in self._written
                and not self._repeats(given[key], is_on_host)
            ):
                sample[key] = given[key]
            elif key != "reward":
                sample[key] = call.repeat(key, y)
            else:
                sample[key] = paid = call.spread(y)
                if (
                    call.first is not None
                    and key in given
                    and not (is_on_host and paid.tobytes() == self._unpaid)
                ):
                    sample[key] = _unless_unearned(paid, given[key], first & (given[key] == 0))
        return sample

    def _repeats(self, untouched: Any, is_on_host: bool) -> bool:
        return not self._is_live and self._has_rows(untouched) and is_numpy(untouched) == is_on_host


def _unless_unearned(reward: Tensor, raw: Tensor, is_unearned: Tensor) -> Tensor:
    """A first step without reward has earned nothing, wherever a transform would send 0."""
    xp = namespace(reward)
    return xp.where(is_unearned, xp.zeros_like(reward), reward) if reward.shape == raw.shape else reward


def _copied(sample: Sample) -> Sample:
    return {key: copy(value) if is_array_api_obj(value) else value for key, value in sample.items()}
