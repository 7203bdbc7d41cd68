"""MaskablePPO learns tic-tac-toe against past copies of itself, and then meets a random player.

It needs the extras `sb3` and `pettingzoo`, and sb3-contrib.

python examples/sb3_self_play.py [SEED]
"""

import sys
from collections.abc import Callable

import numpy as np
import torch
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy

import gymbal

GAME, WORLDS, HORIZON = "pettingzoo:classic/tictactoe-v3", 128, 16
EPSILON = 0.3
"""How often a past copy moves at random. Without that, the learner would meet few positions."""

Policy = Callable[[gymbal.Step], np.ndarray]


def player(network: MaskableActorCriticPolicy, greedy: bool) -> Policy:
    return lambda step: network.predict(step.observation, deterministic=greedy, action_masks=step.legal)[0]


def train(seed: int, generations: int) -> MaskablePPO:
    game = gymbal.make(GAME, WORLDS)
    rng, random, past = np.random.default_rng(seed), gymbal.random_policy(game.spec, seed), list[Policy]()

    def opponent(step: gymbal.Step) -> np.ndarray:
        moves = past[rng.integers(len(past))](step)
        return np.where(rng.random(len(moves)) < EPSILON, random(step), moves)

    with gymbal.Versus(game, opponent) as env:
        settings = {
            "n_steps": HORIZON,
            "batch_size": 256,
            "n_epochs": 4,
            "learning_rate": 2e-3,
            "gamma": 0.95,
        }
        model = MaskablePPO(
            "MlpPolicy", gymbal.to_sb3(env), ent_coef=0.01, seed=seed, device="cpu", **settings
        )
        for _ in range(generations):
            copy = MaskableActorCriticPolicy(model.observation_space, model.action_space, model.lr_schedule)
            copy.load_state_dict(model.policy.state_dict())
            past.append(player(copy, greedy=False))
            model.learn(2 * WORLDS * HORIZON, reset_num_timesteps=False)
    return model


def main(seed: int = 0, generations: int = 25, games: int = 2000) -> float:
    torch.set_num_threads(1)
    trained = player(train(seed, generations).policy, greedy=True)
    game = gymbal.make(GAME, min(games, WORLDS))
    with gymbal.Versus(game, gymbal.random_policy(game.spec, seed + 1000)) as env:
        ours, random = (
            gymbal.evaluate(env, policy, games, seed=seed + 1000).returns
            for policy in (trained, gymbal.random_policy(env.spec, seed))
        )
    for name, returns in (("trained", ours), ("random", random)):
        won, lost = np.mean(returns > 0), np.mean(returns < 0)
        print(
            f"{name}: won {won:.1%} and lost {lost:.1%} of {games} games against random play, in either seat"
        )
    return float(np.mean(ours > 0))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
