"""An Env for TorchRL."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gymbal.core.env import Env
from gymbal.core.errors import import_extra
from gymbal.trainers._common.dense_rows import Dead

if TYPE_CHECKING:
    from torchrl.envs import EnvBase


def to_torchrl(env: Env, *, device: Any = None, dead: Dead = "refuse") -> EnvBase:
    """A TorchRL `EnvBase` with `batch_size` `[rows]`, on `device`: by default the env's own, or the CPU.

    The observation is under `observation`, but a Dict's keys are at the top. `episode_reward` is the raw
    return so far. Discrete values count from 0, whatever their space's `start`. A masked env also gives
    `action_mask`, and comes inside TorchRL's `ActionMask`. `set_seed` waits for each world's next reset.

    An agent who leaves before its world ends is refused, unless `dead="pad"` fills its row with zeros.

        env = gymbal.to_torchrl(gymbal.make("CartPole-v1", 8))
        after = env.rollout(100, break_when_any_done=False)["next"]
        returns = after["episode_reward"][after["done"]]
    """
    import_extra("torchrl.envs", "torchrl")
    from gymbal.trainers.torchrl.env import TorchRLEnv, with_action_mask

    base = TorchRLEnv(env, device, dead)
    return with_action_mask(base) if env.spec.masked else base
