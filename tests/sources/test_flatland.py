"""A real RailEnv, beside the raw one and the library's own flattener."""

import random
import sys
from unittest import mock

import numpy as np
import pytest

import gymbal
from gymbal import transforms as T
from gymbal.testing import conformance

pytestmark = pytest.mark.needs("flatland-rl")

GROUPS = ("data", "distance", "agents")


def railway(depth=2, builder=None, **options):
    from flatland.envs.line_generators import sparse_line_generator
    from flatland.envs.observations import TreeObsForRailEnv
    from flatland.envs.predictions import ShortestPathPredictorForRailEnv
    from flatland.envs.rail_env import RailEnv
    from flatland.envs.rail_generators import sparse_rail_generator

    builder = builder or TreeObsForRailEnv(depth, ShortestPathPredictorForRailEnv(30))
    return RailEnv(
        30, 30, sparse_rail_generator(max_num_cities=2), sparse_line_generator(), 5, builder, **options
    )


def flattener(depth):
    """Its module imports Ray, for the name of one type."""
    import flatland.envs.rail_env  # noqa: F401
    from flatland.envs.predictions import ShortestPathPredictorForRailEnv

    with mock.patch.dict(
        sys.modules, dict.fromkeys(["ray.rllib.utils.typing"], mock.Mock(MultiAgentDict=dict))
    ):
        from flatland.ml.observations import flatten_tree_observation_for_rail_env as theirs
    predictor = ShortestPathPredictorForRailEnv(30)
    return theirs.FlattenedNormalizedTreeObsForRailEnv(max_depth=depth, predictor=predictor)


def forward(step):
    return np.full(len(step.acting), 2)


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_every_train_gets_what_the_raw_railway_gives(depth):
    theirs, raw, seed, arrivals = flattener(depth), railway(depth), 5, []
    with gymbal.make("flatland:sparse", 2, env_kwargs={"depth": depth}) as env:
        for episode in range(2):
            step = env.reset(seed=None if episode else [seed, 9])
            (trees, info), owed, is_over = (
                raw.reset(random_seed=None if episode else seed),
                np.zeros(5),
                False,
            )
            last = {}
            while True:
                last |= {
                    train: (trees[train], info["state"][train].name)
                    for train in range(5)
                    if last.get(train, "..")[1] != "DONE"
                }
                for train, (tree, state) in last.items():
                    assert (step.valid[train], step.acting[train]) == (
                        is_over or state != "DONE",
                        not is_over and state != "DONE",
                    )
                    if step.valid[train]:
                        for name, expected in zip(
                            GROUPS, theirs.split_tree_into_feature_groups(tree, depth), strict=True
                        ):
                            np.testing.assert_array_equal(step.observation[name][train], expected)
                        assert (step.terminated[train], step.truncated[train]) == (
                            state == "DONE",
                            is_over and state != "DONE",
                        )
                        assert step.info["action_required"][train] == (
                            state != "DONE" and info["action_required"][train]
                        )
                owed -= step.reward[:5]
                assert step.world_done[0] == is_over
                if is_over:
                    break
                step, (trees, rewards, dones, info) = (
                    env.step(forward(step)),
                    raw.step(dict.fromkeys(range(5), 2)),
                )
                owed, is_over = owed + list(rewards.values()), dones["__all__"]
            np.testing.assert_allclose(owed, 0, atol=1e-4)
            arrivals += step.terminated[:5].tolist()
    assert set(arrivals) == {True, False}


def test_pay_after_arrival_is_not_lost():
    from flatland.envs.rewards import DefaultRewards

    class Bonus(DefaultRewards):
        def step_reward(self, *_, **__):
            return 0

        def end_of_episode_reward(self, *_, **__):
            return 3

    report = gymbal.evaluate(gymbal.make(lambda: railway(rewards=Bonus())), forward, 2, seed=5)
    assert report.lengths[report.terminated == 1].min() < report.lengths.max()
    assert (report.returns == 3).all()
    assert (report.success_at_end == report.terminated).all()


@pytest.mark.parametrize("source", ["flatland:sparse", railway])
def test_the_callers_random_is_left_as_it_was_and_ray_is_not_loaded(source):
    before = random.getstate()
    env = gymbal.make(source)
    env.step(forward(env.reset(seed=1)))
    assert (random.getstate(), "ray" in sys.modules) == (before, False)


def test_it_conforms_with_malfunctions():
    kwargs = {"trains": 2, "depth": 1, "malfunction_rate": 0.05}
    conformance(lambda: gymbal.make("flatland:sparse", 2, env_kwargs=kwargs), steps=80)


def test_a_seed_repeats_its_malfunctions():
    env = gymbal.make("flatland:sparse", env_kwargs={"malfunction_rate": 0.1})
    runs = [[env.reset(seed=3), *(env.step([2] * 5) for _ in range(20))] for _ in range(2)]
    one, other = ([step.info["malfunction"].tolist() for step in run] for run in runs)
    assert np.any(one)
    assert one == other


def test_the_library_convention_is_flatlands_normaliser_and_worlds_may_share_a_builder():
    builder = flattener(2)
    theirs = gymbal.make(lambda: railway(builder=builder), 2)
    ours = gymbal.Transformed(gymbal.make("flatland:sparse", 2), T.tree_pipeline(1, "library"))
    steps = [
        (ours.reset(seed=1), theirs.reset(seed=1)),
        *((ours.step([2] * 10), theirs.step([2] * 10)) for _ in range(25)),
    ]
    for one, other in steps:
        np.testing.assert_allclose(one.observation, other.observation, atol=1e-7)


def test_it_renders_each_episodes_map_and_a_restored_one():
    env = gymbal.make("flatland:sparse")
    env.reset(seed=1)
    saved, first = env.snapshot(), env.render()
    env.reset(seed=2)
    assert (env.render() != first).any()
    env.restore(saved)
    np.testing.assert_array_equal(env.render(), first)


def test_mistakes_are_named():
    from flatland.envs.rail_env import RailEnv

    for source, kwargs, message in (
        ("flatland:dense", {}, "close matches: flatland:sparse"),
        ("flatland:sparse", {"train": 2}, "close matches: trains"),
        ("flatland:sparse", {"depth": 30}, "past the limit of 8"),
        ("flatland:sparse", {"depth": 30, "tree": "library"}, "past the limit of 8"),
        ("flatland:sparse", {"tree": "numba"}, "tree must be 'compiled' or 'library', not 'numba'"),
        ("flatland:sparse", {"conflicts": "no"}, "conflicts must be True or False, not 'no'"),
        ("flatland:sparse", {"conflicts": True, "tree": "library"}, "needs tree='compiled'"),
        (lambda: RailEnv(30, 30), {}, "GlobalObsForRailEnv has no space"),
    ):
        with pytest.raises(gymbal.UsageError, match=message):
            gymbal.make(source, env_kwargs=kwargs)
