"""Learned scaling, with SB3 and Gymnasium as oracles."""

import copy
import multiprocessing
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st

import gymbal
from gymbal import transforms as T
from gymbal.testing import Counter
from tests.toys import Relay, counters, zeros

pytestmark = pytest.mark.both

SEEDS = [3, 4, 5]
SHORT = {"max_episode_steps": 7}


def learner(clip=10.0):
    return gymbal.Pipeline(
        [T.RunningNormalize("x", clip)], spaces={"x": Box(-np.inf, np.inf, (2,), np.float64)}
    )


def moments(pipeline, index=0):
    (entry,) = pipeline.transforms[index].stats.values()
    return entry


@given(st.lists(st.integers(0, 40), max_size=6), st.sampled_from([0, 1e6]), st.booleans())
def test_the_moments_do_not_depend_on_the_batches_or_on_the_body(cuts, centre, one_by_one):
    data, pipeline = np.random.default_rng(0).normal(centre, 0.01, (40, 2)), learner()
    for part in data if one_by_one else np.split(data, sorted(cuts)):
        pipeline.update({"x": part})
    assert moments(pipeline)["count"] == 40
    np.testing.assert_allclose(moments(pipeline)["mean"], data.mean(axis=0), rtol=1e-12)
    np.testing.assert_allclose(moments(pipeline)["var"], data.var(axis=0), rtol=1e-7)


def test_there_is_no_prior_and_the_divisor_has_a_floor():
    pipeline = learner(None)
    pipeline.update({"x": [[0, 5], [2, 5]]})
    np.testing.assert_allclose(pipeline({"x": [3, 6]})["x"], [2, 1e4], rtol=1e-6)


def test_bytes_do_not_overflow():
    pipeline = gymbal.Pipeline([T.RunningNormalize("x")], spaces={"x": Box(0, 255, (1,), np.uint8)})
    pipeline.update({"x": np.uint8([[0], [255]] * 500)})
    assert moments(pipeline)["mean"] == moments(pipeline)["std"] == 127.5


@pytest.mark.parametrize("one_by_one", [False, True])
def test_rows_that_are_not_finite_are_left_out(one_by_one):
    data, pipeline = np.array([[np.nan, 9], [0, 0], [9, -np.inf], [2, 4], [1e200, 0]]), learner()
    for part in data if one_by_one else [data]:
        pipeline.update({"x": part})
    assert {name: x.tolist() for name, x in moments(pipeline).items()} == {
        "count": 2,
        "mean": [1, 2],
        "var": [1, 4],
        "std": [1, 2],
    }


def test_merged_moments_are_those_of_all_the_data():
    data, (one, other) = np.random.default_rng(0).normal(5, 2, (30, 2)), (learner(), learner())
    one.update({"x": data[:7]})
    other.update({"x": data[7:]})
    merged = one.merge(other).merge(learner())
    np.testing.assert_allclose(moments(merged)["mean"], data.mean(axis=0), rtol=1e-13)
    np.testing.assert_allclose(moments(merged)["var"], data.var(axis=0), rtol=1e-13)
    assert (moments(one)["count"], moments(merged)["count"]) == (7, 30)
    with pytest.raises(gymbal.UsageError, match="only equal pipelines"):
        one.merge(learner(5))


def through_a_file(pipeline):
    pipeline.save("pipeline")
    return gymbal.Pipeline.load("pipeline")


def assert_has_seen(pipeline, batches):
    data = np.concatenate(batches)
    assert moments(pipeline)["count"] == len(data)
    np.testing.assert_allclose(moments(pipeline)["mean"], data.mean(axis=0), rtol=1e-12)
    np.testing.assert_allclose(moments(pipeline)["var"], data.var(axis=0), rtol=1e-9)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p)), through_a_file]
)
def test_shared_history_counts_once_however_copies_learn_and_merge(duplicate):
    rng, batches = np.random.default_rng(0), []
    family = [(learner(), frozenset()) for _ in range(4)]
    for _ in range(80):
        one, other = rng.integers(4, size=2)
        (pipeline, seen), deed = family[one], rng.choice(["learn", "learn", "copy", "merge"])
        if deed == "learn":
            batches.append(rng.normal(1000 + len(batches), 2, (rng.integers(1, 9), 2)))
            pipeline.update({"x": batches[-1]})
            family[one] = pipeline, seen | {len(batches) - 1}
        elif deed == "copy":
            family[other] = duplicate(pipeline), seen
        else:
            family[one] = pipeline.merge(duplicate(family[other][0])), seen | family[other][1]
    for pipeline, seen in family:
        assert_has_seen(pipeline, [batches[index] for index in seen])


