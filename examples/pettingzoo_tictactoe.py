"""Tabular Q-learning by self-play, written against PettingZoo's turn-based API.

It needs the extra `pettingzoo`.

python examples/pettingzoo_tictactoe.py [SEED]
"""

import sys
from collections import defaultdict

import numpy as np

import gymbal

GAME, EXPLORATION, RATE, GAMMA = "pettingzoo:classic/tictactoe-v3", 0.3, 0.5, 0.95


def train(env, seed: int, games: int) -> dict[bytes, np.ndarray]:
    """Each player sees its own marks first, so both share one table of boards and the values of moves."""
    table, rng = defaultdict(lambda: np.zeros(9)), np.random.default_rng(seed)
    for game in range(games):
        env.reset(seed=None if game else seed)
        pending = {}  # each player's latest move, until its next turn shows what came of it
        for agent in env.agent_iter():
            obs, reward, terminated, truncated, _ = env.last()
            values, legal = table[obs["observation"].tobytes()], np.flatnonzero(obs["action_mask"])
            if agent in pending:
                earlier, move = pending[agent]
                target = reward + (GAMMA * values[legal].max() if len(legal) else 0)
                earlier[move] += RATE * (target - earlier[move])
            if terminated or truncated:
                env.step(None)
                continue
            move = rng.choice(legal) if rng.random() < EXPLORATION else legal[values[legal].argmax()]
            pending[agent] = values, move
            env.step(move)
    return table


def main(seed: int = 0, games: int = 5000) -> float:
    with gymbal.make(GAME) as game:
        table = train(gymbal.to_pettingzoo(game), seed, games)

    def greedy(step: gymbal.Step) -> np.ndarray:
        values = [table[board.tobytes()] for board in step.observation]
        return np.where(step.legal, values, -np.inf).argmax(axis=1)

    scores = []
    for is_trained in True, False:
        game = gymbal.make(GAME, 16)
        with gymbal.Versus(game, gymbal.random_policy(game.spec, seed)) as env:
            policy = greedy if is_trained else gymbal.random_policy(env.spec, seed + 1)
            scores.append(gymbal.evaluate(env, policy, games // 10, seed=seed).returns.mean())
    print(f"wins minus losses per game against random play: {scores[0]:.2f} (random: {scores[1]:.2f})")
    return scores[0]


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
