"""Users' own transforms with row state, learning, several keys and random draws, run in every way."""

import sys

import numpy as np
import pytest
from array_api_compat import array_namespace
from gymnasium.spaces import Box

import gymbal
from gymbal import transforms as T
from gymbal.testing import conformance
from tests.toys import Relay, counters

OBS = "observation"
NUMBER = {"x": Box(-99, 99, ())}


@T.register("tests.Smooth")
class Smooth(T.Transform):
    history = sys.maxsize

    def apply(self, sample, context):
        for key in self.keys_in(sample):
            sample[key] = (context.recall(key, sample[key]) + sample[key]) / 2
            context.remember(key, sample[key])


@T.register("tests.Noise")
class Noise(T.Transform):
    inverse_kind = "lossy"

    def space(self, space, key):
        return Box(-np.inf, np.inf, space.shape)

    def apply(self, sample, context):
        for key in self.keys_in(sample):
            sample[key] = sample[key] + context.normal(sample[key])

    invert = apply


@T.register("tests.Peak")
class Peak(T.Transform):
    """It divides by the largest size that it has seen."""

    learns = True

    def space(self, space, key):
        self.peak = 1.0
        return Box(-np.inf, np.inf, space.shape)

    def apply(self, sample, context):
        for key in self.keys_in(sample):
            if context.learns:
                self.peak = float(np.abs(sample[key]).max(initial=self.peak))
            sample[key] = sample[key] / self.peak

    def get_state(self):
        return self.peak

    def set_state(self, state):
        self.peak = state

    def merge_state(self, other):
        self.peak = max(self.peak, other.peak)


@T.register("tests.WithReward")
class WithReward(T.Transform):
    """It appends the reward to the observation. Its result is float64, which the plan must cast."""

    extra_keys = ("reward",)

    def __init__(self):
        super().__init__(OBS)

    def map_spaces(self, spaces):
        return spaces | {OBS: Box(-np.inf, np.inf, (spaces[OBS].shape[0] + 1,))}

    def apply(self, sample, context):
        if OBS in sample:
            sample[OBS] = np.concatenate([sample[OBS], sample["reward"][..., None]], -1, dtype=float)


class Late(T.Transform):
    """Each action reaches the simulator one step late."""

    inverse_kind = "lossy"

    def invert(self, sample, context):
        action = sample["action"]
        sample["action"] = context.recall("last", array_namespace(action).zeros_like(action))
        context.remember("last", action)


def stages():
    return [Noise(OBS), Smooth(OBS), Peak(OBS), WithReward()]


def pendulums(num_envs=3, **options):
    return gymbal.make("Pendulum-v1", num_envs, env_kwargs={"max_episode_steps": 4}, **options)


def play(env, seed, pauses=0.0):
    """The valid steps of each world, which pauses and restarts by chance."""
    rng, worlds = np.random.default_rng(0), env.spec.num_envs
    steps = [env.reset(seed=seed)]
    for _ in range(16):
        steps.append(env.step(np.ones((worlds, 1), np.float32), where=rng.random(worlds) >= pauses))
        if steps[-1].world_done.any():
            steps.append(env.reset(where=steps[-1].world_done))
    return [
        {
            key: np.array([getattr(s, key)[row] for s in steps if s.valid[row]])
            for key in (OBS, "reward", "first")
        }
        for row in range(worlds)
    ]


@pytest.mark.parametrize("source", [pendulums, lambda: gymbal.make(Relay, 3)])
def test_an_env_with_them_conforms(source):
    conformance(lambda: gymbal.Transformed(source(), [Noise(OBS), Smooth(OBS)]), steps=20)


def test_an_env_a_stream_and_a_replay_of_a_saved_pipeline_agree():
    trained = gymbal.Transformed(pendulums(), stages(), learn=True)
    play(trained, 0)
    trained.pipeline.save("pipeline")
    loaded, seeds = gymbal.Pipeline.load("pipeline"), [5, 6, 7]
    assert loaded.transforms[2].peak == trained.pipeline.transforms[2].peak > 1
    live = play(gymbal.Transformed(pendulums(), trained.pipeline), seeds, 0.3)
    for seed, raw, expected in zip(seeds, play(pendulums(), seeds, 0.3), live, strict=True):
        stream = loaded.stream(seed=seed)
        ticks = [
            stream({OBS: obs, "reward": reward}, first)
            for obs, reward, first in zip(*raw.values(), strict=True)
        ]
        for result in (
            np.array([tick[OBS] for tick in ticks]),
            loaded.replay(raw, raw["first"], seed=seed)[OBS],
        ):
            np.testing.assert_array_equal(result, expected[OBS], strict=True)


