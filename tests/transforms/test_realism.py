"""`Noise` and `Delay`."""

import numpy as np
import pytest
from gymnasium.spaces import Box

import gymbal
from gymbal import UsageError
from gymbal import transforms as T
from gymbal.arrays.convert import to_numpy
from gymbal.testing import Counter, Nim
from tests.snapshots import Case, require_exact_here


class Mirror(Counter):
    """It shows its count of steps, and the action that it got."""

    def __init__(self, length=6):
        super().__init__(length)
        self.observation_space, self.action_space = Box(-99, 99, (2,)), Box(-99, 99, (1,))

    def _observe(self):
        return np.float32([self.steps, self.actions[-1][0] if self.steps else 0])


def stages():
    return [T.Noise(["observation", "action"], 0.1), T.Delay(["observation", "action"], (0, 2))]


def mirrors(pipeline, worlds=2, convert=lambda env: env):
    return gymbal.Transformed(convert(gymbal.make(Mirror, worlds)), pipeline)


def play(env, steps=12, seed=0):
    """What each step led to, as `[steps, worlds, 2]`. The actions count from 1."""
    with gymbal.AutoReset(env) as loop:
        loop.reset(seed=seed)
        actions = np.ones((env.spec.rows, 1), np.float32)
        return np.array([to_numpy(loop.step(actions * (1 + k)).final_observation) for k in range(steps)])


def test_a_delay_begins_anew_with_each_episode():
    assert play(mirrors(T.Delay("observation", 2)))[:, 0, 0].tolist() == [0, 0, 1, 2, 3, 4] * 2
    assert play(mirrors(T.Delay("action", 2)))[:, 0, 1].tolist() == [1, 1, 1, 2, 3, 4, 7, 7, 7, 8, 9, 10]
    assert play(mirrors(T.Delay("action", 1, initial=0)), 8)[:, 0, 1].tolist() == [0, 1, 2, 3, 4, 5, 0, 7]


@pytest.mark.parametrize("steps", [(1, 3), range(1, 4)])
def test_a_range_is_drawn_for_each_episode_and_holds_through_it(steps):
    for column, key in enumerate(["observation", "action"]):
        seen = play(mirrors(T.Delay(key, steps), 12))[..., column]
        late = np.arange(1, 13)[:, None] - seen - np.repeat([0, 6 - 6 * column], 6)[:, None]
        assert (late[[3, 4, 9, 10]] == late[[5, 5, 11, 11]]).all()
        assert set(late[[5, 11]].ravel()) == {1, 2, 3}
        assert (late[5] != late[11]).any()


def test_a_world_that_pauses_keeps_its_place_in_the_queue():
    with mirrors(T.Delay("action", 1, initial=0)) as env:
        env.reset()
        for action, where in (1, [True, True]), (2, [True, False]), (3, [True, True]):
            step = env.step(np.full((2, 1), action, np.float32), where=where)
        assert step.observation[:, 1].tolist() == [2, 1]


def test_a_chunk_of_actions_is_delayed_step_by_step():
    with gymbal.Chunked(gymbal.make(Mirror), 3, [T.Delay("action", 1, initial=0)]) as env:
        env.reset()
        env.step([[[1], [2], [3]]]), env.step([[[4], [5], [6]]])
        assert np.ravel(env.get_attr("actions")).tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("schedule", "played"),
    [
        ({"execute": 2}, [0, 1, 2, 4, 5, 7]),
        ({"execute": 2, "delay": 1}, [0, 1, 2, 3, 5, 6]),
        ({"execute": 2, "ensemble": 0}, [0, 1, 2, 3.5, 5, 6.5]),
    ],
)
def test_chunked_delays_and_disturbs_the_commands_that_it_plays(schedule, played):
    def commands(stage):
        with gymbal.Chunked(gymbal.make(Mirror), 3, [stage], **schedule) as env:
            env.reset(seed=0)
            for chunk in np.arange(1, 10, dtype=np.float32).reshape(3, 1, 3, 1):
                env.step(chunk)
            return np.ravel(env.get_attr("actions"))

    assert commands(T.Delay("action", 1, initial=0)).tolist() == played
    with gymbal.Transformed(gymbal.make(Mirror), [T.Noise("action", 1)]) as env:
        env.reset(seed=0)
        for command in commands(T.Noise("action", 0)):
            env.step([[command]])
        assert (commands(T.Noise("action", 1)) == np.ravel(env.get_attr("actions"))).all()


