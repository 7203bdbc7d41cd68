"""MPPI swings a pendulum up. Before each move it branches the real world into a batch, and tries plans there.

python examples/plan.py [SEED]
"""

import sys

import numpy as np

import gymbal

TASK, PLANS, HORIZON = "compiled:Pendulum-v1", 256, 20
NOISE, TEMPERATURE = 1.0, 1.0


def improve(
    plan: np.ndarray, now: gymbal.Snapshot, model: gymbal.Env, rng: np.random.Generator
) -> np.ndarray:
    """Try noisy copies of `plan` (`[time, action]`) from `now`, and average them by how well they do."""
    space = model.spec.action_space
    plans = np.clip(plan + rng.normal(0, NOISE, (PLANS, *plan.shape)), space.low, space.high)
    model.restore(now, worlds=[0] * PLANS)
    # A world that ends waits and gives no reward, so a plan may reach past the end of the episode.
    returns = sum(model.step(plans[:, t]).reward for t in range(HORIZON))
    weights = np.exp((returns - returns.max()) / TEMPERATURE)
    return np.average(plans, axis=0, weights=weights)


def play(world: gymbal.Env, model: gymbal.Env, seed: int) -> float:
    rng, plan = np.random.default_rng(seed), np.zeros((HORIZON, world.spec.action_size))
    step, total = world.reset(seed=seed), 0.0
    while not step.world_done[0]:
        plan = improve(plan, world.snapshot(), model, rng)
        step = world.step(plan[:1])
        total += float(step.reward[0])
        plan = np.vstack([plan[1:], plan[-1:]])
    return total


def main(seed: int = 0, episodes: int = 20) -> tuple[float, float]:
    seeds = range(seed * episodes, (seed + 1) * episodes)
    with gymbal.make(TASK) as world, gymbal.make(TASK, PLANS) as model:
        score = float(np.mean([play(world, model, each) for each in seeds]))
        policy = gymbal.random_policy(world.spec, seed)
        random = float(np.mean([gymbal.evaluate(world, policy, 1, seed=each).returns for each in seeds]))
    print(f"mean return of {episodes} episodes of the pendulum: {score:.0f} (random: {random:.0f})")
    return score, random


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
