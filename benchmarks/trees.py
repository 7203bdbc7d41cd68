"""python -m benchmarks.trees: a whole Flatland step, and flattening and normalising its trees."""

import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any
from unittest import mock

import numpy as np

import gymbal
from benchmarks.contest import SECONDS, report
from gymbal import transforms as T
from gymbal.cli.timing import Runner, measure_rates
from gymbal.sources.flatland.source import find
from gymbal.sources.flatland.trees import flatten_trees

TRAINS, SIZE, CITIES, DEPTH, STEPS = 50, 60, 5, 2, 60
MAP = {"size": SIZE, "trains": TRAINS, "cities": CITIES, "depth": DEPTH}


class _Episode(Runner):
    """It replays a whole episode, since a step's cost changes as trains depart. Resets are not timed."""

    def __init__(self, reset: Callable[[], Any], step: Callable[[Any], Any], script: list[Any]) -> None:
        self._reset, self.step, self._script, self.transitions = reset, step, script, len(script)

    def time(self, steps: int) -> float:
        seconds = 0.0
        for _ in range(steps):
            self._reset()
            began = time.perf_counter()
            for actions in self._script:
                _held = self.step(actions)
            seconds += time.perf_counter() - began
        return seconds


def whole_steps(rounds: int) -> None:
    from flatland.core.env_observation_builder import DummyObservationBuilder

    choices = {
        "gymbal": {},
        "gymbal with the library's tree": {"tree": "library"},
        "gymbal with conflicts predicted": {"conflicts": True},
    }
    envs = {name: gymbal.make("flatland:sparse", env_kwargs=MAP | each) for name, each in choices.items()}
    env = envs["gymbal"]
    policy, step, script = gymbal.random_policy(env.spec, 0), env.reset(seed=[0]), []
    while not step.world_done[0]:
        script.append(policy(step))
        step = env.step(script[-1])
    runners = {name: _Episode(partial(env.reset, seed=[0]), env.step, script) for name, env in envs.items()}

    bare = find("sparse", MAP)()
    bare.obs_builder = DummyObservationBuilder()
    by_train = [dict(enumerate(actions.tolist())) for actions in script]
    runners["the bare RailEnv, with no observation"] = _Episode(
        partial(bare.reset, random_seed=0), bare.step, by_train
    )
    title = f"Flatland, {TRAINS} trains on {SIZE} x {SIZE} at depth {DEPTH}, without resets"
    report(title, measure_rates(runners, rounds, SECONDS))


def flattening(rounds: int) -> None:
    env = gymbal.make("flatland:sparse", env_kwargs=MAP | {"tree": "library"})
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
    rates = measure_rates(
        {name: Runner(each, cycle(forests), 1) for name, each in runners.items()}, rounds, SECONDS
    )
    report(f"{TRAINS} trees of depth {DEPTH}", rates)


def main(rounds: int = 15) -> None:
    warnings.filterwarnings("ignore", module="flatland")  # it may find room for fewer cities
    whole_steps(max(1, rounds // 3))  # a round of the library's takes seconds
    flattening(rounds)


if __name__ == "__main__":
    main()