def test_two_loads_of_a_file_without_a_ledger_share_their_history():
    first, later = np.float64([[0, 1], [2, 5]]), np.float64([[7, 7]])
    one, other = learner(), learner()
    for pipeline in one, other:
        pipeline.transforms[0].set_state({"x": np.array([[2, 2], [1, 3], [2, 8]])})
        pipeline.update({"x": later})
    assert_has_seen(one.merge(other), [first, later, later])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_shares_its_parents_history():
    batches, pipeline = np.random.default_rng(0).normal(size=(3, 4, 2)), learner()
    pipeline.update({"x": batches[0]})

    def child():
        pipeline.update({"x": batches[1]})
        pipeline.save("child")

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    pipeline.update({"x": batches[2]})
    process.join()
    assert_has_seen(pipeline.merge(gymbal.Pipeline.load("child")), batches)


def test_a_history_too_tangled_to_count_is_refused():
    def descendant(pipeline):
        for _ in range(20):
            pipeline = copy.deepcopy(pipeline)
            pipeline.update({"x": np.ones(50_000)})
        return pipeline

    ancestor = descendant(gymbal.Pipeline([T.RunningNormalize("x")], {"x": Box(0, 1, (50_000,))}))
    assert moments(ancestor.merge(descendant(ancestor)))["count"] == 40
    with pytest.raises(gymbal.UsageError, match="merge more often"):
        descendant(ancestor).merge(descendant(ancestor))


def test_what_has_never_learned_raises():
    for use in (learner(), learner().inverse):
        with pytest.raises(gymbal.UsageError, match="never learned"):
            use({"x": [0, 0]})
    with pytest.raises(gymbal.UsageError, match="never learned"):
        gymbal.Transformed(counters(3), [T.NormalizeReward()]).reset()


def test_a_failed_update_learns_nothing():
    stages = [T.RunningNormalize("x"), T.NormalizeReward()]
    pipeline = gymbal.Pipeline(stages, spaces={"x": Box(0, 9, ())})
    with pytest.raises(gymbal.UsageError, match="episode=True"):
        pipeline.update({"x": [1, 2], "reward": [1, 1]})
    assert moments(pipeline)["count"] == 0
    pipeline.update({"x": [1, 2], "reward": [1, 1]}, episode=True)
    np.testing.assert_allclose(moments(pipeline, 1)["mean"], (1 + 1.99) / 2)


