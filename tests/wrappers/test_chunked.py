from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, MultiBinary, MultiDiscrete

import gymbal
from gymbal import transforms as T
from gymbal.testing import Counter, Nim, conformance
from tests.toys import Echo, Relay

POSITION = "observation.position"


class Slider(gymnasium.Env):
    """It goes halfway to where it is sent, and is paid its position."""

    observation_space = Dict({"position": Box(-1e3, 1e3, (2,), np.float64)})
    action_space = Box(-1e3, 1e3, (2,))

    def __init__(self, length=7):
        self.length, self.actions = length, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.steps = self.np_random.integers(100, size=2).astype(float), 0
        return {"position": self.position}, {}

    def step(self, action):
        self.actions.append(action.tolist())
        self.position = (self.position + action) / 2
        self.steps = steps = self.steps + 1
        return {"position": self.position}, self.position[0], False, steps == self.length, {"at": steps}


def stages():
    stats = {key: {"mean": [1, 2], "std": [4, 8]} for key in ("action", POSITION)}
    return [T.Relative("action", POSITION, [0, None]), T.Normalize(list(stats), stats), T.Stack(POSITION, 3)]


def zero_chunks(env):
    return np.zeros((env.spec.rows, *env.spec.action_space.shape), env.spec.action_space.dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "n", "pipeline"),
    [
        (Counter, 1, list),
        (Counter, 2, lambda: [T.OneHot("action")]),
        (Relay, 4, list),
        (Echo, 2, list),
        (Slider, 3, stages),
    ],
)
def test_it_conforms(source, n, pipeline):
    conformance(lambda: gymbal.Chunked(gymbal.make(source, 3), n, pipeline()), steps=20)


def test_it_adds_rewards_drops_the_rest_of_a_chunk_and_tells_of_each_rows_last_step():
    class Tells(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"at": self.steps}

    with gymbal.Chunked(gymbal.make([Tells(2), Tells(9)]), 3, [T.Scale("reward", 10)]) as env:
        env.reset()
        step = env.step([[1, 0, 1], [0, 0, 1]])
        assert (step.reward.tolist(), step.terminated.tolist()) == ([20, 30], [True, False])
        assert (
            step.raw_reward.tolist() == step.observation[:, 0].tolist() == step.info["at"].tolist() == [2, 3]
        )
        env.reset(where=step.world_done)
        env.step([[0, 0, 0], [1, 1, 0]])
        assert env.get_attr("actions")[1] == [0, 0, 1, 1, 1, 0]


def test_a_whole_chunk_is_anchored_on_the_state_that_it_answers_also_after_a_restart():
    env = gymbal.AutoReset(gymbal.Chunked(gymbal.make([Slider(4), Slider(7)]), 3, stages()))
    chunk = np.float32([[[0, 0], [1, 1], [2, 2]]] * 2)
    env.reset(seed=0)
    for _ in range(6):
        before = [
            (at[0], len(done))
            for at, done in zip(*map(env.env.get_attr, ("position", "actions")), strict=True)
        ]
        env.step(chunk)
        for (anchor, count), log in zip(before, env.env.get_attr("actions"), strict=True):
            expected = np.float32([[anchor + 1, 2], [anchor + 5, 10], [anchor + 9, 18]]).tolist()
            assert log[count:] == expected[: len(log) - count] != []


def test_every_frame_goes_forward():
    env = gymbal.Chunked(gymbal.make(Counter(9)), 2, [T.Stack("observation", 4)])
    env.reset()
    assert [env.step([[0, 0]]).observation.ravel().tolist() for _ in range(2)] == [[0, 0, 1, 2], [1, 2, 3, 4]]


def test_a_clip_serves_a_chunk_as_it_does_one_action():
    env = gymbal.Chunked(gymbal.make("Pendulum-v1", 2), 2, [T.Clip("action", -0.5, [0.25])])
    env.reset()
    env.step([[[9], [-9]], [[-9], [9]]])
    assert env.get_attr("last_u") == [-0.5, 0.25]


def test_a_bad_action_late_in_a_chunk_moves_nothing():
    class Root(T.Transform):
        inverse_kind = "lossy"

        def forward(self, x, key):
            return x**2

        def backward(self, y, key):
            return np.where(y < 0, np.nan, np.abs(y) ** 0.5)

    env = gymbal.Chunked(gymbal.make(Slider), 2, [Root("action")])
    env.reset()
    for bad, message in ([[[1, 1], [1, -1]]], "not a number"), ([[1, 1]], r"need \(1, 2, 2\)"):
        with pytest.raises(gymbal.UsageError, match=message):
            env.step(bad)
    assert env.get_attr("actions") == [[]]


def test_discrete_spaces_keep_their_bounds():
    env = gymbal.Chunked(gymbal.make(Echo), 2)
    space = env.spec.action_space
    assert space["arm"][1] == MultiDiscrete([3, 3], start=[-1, -1])
    assert space["more"]["dials"] == MultiDiscrete([[3, 5]] * 2, start=[[1, -2]] * 2)
    assert space["keys"] == MultiBinary((2, 4))


def test_the_time_limit_counts_chunks():
    assert gymbal.Chunked(gymbal.make("MountainCar-v0"), 16).spec.max_episode_steps == 13


def test_rewards_are_conserved_for_agents_who_come_and_go():
    env = gymbal.Chunked(gymbal.make(Relay), 4)
    assert gymbal.evaluate(env, lambda step: zero_chunks(env), 1).returns.tolist() == [[3, 13]]


def test_a_world_stops_when_a_row_without_a_chunk_must_act():
    class Wakes(Relay):
        def _report(self, moved):
            step = super()._report(moved)
            return replace(step, first=step.first & (self.time[0] == 0))

    env = gymbal.Chunked(Wakes(), 4)
    env.reset()
    assert env.step(zero_chunks(env)).observation.ravel().tolist() == [2, 2]


def test_a_world_stops_where_a_mask_that_was_not_declared_forbids_its_next_action():
    class Narrows(Counter):
        def reset(self, **arguments):
            return super().reset(**arguments)[0], {"mask": [1, 1]}

        def step(self, action):
            return *super().step(action)[:4], {"mask": [1, self.steps != 2]}

    inner = gymbal.Wrapper(gymbal.make([Narrows(9), Narrows(9)], legal_key="mask"))
    with pytest.raises(gymbal.UsageError, match="action mask"):
        gymbal.Chunked(inner, 4)
    inner.spec = replace(inner.spec, mask_is_optional=True)
    env = gymbal.Chunked(inner, 4)
    assert env.reset().legal is None
    assert env.step([[1, 1, 0, 1], [0, 0, 1, 0]]).reward.tolist() == [4, 2]


@pytest.mark.parametrize(
    ("source", "n", "message"),
    [(Nim, 2, "cannot take turns"), (Counter, 0, "n must be"), (Counter, 10**12, "past the limit")],
)
def test_what_cannot_be_played_in_chunks_is_refused(source, n, message):
    with pytest.raises(gymbal.UsageError, match=message):
        gymbal.Chunked(gymbal.make(source), n)
