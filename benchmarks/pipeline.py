"""The PPO stack over a batch that does nothing, beside the same stack in SB3 and Gymnasium."""

from itertools import cycle
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import vector
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize

import gymbal
from benchmarks.contest import SECONDS, report
from gymbal import transforms as T
from gymbal.cli.timing import Runner, gymbal_runner, measure_rates

LENGTH, ACTION_SIZE, CLIP = 500, 6, 10.0


class Idle:
    """What the three batches share: fixed numbers, and episodes of `LENGTH` steps that end staggered.

    Each batch returns a new copy of the observations from every call.
    """

    def __init__(self, num_envs: int, size: int) -> None:
        rng = np.random.default_rng(0)
        self.num_envs = num_envs
        self.spaces = Box(-np.inf, np.inf, (size,)), Box(-1, 1, (ACTION_SIZE,))
        self.observations = rng.normal(size=(num_envs, size)).astype(np.float32)
        self.rewards = rng.normal(size=num_envs).astype(np.float32)
        self.none, self.all = np.zeros(num_envs, bool), np.ones(num_envs, bool)
        phases = np.arange(num_envs) * LENGTH // num_envs
        self.ends = cycle([phases == time for time in range(LENGTH)])


class IdleEnv(gymbal.Env):
    """A user's plain Env: it offers AutoReset no shortcut, so each restart is a call of its own."""

    def __init__(self, idle: Idle) -> None:
        self.idle = idle
        self.spec = gymbal.Spec(
            num_envs=idle.num_envs, observation_space=idle.spaces[0], action_space=idle.spaces[1]
        )

    def reset(self, *, seed: Any = None, where: Any = None, options: Any = None) -> gymbal.Step:
        idle = self.idle
        first = idle.all if where is None else where
        return self._report(np.zeros_like(idle.rewards), first, first, idle.none, idle.all)

    def step(self, actions: Any, *, where: Any = None) -> gymbal.Step:
        idle, ends = self.idle, next(self.idle.ends)
        return self._report(idle.rewards.copy(), idle.all, idle.none, ends, ~ends)

    def _report(self, reward: Any, valid: Any, first: Any, ends: Any, acting: Any) -> gymbal.Step:
        return gymbal.Step(
            observation=self.idle.observations.copy(),
            reward=reward,
            valid=valid,
            first=first,
            terminated=self.idle.none,
            truncated=ends,
            acting=acting,
            world_done=ends,
        )


class IdleVector(gymnasium.vector.VectorEnv):
    """Gymnasium's normaliser takes only next-step autoreset. Its filler steps count as real ones here."""

    def __init__(self, idle: Idle) -> None:
        self.idle, self.num_envs = idle, idle.num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space, self.single_action_space = idle.spaces
        self.observation_space, self.action_space = (
            gymnasium.vector.utils.batch_space(space, idle.num_envs) for space in idle.spaces
        )

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        return self.idle.observations.copy(), {}

    def step(self, actions: Any) -> Any:
        idle = self.idle
        return idle.observations.copy(), idle.rewards.copy(), idle.none, next(idle.ends), {}


class BatchedClips(gymnasium.vector.VectorWrapper):
    """Gymnasium's own vector clips loop over the envs in Python."""

    def step(self, actions: Any) -> Any:
        observations, rewards, *rest = self.env.step(actions.clip(-1, 1))
        return observations.clip(-CLIP, CLIP), rewards.clip(-CLIP, CLIP), *rest


class IdleVecEnv(VecEnv):
    """The idle batch, as an env of SB3."""

    def __init__(self, idle: Idle) -> None:
        self.idle = idle
        super().__init__(idle.num_envs, *idle.spaces)

    def reset(self) -> Any:
        return self.idle.observations.copy()

    def step_async(self, actions: Any) -> None:
        self.actions = actions.clip(-1, 1)  # SB3's learners do this

    def step_wait(self) -> Any:
        idle, ends = self.idle, next(self.idle.ends)
        infos: list[dict[str, Any]] = [{}] * idle.num_envs  # one shared dict spares it the making of many
        for world in ends.nonzero()[0]:
            infos[world] = {"terminal_observation": idle.observations[world], "TimeLimit.truncated": True}
        return idle.observations.copy(), idle.rewards.copy(), ends, infos

    def get_attr(self, *_: Any, **__: Any) -> list[Any]:
        return [None] * self.num_envs

    close = set_attr = env_method = get_attr
    env_is_wrapped = get_attr


def runners(num_envs: int, size: int) -> dict[str, Runner]:
    stack = [T.Clip("action"), T.RunningNormalize("observation", CLIP), T.NormalizeReward(clip=CLIP)]
    ours = gymbal.Monitor(gymbal.Transformed(IdleEnv(Idle(num_envs, size)), stack, learn=True))
    runner, actions = gymbal_runner(ours)
    counted = vector.RecordEpisodeStatistics(IdleVector(Idle(num_envs, size)))
    peers = {
        "Gymnasium's vector wrappers": BatchedClips(
            vector.NormalizeReward(vector.NormalizeObservation(counted))
        ),
        "SB3's VecMonitor and VecNormalize": VecNormalize(VecMonitor(IdleVecEnv(Idle(num_envs, size)))),
    }
    for peer in peers.values():
        peer.reset()
    return {"gymbal": runner} | {
        name: Runner(peer.step, cycle(actions), num_envs) for name, peer in peers.items()
    }


def main(rounds: int) -> None:
    for num_envs, size in (64, 17), (4096, 48):
        rates = measure_rates(runners(num_envs, size), rounds, SECONDS)
        report(f"the PPO stack, {num_envs:,} x {size}", rates, list(rates)[1:])
