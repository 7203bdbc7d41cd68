"""The transforms that a file may name."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from gymbal.core.errors import UsageError
from gymbal.transforms.base import Transform
from gymbal.transforms.builtin.agents import AgentId
from gymbal.transforms.builtin.augment import ColorJitter, RandomCrop
from gymbal.transforms.builtin.discretize import Discretize
from gymbal.transforms.builtin.images import ChannelsFirst, Crop, FloatImage, Grayscale, Resize
from gymbal.transforms.builtin.keys import Concat, Rename, Select
from gymbal.transforms.builtin.normalize import Normalize
from gymbal.transforms.builtin.poses import RelativePose, Rotation
from gymbal.transforms.builtin.realism import Delay, Noise
from gymbal.transforms.builtin.relative import Relative
from gymbal.transforms.builtin.running import NormalizeReward, RunningNormalize
from gymbal.transforms.builtin.scaling import Cast, Clip, Rescale, Scale
from gymbal.transforms.builtin.shapes import Flatten, OneHot, Stack
from gymbal.transforms.builtin.text import Tokenize
from gymbal.transforms.builtin.vectors import Pad, RangeClip, Slice, Threshold

Kind = TypeVar("Kind", bound=type[Transform])

KINDS: dict[str, type[Transform]] = {
    kind.__name__: kind
    for kind in (
        *(AgentId, Cast, Clip, Rescale, Scale, Normalize, NormalizeReward, RunningNormalize, Relative),
        *(Rotation, RelativePose, Pad, Slice, Threshold, Discretize, RandomCrop, ColorJitter, FloatImage),
        *(Flatten, OneHot, RangeClip, Stack, Concat, Rename, Select, ChannelsFirst, Crop, Grayscale, Resize),
        *(Noise, Delay, Tokenize),
    )
}
"""The registered classes by name."""
_NAMES = {kind: name for name, kind in KINDS.items()}
for _kind in _NAMES:
    _kind.has_fixed_attributes = True


def register(name: str) -> Callable[[Kind], Kind]:
    """A decorator that lets a Transform of yours be saved and loaded under `name`.

    A file holds the arguments that it was built with: numbers, strings, arrays, and lists and dicts of them.

    Args:
        name: What a file calls the class, such as "my_lab.Log". Keep it when you rename or move the class.

    Raises:
        UsageError: Another class has that name, or the class is no Transform.
    """
    if not isinstance(name, str) or not name:
        raise UsageError(f'register takes a name, as in @register("my_lab.Log"), not {name!r}')

    def enter(kind: Kind) -> Kind:
        if not (isinstance(kind, type) and issubclass(kind, Transform)):
            raise UsageError(f"only a subclass of Transform can be registered, not {kind!r}")
        holder = KINDS.get(name, kind)
        # A notebook may define its class anew.
        if (holder.__module__, holder.__qualname__) != (kind.__module__, kind.__qualname__):
            raise UsageError(f"the name {name!r} is taken by {holder.__module__}.{holder.__qualname__}")
        KINDS[name], _NAMES[kind] = kind, name
        return kind

    return enter


def name_of(transform: Transform) -> str:
    """The name under which the class of a transform is registered."""
    if type(transform) not in _NAMES:
        kind = type(transform).__name__
        raise UsageError(f'{kind} cannot be saved until it is registered: put @T.register("{kind}") above it')
    return _NAMES[type(transform)]
