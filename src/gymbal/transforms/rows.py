"""A plan over a batch of rows, some of which begin an episode or are not valid."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np
from numpy import ndarray

from gymbal.arrays.backend import Array, Tensor, by_row, copy, detach, jit_on_jax, namespace
from gymbal.arrays.buffer_pool import LEAST_BYTES
from gymbal.arrays.masks import rows_of
from gymbal.transforms.memory import OUTPUT, StreamContext
from gymbal.transforms.plan import Plan
from gymbal.transforms.route import Route
from gymbal.transforms.samples import Sample


class RowRunner:
    """Runs a plan over the valid rows. Each other row repeats its last output, and has reward 0.

    The keys in `passing` are handed on as they came, since they are such repeats already.
    """

    def __init__(self, plan: Plan, rows: int, passing: Collection[str] = ()) -> None:
        ends = [*plan.input_spaces.values(), *plan.output_spaces.values()]
        is_large = any(4 * rows * math.prod(space.shape) >= LEAST_BYTES for space in ends)
        self.context, self._passing = StreamContext(rows, is_large), frozenset(passing)
        self.use(plan)

    def use(self, plan: Plan) -> None:
        """Go on with this plan."""
        self._plan, self.route = plan, Route()
        self._outputs: list[tuple[str, str]] = []

    def forward_all(self, sample: Sample) -> None:
        """The usual step of an Env, in place: NumPy arrays that fit the route, all valid, and none first."""
        context, state = self.context, self.context.state
        context.index = context.valid = context.first = context.echoed = None
        self.route.follow(sample, context)
        for key, name in self._outputs:
            context.keep_output(state[name], sample[key])

    def forward(
        self,
        given: Sample,
        first: Tensor | None,
        valid: Tensor | None,
        fits_route: bool,
        rowless: Collection[int] = (),
        fresh: Tensor | None = None,
    ) -> Sample:
        """`given` is checked, and only valid rows are `first`. `rowless` has the ids of other values.

        `fresh` has the valid rows of a stream's first call, which the stages see as `first`, marked or not.
        """
        context, sample = self.context, given.copy()
        context.index = context.valid = context.first = context.echoed = index = None
        if type(valid) is not ndarray:
            context.valid = valid  # to count the valid rows would wait for the device
        elif 0 not in valid.tobytes():
            valid = None
        else:
            context.index = index = rows_of(valid)
            for key, x in given.items():
                if id(x) not in rowless:
                    sample[key] = x[index] if type(index) is slice else x.take(index, 0)
        if first is None or (type(first) is ndarray and 1 not in first.tobytes()):
            first = None
        else:
            context.first = first if index is None else first[index]
            is_reset = index is not None and 0 not in context.first.tobytes()
            context.begin_episodes(first, index if is_reset else None)
        if fresh is not None:
            context.first = fresh if index is None else fresh[index]
        if fits_route:
            self.route.follow(sample, context)
        else:
            steps = self._plan.forward(sample, context)
            if type(valid) is not ndarray or valid.any():  # without rows, the stages would choose no kernel
                self.route = Route(given, steps)
                self._outputs = [(key, OUTPUT + key) for key in sample.keys() - self._passing - {"reward"}]
        context.has_changed = True
        for key, y in sample.items():
            if key in self._passing:
                sample[key] = given[key]
            elif key == "reward":
                if first is not None or valid is not None:
                    sample[key] = self._spread_reward(y, given.get(key), first)
            elif not rowless or id(y) not in rowless:
                sample[key] = self._repeat(OUTPUT + key, y)
        return sample

    def _repeat(self, name: str, y: Tensor) -> Tensor:
        """The output `y` for all rows, where an invalid row has its last one again."""
        context = self.context
        if context.index is not None:
            return context.all_rows(context.write(name, y))
        last = context.state.get(name)
        if context.valid is not None:
            y = context.write(name, y)
        elif type(last) is ndarray and last.dtype is y.dtype and last.shape == y.shape:
            context.keep_output(last, y)
            return y
        context.state[name] = copy(detach(y))
        return y

    def _spread_reward(self, reward: Tensor, raw: Tensor | None, first: Tensor | None) -> Tensor:
        """The reward for all rows, where an invalid row has 0."""
        index, valid = self.context.index, self.context.valid
        if index is not None:
            given, reward = reward, np.zeros((self.context.rows or 0, *reward.shape[1:]), reward.dtype)
            if is_all_zero(given):  # as after a reset
                return reward
            reward[index] = given
        elif valid is not None:
            reward = namespace(reward).where(by_row(valid, reward), reward, 0)
        return reward if first is None or raw is None else unless_unearned(reward, raw, first)


def is_all_zero(x: Array) -> bool:
    """Whether all bits are 0. A look at the bytes is far quicker than NumPy's `any`."""
    return x.tobytes() == bytes(x.nbytes)


@jit_on_jax
def unless_unearned(reward: Tensor, raw: Tensor, first: Tensor | bool) -> Tensor:
    """The reward, but 0 for a first step whose raw reward is 0, wherever a transform would send that."""
    if reward.shape != raw.shape:
        return reward
    xp = namespace(reward)
    return xp.where((raw == 0) & first, xp.zeros_like(reward), reward)
