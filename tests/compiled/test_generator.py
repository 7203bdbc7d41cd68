import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal.compiled import Simulator

# Each of NumPy's ways to draw an integer, and ranges that often reject a draw.
RANGES = np.array([(3, 4), (-5, 2), (0, 3 * 2**30), (1, 2**32 + 1), (0, 2**32 + 1), (-(2**62), 2**63 - 1)])


def draw(source, count):
    """A number that depends on every bit and on the order of `count` draws, which chance chooses too."""
    total = 0.0
    for _ in range(count):
        kind = source.integers(12.0)
        if kind < 6:
            drawn = source.integers(RANGES[kind, 0], RANGES[kind, 1]) % 1009 + 0.0
        elif kind == 6:
            drawn = source.integers(-(2**63), 2**63) % 1009 + source.uniform(np.float32(0.1), 3)
        elif kind == 7:
            row, grid = np.arange(5), np.arange(6).reshape(3, 2)
            source.shuffle(row)
            source.shuffle(grid)
            drawn = row[0] + 5.0 * row[3] + 25 * grid[0, 1] + 150 * grid[2, 0]
        elif kind == 8:
            drawn = source.uniform(-1, 1, 3)[1] + source.integers(2, 9, size=(2, 2))[1, 0]
        else:
            drawn = source.standard_normal() + np.abs(source.standard_normal(100)).max()
        total = (3 * total + drawn) % 1000
    return total


def step(world, action):
    world.x = draw(world, 100) if action else world.normal(1.0, 2.0)
    return 0.0, False


DRAWS = Simulator(
    observation_space=spaces.Box(-np.inf, np.inf, (), np.float64),
    action_space=spaces.Discrete(2),
    state=["x"],
    reset=lambda world: None,
    step=step,
    observe=lambda world: world.x,
)


def check_draws():
    seeds = list(range(16))
    numpys = [np.random.default_rng(seed) for seed in seeds]
    with gymbal.make(DRAWS, len(seeds)) as env:
        env.reset()
        env.step([1] * len(seeds))  # a seed must also drop the half word that this leaves
        env.reset(seed=seeds)
        for _ in range(2):  # 80,000 normal numbers, of which about 20 come from the far tail
            assert env.step([1] * len(seeds)).observation.tolist() == [draw(each, 100) for each in numpys]
        radii, turns = np.array([each.random(2) for each in numpys]).T
        box_and_mullers = 1 + 2 * np.sqrt(-2 * np.log(1 - radii)) * np.cos(2 * np.pi * turns)
        assert env.step([0] * len(seeds)).observation == pytest.approx(box_and_mullers, abs=1e-14)


@pytest.mark.slow
def test_any_mix_of_draws_is_numpys():
    check_draws()  # test_twins.py calls it in plain Python too
