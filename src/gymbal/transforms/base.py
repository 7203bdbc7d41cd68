"""`Transform`: one small class that owns both directions, and says what it does to a space."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar, Self, TypeAlias

from gymbal._utils.copying import copy_containers
from gymbal.arrays.backend import Tensor, dtype_of
from gymbal.arrays.portable import ArrayFunction
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.core.text import require_no_text
from gymbal.state import Native
from gymbal.transforms.arguments import as_plain, brief, by_name
from gymbal.transforms.context import Context
from gymbal.transforms.plan import Plan, cast_to_space
from gymbal.transforms.rotation_dims import RotationDims
from gymbal.transforms.samples import Sample, as_array, as_array_or_text
from gymbal.transforms.saving import StageState
from gymbal.transforms.spaces import ANY_REWARD, Space, Spaces, all_under, flatten_spaces, require_same, under

Keys: TypeAlias = str | Sequence[str]

INVERSE_KINDS = ("exact", "lossy", "absent")


class Transform:
    """A map of samples: forward from raw units to a model's, and inverse back. It skips absent keys.

    For one array at a time, a subclass writes `forward`; `backward` and `inverse_kind` if it has an inverse;
    and `space` if it changes bounds, shape or dtype. For several keys, row state, learning or random draws,
    it writes `apply`, `invert` and `map_spaces` in their place. `prepare` is only for speed. Arrays have any
    leading axes, and must not be changed in place.

    Args:
        keys: The dotted key that it works on, or a list of them. A key also stands for all in the nest
            below it, as `"observation"` does for `"observation.state"`.
    """

    inverse_kind = "absent"
    """How well its inverse undoes it: "exact" (but for the rounding of floats), "lossy" or "absent"."""
    needs_space = False
    """Whether it refuses to run until it is bound."""
    history = 0
    """The number of past frames on which an output depends: `sys.maxsize` for the whole episode."""
    learns = False
    """Whether it learns while `context.learns`. Then it also writes `get_state` and `set_state`."""
    inverts_each_step = False
    """Whether `Chunked` inverts each action as it is played, and not its chunk. The spaces must stay."""
    takes_text = False
    """Whether its keys may be text, which it gets as NumPy arrays of objects."""
    linear_gain: float | None = None
    """The factor, if all that it does is to multiply by one. Adapters scale parts of a reward by it."""

    has_fixed_attributes = False
    """Whether a snapshot may leave its attributes out, as it would a large table. It is not inherited."""

    keys: tuple[str, ...] = ()
    """The keys that it works on."""
    extra_keys: tuple[str, ...] = ()
    """The keys that it reads beside `keys`, and leaves as they are."""
    out_keys: tuple[str, ...] = ()
    """The keys that it writes and its inverse reads, if those are not `keys`."""
    spaces: Spaces | None = None
    """The space of each array under `keys`, once it is bound."""

    _native: ClassVar[Native] = StageState()
    _call_arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        named = {name: as_plain(value) for name, value in kwargs.items()}
        self._call_arguments = copy_containers((tuple(map(as_plain, args)), named))
        return self

    def __init__(self, keys: Keys) -> None:
        self.keys = check_keys(keys)

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The arguments that it was built with, by name. It is printed, compared and saved by them."""
        return by_name(self.__init__, *self._call_arguments)  # type: ignore[misc]

    def forward(self, x: Tensor, key: str) -> Tensor:
        """Return the array `x` of `key` in a model's units."""
        raise NotImplementedError(f"{type(self).__name__} has no `forward` for one array")

    def backward(self, y: Tensor, key: str) -> Tensor:
        """Return the array `y` of `key` in raw units."""
        raise NotImplementedError(f"{type(self).__name__} has no `backward` for one array")

    def space(self, space: Space, key: str) -> Space:
        """The space of what `forward` gives. It is asked when the transform is bound."""
        return space

    def prepare(self, like: Tensor, key: str, context: Context) -> ArrayFunction:
        """The function for arrays like this one, with any number of rows. By default it calls `forward`.

        It is asked once and kept, so what is settled here costs later calls nothing.
        """
        return lambda x: self._forward_checked(x, key)

    def prepare_inverse(self, like: Tensor, key: str, context: Context) -> ArrayFunction:
        """`prepare` for the inverse. By default its function calls `backward`."""
        return lambda y: self._backward_checked(y, key)

    def apply(self, sample: Sample, context: Context) -> None:
        """Replace, add or delete entries of the dict `sample`. By default it takes each key by itself."""
        for key in self.keys_in(sample):
            sample[key] = self.prepare(sample[key], key, context)(sample[key])

    def invert(self, sample: Sample, context: Context) -> None:
        """Undo `apply`, in the dict `sample`. By default it takes each key by itself."""
        for key in self.keys_in(sample):
            sample[key] = self.prepare_inverse(sample[key], key, context)(sample[key])

    def map_spaces(self, spaces: Spaces) -> Spaces:
        """All the spaces after `apply`, from all before it. By default each key goes through `space`."""
        return spaces | {key: self.space(space, key) for key, space in bound_spaces(self).items()}

    def keys_in(self, sample: Sample) -> list[str]:
        """The keys of `sample` that `keys` stand for. Their values are arrays afterwards."""
        if self.spaces is not None and not self.takes_text:
            return [key for key in self.spaces if key in sample]
        found, convert = (
            all_under(self.spaces or self.keys, sample),
            as_array_or_text if self.takes_text else as_array,
        )
        sample.update({key: convert(sample[key], key) for key in found})
        return found

    def get_state(self) -> Any:
        """A copy of what a file must hold beside the arguments: arrays and numbers, in lists and dicts."""
        if self.learns:
            raise UsageError(f"{self!r} learns, so it needs `get_state` and `set_state`")

    def set_state(self, state: Any) -> None:
        """Take what `get_state` gave. A file's state comes before binding, or after it if this `learns`."""
        if state is not None:
            raise UsageError(f"{self!r} has a `get_state`, so it needs a `set_state`")

    def merge_state(self, other: Self) -> None:
        """Take in what an equal transform has learned."""
        raise UsageError(f"{self!r} learns, so it cannot be merged without a `merge_state`")

    def rotations(self) -> list[RotationDims]:
        """The rotations and wrapped angles in what it reads. A `Controller` averages them as rotations."""
        return []

    def check_env(self, spec: Spec | None) -> None:
        """Raise if it cannot serve this Env. It is asked before binding, and with None before an export."""

    def __call__(self, sample: Mapping[str, Any]) -> Sample:
        """A new dict with the raw sample in a model's units. Nothing learns, and no history is kept."""
        return plan_of(self).forward_batch(sample)

    def inverse(self, sample: Mapping[str, Any], given: Mapping[str, Any] | None = None) -> Sample:
        """The sample in raw units. `given` is a raw sample, from which `Relative` takes its anchor."""
        plan = plan_of(self)
        result = plan.outputs.check(sample)
        plan.inverse(result, Context() if given is None else plan.context_after(given))
        return result

    def bind(self, spaces: Mapping[str, Any]) -> Self:
        """Give it `{key: space}`. Equal ones may be bound again, and other roots added. Others raise."""
        flat, bound = flatten_spaces(spaces), self._plan.input_spaces
        if self._plan.is_bound:
            require_same(bound, flat)
            if flat.keys() <= bound.keys():
                return self
        with all_or_nothing(self):
            connect(self, bound | flat)
        return self

    def __repr__(self) -> str:
        parts = [f"{name}={brief(value)}" for name, value in self.arguments.items()]
        return f"{type(self).__name__}({', '.join(parts).removeprefix('keys=')})"

    @cached_property
    def _plan(self) -> Plan:
        return Plan([self])

    @cached_property
    def _cleared_keys(self) -> dict[bool, set[str]]:
        """The keys whose arrays it was seen to leave unchanged, by whether that was in the inverse."""
        return {False: set(), True: set()}

    def _works_by_key(self, method: Callable[[Sample, Context], None]) -> bool:
        """Whether its `apply` or `invert` is the default, so that a plan may keep what `prepare` gives."""
        return getattr(method, "__func__", None) in (Transform.apply, Transform.invert)

    def _forward_checked(self, x: Tensor, key: str) -> Tensor:
        y = self.forward(x, key)
        if self.spaces is None:
            return y
        before, after = self.spaces[key], self._plan.output_spaces[key]
        self._require_shape(x, y, before, after, f"forward of {key}")
        return cast_to_space(self, y, key, after) if dtype_of(x) == before.dtype else y

    def _backward_checked(self, y: Tensor, key: str) -> Tensor:
        x = self.backward(y, key)
        if self.spaces is not None:
            self._require_shape(y, x, self._plan.output_spaces[key], self.spaces[key], f"backward of {key}")
        return x

    def _require_shape(self, given: Tensor, result: Tensor, before: Space, after: Space, what: str) -> None:
        wanted = (*given.shape[: given.ndim - len(before.shape)], *after.shape)
        if getattr(result, "shape", None) != wanted:
            came = tuple(result.shape) if hasattr(result, "shape") else type(result).__name__
            raise UsageError(f"{self!r}: {what} gave {came}, but its `space` implies the shape {wanted}")


