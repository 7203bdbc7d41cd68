"""The compiled MuJoCo tasks: their speed, their memory, and the time that PPO takes on one."""

import time
import tracemalloc
from contextlib import closing
from itertools import cycle
from typing import Any

import gymnasium
import numpy as np

import gymbal
from benchmarks.contest import SECONDS, Contest, report
from gymbal.cli.timing import Runner, measure_rates

_POOL = "EnvPool, 2 threads"
_MOST_ROUNDS = 7
_PPO_WORLDS, _PPO_HORIZON, _PPO_UPDATES = 64, 64, 8


class _Replay(Runner):
    """Bare `mj_step` on MuJoCo's own two threads, from states that the task's random play passes through.

    A robot that has fallen has more contacts, so physics that never restarts would not do the same work.
    """

    def __init__(self, env_id: str, contest: Contest) -> None:
        from mujoco.batch import Batch

        with closing(gymnasium.make(env_id)) as original:
            model, self._substeps = original.unwrapped.model, original.unwrapped.frame_skip
        self._batch, self.transitions, states = Batch(model, contest.num_envs, 2), contest.num_envs, []
        with gymbal.make(f"compiled:{env_id}", contest.num_envs) as env:
            auto = gymbal.AutoReset(env)
            auto.reset(seed=0)
            for actions in 2 * contest.actions:
                for name in ("qpos", "qvel", "qacc_warmstart"):
                    self._batch.bind(name)[:] = env.get_attr(f"data.{name}")
                self._batch.ctrl = actions
                states.append(self._batch.state.copy())
                auto.step(actions)
        self.actions = cycle(states[len(contest.actions) :])

    def step(self, state: Any) -> None:
        self._batch.state[:] = state
        self._batch.step(nstep=self._substeps)


def speed(env_id: str, rounds: int) -> None:
    for num_envs in (16, 256):
        with Contest(num_envs) as contest:
            runners = {"gymbal": contest.gymbal(f"compiled:{env_id}"), _POOL: contest.envpool(env_id)}
            runners["bare mj_step, 2 threads"] = _Replay(env_id, contest)
            runners["Gymnasium Sync"] = contest.gymnasium(env_id, "sync")
            for runner in runners.values():  # the first steps of an episode are not like the rest
                runner.time(20)
            report(f"compiled:{env_id}, {num_envs} worlds", measure_rates(runners, rounds, SECONDS))


def main(rounds: int) -> None:
    for env_id in ("HalfCheetah-v5", "Hopper-v5"):
        speed(env_id, min(rounds, _MOST_ROUNDS))


def large(rounds: int) -> None:
    for env_id in ("Ant-v5", "Humanoid-v5"):
        speed(env_id, min(rounds, _MOST_ROUNDS))


def memory(_rounds: int) -> None:
    """The peak of what Python and NumPy allocate. Resident memory would reuse what other parts freed."""
    gymbal.make("compiled:Humanoid-v5").close()  # the compiler's memory is not the worlds'
    tracemalloc.start()
    with gymbal.make("compiled:Humanoid-v5", 4096) as env:
        auto, policy = gymbal.AutoReset(env), gymbal.random_policy(env.spec, 0)
        now = auto.reset(seed=0)
        for _ in range(5):
            now = auto.step(policy(now))
    print(f"\n4,096 Humanoids: {tracemalloc.get_traced_memory()[1] / 1e6:,.0f} MB")
    tracemalloc.stop()


def ppo(rounds: int) -> None:
    """The same PPO for the same number of steps. Peers go through gymbal too, which restarts them exactly."""
    import torch
    from stable_baselines3 import PPO

    torch.set_num_threads(1)
    makers = {
        "gymbal": lambda: gymbal.make("compiled:HalfCheetah-v5", _PPO_WORLDS),
        _POOL: lambda: gymbal.make("envpool:HalfCheetah-v5", _PPO_WORLDS, env_kwargs={"num_threads": 2}),
        "Gymnasium Sync": lambda: gymbal.make(gymnasium.make_vec("HalfCheetah-v5", _PPO_WORLDS, "sync")),
    }
    steps, seconds = _PPO_WORLDS * _PPO_HORIZON * _PPO_UPDATES, {name: [] for name in makers}
    for seed in range(min(rounds, 5)):
        for name in list(makers)[:: -1 if seed % 2 else 1]:
            with closing(gymbal.to_sb3(makers[name]())) as env:
                model = PPO("MlpPolicy", env, n_steps=_PPO_HORIZON, batch_size=1024, n_epochs=5, seed=seed)
                began = time.perf_counter()
                model.learn(steps)
                seconds[name].append(time.perf_counter() - began)
    report(
        "SB3's PPO on HalfCheetah-v5", {name: [steps / x for x in times] for name, times in seconds.items()}
    )
    for name, times in seconds.items():
        print(f"  {name}: {np.median(times):.2f} s for {steps:,} steps")