def test_chunked_refuses_a_delay_that_comes_after_a_stage_for_whole_chunks():
    with gymbal.make(Mirror) as env, pytest.raises(gymbal.UsageError, match=r"Delay.* before that"):
        gymbal.Chunked(env, 3, [T.Scale("action", 2), T.Delay("action", 1)])


def test_noise_has_its_std_in_each_dimension_and_on_actions():
    clean = play(mirrors([], 1), 30)
    noise = play(mirrors(T.Noise("observation", [0.5, 0]), 20), 30) - clean
    assert (abs(noise[..., 0].std() - 0.5) < 4 * 0.5 / 1200**0.5, noise[..., 1].any()) == (True, False)
    noise = play(mirrors(T.Noise("action", 2), 20), 30) - clean
    assert (abs(noise[..., 1].std() - 2) < 4 * 2 / 1200**0.5, noise[..., 0].any()) == (True, False)


def test_observations_stay_in_the_space_that_noise_declares():
    assert not mirrors(T.Noise("observation", 500)).spec.observation_space.is_bounded("below")
    assert abs(play(mirrors(T.Noise("observation", 500, clip=True)))).max() == 99
    with gymbal.Transformed(Nim(50, stones=9), T.Noise("observation", 5)) as env:
        piles = env.reset(seed=0).observation[::2]
        assert (piles.dtype, piles.min(), piles.max()) == (np.int64, 0, 9)


def test_a_worlds_run_depends_only_on_its_seed():
    run = play(mirrors(stages(), 3), seed=[4, 5, 6])
    np.testing.assert_array_equal(play(mirrors(stages(), 1), seed=[5])[:, 0], run[:, 1])


@pytest.mark.slow
def test_a_snapshot_holds_the_queues_and_the_draws():
    require_exact_here({"both": Case(lambda: mirrors(stages()), calls=15)})


def test_outside_an_env_they_do_nothing_and_a_file_holds_them(tmp_path):
    env = mirrors([*stages(), T.Delay("action", range(3), initial=[0])])
    env.pipeline.save(tmp_path / "real.safetensors")
    pipeline = gymbal.Pipeline.load(tmp_path / "real.safetensors")
    episode = {"observation": np.float32([[1, 2], [3, 4]]), "action": np.float32([[5], [6]])}
    stream = pipeline.stream(2)
    results = pipeline(episode), pipeline.replay(episode, seed=0, training=True), stream(episode)
    for result in (*results, stream.inverse(episode)):
        np.testing.assert_equal(result, episode)
    np.testing.assert_array_equal(play(mirrors(pipeline)), play(env))


@pytest.mark.needs("torch")
def test_tensors_get_the_same_run():
    tensors = mirrors(stages(), convert=lambda env: gymbal.ToTorch(env, "cpu"))
    np.testing.assert_allclose(play(tensors), play(mirrors(stages())), atol=1e-5)


@pytest.mark.needs("jax")
def test_jax_arrays_get_the_same_run_and_a_pure_one():
    from tests.jax_toys import Walk

    assert gymbal.to_jax(gymbal.Transformed(Walk(), [T.Noise("observation", 1), stages()[1]])).is_pure
    real = [T.Noise("action", 0.1), T.Delay("action", (0, 2))]  # each further shape would be compiled anew
    np.testing.assert_allclose(play(mirrors(real, 2, gymbal.ToJax), 8), play(mirrors(real), 8), atol=1e-5)


@pytest.mark.parametrize(
    ("build", "problem"),
    [
        (lambda: T.Noise("action", -1), "at least 0"),
        (lambda: mirrors(T.Noise("observation", [1, 2, 3])), r"std have shape \(3,\)"),
        (lambda: gymbal.Transformed(Nim(), T.Noise("action", 1)), "takes a Box"),
        (lambda: T.Delay("action", (3, 1)), "least, most"),
        (lambda: T.Delay("action", range(0, 4, 2)), "without gaps"),
        (lambda: T.Delay("action", 0.5), "integer"),
        (lambda: mirrors(T.Delay("action", 10**12)), "past the limit"),
        (lambda: mirrors(T.Delay("reward", 1)), "last rewards"),
        (lambda: gymbal.Transformed(Nim(), T.Delay("action", 1)), "under a mask"),
        (lambda: gymbal.Transformed(gymbal.make(Counter), T.Delay("action", 1, initial=0.5)), "no value of"),
        (lambda: gymbal.Transformed(gymbal.make(Counter), T.Delay("action", 1, initial=99)), "no value of"),
        (lambda: mirrors(T.Delay("observation", 1, initial=np.nan)), "no value of"),
    ],
)
def test_what_cannot_work_is_refused(build, problem):
    with pytest.raises(UsageError, match=problem):
        build()
