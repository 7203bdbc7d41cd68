"""Transforms that imitate real sensors and motors. They act only in an Env."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Constant, Tensor, as_numbers, cast, dtype_of, namespace, to_device_of
from gymbal.core.arguments import check_int
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.transforms.base import Keys, Transform, bound_spaces
from gymbal.transforms.builtin.scaling import require_fit
from gymbal.transforms.context import Context
from gymbal.transforms.samples import Sample
from gymbal.transforms.spaces import Space, Spaces, box, require_small, root_of


class Noise(Transform):
    """Adds Gaussian noise to observations on their way out of an Env, and to actions on their way in.

    It does nothing in a robot's stream, a dataset or an ONNX graph. The env's seed fixes its draws.

    Args:
        keys: Arrays whose space is a Box.
        std: The standard deviation, or one for each dimension.
        clip: Whether floats stay within their bounds. Without it, an observation's space loses its bounds.
            Integers, such as pixels, are always rounded and clipped.
    """

    inverse_kind = "exact"
    inverts_each_step = True

    def __init__(self, keys: Keys, std: ArrayLike, *, clip: bool = False) -> None:
        super().__init__(keys)
        numbers = as_numbers(std)
        if numbers is None or not (np.isfinite(numbers) & (numbers >= 0)).all():
            raise UsageError(f"std must be a number of at least 0, or an array of them, not {std!r}")
        self._std, self._clips = Constant(numbers.astype(np.float32)), bool(clip)
        self._bounds: dict[str, tuple[Constant, Constant]] = {}

    def space(self, space: Space, key: str) -> Space:
        if not isinstance(space, Box) or space.dtype.kind == "b":
            raise UsageError(f"Noise takes a Box of numbers, but {key} is {space}")
        require_fit("the numbers of std", self._std.value.shape, key, space.shape)
        if self._clips or space.dtype.kind != "f":
            self._bounds[key] = Constant(space.low), Constant(space.high)
        elif root_of(key) != "action":
            return box(-np.inf, np.inf, space.shape, space.dtype)
        return space

    def apply(self, sample: Sample, context: Context) -> None:
        if not context.is_env:
            return
        for key in self.keys_in(sample):
            x, xp = sample[key], namespace(sample[key])
            noise, is_float = context.normal(x) * self._std.to_device_of(x), dtype_of(x).kind == "f"
            noisy = x + noise if is_float else xp.round(x + noise)
            if key in self._bounds:
                low, high = (cast(side.to_device_of(x), dtype_of(noisy)) for side in self._bounds[key])
                noisy = xp.minimum(xp.maximum(noisy, low), high)
            sample[key] = cast(noisy, dtype_of(x))

    invert = apply


class Delay(Transform):
    """Makes an Env's observations, or its actions, arrive some steps late.

    It does nothing in a robot's stream, a dataset or an ONNX graph.

    Args:
        keys: Observations or actions, but no reward.
        steps: The delay. With a pair `(least, most)` or a `range`, each row draws one for each episode.
        initial: What a row gets until its episode's first value is due. By default it is that value.
    """

    inverse_kind = "exact"
    inverts_each_step = True

    def __init__(self, keys: Keys, steps: int | Sequence[int], *, initial: ArrayLike | None = None) -> None:
        super().__init__(keys)
        choices: Sequence[Any] = steps if isinstance(steps, list | tuple | range) else [steps]
        require_small((len(choices),))
        listed = [check_int("steps", each, 0) for each in choices]
        is_pair = len(listed) == 2 and listed[0] <= listed[1] and not isinstance(steps, range)
        if not is_pair and (not listed or (np.diff(listed) != 1).any()):
            raise UsageError(f"steps must be a number, (least, most) or a range without gaps, not {steps!r}")
        self._least, self._most = listed[0], listed[-1]
        self._initial = None if initial is None else as_numbers(initial)
        if initial is not None and self._initial is None:
            raise UsageError(f"initial must be a number or an array of numbers, not {initial!r}")

    def map_spaces(self, spaces: Spaces) -> Spaces:
        for key, space in bound_spaces(self).items():
            if root_of(key) == "reward":
                raise UsageError(
                    "Delay would lose an episode's last rewards: it takes observations and actions"
                )
            require_small((self._most, *space.shape))
            if self._initial is not None:
                require_fit("the numbers of initial", self._initial.shape, key, space.shape)
                _require_held(self._initial, space, key)
        return spaces

    def check_env(self, spec: Spec | None) -> None:
        if spec and spec.masked and not spec.mask_is_optional and "action" in map(root_of, self.keys):
            raise UsageError("Delay cannot take actions under a mask, which a late one might break")

    def apply(self, sample: Sample, context: Context) -> None:
        if context.is_env and self._most and (keys := self.keys_in(sample)):
            delay = self._delay(sample[keys[0]], f"steps.{keys[0]}", context)
            for key in keys:
                sample[key] = self._delayed(sample[key], key, delay, context)

    invert = apply

    def _delay(self, x: Tensor, name: str, context: Context) -> Tensor:
        """Each row's delay in this episode, as int32 `[rows, 1]`. None if it is fixed."""
        if self._least == self._most:
            return None
        like = x.reshape((len(x), math.prod(x.shape[1:])))[:, :1]
        drawn = cast(context.uniform(like) * (self._most - self._least + 1), np.dtype(np.int32))
        delay = context.recall(name, drawn + self._least)
        context.remember(name, delay)
        return delay

    def _delayed(self, x: Tensor, key: str, delay: Tensor, context: Context) -> Tensor:
        xp, rows, most, shape = namespace(x), len(x), self._most, bound_spaces(self)[key].shape
        newest = x.reshape((rows, 1, *shape))
        start = newest if self._initial is None else to_device_of(self._initial.astype(dtype_of(x)), x)
        past = context.recall(key, xp.broadcast_to(start, (rows, most, *shape)), copy=False)
        frames = xp.concat([past, newest], axis=1)
        context.remember(key, frames[:, 1:])
        if delay is None:
            return frames[:, 0]
        places = to_device_of(np.arange(most, rows * (most + 1), most + 1, dtype=np.int32), x) - delay[:, 0]
        return xp.take(frames.reshape((rows * (most + 1), *shape)), places, axis=0)


def _require_held(initial: Any, space: Space, key: str) -> None:
    """Refuse what the dtype would change, or what is no choice. As elsewhere, a Box's bounds do not count."""
    with np.errstate(invalid="ignore"):
        held = np.broadcast_to(initial, space.shape).astype(space.dtype)
    is_exact = (held == (held if held.dtype.kind == "f" else initial)).all()  # NaN equals nothing
    if not (is_exact and (isinstance(space, Box) or space.contains(held))):
        raise UsageError(f"initial is {initial.tolist()}, which is no value of {key}, a {space}")
