from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers

import gymbal
from gymbal import UsageError, to_gymnasium
from gymbal import transforms as T
from gymbal.testing import Counter, Nim
from tests.toys import TAXI, Echo, Relay, counters

pytestmark = pytest.mark.both

MODES = {mode.name.lower(): mode for mode in AutoresetMode}
each_mode = pytest.mark.parametrize("mode", MODES)


class Talker(Counter):
    """Its info nests, and comes and goes."""

    def reset(self, *, seed=None, options=None):
        observation, _ = super().reset(seed=seed)
        self.length = self.np_random.integers(1, 5)
        return observation, {"level": self.episode, "both": 0.5, "options": len(options or {})}

    def step(self, action):
        *parts, _ = super().step(action)
        odd = {"odd": {"word": "yes", "pair": np.float32([1, self.steps])}} if self.steps % 2 else {}
        return *parts, {"both": self.steps / 4, "flag": bool(action), "small": np.int8(3), **odd}


def assert_same(ours, theirs):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        for name in theirs:
            assert_same(ours[name], theirs[name])
    elif isinstance(theirs, tuple) or getattr(theirs, "dtype", None) == np.dtype(object):
        assert type(ours) is type(theirs)
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(ours, theirs, strict=True)


def play(envs, steps, seed=5):
    """All that it returns. The actions are its own samples, and a disabled one is reset by mask."""
    envs.action_space.seed(0)
    results = [envs.reset(seed=seed)]
    for _ in range(steps):
        mask = results[-1][-1].get("action_mask")
        observations, rewards, *rest = envs.step(
            envs.action_space.sample(None if mask is None else tuple(mask))
        )
        assert rewards.dtype == np.float64
        results.append((observations, rewards.astype(np.float32), *rest))
        if envs.unwrapped.autoreset_mode is AutoresetMode.DISABLED and (ended := rest[0] | rest[1]).any():
            results.append(envs.reset(options={"reset_mask": ended}))
    return tuple(results)


@each_mode
@pytest.mark.parametrize(
    "source",
    [Talker, Echo, partial(Counter, 2, "both"), partial(gymnasium.make, "Pendulum-v1", max_episode_steps=7)],
)
def test_it_steps_as_sync_vector_env_does(source, mode):
    ours = to_gymnasium(gymbal.make(source, 3), mode)
    theirs = SyncVectorEnv([source] * 3, autoreset_mode=MODES[mode])
    assert ours.metadata["autoreset_mode"] is ours.autoreset_mode is MODES[mode]
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    assert_same(play(ours, 30), play(theirs, 30))
    assert_same(play(ours, 10, [9, None, 4]), play(theirs, 10, [9, None, 4]))


@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_a_simulators_own_mask_stays_as_sync_vector_env_has_it(mode):
    source = partial(gymnasium.make, TAXI, max_episode_steps=4)
    ours = to_gymnasium(gymbal.make(source, 2, legal_key="action_mask"), mode)
    assert_same(play(ours, 12), play(SyncVectorEnv([source] * 2, autoreset_mode=MODES[mode]), 12))


@each_mode
def test_a_masked_reset_takes_seeds_and_options_and_leaves_its_argument_alone(mode):
    results = []
    for envs in (
        to_gymnasium(gymbal.make(Talker, 3), mode),
        SyncVectorEnv([Talker] * 3, autoreset_mode=MODES[mode]),
    ):
        envs.reset(seed=1)
        ended = envs.step(np.ones(3, int))[2]
        options = {"reset_mask": ended | [True, False, False], "hard": True}
        results.append((envs.reset(seed=20, options=options), envs.step(np.ones(3, int))))
        assert len(options) == 2 or isinstance(envs, SyncVectorEnv)
    assert_same(*results)


@pytest.mark.slow
def test_worlds_in_a_worker_replay_gymnasiums_seeds():
    expected = play(gymnasium.make_vec("CartPole-v1", 2, "sync"), 40)
    envs = to_gymnasium(gymbal.make("CartPole-v1", 2, workers=1))
    assert_same(play(envs, 40), expected)
    envs.close()


@each_mode
def test_a_legal_mask_belongs_to_the_observation_shown(mode):
    envs = to_gymnasium(gymbal.Versus(Nim(3), lambda step: step.legal.argmax(axis=1)), mode)
    for piles, *_, info in play(envs, 20):
        live = info["_action_mask"] & (piles[:, 0] > 0)
        assert info["action_mask"].dtype == np.int8
        assert (info["action_mask"] == (np.arange(3) < piles))[live].all()


@each_mode
@pytest.mark.slow
def test_raw_episodes_are_reported_beside_the_wrappers_own_statistics(mode):
    env = gymbal.Transformed(counters(3, 3), T.Scale("reward", 10))
    results = play(wrappers.RecordEpisodeStatistics(to_gymnasium(env, mode)), 15)
    infos = [info for *_, info in results if "raw_episode" in info]
    assert len(infos) == (4 if mode == "next_step" else 5)
    assert {(*info["raw_episode"]["r"], *info["raw_episode"]["l"]) for info in infos} == {(3, 3, 3, 3)}
    assert infos[0]["episode"]["r"].tolist() == [30, 30]


def test_raw_episodes_are_reported_under_a_chunks_pipeline_before_it_has_changed_a_reward():
    env = gymbal.Chunked(counters(2, 5), 2, T.Clip("reward", -100, 100))
    info = play(to_gymnasium(env), 1)[-1][-1]
    assert (info["raw_episode"]["r"].tolist(), info["_raw_episode"].tolist()) == ([2, 0], [True, False])


