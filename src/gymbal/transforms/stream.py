"""`Stream`: a pipeline with row state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from array_api_compat import is_array_api_obj, is_torch_array
from numpy import ndarray

from gymbal.arrays.backend import Tensor, copy, dtype_of, is_numpy, namespace, to_device_of, to_host
from gymbal.arrays.masks import may_have_any
from gymbal.arrays.tracing import is_traced
from gymbal.core.arguments import Seed, check_int, world_seeds
from gymbal.core.errors import UsageError
from gymbal.core.text import holds_text
from gymbal.state import get_state, name_parts, prepare_state
from gymbal.transforms.base import Transform, plan_of
from gymbal.transforms.memory import OUTPUT, StreamContext
from gymbal.transforms.numbers import NAN_FLAGS, nan_error
from gymbal.transforms.plan import Plan
from gymbal.transforms.route import Route, RouteStep, numpy_route
from gymbal.transforms.rows import RowRunner, unless_unearned
from gymbal.transforms.samples import Sample, as_array, as_array_or_text
from gymbal.transforms.spaces import all_under, root_of

_LITTLE_FLOAT32 = np.dtype("<f4")


class Stream:
    """Takes samples in their order: of one robot, or with `rows`, of a batch. See `Pipeline.stream`."""

    def __init__(self, pipeline: Transform, rows: int | None, seed: Seed = None) -> None:
        self._pipeline, self._plan = pipeline, pipeline._plan
        self._leading = () if rows is None else (check_int("rows", rows, 1),)
        self._runner = None if rows is None else RowRunner(self._plan, rows)
        self._context = StreamContext(None) if self._runner is None else self._runner.context
        if seeds := world_seeds(seed, rows or 1):
            self._context.seed(seeds, self._plan.salt)
        self._is_fresh = True
        """Whether no valid sample has come since the stream was made or reset."""
        self._latest: Sample = {}
        self._libraries: dict[str, str] = {}
        self._forward_route = self._inverse_route = Route()
        self._route_commands: list[str] = []

    def __call__(self, sample: Mapping[str, Any], first: Any = None, valid: Any = None) -> Sample:
        """The sample in a model's units. `first` marks the rows that begin an episode.

        A row that is not `valid` changes nothing. It repeats its last output (zeros before one), or has
        reward 0.
        """
        context, route = self._context, self._forward_route
        is_usual = valid is None and (first is None or first is False) and not context.has_changed
        if not (is_usual and route.fits(sample) and self._plan is self._pipeline._plan):
            return self._forward_checked(sample, first, valid)
        result: Sample = sample.copy()  # type: ignore[attr-defined]
        route.follow(result, context)
        latest = {}
        for key, y in result.items():
            latest[key] = y.copy() if type(y) is ndarray else _copied_value(y)
        self._latest = latest
        context.has_changed = False
        return result

    def inverse(self, sample: Mapping[str, Any], given: Mapping[str, Any] | None = None) -> Sample:
        """The sample in raw units. It raises rather than give a command that is not finite.

        A command is an action, or any key but an observation or a reward that a stage works on.
        Relative actions are anchored on each row's latest sample, or else on the raw one `given`.
        """
        context, route = self._context, self._inverse_route
        is_usual = given is None and not context.has_changed
        if not (is_usual and route.fits(sample) and self._plan is self._pipeline._plan):
            return self._inverse_checked(sample, given)
        result: Sample = sample.copy()  # type: ignore[attr-defined]
        route.follow(result, context)
        for key in self._route_commands:
            if not _is_finite(result[key]):
                raise _bad_command(key)
        context.has_changed = False
        return result

    def reset(self) -> None:
        """Forget the history of every row."""
        self._context.begin_episodes()
        self._context.has_changed = False
        self._is_fresh, self._latest, self._libraries = True, {}, {}
        self._forward_route = self._inverse_route = Route()

    def gymbal_get_state(self) -> dict[str, Any]:
        """What a snapshot holds of a stream that a wrapper or a simulator owns."""
        pipeline = get_state(self._pipeline, "pipeline", given=name_parts(self._pipeline))
        return {"pipeline": pipeline, "rows": self._context.state, "latest": self._latest}

    def gymbal_set_state(self, state: dict[str, Any]) -> None:
        rows = dict(state["rows"])
        self.reset()
        prepare_state(self._pipeline, state["pipeline"], "pipeline", given=name_parts(self._pipeline))()
        self._context.state.clear()
        self._context.state |= rows
        self._latest = state["latest"]
        self._is_fresh = not self._latest and not any(name.startswith(OUTPUT) for name in rows)

    def _forward_checked(self, sample: Mapping[str, Any], first: Any, valid: Any) -> Sample:
        first, valid = self._mask("first", first), self._mask("valid", valid)
        starts_afresh = self._runner is None and first is not None and first and (valid is None or valid)
        if starts_afresh:
            self.reset()
        plan, context = self._current_plan(), self._context
        result = plan.inputs.check(sample, self._leading)
        arrays = self._take_arrays(result)
        if self._runner is not None:
            result = self._forward_rows(self._runner, result, arrays, first, valid)
        elif valid is not None and not valid:
            return self._repeat_latest()
        else:
            steps = forward_one(plan, result, context, bool(starts_afresh), self._is_fresh)
            self._latest, self._forward_route = _copied(result), numpy_route(sample, steps)
        if valid is None or may_have_any(valid):
            self._is_fresh = False
        context.has_changed = False
        return result

    def _inverse_checked(self, sample: Mapping[str, Any], given: Mapping[str, Any] | None) -> Sample:
        plan, context = self._current_plan(), self._context
        result = plan.outputs.check(sample)
        _require_untraced(result)
        context.index = context.first = context.valid = None
        anchored = context if given is None else plan.context_after(given, context.rows)
        checked = result.copy()
        nan_flags: list[tuple[str, Tensor]] = []
        token = NAN_FLAGS.set(nan_flags)
        try:
            steps = plan.inverse(result, anchored)
        finally:
            NAN_FLAGS.reset(token)
        for key, has_nan in nan_flags:
            if to_host(has_nan):
                raise nan_error(key)
        named = all_under(["action", *self._pipeline.keys], result)
        commands = [
            key
            for key, x in result.items()
            if (key in named or x is not checked.get(key))
            and root_of(key) not in ("observation", "reward")
            and is_array_api_obj(x)
        ]
        for key in commands:
            if not _is_finite(result[key]):
                raise _bad_command(key)
        if given is None and self._runner is None:
            self._inverse_route, self._route_commands = numpy_route(sample, steps), commands
        context.has_changed = False
        return result

    def _current_plan(self) -> Plan:
        """The pipeline's plan, which is a new one if it was bound after the stream was made."""
        if self._context.has_changed:
            raise UsageError("the stream's last call failed after it had changed some history: reset() it")
        plan = plan_of(self._pipeline)
        if plan is not self._plan:
            self._plan, self._forward_route, self._inverse_route = plan, Route(), Route()
            if self._runner is not None:
                self._runner.use(plan)
        return plan

    def _mask(self, name: str, given: Any) -> Tensor | None:
        if given is None:
            return None
        mask = as_array(given, name)
        _require_untraced({name: mask})
        if dtype_of(mask).kind != "b" or tuple(mask.shape) != self._leading:
            raise UsageError(
                f"{name} must be bool of shape {self._leading}, not {mask.dtype} of shape {tuple(mask.shape)}"
            )
        return mask

    def _take_arrays(self, sample: Sample) -> Sample:
        """The values that a stage reads, as arrays. Each key keeps to the library in which it first came."""
        _require_untraced(sample)
        names = all_under(self._pipeline.keys, sample)
        arrays = {
            key: as_array_or_text(sample[key], key) for key in names if not isinstance(sample[key], str)
        }
        for key, x in arrays.items():
            if self._libraries.setdefault(key, library := namespace(x).__name__) != library:
                raise UsageError(f"{key} came from another array library before: reset() the stream first")
            if self._leading and tuple(x.shape[:1]) != self._leading:
                raise UsageError(
                    f"{key} has shape {tuple(x.shape)}, but the stream has {self._leading[0]} rows"
                )
        for key in sample.keys() & {"reward", "agent"}:
            sample[key] = as_array(sample[key], key)
        sample |= arrays
        return {
            key: x for key, x in sample.items() if key == "reward" or (key in arrays and not holds_text(x))
        }

    def _forward_rows(
        self, runner: RowRunner, sample: Sample, arrays: Sample, *masks: Tensor | None
    ) -> Sample:
        if len({namespace(x) for x in arrays.values()}) > 1:
            kinds = {key: type(x).__name__ for key, x in arrays.items()}
            raise UsageError(f"a stream with rows needs arrays of one library, not {kinds}")
        like = next(iter(arrays.values()), np.zeros(()))
        first, valid = (
            None if mask is None else namespace(like).asarray(to_device_of(mask, like)) for mask in masks
        )
        rowless = {
            id(x)
            for x in sample.values()
            if not is_array_api_obj(x) or x.shape[:1] != self._leading or is_numpy(x) != is_numpy(like)
        }
        if first is not None and valid is not None:
            first = first & valid
        fresh = None
        if self._is_fresh:
            fresh = to_device_of(np.ones(self._leading, bool), like) if valid is None else valid
        return runner.forward(sample, first, valid, runner.route.fits(sample), rowless, fresh)

    def _repeat_latest(self) -> Sample:
        if not self._latest:
            raise UsageError("a stream without rows has nothing to repeat before its first valid sample")
        latest = _copied(self._latest)
        if "reward" in latest:
            latest["reward"] = namespace(latest["reward"]).zeros_like(latest["reward"])
        return latest


