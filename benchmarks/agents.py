"""PettingZoo's games, beside Tianshou's and SuperSuit's vector envs. All draw random moves while timed."""

from contextlib import ExitStack, closing
from functools import partial
from itertools import cycle
from typing import Any

import mpe2  # noqa: F401
import numpy as np
import pettingzoo

import gymbal
from benchmarks.contest import SECONDS, report
from gymbal.cli.timing import Runner, measure_rates, playing_runner

WORLDS, WORKERS = 16, 2
FOUR, SPREAD = "classic/connect_four-v3", "mpe/simple_spread-v4"


def tianshou_runners(stack: ExitStack) -> dict[str, Runner]:
    from tianshou import env as theirs

    def runner(kind: Any) -> Runner:
        env = stack.enter_context(
            closing(kind([lambda: theirs.PettingZooEnv(pettingzoo.make("aec", FOUR))] * WORLDS))
        )
        obs, rng = env.reset()[0], np.random.default_rng(0)

        def step(_: None) -> None:
            legal = np.array([each["mask"] for each in obs])
            obs[:], _, terminated, truncated, _ = env.step((rng.random(legal.shape) * legal).argmax(axis=1))
            if len(ended := np.flatnonzero(terminated | truncated)):
                obs[ended] = env.reset(ended)[0]

        return Runner(step, cycle([None]), WORLDS)

    return {
        f"Tianshou's {kind.__name__}": runner(kind)
        for kind in (theirs.DummyVectorEnv, theirs.SubprocVectorEnv)
    }


def supersuit_runners(stack: ExitStack) -> dict[str, Runner]:
    import supersuit

    def runner(cpus: int) -> Runner:
        one = supersuit.pettingzoo_env_to_vec_env_v1(pettingzoo.make("parallel", SPREAD))
        env = stack.enter_context(closing(supersuit.concat_vec_envs_v1(one, WORLDS, cpus, "gymnasium")))
        env.reset(seed=0)
        draw = partial(np.random.default_rng(0).integers, 5, size=env.num_envs)
        return Runner(lambda _: env.step(draw()), cycle([None]), env.num_envs)

    return {f"SuperSuit, num_cpus={cpus}": runner(cpus) for cpus in (0, WORKERS)}


def main(rounds: int) -> None:
    for name, peers in (FOUR, tianshou_runners), (SPREAD, supersuit_runners):
        with ExitStack() as stack:
            theirs = peers(stack)  # they fork, so they come before gymbal has workers
            env = stack.enter_context(gymbal.make(f"pettingzoo:{name}", WORLDS, workers=WORKERS))
            rates = measure_rates({"gymbal": playing_runner(env)} | theirs, rounds, SECONDS)
            report(f"{name}, {WORLDS} worlds, workers={WORKERS}", rates, list(theirs))