def test_a_reward_transform_that_cannot_be_seen_is_noticed():
    class Doubled(gymbal.Wrapper):
        def step(self, actions, *, where=None):
            step = self.env.step(actions, where=where)
            step.reward = 2 * step.reward
            return step

    info = play(to_gymnasium(Doubled(counters(2, 5))), 2)[-1][-1]
    assert (info["raw_episode"]["r"].tolist(), info["_raw_episode"].tolist()) == ([2, 0], [True, False])


def test_gymnasiums_vector_wrappers_run_on_it():
    def wrap(envs):
        envs = wrappers.RecordEpisodeStatistics(wrappers.ClipAction(envs), stats_key="episode")
        return wrappers.DictInfoToList(wrappers.NormalizeReward(wrappers.NormalizeObservation(envs)))

    source = partial(gymnasium.make, "Pendulum-v1", max_episode_steps=4)
    pair = wrap(to_gymnasium(gymbal.make(source, 2))), wrap(SyncVectorEnv([source] * 2))
    assert_same(*(envs.reset(seed=0)[0] for envs in pair))
    for _ in range(9):
        ours, theirs = (envs.step(np.float32([[3], [-1]])) for envs in pair)
        assert_same(ours[0], theirs[0])
        assert ours[1] == pytest.approx(theirs[1], rel=1e-5)
    assert [info["episode"]["l"] for info in ours[4]] == [4, 4]


def test_make_vec_may_assign_its_spec(monkeypatch):
    def entry(num_envs):
        return to_gymnasium(gymbal.make(Counter, num_envs))

    spec = gymnasium.envs.registration.EnvSpec("Assigned-v0", vector_entry_point=entry)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    envs = gymnasium.make_vec(spec.id, 2)
    assert envs.spec.id == spec.id
    assert [result[0][1, 0] for result in play(envs, 5)] == [0, 1, 2, 3, 100, 101]


def test_it_reaches_each_simulator():
    envs = to_gymnasium(counters(3, 4))
    envs.reset()
    envs.step([0, 1])
    assert envs.render_mode == "rgb_array"
    assert [frame[0, 0, 0] for frame in envs.render() + envs.call("render")] == [10] * 4
    assert envs.call("length") == envs.get_attr("length") == (3, 4)
    assert envs.call("get_wrapper_attr", "actions") == ([0], [1])
    assert_same(envs.get_attr("_observe"), (np.float32([1]), np.float32([1])))
    envs.set_attr("length", [7, 8])
    envs.set_attr("end", "both")
    assert (envs.get_attr("length"), envs.get_attr("end")) == ((7, 8), ("both", "both"))
    with pytest.raises(UsageError, match="each of 2 worlds"):
        envs.set_attr("length", [1])
    with pytest.raises(UsageError, match="no attribute 'nothing'"):
        envs.call("nothing")
    envs.close()
    with pytest.raises(UsageError, match="closed"):
        envs.step([0, 0])


@each_mode
def test_each_agent_is_a_sub_environment_and_an_absent_one_is_padded_on_request(mode):
    with pytest.raises(UsageError, match='dead="pad"'):
        to_gymnasium(Relay(2), mode).reset()
    envs = to_gymnasium(Relay(2), mode, dead="pad")
    steps = play(envs, 7)[1:6]
    assert sum(step[1] for step in steps).tolist() == [3, 13, 3, 13]
    assert [step[2].tolist() for step in steps] == [[False] * 4] * 4 + [[True] * 4]
    with pytest.raises(UsageError, match="all 2 rows of a world"):
        envs.reset(options={"reset_mask": np.array([True, False, False, False])})


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: to_gymnasium(Counter()), "takes a gymbal Env"),
        (lambda: to_gymnasium(counters(3), "nextstep"), "close matches: next_step"),
        (lambda: to_gymnasium(Nim()), "Versus"),
        (lambda: to_gymnasium(counters(3, 3), single=True), "one world"),
        (lambda: to_gymnasium(Relay(), single=True), "one agent"),
        (lambda: to_gymnasium(counters(3), "same_step", single=True), "never restarts"),
        (lambda: to_gymnasium(counters(3)).reset(seed=[1, 2]), "one entry for each"),
        (lambda: to_gymnasium(counters(3)).reset(options={"reset_mask": np.array([1])}), "bool array"),
        (lambda: to_gymnasium(counters(3)).step([0]), "before reset"),
        (lambda: to_gymnasium(counters(3), single=True).step([0]), r"has shape \(1,\)"),
    ],
)
def test_misuse_is_refused(misuse, message):
    with pytest.raises(UsageError, match=message):
        misuse()


def test_a_dropped_adapter_leaves_its_env_open():
    env = counters(3)
    to_gymnasium(env).reset()
    assert env.step([0]).reward.tolist() == [1]


def test_with_autoreset_disabled_a_finished_world_must_be_reset():
    envs = to_gymnasium(counters(2, 1), "disabled")
    envs.reset()
    envs.step([0, 0])
    with pytest.raises(UsageError, match=r"world 1 is over.*reset_mask"):
        envs.step([0, 0])


def test_with_several_agents_it_takes_lists_by_row_as_it_gives_them():
    with gymbal.make("pettingzoo:mpe/simple_spread-v4", 2) as env:
        envs = to_gymnasium(env)
        assert_same(envs.reset(seed=[4, 5, 6, 7, 8, 9])[0], envs.reset(seed=[4, 7])[0])
        envs.set_attr("level", [1, 1, 1, 2, 2, 2])
        assert envs.get_attr("level") == (1, 1, 1, 2, 2, 2)
