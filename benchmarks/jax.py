"""JAX simulators through gymbal, beside their library's own jitted step. Run it with `make bench-jax`."""

from collections.abc import Callable
from functools import partial
from itertools import cycle, repeat
from typing import Any

import gymnax
import jax
import pgx
from pgx.experimental import auto_reset

import gymbal
from benchmarks.contest import SECONDS, Contest, report
from gymbal.cli.timing import Runner, measure_rates

WORLDS, SCANNED = 4096, 32
Step = Callable[[Any, jax.Array], tuple[Any, Any]]
"""A function from a state and actions to the next state, and to the observations, rewards and ends."""


def gymnax_loop(num_envs: int = WORLDS) -> tuple[Step, Any]:
    env, params = gymnax.make("CartPole-v1")

    def step(state: Any, actions: jax.Array) -> Any:
        key, own = jax.random.split(state[0])
        move, keys = jax.vmap(env.step, (0, 0, 0, None)), jax.random.split(own, num_envs)
        obs, worlds, reward, terminated, _, _ = move(keys, state[1], actions, params)
        return (key, worlds), (obs, reward, terminated)

    key = jax.random.key(0)
    return step, (key, jax.vmap(env.reset, (0, None))(jax.random.split(key, num_envs), params)[1])


def pgx_loop() -> tuple[Step, Any]:
    env = pgx.make("connect_four")

    def step(state: Any, actions: jax.Array) -> Any:
        key, own = jax.random.split(state[0])
        games = jax.vmap(auto_reset(env.step, env.init))(state[1], actions, jax.random.split(own, WORLDS))
        return (key, games), (games.observation, games.rewards, games.terminated)

    key = jax.random.key(0)
    return step, (key, jax.jit(jax.vmap(env.init))(jax.random.split(key, WORLDS)))


def pure_loop(env: gymbal.Env) -> tuple[Step, Any]:
    pure = gymbal.to_jax(env)

    def step(state: Any, actions: jax.Array) -> Any:
        state, now = pure.step(state, actions)
        return state, (now.observation, now.reward, now.terminated)

    return step, pure.reset(0)[0]


def stepped(step: Step, state: Any, actions: Any, steps: int = 1) -> Runner:
    def run(action: jax.Array) -> None:
        nonlocal state
        state, kept = step(state, action)
        jax.block_until_ready(kept)

    return Runner(run, actions, steps * WORLDS)


def scanned(step: Step, state: Any, actions: jax.Array) -> Runner:
    return stepped(jax.jit(partial(jax.lax.scan, step)), state, repeat(actions), SCANNED)


def runners(source: str, library: Callable[[], tuple[Step, Any]]) -> dict[str, dict[str, Runner]]:
    """The actions are drawn beforehand, so a move into a full column ends some games."""
    env, (step, state) = gymbal.make(source, WORLDS), library()
    actions = jax.random.randint(jax.random.key(1), (SCANNED, WORLDS), 0, env.spec.action_size)
    loop, by_row = gymbal.AutoReset(env), actions.repeat(len(env.spec.agents), axis=1)
    loop.reset(seed=0)
    return {
        "through AutoReset": {
            "gymbal": stepped(lambda _, action: (None, loop.step(action).first), None, cycle(list(by_row))),
            "its own jitted step": stepped(jax.jit(step), state, cycle(list(actions))),
        },
        "through to_jax, under scan": {
            "gymbal": scanned(*pure_loop(env), by_row),
            "its own scan": scanned(step, state, actions),
        },
    }


def compiled_cart_pole(num_envs: int, rounds: int) -> None:
    """The compiled CartPole, called from Python at each step, beside gymnax's, which stays inside XLA."""
    with Contest(num_envs) as contest:
        ours = contest.gymbal("compiled:CartPole-v1")
        theirs = scanned(*gymnax_loop(num_envs), jax.numpy.array(4 * contest.actions))
        theirs.transitions = 4 * len(contest.actions) * num_envs
        in_numpy = contest.gymnasium("CartPole-v1", "vector_entry_point")
        peers = {"gymnax under scan": theirs, "Gymnasium's NumPy CartPole": in_numpy}
        rates = measure_rates({"gymbal": ours, **peers}, rounds, SECONDS)
    report(f"compiled:CartPole-v1, {num_envs:,} worlds, beside JAX", rates)


def main(rounds: int = 15) -> None:
    for num_envs in (64, WORLDS):
        compiled_cart_pole(num_envs, rounds)
    for source, library in (("gymnax:CartPole-v1", gymnax_loop), ("pgx:connect_four", pgx_loop)):
        for title, pair in runners(source, library).items():
            report(f"{source}, {WORLDS:,} worlds, {title}", measure_rates(pair, rounds, SECONDS))


if __name__ == "__main__":
    main()
