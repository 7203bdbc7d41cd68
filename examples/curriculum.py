"""Train on randomised physics with a curriculum, and compare the result with a policy that saw none of it.

python examples/curriculum.py
"""

import numpy as np

import gymbal
from gymbal import transforms as T

WORLDS, ELITE, GENERATIONS, STEPS = 24, 5, 10, 150


def physics(level):
    """The draws at a level from 0, which is the usual CartPole, to 1."""
    return {
        "gravity": lambda rng: 9.8 + level * rng.uniform(0, 20),
        "force_mag": lambda rng: 10 - level * rng.uniform(0, 5),
        "x_threshold": lambda rng: 2.4 - level * rng.uniform(2, 2.25),  # half of the track's length
    }


def cart_poles(level, late):
    """CartPoles with noisy sensors, and a motor that is up to `late` steps late. Also returns the draws."""
    worlds = gymbal.make("CartPole-v1", WORLDS, env_kwargs={"max_episode_steps": STEPS})
    randomized = gymbal.Randomize(worlds, physics(level))
    noise_and_delay = [T.Noise("observation", 0.005), T.Delay("action", (0, late))]
    return gymbal.Transformed(randomized, noise_and_delay), randomized.draws


def linear(weights):
    """The policy of one vector of weights, or of one for each world."""
    return lambda step: ((step.observation * weights).sum(axis=1) > 0).astype(int)


def train(has_curriculum):
    """The cross-entropy method: each world tries its own weights, and the best set the next mean."""
    rng, mean, std, level = np.random.default_rng(0), np.zeros(4), np.ones(4), 0.0
    env, draws = cart_poles(level, late=2 if has_curriculum else 0)
    with env:
        for generation in range(GENERATIONS):
            weights = rng.normal(mean, std, (WORLDS, 4))
            step, returns = env.reset(seed=generation), np.zeros(WORLDS)
            while not step.world_done.all():
                step = env.step(linear(weights)(step))
                returns += step.reward
            best = np.argsort(-returns, kind="stable")[:ELITE]
            mean, std = weights[best].mean(axis=0), weights[best].std(axis=0) + 0.1
            if has_curriculum and returns[best].mean() > 0.7 * STEPS:
                level = min(level + 0.25, 1.0)
                draws.update(physics(level))
    print(f"trained up to level {level}")
    return linear(mean)


def main():
    policies = train(has_curriculum=True), train(has_curriculum=False)
    # With the same seeds, both policies meet the same physics, noise and delays.
    with cart_poles(level=1.0, late=2)[0] as env:
        robust, plain = (gymbal.evaluate(env, policy, 48, seeds=range(1000, 1048)) for policy in policies)
    comparison = gymbal.compare(robust, plain)
    print("a: with the curriculum; b: on the usual physics", comparison, sep="\n")
    return comparison


if __name__ == "__main__":
    main()
