"""An Env for TorchRL."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gymbal.core.env import Env
from gymbal.core.errors import import_extra
from gymbal.trainers._common.dense_rows import Dead

if TYPE_CHECKING:
    from torchrl.envs import EnvBase


def to_torchrl(env: Env, *, device: Any = None, dead: Dead = "refuse") -> EnvBase:
    """A TorchRL `EnvBase` with `batch_size` `[rows]`.

    The observation is under `observation`, but a Dict's keys are at the top. `episode_reward` is the raw
    return so far. Discrete values count from 0, whatever their space's `start`. A masked env also gives
    `action_mask`, and comes inside TorchRL's `ActionMask`. `set_seed` waits for each world's next reset.

        env = gymbal.to_torchrl(gymbal.make("CartPole-v1", 8))
        after = env.rollout(100, break_when_any_done=False)["next"]
        returns = after["episode_reward"][after["done"]]

    Args:
        env: The batch. Its agents must all act at every step.
        device: The device of the learner's tensors: by default the env's own, or the CPU.
        dead: With "pad", the row of an agent who has left shows zeros until its world ends. By default that
            is refused.
    """
    import_extra("torchrl.envs", "torchrl")
    from gymbal.trainers.torchrl.env import TorchRLEnv, with_action_mask

    base = TorchRLEnv(env, device, dead)
    return with_action_mask(base) if env.spec.masked else base
