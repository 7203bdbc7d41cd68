"""python -m benchmarks.trees: flattening and normalising Flatland's trees, beside the library's own code."""

import sys
from itertools import cycle
from typing import Any
from unittest import mock

import numpy as np

import gymbal
from benchmarks.contest import SECONDS, report
from gymbal import transforms as T
from gymbal.cli.race import Runner, race
from gymbal.sources.flatland import flatten_trees

TRAINS, SIZE, CITIES, DEPTH, STEPS = 50, 60, 5, 2, 60


def main(rounds: int = 15) -> None:
    kwargs = {"size": SIZE, "trains": TRAINS, "cities": CITIES, "depth": DEPTH}
    env = gymbal.make("flatland:sparse", env_kwargs=kwargs)
    policy, step, forests = gymbal.random_policy(env.spec, 0), env.reset(seed=0), []
    for _ in range(STEPS):
        step = env.step(policy(step))
        forests.append(list(env.get_attr("obs_dict")[0].values()))

    sys.modules["ray.rllib.utils.typing"] = mock.Mock(MultiAgentDict=dict)  # all that it takes from Ray
    from flatland.ml.observations.flatten_tree_observation_for_rail_env import (
        FlattenedNormalizedTreeObsForRailEnv,
    )

    library = FlattenedNormalizedTreeObsForRailEnv(max_depth=DEPTH)
    pipeline = T.tree_pipeline(1, "library").bind({"observation": env.spec.observation_space})

    def ours(trees: list[Any]) -> Any:
        return pipeline({f"observation.{name}": x for name, x in flatten_trees(trees, DEPTH).items()})[
            "observation"
        ]

    def theirs(trees: list[Any]) -> Any:
        return [
            library.normalize_obs(np.concatenate(library.split_tree_into_feature_groups(t, DEPTH)))
            for t in trees
        ]

    np.testing.assert_allclose(ours(forests[-1]), theirs(forests[-1]), atol=1e-7)
    runners = {"gymbal": ours, "flatland-rl's flattener and normaliser": theirs}
    rates = race({name: Runner(each, cycle(forests), 1) for name, each in runners.items()}, rounds, SECONDS)
    report(f"{TRAINS} trees of depth {DEPTH}", rates)


if __name__ == "__main__":
    main()
