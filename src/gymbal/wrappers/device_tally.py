"""`Monitor`'s counts on a device, without a look at any number."""

from __future__ import annotations

from typing import Any

from gymbal.core.errors import import_extra
from gymbal.core.spec import Spec
from gymbal.core.step import Step
from gymbal.wrappers.episode_stats import not_a_flag
from gymbal.wrappers.teams import MEASURES


class DeviceTally:
    """It has the attributes of `EpisodeStats`, as tensors."""

    def __init__(self, spec: Spec, success_keys: tuple[str, ...]) -> None:
        self._torch = torch = import_extra("torch", "torch")
        self._keys, self._shape = success_keys, (spec.num_envs, len(spec.agents))
        like: dict[str, Any] = {"dtype": torch.float64, "device": spec.device}
        self._open = torch.zeros(len(MEASURES), spec.rows, **like)
        self.last = torch.full_like(self._open, torch.nan)
        self.sums = torch.zeros(len(MEASURES), len(spec.agents), **like)
        self.episodes = torch.zeros(len(spec.agents), **like)
        self.knows_success = False

    def watch(self, step: Step, is_reset: bool) -> None:
        torch, valid, ended = self._torch, step.valid, step.terminated | step.truncated
        success = torch.zeros_like(valid)
        for key in self._keys:
            if key in step.info:
                flags = step.info[key]
                if not torch.is_tensor(flags) or flags.numel() != len(valid):
                    raise not_a_flag(key)
                flags = flags.reshape(-1)
                success = success | (flags.bool() & (flags == flags) & step.info.get(f"_{key}", True) & valid)
                self.knows_success = True
        returns, lengths, once, at_end = torch.where(step.first, 0, self._open)
        reward: Any = step.raw_reward
        parts = returns + reward.detach(), lengths + (valid & ~step.first), once.masked_fill(success, 1)
        self._open = torch.stack([*parts, torch.where(valid, success, at_end)])
        self.last = torch.where(ended, self._open, self.last)
        self.sums = self.sums + torch.where(ended, self._open, 0).reshape(-1, *self._shape).sum(dim=1)
        self.episodes = self.episodes + ended.reshape(self._shape).sum(0)
