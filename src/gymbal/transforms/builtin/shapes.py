"""Transforms of one array's shape: `Stack`, `Flatten` and `OneHot`."""

from __future__ import annotations

import math
from itertools import accumulate, pairwise

import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete

from gymbal.arrays.backend import Constant, Tensor, cast, is_numpy, namespace
from gymbal.arrays.coefficients import FLOAT32
from gymbal.core.arguments import check_int
from gymbal.core.errors import UsageError
from gymbal.transforms.base import Keys, Transform, bound_spaces
from gymbal.transforms.context import Context
from gymbal.transforms.numbers import refuse_nan
from gymbal.transforms.samples import Sample
from gymbal.transforms.spaces import Space, Spaces, bounds, box, require_small


def leading(x: Tensor, axes: int) -> tuple[int, ...]:
    """The shape of `x` before its last `axes` axes."""
    return tuple(x.shape[: x.ndim - axes])


class Stack(Transform):
    """Stacks the last `n` frames on a new axis: a space of shape `(...)` becomes `(n, ...)`.

    The oldest frame comes first, and an episode's first frame fills in for those before it. It needs spaces,
    and samples in their order, as in an Env, a stream, a `Dataset` or `replay`. The inverse gives the newest
    frame.

    Args:
        keys: The arrays to stack, each by itself.
        n: The number of frames, with the current one.
    """

    inverse_kind = "exact"
    needs_space = True

    def __init__(self, keys: Keys, n: int) -> None:
        super().__init__(keys)
        self._n = check_int("n", n, 1)
        self.history = self._n - 1

    def space(self, space: Space, key: str) -> Space:
        return box(*bounds(space), (self._n, *space.shape), space.dtype)

    def apply(self, sample: Sample, context: Context) -> None:
        for key in self.keys_in(sample):
            axis = sample[key].ndim - len(bound_spaces(self)[key].shape)
            rows = (slice(None),) * axis
            sample[key] = frame = sample[key][(*rows, None)]
            if self.history:
                before = context.recall(key, frame, copy=False)
                older = [frame] * self.history if before is frame else [before[(*rows, slice(1, None))]]
                sample[key] = namespace(frame).concat([*older, frame], axis=axis)
                context.remember(key, sample[key])

    def backward(self, y: Tensor, key: str) -> Tensor:
        return y[(..., -1, *[slice(None)] * len(bound_spaces(self)[key].shape))]


class Flatten(Transform):
    """Reshapes each array to one vector, in C's order. It needs spaces. The inverse reshapes it back.

    A Discrete becomes a vector of one number; `OneHot` encodes it instead. `Concat` joins several keys.
    """

    inverse_kind = "exact"
    needs_space = True

    def space(self, space: Space, key: str) -> Space:
        low, high = bounds(space)
        return box(low.ravel(), high.ravel(), (low.size,), space.dtype)

    def forward(self, x: Tensor, key: str) -> Tensor:
        shape = bound_spaces(self)[key].shape
        return x.reshape((*leading(x, len(shape)), math.prod(shape)))

    def backward(self, y: Tensor, key: str) -> Tensor:
        return y.reshape((*leading(y, 1), *bound_spaces(self)[key].shape))


class OneHot(Transform):
    """Encodes a Discrete as a float32 one-hot vector, and a MultiDiscrete as several of them end to end.

    It needs spaces. The inverse takes the argmax, so a policy may give logits.
    """

    inverse_kind = "exact"
    needs_space = True

    def map_spaces(self, spaces: Spaces) -> Spaces:
        self._choices: dict[str, tuple[Constant, Constant, list[tuple[int, int]]]] = {}
        return super().map_spaces(spaces)

    def space(self, space: Space, key: str) -> Space:
        if not isinstance(space, Discrete | MultiDiscrete):
            raise UsageError(f"OneHot takes a Discrete or a MultiDiscrete, but {key} is {space}")
        low, high = (side.ravel().tolist() for side in bounds(space))
        counts = [most - least + 1 for least, most in zip(low, high, strict=True)]
        require_small((sum(counts),))
        values = np.concatenate([np.arange(count) + least for least, count in zip(low, counts, strict=True)])
        owners = np.arange(len(counts), dtype=np.int32).repeat(counts)
        self._choices[key] = Constant(owners), Constant(values), list(pairwise(accumulate(counts, initial=0)))
        return box(0, 1, values.shape, FLOAT32)

    def forward(self, x: Tensor, key: str) -> Tensor:
        owners, values, parts = self._choices[key]
        flat = x.reshape((*leading(x, len(bound_spaces(self)[key].shape)), len(parts)))
        is_chosen = flat[..., owners.to_device_of(x)] == values.to_device_of(x)
        if is_numpy(x) and np.count_nonzero(is_chosen) != flat.size:
            raise UsageError(f"{key} holds a value outside {bound_spaces(self)[key]}")
        return cast(is_chosen, FLOAT32)

    def backward(self, y: Tensor, key: str) -> Tensor:
        (_, values, parts), space, xp = self._choices[key], bound_spaces(self)[key], namespace(y)
        refuse_nan(y, key)
        places = xp.stack([xp.argmax(y[..., begin:end], axis=-1) + begin for begin, end in parts], axis=-1)
        chosen = xp.take(values.to_device_of(y), places.reshape((-1,)), axis=0)
        return cast(chosen, space.dtype).reshape((*leading(y, 1), *space.shape))
