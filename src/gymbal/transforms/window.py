"""`WindowRunner`: one frame of what `Pipeline.replay` gives, from only the frames that it depends on."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import partial

import numpy as np

from gymbal.arrays import hashing
from gymbal.arrays.backend import Tensor
from gymbal.transforms.base import Transform, plan_of
from gymbal.transforms.context import Context, NoMemoryError, seed_words
from gymbal.transforms.memory import StreamContext
from gymbal.transforms.route import Route, RouteStep
from gymbal.transforms.samples import Sample


class WindowRunner:
    """Runs a bound pipeline over a frame and those before it. The newest frame has the age 0."""

    def __init__(self, pipeline: Transform, keys: Collection[str], training: bool) -> None:
        self._plan = plan = plan_of(pipeline)
        self._context = _WindowContext(training, {link.scope for link in plan.links if link.stage.history})
        ages: dict[str, int] = defaultdict(int)
        self._stage_ages: list[int] = []
        """For each stage, the age of the oldest frame that it must see."""
        for link in reversed(plan.links):
            age = max((ages[key] for key in link.writes), default=0) + link.stage.history
            is_by_key = link.stage._works_by_key(link.stage.apply)
            for key in link.reads:
                ages[key] = ages[key] + link.stage.history if is_by_key else max(ages[key], age)
            self._stage_ages.insert(0, age)
        dropped = plan.input_spaces.keys() - plan.output_spaces.keys() - ages.keys()
        self.ages = {key: ages.get(key, 0) for key in keys if key not in dropped}
        """For each of `keys` that is needed, the age of the oldest frame that must have it."""
        self._limits = sorted({*self._stage_ages, *self.ages.values()})
        self._routes: dict[int, Route] = defaultdict(Route)

    def run(self, frames: Iterable[Sample], oldest: int, seed: int, is_first: bool) -> Sample:
        """The result for the last of the frames of ages `oldest` to 0. All get the same random draws.

        `is_first` says that the oldest frame begins its episode.
        """
        context = self._context
        context.state.clear()
        context.sample_seed = seed
        for age, frame in zip(range(oldest, -1, -1), frames, strict=True):
            context.draws.clear()
            context.first = np.array(True) if is_first and age == oldest else None
            kind = bisect_left(self._limits, age) if age else -1
            if self._routes[kind].fits(frame):
                self._routes[kind].follow(frame, context)
            else:
                self._routes[kind] = Route(frame.copy(), self._forward(frame, age))
        return frame

    def _forward(self, frame: Sample, age: int) -> list[RouteStep]:
        if not age:
            self._plan.inputs.check(frame)
        steps: list[RouteStep] = []
        for link, oldest in zip(self._plan.links, self._stage_ages, strict=True):
            if age <= oldest:
                steps += self._plan.with_only(link).forward(frame, self._context)
            else:  # no later stage may take a raw value for this one's result
                drop = partial(_drop, [*link.writes, *(link.before.keys() - link.after.keys())])
                drop(frame, self._context)
                steps.append((link.scope, None, drop))
        return steps


class _WindowContext(StreamContext):
    """The context of one robot, whose draws begin anew with each frame."""

    def __init__(self, training: bool, with_history: Collection[str]) -> None:
        super().__init__(None)
        self._with_history, self._recalled = with_history, set[str]()
        self.is_training_data, self.sample_seed = training, 0
        self.draws: dict[str, int] = defaultdict(int)

    @property
    def feeds_history(self) -> bool:
        return False  # all frames have the same draws anyway

    def recall(self, name: str, initial: Tensor, *, copy: bool = True) -> Tensor:
        self._recalled.add(self.scope + name)
        return super().recall(name, initial, copy=copy)

    def peek(self, name: str) -> Tensor | None:
        self._recalled.add(self.scope + name)
        return super().peek(name)

    def remember(self, name: str, value: Tensor | None) -> None:
        if self.scope not in self._with_history and self.scope + name in self._recalled:
            raise NoMemoryError(
                "recalls earlier frames, so a Dataset must know how many: set its `history` to their "
                "number, or to sys.maxsize for the whole episode"
            )
        super().remember(name, value)

    def uniform(self, like: Tensor) -> Tensor:
        count = np.array(self.draws[self.scope], np.int32)
        self.draws[self.scope] += 1
        return hashing.uniform(seed_words([self.sample_seed])[0], count, like, self.scope)


def _drop(keys: list[str], sample: Sample, context: Context) -> None:
    for key in keys:
        sample.pop(key, None)
