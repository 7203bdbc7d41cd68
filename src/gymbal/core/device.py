"""Steps on a device. Only `to_numpy` waits for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from gymbal.arrays.backend import Tensor, namespace
from gymbal.arrays.tree import map_tree
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.core.step import Step, Transition

Record = TypeVar("Record", Step, Transition)


def map_record(function: Callable[[Any], Any], record: Record) -> Record:
    """A Step or a Transition with `function` applied to each array."""
    mapped = object.__new__(type(record))
    for name in record.__dataclass_fields__:
        value = getattr(record, name)
        setattr(mapped, name, None if value is None else map_tree(function, value))
    return mapped


def require_host(spec: Spec, user: str) -> None:
    if spec.device is not None:
        raise UsageError(f"{user} takes NumPy arrays: put gymbal.ToNumpy inside it, and ToTorch around it")


class DeviceLedger:
    """`AutoReset`'s bookkeeping, without a look at any number."""

    def __init__(self) -> None:
        self._owed: list[Tensor] = [0.0, 0.0]

    def close_actions(self, step: Step) -> Transition:
        xp, closes = namespace(step.reward), step.valid & ~step.first
        paid = [owed + new for owed, new in zip(self._owed, (step.reward, step.raw_reward), strict=True)]
        self._owed = [xp.where(closes, 0.0, xp.zeros_like(step.reward) + owed) for owed in self._owed]
        return Transition(
            observation=step.observation,
            legal=step.legal,
            acting=step.acting,
            first=self.open_episodes(step),
            valid=closes,
            reward=xp.where(closes, paid[0], 0.0),
            raw_reward=xp.where(closes, paid[1], 0.0),
            terminated=step.terminated & closes,
            truncated=step.truncated & closes,
            final_observation=step.observation,
            info=step.info,
            world_done=step.world_done,
            reset_info={},
        )

    def open_episodes(self, step: Step) -> Tensor:
        pairs = zip((step.reward, step.raw_reward), self._owed, strict=True)
        self._owed = [namespace(new).where(step.first, new, owed) for new, owed in pairs]
        return step.first & ~(step.terminated | step.truncated)
