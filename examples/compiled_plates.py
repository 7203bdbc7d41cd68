"""A compiled game for two, and a policy that both share: they win when each stands on one of two plates.

It needs the extra `sb3`, and sb3-contrib.

python examples/compiled_plates.py [SEED]
"""

import sys

import numpy as np
from gymnasium import spaces

import gymbal
from gymbal.compiled import Simulator

MAP = ["#######", "#.....#", "#.#.#.#", "#.....#", "#.#.#.#", "#.....#", "#######"]
WALLS = np.array([[cell == "#" for cell in row] for row in MAP])
FLOOR = np.argwhere(~WALLS)
MOVES = ((0, 0), (-1, 0), (1, 0), (0, -1), (0, 1))


def reset(world):
    cells = FLOOR.copy()
    world.shuffle(cells)
    for i in range(2):
        world.y[i], world.x[i] = cells[i]
    world.plates[:] = False
    for y, x in cells[2:4]:
        world.plates[y, x] = True
    world.success = False


def legal(world, agent, out):
    for action, (dy, dx) in enumerate(MOVES):
        out[action] = not WALLS[world.y[agent] + dy, world.x[agent] + dx]


def step(world, actions):
    y, x = world.y, world.x
    for agent in range(2):
        dy, dx = MOVES[actions[agent]]
        y[agent] += dy
        x[agent] += dx
    world.success = world.plates[y[0], x[0]] and world.plates[y[1], x[1]] and (y[0], x[0]) != (y[1], x[1])
    world.reward[:] = 1.0 if world.success else 0.0
    world.terminated[:] = world.success


def observe(world, agent, out):
    """A picture with this agent at its centre: its partner is red, plates are green and walls blue."""
    top, left = 5 - world.y[agent], 5 - world.x[agent]
    out[top + world.y[1 - agent], left + world.x[1 - agent], 0] = 255
    for y, x in np.ndindex(7, 7):
        out[top + y, left + x, 1] = 255 if world.plates[y, x] else 0
        out[top + y, left + x, 2] = 255 if WALLS[y, x] else 0


PLATES = Simulator(
    observation_space=spaces.Box(0, 255, (11, 11, 3), np.uint8),
    action_space=spaces.Discrete(len(MOVES)),
    agents=("ann", "bob"),
    state={"y": (int, (2,)), "x": (int, (2,)), "plates": (bool, WALLS.shape), "success": bool},
    info=["success"],
    reset=reset,
    step=step,
    observe=observe,
    legal=legal,
    max_episode_steps=20,
)


def main(seed=0, steps=400_000, episodes=500):
    """Train for `steps`, counting those of both agents, and give the share of games that are won."""
    import torch
    from sb3_contrib import MaskablePPO

    torch.set_num_threads(1)
    with gymbal.make(PLATES, 64) as env:
        settings = {"n_steps": 32, "batch_size": 512, "n_epochs": 4, "learning_rate": 2e-3, "gamma": 0.9}
        model = MaskablePPO("MlpPolicy", gymbal.to_sb3(env), seed=seed, device="cpu", **settings).learn(steps)

        def trained(step):
            return model.predict(step.observation, action_masks=step.legal)[0]

        won, by_chance = (
            gymbal.evaluate(env, policy, episodes, seed=seed + 1000).success_at_end.mean()
            for policy in (trained, gymbal.random_policy(env.spec, seed))
        )
    print(f"games won, of {episodes}: {won:.0%} (random: {by_chance:.0%})")
    return won


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
