"""JAX simulators through gymbal, beside their library's own jitted step. Run it with `make bench-jax`."""

from collections.abc import Callable
from itertools import repeat
from typing import Any

import gymnax
import jax
import pgx
from pgx.experimental import auto_reset

import gymbal
from benchmarks.contest import SECONDS, report
from gymbal.cli.race import Runner, race

WORLDS, SCANNED = 4096, 32
Loop = tuple[Callable[[Any], tuple[Any, Any]], Any]
"""A function from a state to the next one and to what a learner keeps, and the first state."""


def gymnax_loop(actions: jax.Array) -> Loop:
    env, params = gymnax.make("CartPole-v1")

    def step(state: Any) -> Any:
        key, own = jax.random.split(state[0])
        keys = jax.random.split(own, WORLDS)
        obs, worlds, reward, terminated, truncated, info = jax.vmap(env.step, (0, 0, 0, None))(
            keys, state[1], state[2], params
        )
        return (key, worlds, state[2]), (obs, reward, terminated, truncated, info["final_observation"])

    key = jax.random.key(0)
    return step, (key, jax.vmap(env.reset, (0, None))(jax.random.split(key, WORLDS), params)[1], actions)


def pgx_loop(actions: jax.Array) -> Loop:
    env = pgx.make("connect_four")

    def step(state: Any) -> Any:
        key, own = jax.random.split(state[0])
        games = jax.vmap(auto_reset(env.step, env.init))(state[1], state[2], jax.random.split(own, WORLDS))
        return (key, games, state[2]), (games.observation, games.rewards, games.terminated)

    key = jax.random.key(0)
    return step, (key, jax.vmap(env.init)(jax.random.split(key, WORLDS)), actions)


def pure_loop(env: gymbal.Env, actions: jax.Array) -> Loop:
    pure = gymbal.to_jax(env)

    def step(state: Any) -> Any:
        after, now = pure.step(*state)
        return (after, state[1]), (
            now.observation,
            now.reward,
            now.terminated,
            now.truncated,
            now.final_observation,
        )

    return step, (pure.reset(0)[0], actions)


def stepped(step: Callable[[Any], Any], state: Any, steps: int = 1) -> Runner:
    def run(_: None) -> None:
        nonlocal state
        state, kept = step(state)
        jax.block_until_ready(kept)

    return Runner(run, repeat(None), steps * WORLDS)


def scanned(step: Callable[[Any], Any], state: Any) -> Runner:
    return stepped(
        jax.jit(lambda first: jax.lax.scan(lambda x, _: step(x), first, length=SCANNED)), state, SCANNED
    )


def runners(source: str, library: Callable[[jax.Array], Loop]) -> dict[str, dict[str, Runner]]:
    """Each world repeats one action, so no time goes to a policy, and an episode has about ten steps."""
    env = gymbal.make(source, WORLDS)
    actions = jax.random.randint(jax.random.key(1), WORLDS, 0, env.spec.action_size)
    (step, state), loop, by_row = (
        library(actions),
        gymbal.AutoReset(env),
        actions.repeat(len(env.spec.agents)),
    )
    loop.reset(seed=0)
    return {
        "through AutoReset": {
            "gymbal": stepped(lambda _: (None, loop.step(by_row).first), None),
            "its own jitted step": stepped(jax.jit(step), state),
        },
        "through to_jax, under scan": {
            "gymbal": scanned(*pure_loop(env, by_row)),
            "its own scan": scanned(step, state),
        },
    }


def main(rounds: int = 15) -> None:
    for source, library in (("gymnax:CartPole-v1", gymnax_loop), ("pgx:connect_four", pgx_loop)):
        for title, pair in runners(source, library).items():
            report(f"{source}, {WORLDS:,} worlds, {title}", race(pair, rounds, SECONDS))


if __name__ == "__main__":
    main()
