"""Steps on a device. Only `to_numpy` waits for it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import numpy as np

from gymbal.core.errors import UsageError, import_extra
from gymbal.core.nest import map_nest
from gymbal.core.records import Spec, Step, Transition
from gymbal.ops.arrays import Tensor, namespace

Record = TypeVar("Record", Step, Transition)


def to_device(x: Any, device: Any) -> Tensor:
    """A torch tensor there, in the same memory if that can be. What torch cannot hold stays an array."""
    x = to_tensor(x)
    if isinstance(x, np.ndarray):
        return x
    # A copy to the host that did not block could be read before it has arrived.
    return x if x.device == device else x.to(device, non_blocking=_torch().device(device).type != "cpu")


def to_tensor(x: Any) -> Tensor:
    """`to_device`, for wherever it is."""
    if type(x) is not np.ndarray:
        if _torch().is_tensor(x):
            return x
        x = np.asarray(x)
    if x.dtype.kind not in "biufc":
        return x
    is_shareable = x.flags.carray or (x.flags.writeable and min(x.strides, default=0) >= 0)
    return _torch().from_numpy(x if is_shareable else x.copy())


@cache
def _torch() -> Any:
    return import_extra("torch", "torch")


def to_numpy(x: Any) -> Any:
    """In the same memory, if that is the host's. What is no tensor stays as it is."""
    if not hasattr(x, "detach"):
        return x
    return (x.float() if x.dtype is _torch().bfloat16 else x).detach().cpu().numpy()  # NumPy lacks that dtype


def map_record(function: Callable[[Any], Any], record: Record) -> Record:
    """A Step or a Transition with `function` applied to each array."""
    mapped = object.__new__(type(record))
    for name in record.__dataclass_fields__:
        value = getattr(record, name)
        setattr(mapped, name, None if value is None else map_nest(function, value))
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
