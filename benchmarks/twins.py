"""The compiled games and grid worlds: beside their peers, as a batch grows, and how long they take to start.

Every runner replays moves that were drawn beforehand.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import closing
from itertools import cycle
from typing import Any

import numpy as np

import gymbal
from benchmarks.contest import SECONDS, Contest, report
from gymbal.cli.timing import Runner, measure_rates

FOUR, DOOR_KEY, SPREAD = "connect_four-v3", "MiniGrid-DoorKey-8x8-v0", "simple_spread-v4"
MOVES = 256
"""The length of a recorded run of connect four. A game takes about 21."""
START = """
import sys, time
began = time.perf_counter()
import gymbal
env = gymbal.AutoReset(gymbal.make(sys.argv[1], 64))
env.step(gymbal.random_policy(env.spec)(env.reset()))
print(time.perf_counter() - began)
"""


def main(rounds: int) -> None:
    for num_envs in (64, 1024):
        with Contest(num_envs) as contest:
            ours, moves = _connect_four(contest)
            runners = {"gymbal": ours, "EnvPool, 2 threads": _envpool(contest), "Pgx under scan": _pgx(moves)}
            report(f"compiled:{FOUR}, {num_envs:,} worlds", measure_rates(runners, rounds, SECONDS))
        with Contest(num_envs) as contest:
            runners = {"gymbal": _runner(contest, DOOR_KEY), "EnvPool, 2 threads": contest.envpool(DOOR_KEY)}
            report(f"compiled:{DOOR_KEY}, {num_envs:,} worlds", measure_rates(runners, rounds, SECONDS))
        with Contest(num_envs) as contest:
            theirs = contest.gymbal(f"pettingzoo:mpe/{SPREAD}", workers=2)
            runners = {"gymbal": _runner(contest, SPREAD), "pettingzoo:, workers=2": theirs}
            report(f"compiled:{SPREAD}, {num_envs:,} worlds", measure_rates(runners, rounds, SECONDS))


def growth(rounds: int) -> None:
    print("\nA step of one world, at 1,024 and 10,240 worlds")
    for name in (FOUR, DOOR_KEY, SPREAD):
        with Contest(1024) as small, Contest(10240) as large:
            runners = {"small": _runner(small, name), "large": _runner(large, name)}
            rates, rows = (
                measure_rates(runners, rounds, SECONDS),
                runners["small"].transitions / small.num_envs,
            )
        times = " and ".join(f"{1e9 * rows / statistics.median(each):,.0f}" for each in rates.values())
        print(f"  compiled:{name}: {times} ns", flush=True)


def start(_: int) -> None:
    print("\nFrom `import gymbal` to the first step: with an empty cache, and then with a full one")
    for name in (FOUR, DOOR_KEY, SPREAD):
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-c", START, f"compiled:{name}"]
            first, *later = (
                float(subprocess.check_output(command, env=os.environ | {"NUMBA_CACHE_DIR": cache}))
                for _ in range(4)
            )
        print(f"  compiled:{name}: {first:.1f} s and {statistics.median(later):.2f} s", flush=True)


def _runner(contest: Contest, name: str) -> Runner:
    return _connect_four(contest)[0] if name == FOUR else contest.gymbal(f"compiled:{name}")


def _replay(env: Any, moves: list[Any], transitions: float) -> Runner:
    """A runner that begins anew after the last move, since a move is legal only in its own game."""
    return Runner(
        lambda move: env.reset() if move is None else env.step(move),
        cycle([None, *moves]),
        transitions / (MOVES + 1),
    )


def _connect_four(contest: Contest) -> tuple[Runner, Any]:
    """gymbal's runner, and its moves as `[MOVES, num_envs]`."""
    env = contest.enter_context(gymbal.AutoReset(gymbal.make(f"compiled:{FOUR}", contest.num_envs)))
    now, policy, actions, moves = env.reset(), gymbal.random_policy(env.spec, 0), [], []
    for _ in range(MOVES):
        actions.append(policy(now))
        moves.append(actions[-1][now.acting])
        now = env.step(actions[-1])
    return _replay(env, actions, MOVES * contest.num_envs), np.array(moves)


def _envpool(contest: Contest) -> Runner:
    import envpool

    env = envpool.make_gymnasium("ConnectFour-v1", num_envs=contest.num_envs, num_threads=2)
    info, rng, moves, real = contest.enter_context(closing(env)).reset()[1], np.random.default_rng(0), [], 0
    for _ in range(MOVES):
        legal = info["legal_action_mask"]
        moves.append((rng.random(legal.shape) * legal).argmax(axis=1).astype(np.int32))
        info = env.step(moves[-1])[-1]
        real += np.count_nonzero(info["elapsed_step"])  # a restart takes a step of its own
    return _replay(env, moves, real)


def _pgx(moves: Any) -> Runner:
    """One call plays the whole run inside XLA, and keeps only its last state."""
    import jax
    import pgx
    from pgx.experimental import auto_reset

    game, keys = pgx.make("connect_four"), jax.random.split(jax.random.key(0), moves.shape[1])
    step = jax.vmap(auto_reset(game.step, game.init))

    @jax.jit
    def run(moves: Any) -> Any:
        return jax.lax.scan(
            lambda state, move: (step(state, move, keys), None), jax.vmap(game.init)(keys), moves
        )

    return Runner(lambda moves: jax.block_until_ready(run(moves)), cycle([jax.device_put(moves)]), moves.size)
