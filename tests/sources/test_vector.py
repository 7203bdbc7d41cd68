import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import vector as wrappers

import gymbal
from gymbal import SimulatorError, UsageError
from gymbal.core.arguments import world_seeds
from gymbal.testing import conformance
from gymbal.testing.compare import require_equal

pytestmark = [pytest.mark.both, pytest.mark.slow]  # many start processes

NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
modes = pytest.mark.parametrize("mode", [NEXT, SAME, DISABLED], ids=lambda mode: mode.name)
builds = pytest.mark.parametrize("build", ["sync", "wrapped", "async"])


def vector(build, mode, makers):
    env = (AsyncVectorEnv if build == "async" else SyncVectorEnv)(makers, autoreset_mode=mode)
    return VectorWrapper(env) if build == "wrapped" else env


def cartpoles(build, mode, **kwargs):
    return vector(build, mode, [lambda: gymnasium.make("CartPole-v1", **kwargs)] * 3)


class Counter(gymnasium.Env):
    """Episode k counts from 100 k, and pays its action."""

    observation_space = spaces.Dict(count=spaces.Box(0, 1e6, (1,)))
    action_space = spaces.Discrete(9, start=1)

    def __init__(self, length=3, reuses=False):
        self.length, self.reuses, self.episode, self.array = length, reuses, -1, np.zeros(1, np.float32)

    def show(self):
        self.array[0] = 100 * self.episode + self.time
        return {"count": self.array if self.reuses else self.array.copy()}

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        return self.show(), {"episode_number": self.episode}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        return self.show(), float(action), self.time == self.length, False, {"time": self.time}

    def times(self, factor):
        return self.length * factor


def counters(build, mode):
    return vector(build, mode, [lambda: Counter(2), lambda: Counter(3)])


class NativeVectorEnv(VectorEnv):
    """Natively batched, with one generator. It ignores reset masks, and takes no list of seeds."""

    num_envs, single_observation_space, single_action_space = 2, spaces.Box(0, 9, ()), spaces.Discrete(2)

    def __init__(self, mode, has_finals=True):
        self.metadata, self.has_finals = {"autoreset_mode": mode}, has_finals

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.counts = np.zeros(2, np.float32)
        return self.counts, {}

    def step(self, actions):
        self.counts += 1
        done, info = self.counts == [2, 3], {}
        if self.metadata["autoreset_mode"] is SAME:
            info = {"final_obs": self.counts.copy()} if self.has_finals else {}
            self.counts[done] = 0
        return self.counts, np.ones(2), done, np.zeros(2, bool), info


def play(env, steps, seed=0):
    with gymbal.AutoReset(env) as auto:
        policy, trajectory = gymbal.random_policy(env.spec, 0), [auto.reset(seed=seed)]
        trajectory.extend(auto.step(policy(trajectory[-1])) for _ in range(steps))
    return trajectory


@modes
@builds
def test_it_conforms(build, mode):
    conformance(lambda: gymbal.make(cartpoles(build, mode)))


@modes
@builds
def test_seeded_cartpole_gives_the_same_steps_in_every_mode(build, mode):
    expected = play(gymbal.make("CartPole-v1", 3, env_kwargs={"max_episode_steps": 20}), 120, seed=7)
    assert any(now.terminated.any() for now in expected)
    assert any(now.truncated.any() for now in expected)
    env = gymbal.make(cartpoles(build, mode, max_episode_steps=20))
    assert env.spec.max_episode_steps == 20
    for now, echo in zip(play(env, 120, seed=7), expected, strict=True):
        require_equal(now, echo, "the same trajectory")


@modes
@builds
def test_no_filler_step_lost_observation_or_dropped_action(build, mode):
    with gymbal.AutoReset(gymbal.make(counters(build, mode))) as env:
        env.reset()
        trajectory = [env.step([action, action]) for action in range(1, 7)]
    assert [now.reward.tolist() for now in trajectory] == [[action] * 2 for action in range(1, 7)]
    assert [now.final_observation["count"][1, 0] for now in trajectory] == [1, 2, 3, 101, 102, 103]
    assert [now.observation["count"][1, 0] for now in trajectory] == [1, 2, 100, 101, 102, 200]
    require_equal(
        trajectory[1].info, {"time": np.array([2, 2]), "_time": np.array([True, True])}, "last info"
    )
    restarted = {"episode_number": np.array([1, 0]), "_episode_number": np.array([True, False])}
    require_equal(trajectory[1].reset_info, restarted, "first info")


