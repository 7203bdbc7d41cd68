"""The wall time in which examples/ppo.py learns CartPole, on gymbal and on Gymnasium's vector envs."""

import statistics
import time
from contextlib import closing
from types import SimpleNamespace
from typing import Any

import gymnasium
import numpy as np

import gymbal
from benchmarks.contest import report

_MOST_SEEDS = 5


class Glue:
    """What the example reads of `AutoReset`, from Gymnasium's vector env.

    The NumPy CartPole restarts only at the next step. That step ends nothing here, so the learner takes it
    for a real one: it is the cheapest glue, and not an exact one.
    """

    spec = SimpleNamespace(observation_size=4, action_size=2)

    def __init__(self, num_envs: int, is_numpy: bool) -> None:
        sync = {"vector_kwargs": {"autoreset_mode": "SameStep"}, "disable_env_checker": True}
        mode, settings = ("vector_entry_point", {}) if is_numpy else ("sync", sync)
        self._env = gymnasium.make_vec("CartPole-v1", num_envs, mode, **settings)
        self.close = self._env.close

    def reset(self, seed: int) -> Any:
        return SimpleNamespace(observation=self._env.reset(seed=seed)[0])

    def step(self, actions: Any) -> Any:
        observation, reward, terminated, truncated, info = self._env.step(actions)
        final = observation.copy()
        if "final_obs" in info:
            final[info["_final_obs"]] = np.stack(info["final_obs"][info["_final_obs"]])
        return SimpleNamespace(
            observation=observation,
            final_observation=final,
            reward=reward.astype(np.float32),
            terminated=terminated,
            truncated=truncated,
        )


def main(rounds: int) -> None:
    import torch

    from examples import ppo

    torch.set_num_threads(1)
    makers = {
        "gymbal": lambda: gymbal.AutoReset(gymbal.make("compiled:CartPole-v1", ppo.WORLDS)),
        "gymbal on Gymnasium's CartPole": lambda: gymbal.AutoReset(gymbal.make("CartPole-v1", ppo.WORLDS)),
        "Gymnasium Sync": lambda: Glue(ppo.WORLDS, is_numpy=False),
        "Gymnasium's NumPy CartPole": lambda: Glue(ppo.WORLDS, is_numpy=True),
    }
    ppo.train(makers["gymbal"](), 0)  # torch and Numba load much at their first use
    seconds, scores = ({name: [] for name in makers} for _ in range(2))
    for seed in range(min(rounds, _MOST_SEEDS)):
        for name in list(makers)[:: -1 if seed % 2 else 1]:
            torch.manual_seed(seed)
            began = time.perf_counter()
            with closing(makers[name]()) as env:
                actor = ppo.train(env, seed)
            seconds[name].append(time.perf_counter() - began)
            scores[name].append(ppo.mean_return(actor, seed + 1))
    steps = ppo.WORLDS * ppo.HORIZON * ppo.UPDATES
    report("examples/ppo.py", {name: [steps / each for each in times] for name, times in seconds.items()})
    for name, times in seconds.items():
        print(f"  {name}: {statistics.median(times):.2f} s, scores {[round(each) for each in scores[name]]}")