def test_a_worlds_draws_depend_on_its_seed_and_not_on_the_other_worlds():
    def noisy(num_envs):
        return gymbal.Transformed(pendulums(num_envs), [Noise(OBS), Noise("action")])

    alone, together = play(noisy(1), [6])[0][OBS], play(noisy(3), [5, 6, None], 0.3)
    np.testing.assert_array_equal(together[1][OBS], alone[: len(together[1][OBS])])
    env = noisy(2)
    again, unseeded = ([env.reset(seed=seed).observation.tolist() for _ in range(2)] for seed in (1, None))
    assert (again[0] == again[1], unseeded[0] == unseeded[1]) == (True, False)


@pytest.mark.slow
def test_workers_give_the_same_inside_and_outside_the_pipeline():
    def factory():
        return gymbal.Transformed(pendulums(1), stages())

    expected = play(gymbal.Transformed(pendulums(2), stages()), 3)
    with gymbal.make(factory, 2, workers=1) as inside, pendulums(2, workers=1) as raw:
        for env in inside, gymbal.Transformed(raw, stages()):
            np.testing.assert_equal(play(env, 3), expected)


def test_draws_are_normal_and_unrelated_across_rows_steps_and_stages():
    zeros = {"x": np.zeros((4, 5000), np.float32)}
    stream = gymbal.Pipeline([Noise("x")]).stream(4, seed=0)
    twice = gymbal.Pipeline([Noise("x"), Noise("x")]).stream(4, seed=0)(zeros)["x"] / np.sqrt(2)
    draws = np.concatenate([stream(zeros)["x"], stream(zeros)["x"], Noise("x")(zeros)["x"], twice])
    np.testing.assert_allclose(draws @ draws.T / 5000, np.eye(16), atol=0.12)
    assert np.mean(np.abs(draws) < 1) == pytest.approx(0.6827, abs=0.01)


@pytest.mark.parametrize(
    "library", [pytest.param(name, marks=pytest.mark.needs(name)) for name in ("torch", "jax")]
)
def test_other_libraries_draw_and_remember_the_same(library):
    convert = __import__("torch").from_numpy if library == "torch" else __import__("jax").numpy.asarray
    ours, theirs = (gymbal.Pipeline([Noise("x"), Smooth("x")], NUMBER).stream(3, seed=1) for _ in range(2))
    for first, valid in np.random.default_rng(0).random((8, 2, 3)) < [[0.3], [0.7]]:
        x = np.float32([1, 2, 3])
        result = theirs({"x": convert(x)}, convert(first), convert(valid))["x"]
        np.testing.assert_allclose(result, ours({"x": x}, first, valid)["x"], atol=1e-5)


def test_the_state_of_an_inverse_moves_only_with_the_actions_that_are_taken():
    env = gymbal.Transformed(counters(9, 9), [Late("action")])
    env.reset()
    env.step([1, 1]), env.step([0, 0], where=[True, False]), env.step([1, 0])
    assert env.get_attr("actions") == [[0, 1, 0], [0, 1]]


def test_actions_that_the_simulator_refuses_leave_no_state():
    class Mixed(Late):
        def invert(self, sample, context):
            action = sample["action"]
            super().invert(sample, context)
            sample["action"] = sample["action"] + action

    env, raw = gymbal.Transformed(pendulums(1), [Mixed("action")]), pendulums(1)
    env.reset(seed=0), raw.reset(seed=0)
    env.step(np.float32([[0]])), raw.step([[0]])
    with pytest.raises(gymbal.UsageError, match="not a number"):
        env.step(np.float32([[np.nan]]))
    assert env.step(np.float32([[1]])).reward == raw.step([[1]]).reward


def test_row_state_is_arrays_by_row_under_plain_names():
    env = gymbal.Transformed(pendulums(), [Noise(OBS), T.Stack(OBS, 2), T.NormalizeReward()], learn=True)
    play(env, 0)
    assert {name: len(x) for name, x in env.row_state.items()} == dict.fromkeys(
        [
            "seed",
            "draws.stage0.",
            f"stage1.{OBS}",
            f"stage1.{OBS}.has_begun",
            "stage2.return",
            f"output.{OBS}",
        ],
        3,
    )


def test_what_it_has_learned_outlives_a_failed_update_a_merge_and_another_binding():
    one, other = (gymbal.Pipeline([Peak("x"), T.NormalizeReward()], NUMBER) for _ in range(2))
    one.update({"x": [2]}), other.update({"x": [4]})
    with pytest.raises(gymbal.UsageError, match="needs history"):
        one.update({"x": [8], "reward": [1]})
    assert one.bind(NUMBER | {"y": NUMBER["x"]})({"x": 4})["x"] == 2
    assert one.merge(other)({"x": 4})["x"] == 1


def test_history_adds_up():
    assert gymbal.Pipeline([T.Stack("x", 4), T.Scale("x", 2), T.Stack("x", 2)]).history == 4
    assert gymbal.Pipeline([T.Stack("x", 4), Smooth("x")]).history == sys.maxsize


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.ones(2)}, "not among its `keys` or `out_keys`"),
        ({"x": np.ones(2)}, r"its space has shape \(1,\)"),
    ],
)
def test_a_stage_is_held_to_what_it_declares(change, message):
    class Careless(T.Transform):
        def apply(self, sample, context):
            sample |= change

    spaces = dict.fromkeys("xy", Box(0, 1, (1,)))
    with pytest.raises(gymbal.UsageError, match=message):
        gymbal.Pipeline([Careless("x")], spaces)({"x": [0], "y": [0]})