@modes
@builds
def test_evaluate_scores_what_single_envs_score(build, mode):
    reports = []
    for env in gymbal.make(cartpoles(build, mode)), gymbal.make("CartPole-v1", 3):
        with env:
            reports.append(gymbal.evaluate(env, lambda step: step.observation[:, 2] > 0, 8, seed=1))
    assert reports[0].returns.tolist() == reports[1].returns.tolist()


@modes
@builds
def test_a_time_limit_cuts_its_episodes(build, mode):
    trajectory = play(gymbal.Monitor(gymbal.TimeLimit(gymbal.make(counters(build, mode)), 2)), 4)
    assert [now.final_observation["count"][1, 0] for now in trajectory[1:]] == [1, 2, 101, 102]
    assert [now.truncated[1] for now in trajectory[1:]] == [False, True] * 2


@pytest.mark.parametrize("workers", [0, 2])
def test_copies_from_a_factory_join_into_one_batch(workers):
    def factory():
        mode = {"autoreset_mode": "SameStep"}
        return VectorWrapper(gymnasium.make_vec("CartPole-v1", 2, "sync", vector_kwargs=mode))

    expected = play(gymbal.make("CartPole-v1", 4), 60)
    for now, echo in zip(play(gymbal.make(factory, 4, workers=workers), 60), expected, strict=True):
        require_equal(now, echo, "the same trajectory")


def test_episode_statistics_of_a_vector_wrapper_survive_another_worlds_restart():
    trajectory = play(gymbal.make(wrappers.RecordEpisodeStatistics(counters("sync", NEXT))), 6)
    assert [trajectory[time].info["episode"]["l"][1] for time in (3, 6)] == [3, 3]


def test_only_a_bare_sync_env_can_pause():
    for build in "sync", "wrapped", "async":
        with gymbal.make(counters(build, NEXT)) as env:
            assert (env.spec.can_pause, env.spec.can_reset) == (build == "sync", True)


@builds
def test_attributes_and_methods_reach_each_world(build):
    with gymbal.make(counters(build, NEXT)) as env:
        with pytest.raises(UsageError, match="no attribute 'lenght'"):
            env.get_attr("lenght")
        env.set_attr("length", 5, where=[False, True])
        assert env.get_attr("length") == [2, 5]
        assert env.call("times", (2,)) == [4, 10]


def test_it_renders_a_world_unless_that_has_moved_on():
    with gymbal.make(cartpoles("wrapped", SAME, render_mode="rgb_array", max_episode_steps=1)) as env:
        env.reset(seed=0)
        with gymbal.make("CartPole-v1", 3) as single:
            single.reset(seed=0)
            assert np.array_equal(env.render(2), single.render(2))
        env.step([0, 0, 0])
        with pytest.raises(UsageError, match="moved on"):
            env.render(2)


def test_gymnasiums_native_cartpole_is_refused_for_ignoring_masks():
    with pytest.raises(UsageError, match=r"ignores options\['reset_mask'\].*sync"):
        gymbal.make(gymnasium.make_vec("CartPole-v1", 3, "vector_entry_point"))


def test_gymnasiums_native_cartpole_of_one_world_needs_no_mask():
    conformance(lambda: gymbal.make(lambda: gymnasium.make_vec("CartPole-v1", 1, "vector_entry_point"), 3))


@pytest.mark.parametrize("mode", [NEXT, DISABLED])
def test_an_unknown_env_that_ignores_the_mask_is_caught(mode):
    with pytest.raises(SimulatorError, match=r"world 1: .*ignores options\['reset_mask'\]"):
        play(gymbal.make(NativeVectorEnv(mode)), 2)


