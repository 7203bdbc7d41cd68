"""What a text leaf costs MiniGrid, and `openspiel:` beside a bare loop over OpenSpiel."""

from contextlib import ExitStack
from itertools import cycle
from typing import Any

import gymnasium
import numpy as np

import gymbal
from benchmarks.contest import SECONDS, report
from gymbal.cli.timing import Runner, gymbal_runner, measure_rates

WORLDS = 64
GRID = "minigrid:MiniGrid-Empty-8x8-v0"
GAMES = {
    "leduc_poker": "information_state_tensor",
    "connect_four": "observation_tensor",
    "chess": "observation_tensor",
}


def grid(has_text: bool) -> gymnasium.Env:
    """Without the mission in its space, gymbal does not read it. A wrapper would cost more than the text."""
    env = gymnasium.make(GRID, disable_env_checker=True).unwrapped
    if not has_text:
        del env.observation_space.spaces["mission"]
    return env


def minigrid(rounds: int) -> None:
    for worlds, workers in (1, 0), (16, 0), (16, 2):
        with ExitStack() as stack:
            runners = {}
            for name, has_text in ("with its mission", True), ("without it", False):
                env = gymbal.make(grid, worlds, env_kwargs={"has_text": has_text}, workers=workers)
                runners[name] = gymbal_runner(stack.enter_context(env))[0]
            report(f"{GRID}, {worlds} worlds, {workers} workers", measure_rates(runners, rounds, SECONDS))


def choose(rng: np.random.Generator, legal: np.ndarray) -> np.ndarray:
    """A legal action for each row. It is cheap, so that it hides little of either loop."""
    return legal.argmax(axis=1) if rng.random() < 0.5 else legal.shape[1] - 1 - legal[:, ::-1].argmax(axis=1)


def bare_runner(name: str, view: str) -> Runner:
    """The least that a learner needs: each mover's tensor and mask in an array, and the returns."""
    import pyspiel

    game, rng = pyspiel.load_game(name), np.random.default_rng(0)
    states, read = [game.new_initial_state() for _ in range(WORLDS)], getattr(pyspiel.State, view)
    obs = np.zeros((WORLDS, getattr(game, f"{view}_size")()), np.float32)
    legal, returns = np.zeros((WORLDS, game.num_distinct_actions()), bool), np.zeros((WORLDS, 2))

    def advance(world: int, state: Any) -> None:
        if state.is_terminal():
            returns[world] = state.returns()
            for player in range(2):
                obs[world] = read(state, player)
            states[world] = state = game.new_initial_state()
        while state.is_chance_node():
            left = rng.random()
            state.apply_action(next(x for x, p in state.chance_outcomes() if (left := left - p) < 1e-9))
        player = state.current_player()
        obs[world], legal[world] = read(state, player), state.legal_actions_mask(player)

    def step(_: None) -> None:
        for world, action in enumerate(choose(rng, legal).tolist()):
            states[world].apply_action(action)
            advance(world, states[world])

    for world, state in enumerate(states):
        advance(world, state)
    return Runner(step, cycle([None]), WORLDS)


def game_runner(env: gymbal.Env) -> Runner:
    loop, rng = gymbal.AutoReset(env), np.random.default_rng(0)
    now = loop.reset(seed=0)

    def step(_: None) -> None:
        nonlocal now
        now = loop.step(choose(rng, now.legal))

    return Runner(step, cycle([None]), WORLDS)


def openspiel(rounds: int) -> None:
    for name, view in GAMES.items():
        with gymbal.make(f"openspiel:{name}", WORLDS) as env:
            runners = {"gymbal": game_runner(env), "a bare loop": bare_runner(name, view)}
            report(f"openspiel:{name}, {WORLDS} worlds", measure_rates(runners, rounds, SECONDS))