def forward_one(
    plan: Plan, sample: Sample, context: StreamContext, is_first: bool, is_fresh: bool = False
) -> list[RouteStep]:
    """Run a plan over a checked sample without rows, in place. Returns the steps of its route.

    `is_fresh` says that no sample came before. The stages then see `first`, but a reward counts as earned.
    """
    raw = sample.get("reward")
    if is_first:
        context.begin_episodes()
    if is_first or is_fresh:
        like = next((x for x in (raw, *sample.values()) if is_array_api_obj(x)), np.zeros(()))
        context.first = to_device_of(np.array(True), like)
    try:
        steps = plan.forward(sample, context)
    finally:
        context.first = None
    if is_first and raw is not None and "reward" in sample:
        sample["reward"] = unless_unearned(sample["reward"], raw, True)
    return steps


def _require_untraced(sample: Sample) -> None:
    if any(map(is_traced, sample.values())):
        raise UsageError(
            "a stream keeps state from call to call, which jax.jit, vmap and grad cannot follow: "
            "call it outside them, or trace pipeline(batch) or pipeline.replay(episode)"
        )


def _is_finite(x: Tensor) -> bool:
    if type(x) is ndarray and x.dtype is _LITTLE_FLOAT32:
        # NaN and infinity have all bits of the exponent set. This look takes a tenth of `isfinite`'s time.
        top_bytes = x.tobytes()[3::4]
        if 0x7F not in top_bytes and 0xFF not in top_bytes:
            return True
    if dtype_of(x).kind != "f" or (is_torch_array(x) and x.is_meta):
        return True
    return bool(to_host(namespace(x).isfinite(x)).all())


def _bad_command(key: str) -> UsageError:
    return UsageError(f"{key} would hold NaN or infinity: check the policy's output, and the sensors")


def _copied(sample: Sample) -> Sample:
    return {key: _copied_value(value) for key, value in sample.items()}


def _copied_value(value: Any) -> Any:
    return copy(value) if is_array_api_obj(value) else value
