"""`Transform`: one small class that owns both directions, and says what it does to a space."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator, KeysView, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeAlias

from gymbal._utils.copying import copy_containers
from gymbal.arrays.backend import Tensor, cast, dtype_of
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.transforms.arguments import brief, by_name
from gymbal.transforms.context import Context
from gymbal.transforms.samples import Sample, as_array, checked
from gymbal.transforms.spaces import Spaces, are_same, flatten_spaces, root_of, under

Keys: TypeAlias = str | Sequence[str]

INVERSE_KINDS = ("exact", "lossy", "absent")


class Transform:
    """Forward is from raw units to a model's, and inverse is back. Keys that a sample lacks are skipped.

    A subclass writes `forward`; `backward` and `inverse_kind` if it has an inverse; and `space` if it
    changes bounds, shape or dtype. They get one array, with any leading axes, and must not change it.
    """

    inverse_kind = "absent"
    """"exact" (but for the rounding of floats), "lossy" or "absent"."""
    needs_space = False
    """It refuses to run until it is bound."""

    keys: tuple[str, ...] = ()
    spaces: Spaces | None = None
    """Once it is bound: the space of each array that it reads."""

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]
    _inputs: Spaces | None = None
    _outputs: Spaces | None = None
    _needs_history = False
    _has_anchor = False
    _learns = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        # To print it, and to build it again from a file. The keys of a dict may stand for a list.
        args = tuple(list(each) if isinstance(each, KeysView) else each for each in args)
        self._arguments = copy_containers((args, kwargs))
        return self

    def __init__(self, keys: Keys) -> None:
        self.keys = check_keys(keys)

    def forward(self, x: Tensor, key: str) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no `forward` for one array")

    def backward(self, y: Tensor, key: str) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no `backward` for one array")

    def space(self, space: Any, key: str) -> Any:
        """The space of what `forward` gives. It is asked when the transform is bound."""
        return space

    def __call__(self, sample: Mapping[str, Any]) -> Sample:
        result = checked(sample, self._ends()[0])
        self._forward(result, Context())
        return result

    def inverse(self, sample: Mapping[str, Any], given: Mapping[str, Any] | None = None) -> Sample:
        """`given` is a raw sample, from which `Relative` takes its anchor."""
        result = checked(sample, self._ends()[1])
        self._inverse(result, Context() if given is None else self._anchored(given, Context(has_memory=True)))
        return result

    def bind(self, spaces: Mapping[str, Any]) -> Self:
        """Give it `{key: space}`. Equal ones may be bound again, and other roots added. Others raise."""
        flat = flatten_spaces(spaces)
        if self._inputs is not None:
            require_same(self._inputs, flat)
            if flat.keys() <= self._inputs.keys():
                return self
            flat = self._inputs | flat
        with self._all_or_nothing():
            self._connect(flat)
        return self

    def __repr__(self) -> str:
        shown = [f"{name}={brief(value)}" for name, value in self._recipe().items()]
        return f"{type(self).__name__}({', '.join(shown).removeprefix('keys=')})"

    # What follows is for gymbal's own transforms. Those that take a sample change it in place.

    def _forward(self, sample: Sample, call: Context) -> None:
        for key in self._unbound(sample) if self.spaces is None else self.spaces:
            if key in sample:
                sample[key] = self._encode(sample[key], key, call)

    def _inverse(self, sample: Sample, call: Context) -> None:
        for key in self._unbound(sample) if self.spaces is None else self.spaces:
            if key in sample:
                sample[key] = self._decode(sample[key], key, call)

    def _encode(self, x: Tensor, key: str, call: Context) -> Tensor:
        y = self.forward(x, key)
        if self.spaces is None or self._outputs is None:
            return y
        before, after = self.spaces[key], self._outputs[key]
        self._require_shape(x, y, before, after, f"forward of {key}")
        if dtype_of(x) != before.dtype or dtype_of(y) == after.dtype:
            return y
        if after.dtype.kind != "f" and dtype_of(y).kind == "f":
            raise UsageError(f"{self!r}: forward of {key} gave {y.dtype}, but its `space` says {after.dtype}")
        return cast(y, after.dtype)

    def _decode(self, y: Tensor, key: str, call: Context) -> Tensor:
        if self.inverse_kind == "absent":
            raise self._no_inverse(key)
        x = self.backward(y, key)
        if self.spaces is not None and self._outputs is not None:
            self._require_shape(y, x, self._outputs[key], self.spaces[key], f"backward of {key}")
        return x

    def _anchored(self, given: Mapping[str, Any], call: Context) -> Context:
        """A new `call`, once the raw sample `given` has gone forward as far as any anchor."""
        sample, stages = checked(given, self._ends()[0]), list(self._stages())
        while stages and not stages[-1]._has_anchor:
            stages.pop()
        for stage in stages:
            stage._forward(sample, call)
        return call

    def _prepare(self, key: str, call: Context, is_forward: bool) -> Callable[[Tensor], Tensor]:
        """`_encode` or `_decode` for a stream's plain steps: all rows, in NumPy, just as the space says.

        The stream has taken a sample before. A subclass may settle here what would else cost each step.
        """
        method = self._encode if is_forward else self._decode
        return lambda x: method(x, key, call)

    def _prepare_last(self, key: str, call: Context) -> Callable[[Tensor], Tensor]:
        """`_prepare`, forward, for a key's last stage. It also keeps its output, as `call.repeat` would."""
        encode, memory = self._prepare(key, call, True), call.memory or {}

        def encode_and_keep(x: Tensor) -> Tensor:
            memory[key][...] = y = encode(x)
            return y

        return encode_and_keep

    def _require_shape(self, given: Tensor, result: Tensor, before: Any, after: Any, what: str) -> None:
        """The stages after this one rely on its space, and compiled ones check no bounds."""
        wanted = (*given.shape[: given.ndim - len(before.shape)], *after.shape)
        if getattr(result, "shape", None) != wanted:
            came = tuple(result.shape) if hasattr(result, "shape") else type(result).__name__
            raise UsageError(f"{self!r}: {what} gave {came}, but its `space` implies the shape {wanted}")

    def _image(self, spaces: Spaces) -> Spaces:
        """All the spaces after this transform. `self.spaces` is set."""
        return spaces | {key: self.space(space, key) for key, space in self._bound.items()}

    def _named(self) -> tuple[str, ...]:
        """All the keys and nests that it reads."""
        return self.keys

    def _reads(self, spaces: Spaces) -> Spaces:
        for key in self.keys:
            if not under(key, spaces):
                raise UsageError(f"{type(self).__name__}: {key!r} names nothing; the keys are {list(spaces)}")
        return {name: spaces[name] for key in self.keys for name in under(key, spaces)}

    def _writes(self) -> list[str]:
        """The keys that it sets. Until it is bound, they may be nests."""
        return list(self.keys if self.spaces is None else self._bound)

    def _state(self) -> Any:
        """What a file holds beside the arguments and the spaces."""
        return None

    def _restore(self, state: Any) -> None:
        """Take what `_state` gave, after any binding."""

    def _require_live(self) -> None:
        """Raise if it cannot take an Env's actions back."""
        if self.inverse_kind == "absent" and (actions := under("action", self._writes())):
            raise self._no_inverse(actions[0])

    def _no_inverse(self, key: str) -> UsageError:
        return UsageError(f"{key} cannot be inverted: {self!r} has no inverse")

    def _ends(self) -> tuple[Spaces | None, Spaces | None]:
        """The spaces by which a sample is checked, on its way forward and back."""
        return self._inputs, self._outputs

    def _meet(self, spec: Spec) -> None:
        """It is about to be bound to the spaces of an Env."""

    def _stages(self) -> Sequence[Transform]:
        return [self]

    def _connect(self, spaces: Spaces) -> Spaces:
        if self.inverse_kind not in INVERSE_KINDS:
            raise UsageError(f"inverse_kind must be one of {INVERSE_KINDS}, not {self.inverse_kind!r}")
        read = self._reads(spaces)
        if self.spaces is not None:
            require_same(self.spaces, read)
        self.spaces = read
        self._inputs, self._outputs = spaces, flatten_spaces(self._image(spaces))
        return self._outputs

    @property
    def _bound(self) -> Spaces:
        if self.spaces is None:
            raise UsageError(
                f"{self!r} needs spaces: use Pipeline(..., spaces=...), .bind(spaces) or Transformed"
            )
        return self.spaces

    def _unbound(self, sample: Sample, keys: Iterable[str] | None = None) -> list[str]:
        """The keys of `sample` that it takes without spaces. Their values become arrays."""
        found = list(dict.fromkeys(name for key in keys or self.keys for name in under(key, sample)))
        if found and self.needs_space:
            return list(self._bound)
        sample.update({key: as_array(sample[key], key) for key in found})
        return found

    def _recipe(self) -> dict[str, Any]:
        """The arguments that it was given, by name."""
        return by_name(self.__init__, *self._arguments)  # type: ignore[misc]

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        before = [(stage, dict(vars(stage))) for stage in (self, *self._stages())]
        try:
            yield
        except BaseException:
            for stage, attributes in before:
                stage.__dict__ = attributes
            raise


def check_keys(keys: Any, name: str = "keys") -> tuple[str, ...]:
    listed = tuple(keys) if isinstance(keys, Collection) and not isinstance(keys, str) else (keys,)
    if (
        not listed
        or not all(isinstance(key, str) and key for key in listed)
        or len(set(listed)) < len(listed)
    ):
        raise UsageError(f"{name} must be a key or a list of different keys, not {reprlib.repr(keys)}")
    return listed


def require_same(bound: Spaces, given: Spaces) -> None:
    """They share a root, and agree in all that they share."""
    ours, theirs = set(map(root_of, bound)), set(map(root_of, given))
    shared = ours & theirs or (ours and theirs and ours | theirs)
    for key in bound | given:
        if root_of(key) in shared and not are_same(bound.get(key), given.get(key)):
            raise UsageError(
                f"spaces are bound once: {key} was bound to {bound.get(key, 'nothing')}, "
                f"and is now {given.get(key, 'missing')}"
            )
