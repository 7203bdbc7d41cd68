"""An Env for rsl-rl."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gymbal.core.arguments import Seed
from gymbal.core.env import Env
from gymbal.core.errors import import_extra
from gymbal.trainers._common.dense_rows import Dead

if TYPE_CHECKING:
    from rsl_rl.env import VecEnv


def to_rsl_rl(env: Env, *, seed: Seed = None, device: Any = None, dead: Dead = "refuse") -> VecEnv:
    """An rsl-rl `VecEnv`, with one of its envs for each row.

    The group `policy` is the observation as one float32 vector, without its key `critic`, which is a group of
    its own. The extras are `time_outs`, `final_obs`, and `log` with raw returns.

        env = gymbal.to_rsl_rl(gymbal.make("Pendulum-v1", 64), seed=0)
        OnPolicyRunner(env, config).learn(100)

    Args:
        env: The batch. Its actions must be a Box, and reach it unclipped: `T.Clip("action")` bounds them.
        seed: The seed with which this resets `env`, since rsl-rl's runner neither resets nor seeds.
        device: The device of the learner's tensors: by default the env's own, or the CPU.
        dead: With "pad", the row of an agent who has left shows zeros until its world ends. By default that
            is refused.
    """
    import_extra("rsl_rl.env", "rsl-rl", "rsl-rl-lib")
    from gymbal.trainers.rsl_rl.env import RslRlEnv

    return RslRlEnv(env, seed, device, dead)
