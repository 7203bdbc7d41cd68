"""The compiled simulators, beside natively batched ones."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

from gymnasium.spaces import Box, Discrete

import gymbal
from benchmarks.contest import SECONDS, Contest, report
from gymbal.cli.timing import gymbal_runner, measure_rates
from gymbal.compiled import Simulator, sin


class UserWrapper(gymbal.Wrapper):
    """A user's wrapper with a hook, which costs nothing but its call."""

    def on_step(self, step: gymbal.Step) -> gymbal.Step:
        return step


WRAPPERS = {
    "a user's wrapper": UserWrapper,
    "Monitor": gymbal.Monitor,
    "TimeLimit": partial(gymbal.TimeLimit, steps=200),
}


def main(rounds: int) -> None:
    for num_envs in (64, 4096):
        with Contest(num_envs) as contest:
            runners = {"gymbal": contest.gymbal("compiled:CartPole-v1")}
            runners["Gymnasium's NumPy CartPole"] = contest.gymnasium("CartPole-v1", "vector_entry_point")
            report(f"compiled:CartPole-v1, {num_envs:,} worlds", measure_rates(runners, rounds, SECONDS))
            for name, wrap in WRAPPERS.items():
                env = contest.enter_context(wrap(gymbal.make("compiled:CartPole-v1", num_envs)))
                runners["gymbal"], _ = gymbal_runner(env)
                report(
                    f"compiled:CartPole-v1, {num_envs:,} worlds, {name}",
                    measure_rates(runners, rounds, SECONDS),
                )
    with Contest(4096) as contest:
        runners = {"gymbal": contest.gymbal("compiled:MountainCar-v0")}
        runners["EnvPool, 2 threads"] = contest.envpool("MountainCar-v0")
        report("compiled:MountainCar-v0, 4,096 worlds", measure_rates(runners, rounds, SECONDS))


def threads(rounds: int) -> None:
    """A batch with the default threads, beside the same one kept to a single thread."""
    for source, num_envs in [("compiled:CartPole-v1", n) for n in (65536, 262144)] + [(CHAIN, 4096)]:
        with Contest(num_envs) as contest:
            runners = {"gymbal": contest.gymbal(source), "one thread": contest.gymbal(source)}
            runners["one thread"].time = partial(_in_one_thread, runners["one thread"].time)
            name = source if isinstance(source, str) else "a user's chain of 200 sines"
            report(f"{name}, {num_envs:,} worlds, threads", measure_rates(runners, rounds, SECONDS))


def _in_one_thread(time: Callable[[int], float], steps: int) -> float:
    with mock.patch("gymbal.compiled.threads.SECONDS_PER_THREAD", math.inf):
        return time(steps)


def _reset(world: Any) -> None:
    world.x = world.uniform()


def _step(world: Any, action: int) -> tuple[float, bool]:
    for _ in range(200):
        world.x += 0.01 * sin(world.x + action)
    return 1.0, False


CHAIN = Simulator(
    observation_space=Box(-math.inf, math.inf, (1,)),
    action_space=Discrete(2),
    state=["x"],
    reset=_reset,
    step=_step,
    observe=lambda world: world.x,
    max_episode_steps=100,
)