def test_an_unknown_same_step_env_needs_no_mask():
    class Unseeded(NativeVectorEnv):
        def reset(self, *, seed=None, options=None):
            return super().reset()

    conformance(lambda: gymbal.make(Unseeded(SAME)))
    trajectory = play(gymbal.make(NativeVectorEnv(SAME)), 4)
    assert [now.final_observation.tolist() for now in trajectory[1:]] == [[1, 1], [2, 2], [1, 3], [2, 1]]
    with gymbal.make(NativeVectorEnv(SAME)) as env:
        assert not env.spec.can_reset
        assert gymbal.evaluate(env, gymbal.random_policy(env.spec), 5).lengths[:, 0].tolist() == [
            2,
            3,
            2,
            3,
            2,
        ]


def test_an_env_with_one_generator_takes_one_seed_but_no_list():
    raw = NativeVectorEnv(SAME)
    with gymbal.make(raw) as env:
        env.reset(seed=4)
        assert raw.np_random_seed == 4
        with pytest.raises(SimulatorError, match="give reset one int"):
            env.reset(seed=[1, 3])


def test_a_same_step_env_without_final_observations_is_refused():
    with pytest.raises(SimulatorError, match=r"no 'final_obs'.*NEXT_STEP or DISABLED"):
        play(gymbal.make(NativeVectorEnv(SAME, has_finals=False)), 2)


def test_a_final_observation_that_an_async_envs_reset_overwrote_is_refused():
    with pytest.raises(SimulatorError, match="reuses one array"):
        play(gymbal.make(vector("async", SAME, [lambda: Counter(reuses=True)] * 2)), 3)


def test_an_async_env_that_would_drop_actions_is_refused():
    env = AsyncVectorEnv([Counter] * 2, shared_memory=False)
    with pytest.raises(UsageError, match="shared_memory=True"):
        gymbal.make(env)
    env.close()


def test_other_inexact_envs_are_refused_with_a_way_out():
    with pytest.raises(UsageError, match="gymbal pipeline"):
        gymbal.make(wrappers.NormalizeObservation(cartpoles("sync", NEXT)))
    with pytest.raises(UsageError, match=r"set metadata\['autoreset_mode'\]"):
        gymbal.make(NativeVectorEnv(None))


def test_a_nan_names_its_world():
    def spoil(rewards):
        return np.where([False, True, False], np.nan, rewards)

    with pytest.raises(SimulatorError, match="world 1: reward is NaN"):
        play(gymbal.make(wrappers.TransformReward(cartpoles("sync", NEXT), spoil)), 1)


def ale(mode):
    import ale_py

    gymnasium.register_envs(ale_py)
    return gymnasium.make_vec("ALE/Breakout-v5", 2, autoreset_mode=mode, max_num_frames_per_episode=90)


@pytest.mark.needs("ale-py")
@pytest.mark.parametrize("mode", [NEXT, SAME], ids=lambda mode: mode.name)
def test_ales_vector_env_conforms(mode):
    conformance(lambda: gymbal.make(ale(mode)), steps=25)


@pytest.mark.needs("ale-py")
@pytest.mark.parametrize("mode", [NEXT, SAME], ids=lambda mode: mode.name)
def test_ales_vector_env_gives_the_steps_of_the_raw_one(mode):
    raw, ends = ale(SAME), 0
    with gymbal.AutoReset(gymbal.make(ale(mode))) as env:
        assert np.array_equal(env.reset(seed=3).observation, raw.reset(seed=np.array(world_seeds(3, 2)))[0])
        for actions in np.random.default_rng(0).integers(4, size=(60, 2)):
            now, (seen, reward, terminated, truncated, info) = env.step(actions), raw.step(actions)
            done = terminated | truncated
            ours = now.observation, now.reward, now.terminated, now.truncated, now.final_observation[done]
            theirs = seen, reward, terminated, truncated, info.get("final_obs", seen)[done]
            assert all(map(np.array_equal, ours, theirs))
            ends += done.sum()
    assert ends >= 4


def test_an_async_env_that_failed_while_it_joined_its_answers_can_be_closed():
    class Fickle(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"x": "two" if action == 2 else 1}

    with gymbal.make(gymnasium.vector.AsyncVectorEnv([Fickle] * 2)) as env:
        env.reset()
        with pytest.raises(gymbal.SimulatorError, match="ValueError"):
            env.step([1, 2])
