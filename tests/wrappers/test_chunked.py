from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, MultiBinary, MultiDiscrete

import gymbal
from gymbal import transforms as T
from gymbal.batch.specs import on_device
from gymbal.testing import Counter, Nim, conformance
from tests.snapshots import Case, require_exact_here
from tests.toys import Echo, Relay, ReportsSteps, counters, limited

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
    with gymbal.Chunked(gymbal.make([ReportsSteps(2), ReportsSteps(9)]), 3, [T.Scale("reward", 10)]) as env:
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


def ramps(step):
    """Chunks that show their frame's time in the hundreds, and each action's place in the units."""
    return np.broadcast_to(100 * step.info.get("at", np.zeros(1))[:, None, None] + np.c_[:6], (1, 6, 2))


@pytest.mark.parametrize(
    ("options", "played", "calls"),
    [
        ({"execute": 3}, [0, 1, 2, 300, 301, 302, 600], 3),
        ({"execute": 3, "delay": 2}, [0, 1, 2, 3, 4, 302, 303], 3),
        ({"delay": 3}, [0, 1, 2, 3, 103, 104, 105], 3),
        ({"execute": 2, "ensemble": 0}, [0, 1, 101, 102, 202, 203, 402], 4),
    ],
)
def test_execute_delay_and_ensemble_decide_which_actions_are_played(options, played, calls):
    with gymbal.Chunked(gymbal.TimeLimit(gymbal.make(Slider), 7), 6, **options) as env:
        assert gymbal.evaluate(env, ramps, 1).lengths == env.spec.max_episode_steps == calls
        assert [action[0] for action in env.get_attr("actions")[0]] == played


def test_a_chunk_that_would_run_out_or_worlds_that_would_have_to_pause_are_refused():
    with pytest.raises(gymbal.UsageError, match="n must be at least 7"):
        gymbal.Chunked(gymbal.make(Slider), 6, execute=4, delay=3)
    inner = limited(gymbal.make(Slider, 2), can_pause=False)
    with pytest.raises(gymbal.UsageError, match="pass execute=3"):
        gymbal.Chunked(inner, 6, delay=3)


def test_a_world_in_which_an_agent_has_joined_drops_its_late_chunks():
    class Logs(gymbal.Wrapper):
        def on_actions(self, actions, where):
            played.append(int(actions[0]))
            return actions

    played, env = [], gymbal.Chunked(Logs(Relay()), 4, execute=2, delay=2)
    env.reset()
    assert env.step(zero_chunks(env)).first.tolist() == [False, True]
    env.step(zero_chunks(env) + 1)
    assert played[:3] == [0, 0, 1]


def overlapping(env, pipeline=None):
    return gymbal.Chunked(env, 6, pipeline, ensemble=0.2, delay=2)


@pytest.mark.slow
def test_chunks_that_overlap_conform_and_survive_a_snapshot():
    def make():
        return overlapping(gymbal.make([Slider(4), Slider(9)]), stages())

    conformance(make, steps=10)
    require_exact_here({"Chunked": Case(make, points=(0, 2), calls=8)})


def test_max_change_keeps_commands_to_the_bounds_and_to_the_last_one_of_their_episode():
    with gymbal.Chunked(gymbal.make([Slider(2), Slider(9)]), 3, max_change=[10, np.inf]) as env:
        for where in ([True, True], [True, False]):
            env.reset(where=where)
            env.step([[[2000, 0], [0, -2000], [0, 5]]] * 2)
        short, long = env.get_attr("actions")
    assert short == [[1000, 0], [990, -1000]] * 2
    assert long == [[1000, 0], [990, -1000], [980, 5], [990, 0], [980, -1000], [970, 5]]


def test_max_change_turns_an_angle_the_short_way_and_comes_before_the_motors_delay():
    pipeline = [T.Delay("action", 1), T.Relative("action", POSITION, [None, None], angles=[0])]
    with gymbal.Chunked(gymbal.make(Slider), 3, pipeline, max_change=0.25) as env:
        env.reset()
        env.step([[[3, 0], [-3, 1], [0, 0]]])
        assert env.get_attr("actions") == [[[3, 0], [3, 0], [3.25, 0.25]]]


def test_a_max_change_that_does_not_fit_is_refused_at_once():
    with gymbal.make(Slider) as env, pytest.raises(gymbal.UsageError, match=r"max_change have shape \(3,\)"):
        gymbal.Chunked(env, 3, max_change=[1, 1, 1])
    with gymbal.make(Counter) as env, pytest.raises(gymbal.UsageError, match="are choices"):
        gymbal.Chunked(env, 3, max_change=1)


@pytest.mark.slow
def test_with_max_change_it_conforms_and_survives_a_snapshot():
    def make():
        return gymbal.Chunked(gymbal.make([Slider(4), Slider(9)]), 3, stages(), max_change=1)

    conformance(make, steps=10)
    require_exact_here({"Chunked": Case(make, points=(0, 2), calls=8)})


class Turns(gymbal.Wrapper):
    """Takes an angle and a number, and pays their sum. The inner env, of any library, gets the action 1."""

    def __init__(self, env):
        super().__init__(env)
        self.spec = replace(env.spec, action_space=Box(-4, 4, (2,)), reward_space=Box(-8, 8, ()))
        self.row_state["paid"] = on_device(np.zeros(env.spec.rows, np.float32), env.spec)

    def on_actions(self, actions, where):
        self.row_state["paid"] = actions.sum(1)
        return (actions[:, 0] > -9) * 1

    def on_step(self, step):
        step.reward = self.row_state["paid"] * (step.valid & ~step.first)
        return step


CHUNKS = np.random.default_rng(0).uniform(-3, 3, (6, 2, 6, 2)).astype(np.float32)


def with_an_angle(env):
    return overlapping(Turns(env), [T.Relative("action", "observation", [None, None], angles=[0])])


def rewards_of(env):
    env = gymbal.AutoReset(with_an_angle(env))
    env.reset(seed=0)
    return [np.asarray(env.step(chunk).reward) for chunk in CHUNKS]


@pytest.mark.slow
@pytest.mark.needs("torch")
def test_tensors_are_played_as_arrays_are():
    expected = rewards_of(counters(4, 7))
    np.testing.assert_allclose(rewards_of(gymbal.ToTorch(counters(4, 7))), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.needs("jax")
def test_under_to_jax_it_is_a_pure_function_that_plays_as_with_arrays():
    import jax

    from tests.jax_toys import Walk

    pure = gymbal.to_jax(with_an_angle(Walk(2, goal=9, limit=4)))

    def run(seed):
        return jax.lax.scan(pure.step, pure.reset(seed)[0], CHUNKS)[1].reward

    (rewards,) = jax.jit(jax.vmap(run))(np.zeros(1, np.int32))  # a callback would refuse vmap
    np.testing.assert_allclose(rewards, rewards_of(counters(4, 4)), atol=1e-5)


@pytest.mark.needs("torch")
def test_max_change_is_refused_on_a_device_with_the_way_out():
    with pytest.raises(gymbal.UsageError, match=r"put gymbal\.ToNumpy inside Chunked"):
        gymbal.Chunked(gymbal.ToTorch(gymbal.make("Pendulum-v1")), 2, max_change=0.1)