@pytest.mark.parametrize("options", [None, {"keeps": "step and reset apart"}])
@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_only_real_steps_count_and_every_end_clears_the_return(options, end):
    pipeline = gymbal.Pipeline([T.NormalizeReward(0.5)])
    raw = gymbal.make(Counter, env_kwargs=[{"length": length, "end": end} for length in (2, 5, 10)])
    env = gymbal.AutoReset(gymbal.Transformed(raw, pipeline, learn=True), options=options)
    now = env.reset()
    rewards = [env.step(zeros(now)).reward for _ in range(10)]
    returns = [2 - 0.5**time for length in (2, 5, 10) for time in [*range(length)] * (10 // length)]
    assert moments(pipeline)["count"] == 30
    np.testing.assert_allclose(moments(pipeline)["var"], np.var(returns), rtol=1e-12)
    assert rewards[0].tolist() == [1, 1, 1]
    np.testing.assert_allclose(rewards[-1], 1 / np.sqrt(np.var(returns) + 1e-8), rtol=1e-6)


def test_a_first_step_counts_if_it_has_a_reward():
    pipeline = gymbal.Pipeline([T.NormalizeReward(1)])
    env = gymbal.Transformed(gymbal.make(Relay), pipeline, learn=True)
    step = env.reset()
    while not step.world_done.all():
        step = env.step(zeros(step))
    assert moments(pipeline)["count"] == 7
    np.testing.assert_allclose(moments(pipeline)["mean"], np.mean([1, 2, 3, 10, 11, 12, 13]))


def sb3_pendulums(**options):
    from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

    env = VecNormalize(DummyVecEnv([lambda: gymnasium.make("Pendulum-v1", **SHORT)] * 3), **options)
    env.seed(SEEDS[0])
    return VecMonitor(env)


def torques(steps):
    return np.random.default_rng(0).uniform(-2, 2, (steps, 3, 1)).astype(np.float32)


@pytest.mark.needs("stable-baselines3")
def test_rewards_are_those_of_sb3_without_its_prior():
    theirs = sb3_pendulums(norm_obs=False, gamma=0.9, clip_reward=2)
    theirs.ret_rms.count = 1e-30
    raw = gymbal.make("Pendulum-v1", 3, env_kwargs=SHORT)
    ours = gymbal.AutoReset(gymbal.Transformed(raw, [T.NormalizeReward(0.9, 2)], learn=True))
    theirs.reset()
    ours.reset(seed=SEEDS)
    for actions in torques(30):
        np.testing.assert_allclose(ours.step(actions).reward, theirs.step(actions)[1], rtol=1e-6)


@pytest.mark.needs("stable-baselines3")
def test_a_pipeline_from_sb3_gives_what_its_frozen_normaliser_does():
    theirs = sb3_pendulums(clip_obs=1.5, epsilon=1e-3)
    theirs.reset()
    for actions in torques(20):
        theirs.step(actions)
    theirs.venv.training = False
    raw = gymbal.make("Pendulum-v1", 3, env_kwargs=SHORT)
    ours = gymbal.AutoReset(gymbal.Transformed(raw, gymbal.Pipeline.from_sb3(theirs)))
    theirs.seed(SEEDS[0])
    np.testing.assert_allclose(ours.reset(seed=SEEDS).observation, theirs.reset(), atol=1e-6)
    for actions in torques(10):
        now, (observation, reward, _, infos) = ours.step(actions), theirs.step(actions)
        final = [
            info.get("terminal_observation", each) for info, each in zip(infos, observation, strict=True)
        ]
        np.testing.assert_allclose([now.observation, now.final_observation], [observation, final], atol=1e-6)
        np.testing.assert_allclose(now.reward, reward, atol=1e-6)
    with pytest.raises(gymbal.UsageError, match="no VecNormalize"):
        gymbal.Pipeline.from_sb3(theirs.unwrapped)


def test_observations_are_those_of_gymnasium_without_its_prior():
    theirs = gymnasium.wrappers.NormalizeObservation(gymnasium.make("Pendulum-v1", **SHORT))
    theirs.obs_rms.count = 1e-30
    theirs.obs_rms.mean = theirs.obs_rms.mean.astype(float)
    ours = gymbal.Transformed(
        gymbal.make("Pendulum-v1", env_kwargs=SHORT), [T.RunningNormalize("observation", None)], learn=True
    )
    for seed in SEEDS:
        np.testing.assert_allclose(
            ours.reset(seed=seed).observation[0], theirs.reset(seed=seed)[0], atol=1e-5
        )
        for action in torques(7)[:, :1]:
            np.testing.assert_allclose(ours.step(action).observation[0], theirs.step(action[0])[0], atol=1e-5)


@pytest.mark.parametrize("is_vector", [False, True])
def test_a_pipeline_from_gymnasium_gives_what_its_frozen_wrappers_do(is_vector):
    wrappers = gymnasium.wrappers.vector if is_vector else gymnasium.wrappers
    raw = gymnasium.make_vec("Pendulum-v1", 1) if is_vector else gymnasium.make("Pendulum-v1")
    theirs = wrappers.NormalizeReward(wrappers.NormalizeObservation(raw), gamma=0.9)
    actions = torques(20)[:, :1] if is_vector else torques(20)[:, 0]
    theirs.reset(seed=0)
    for action in actions:
        theirs.step(action)
    theirs.update_running_mean = theirs.env.update_running_mean = False
    ours = gymbal.Transformed(gymbal.make("Pendulum-v1"), gymbal.Pipeline.from_gymnasium(theirs))
    ours.reset(seed=1)
    theirs.reset(seed=1)
    for action in actions:
        step, (observation, reward, *_) = ours.step(action.reshape(1, 1)), theirs.step(action)
        np.testing.assert_allclose(step.observation.ravel(), observation.ravel(), rtol=1e-6, atol=1e-6)
        np.testing.assert_allclose(step.reward, reward, rtol=1e-6)
    with pytest.raises(gymbal.UsageError, match="no NormalizeObservation or NormalizeReward"):
        gymbal.Pipeline.from_gymnasium(raw)


def test_an_imported_prior_and_a_stored_first_step_count_as_they_do_live():
    theirs = gymnasium.wrappers.NormalizeObservation(gymnasium.make("Pendulum-v1"))
    theirs.obs_rms.var = np.float32([1, 1, 4])
    for sample in [1, 2, 4], [[1, 2, 4]]:
        assert gymbal.Pipeline.from_gymnasium(theirs)({"observation": sample})["observation"].max() == 2
    pipeline = gymbal.Pipeline([T.NormalizeReward()])
    pipeline.update({"reward": [0, 1, 0]}, episode=True)
    assert moments(pipeline)["count"] == 2


def test_pipelines_merge_by_their_settings_and_not_by_how_they_print():
    def shifted(mean, *keys_and_clip):
        stages = [T.Normalize("x", {"x": {"mean": mean, "std": 1}}), T.RunningNormalize(*keys_and_clip)]
        return gymbal.Pipeline(stages, spaces={"x": Box(0, 9, ())})

    assert moments(shifted(0, "x").merge(shifted(0.0, ["x"], 10)), 1)["count"] == 0
    with pytest.raises(gymbal.UsageError, match="only equal pipelines"):
        shifted(0, "x").merge(shifted(1, "x"))


@pytest.mark.needs("stable-baselines3")
def test_two_normalisers_of_sb3_are_both_taken():
    from stable_baselines3.common.vec_env import VecNormalize

    pipeline = gymbal.Pipeline.from_sb3(VecNormalize(sb3_pendulums(norm_reward=False), norm_obs=False))
    assert [type(stage) for stage in pipeline.transforms] == [T.RunningNormalize, T.NormalizeReward]