class Total(T.Transform):
    history = sys.maxsize

    def apply(self, sample, context):
        for key in self.keys_in(sample):
            total = context.recall(key, np.zeros_like(sample[key]))
            total += sample[key]
            context.remember(key, total)
            sample[key] = total


def test_what_is_recalled_is_the_transforms_own_to_change_and_hand_on():
    pipeline, first = gymbal.Pipeline([Total("x")]), np.array([True, False, False] * 2)
    x, one, rows = np.ones((6, 1), np.float32), pipeline.stream(), pipeline.stream(1)
    for result in (
        pipeline.replay({"x": x}, first)["x"],
        [one({"x": x[t]}, first[t])["x"] for t in range(6)],
        [rows({"x": x[t]}, first[t, None])["x"] for t in range(6)],
    ):
        assert np.ravel(result).tolist() == [1, 2, 3] * 2


class MarkStart(T.Transform):
    def apply(self, sample, context):
        if context.first is not None:
            sample[OBS] = sample[OBS] + np.float32(100) * context.first[..., None]


def test_a_transform_sees_first_at_an_episodes_first_frame_without_a_mark_from_the_caller():
    pipeline, x = gymbal.Pipeline([MarkStart(OBS)]), np.ones((3, 1), np.float32)
    one, rows, seen = pipeline.stream(), pipeline.stream(1), []
    robot = gymbal.Controller(pipeline, lambda sample: seen.append(sample[OBS]) or [[0.0]], timeout=None)
    for _ in range(2):
        for t in range(3):
            robot({OBS: x[t]})
        for result in (
            pipeline.replay({OBS: x, "action": x[:2]})[OBS],
            pipeline.replay({OBS: x}, seed=0)[OBS],
            [one({OBS: x[t]})[OBS] for t in range(3)],
            [rows({OBS: x[t, None]})[OBS] for t in range(3)],
            seen[-3:],
        ):
            assert np.ravel(result).tolist() == [101, 1, 1]
        for each in one, rows, robot:
            each.reset()


@pytest.mark.parametrize("rows", [None, 1])
def test_recall_needs_an_initial_since_a_batch_has_no_none_for_one_row(rows):
    class Vague(T.Transform):
        def apply(self, sample, context):
            context.recall("x", None)

    with pytest.raises(gymbal.UsageError, match="needs an `initial`"):
        gymbal.Pipeline([Vague("x")]).stream(rows)({"x": np.ones(1)})


@pytest.mark.needs("jax")
@pytest.mark.slow
def test_a_jitted_pipeline_follows_what_a_users_transform_learns():
    import jax

    env = gymbal.Transformed(pendulums(), [Peak(OBS)], learn=True)
    pipeline, sample = env.pipeline, {OBS: np.full(3, 8, np.float32)}
    jitted, results = jax.jit(pipeline), []
    for learn in lambda: None, lambda: play(env, 0), lambda: pipeline.update(sample):
        learn()
        results.append(float(jitted(sample)[OBS][0]))
        assert results[-1] == pytest.approx(pipeline(sample)[OBS][0])
    assert 8 == results[0] > results[1] > results[2] == 1


def test_a_state_that_could_not_be_loaded_is_not_saved():
    @T.register("tests.Forgetful")
    class Forgetful(Peak):
        set_state = T.Transform.set_state

    with pytest.raises(gymbal.UsageError, match="needs a `set_state`"):
        gymbal.Pipeline([Forgetful("x")], NUMBER).save("pipeline")


def test_an_apply_that_returns_its_result_is_refused():
    class Returning(T.Transform):
        def apply(self, sample, context):
            return {"x": sample["x"] * 2}

    with pytest.raises(gymbal.UsageError, match="return None"):
        Returning("x")({"x": np.ones(1)})


class InPlace(T.Transform):
    inverse_kind = "exact"

    def apply(self, sample, context):
        sample["x"] *= 2

    def backward(self, y, key):
        y /= 2
        return y


@pytest.mark.parametrize("library", ["numpy", pytest.param("torch", marks=pytest.mark.needs("torch"))])
def test_a_write_into_the_callers_array_is_refused(library):
    for use in InPlace("x"), InPlace("x").inverse:
        with pytest.raises(gymbal.UsageError, match="changed x in place"):
            use({"x": __import__(library).ones(1)})


def test_a_first_sample_of_zeros_does_not_hide_such_a_write():
    stream = gymbal.Pipeline([InPlace("x")]).stream()
    stream({"x": np.zeros(1)})
    with pytest.raises(gymbal.UsageError, match="changed x in place"):
        stream({"x": np.ones(1)})