def plan_of(transform: Transform) -> Plan:
    """The plan by which a transform or a pipeline runs."""
    plan = transform._plan
    if not plan.is_bound:
        for stage in plan.stages:
            if stage.spaces is not None:
                raise UsageError(f"{stage!r} has spaces, so the whole pipeline needs them: use .bind(spaces)")
    return plan


def connect(transform: Transform, spaces: Spaces) -> None:
    """Bind each stage to the spaces that reach it, and make the plan."""
    stages, flow = transform._plan.stages, [spaces]
    for stage in stages:
        flow.append(_connect_stage(stage, flow[-1]))
    if transform not in stages:
        transform.spaces = spaces
    transform._plan = Plan(stages, flow)


def _connect_stage(stage: Transform, spaces: Spaces) -> Spaces:
    if stage.inverse_kind not in INVERSE_KINDS:
        raise UsageError(f"inverse_kind must be one of {INVERSE_KINDS}, not {stage.inverse_kind!r}")
    if "reward" in stage.keys and "reward" not in spaces and not stage.needs_space:
        spaces = spaces | {"reward": ANY_REWARD}
    for key in stage.keys + stage.extra_keys:
        if not under(key, spaces):
            raise UsageError(f"{type(stage).__name__}: {key!r} names nothing; the keys are {list(spaces)}")
    read = {key: spaces[key] for key in all_under(stage.keys, spaces)}
    for key in () if stage.takes_text else all_under(stage.keys + stage.extra_keys, spaces):
        require_no_text(spaces[key], type(stage).__name__, key)
    keeps_state = stage.spaces is not None and stage.learns  # `space` may well start it afresh
    state = stage.get_state() if keeps_state else None
    if stage.spaces is not None:
        require_same(stage.spaces, read)
    stage.spaces = read
    outputs = flatten_spaces(stage.map_spaces(spaces))
    stage._plan = Plan([stage], [spaces, outputs])
    if keeps_state:
        stage.set_state(state)
    return outputs


@contextmanager
def all_or_nothing(transform: Transform) -> Iterator[None]:
    """Undo any binding of the transform and its stages, if the block raises."""
    before = [(each, dict(vars(each))) for each in (transform, *transform._plan.stages)]
    try:
        yield
    except BaseException:
        for each, attributes in before:
            each.__dict__ = attributes
        raise


def bound_spaces(transform: Transform) -> Spaces:
    """`transform.spaces`, which must not be None."""
    assert transform.spaces is not None
    return transform.spaces


def check_keys(keys: object, name: str = "keys") -> tuple[str, ...]:
    """One key or several different ones, as a tuple."""
    listed = tuple(keys) if isinstance(keys, Collection) and not isinstance(keys, str) else (keys,)
    names = tuple(key for key in listed if isinstance(key, str) and key)
    if not listed or len(set(names)) < len(listed):
        raise UsageError(f"{name} must be a key or a list of different keys, not {reprlib.repr(keys)}")
    return names
