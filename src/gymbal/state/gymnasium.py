"""The Natives of Gymnasium and of old Gym: their boxes, registrations and renderers."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gymbal.core.errors import SnapshotError
from gymbal.state.native import LEFT_OUT, Encoded, Native

_NO_STATE = frozenset(["EnvSpec", "WrapperSpec", "MujocoRenderer", "BaseRender", "Viewer", "RenderContext"])
_LARGEST_BOX = 2**27


class Boxes(Native):
    """`Box`, which is constant but for its generator. Its bounds are kept to make one that is missing."""

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        return [list(obj.shape), _compact(obj.low), _compact(obj.high)]

    def attributes(self, obj: Any) -> Iterable[str]:
        return ("_np_random",)

    def make(self, cls: Any, live: Any, state: Encoded, parts: list[Any]) -> Any:
        shape, low, high = state
        if live is not None and _as_key(self.get_state(live, True)) == _as_key(state):
            return live
        if math.prod(map(operator.index, shape)) > max(_LARGEST_BOX, min(low.size, high.size)):
            raise SnapshotError(f"is a Box of over {_LARGEST_BOX:,} numbers, and gymbal cannot make one")
        return cls(np.full(shape, low), np.full(shape, high), tuple(shape), low.dtype.type)


def _as_key(state: Encoded) -> tuple[Any, ...]:
    shape, low, high = state
    return shape, low.dtype, low.tobytes(), high.tobytes()


def _compact(bounds: NDArray[Any]) -> NDArray[Any]:
    """A copy of the bounds, or their one value if they are all the same, as a picture's are."""
    is_uniform = bounds.size > 64 and (bounds == bounds.flat[0]).all()
    return np.array(bounds.flat[0] if is_uniform else bounds)


def find_native(cls: type) -> Native | None:
    names = [base.__name__ for base in cls.__mro__ if base.__module__.startswith(("gym.", "gymnasium."))]
    if not _NO_STATE.isdisjoint(names):
        return LEFT_OUT
    return Boxes() if cls.__name__ == "Box" and cls.__module__.endswith("spaces.box") else None
