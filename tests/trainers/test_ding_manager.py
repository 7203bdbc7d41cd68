"""A batch as DI-engine's env manager, and what a config finds under a name."""

import copy
import importlib
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import gymbal
from gymbal import transforms as T
from gymbal.testing import Counter
from tests.toys import Relay, counters, frames, limited

pytestmark = [pytest.mark.needs("di-engine"), pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def _unregister_toy():
    yield
    from ding.utils import ENV_MANAGER_REGISTRY, ENV_REGISTRY

    for registry in (ENV_REGISTRY, ENV_MANAGER_REGISTRY):
        registry.pop("toy", None)


def halved(num_envs):
    return gymbal.Transformed(
        gymbal.make(lambda: Counter(3, "truncated"), num_envs), [T.Scale("reward", 0.5)]
    )


def paired(num_envs):
    """DI-engine's models lose the axis of an observation of one number."""
    return gymbal.Transformed(halved(num_envs), [T.Stack("observation", 2), T.Flatten("observation")])


def manager(kind, count, **settings):
    """As DI-engine's pipelines build one."""
    from ding.envs import create_env_manager
    from ding.utils import ENV_MANAGER_REGISTRY, ENV_REGISTRY

    cfg = ENV_MANAGER_REGISTRY[kind].default_config()
    cfg.update(type=kind, **settings)
    return create_env_manager(cfg, [partial(ENV_REGISTRY["toy"], cfg={})] * count)


def play(envs):
    return envs.step({number: np.array([0]) for number in envs.ready_obs})


@pytest.mark.parametrize(
    ("supply", "kind"),
    [(lambda: partial(paired, 1), "base"), (partial(paired, 4), "toy")],
)
def test_a_stock_config_trains_on_true_transitions_and_reports_raw_returns(supply, kind, monkeypatch):
    from ding.entry import serial_pipeline
    from ding.worker import InteractionSerialEvaluator, NaiveReplayBuffer
    from dizoo.classic_control.cartpole.config.cartpole_dqn_config import create_config, main_config

    main, create = copy.deepcopy((main_config, create_config))
    main.env.update(collector_env_num=2, evaluator_env_num=2, n_evaluator_episode=2)
    main.policy.model.obs_shape, main.policy.random_collect_size = 2, 12
    main.policy.collect.n_sample, main.policy.learn.batch_size = 12, 24
    create.update(env={"type": "toy"}, env_manager={"type": kind}, replay_buffer={"type": "naive"})
    pushed, scores, push, evaluate = [], [], NaiveReplayBuffer.push, InteractionSerialEvaluator.eval
    monkeypatch.setattr(
        NaiveReplayBuffer, "push", lambda self, data, **k: pushed.extend(data) or push(self, data, **k)
    )
    monkeypatch.setattr(
        InteractionSerialEvaluator, "eval", lambda *a: scores.append(evaluate(*a)) or scores[-1]
    )
    gymbal.to_ding(supply(), name="toy")
    serial_pipeline((main, create), seed=0, max_train_iter=1)
    seen = [
        (each["obs"][1].item(), each["next_obs"][1].item(), each["reward"].item(), each["done"])
        for each in pushed
    ]
    expected = [(start + n, start + n + 1, 0.5, n == 2) for start in range(0, 400, 100) for n in range(3)]
    assert sorted(seen) == sorted(expected * 2)
    assert scores[0][1]["eval_episode_return"] == [3, 3]


@pytest.mark.parametrize("is_dynamic", [None, True, False])
def test_a_batch_equals_di_engines_own_manager_of_single_envs(is_dynamic):
    from ding.envs import BaseEnvManager

    gymbal.to_ding(partial(gymbal.make, "CartPole-v1"), name="toy")
    runs, batch = [], gymbal.to_ding(gymbal.make("CartPole-v1", 3))
    assert isinstance(batch, BaseEnvManager)
    for envs in (manager("base", 3), batch):
        envs.seed(5, dynamic_seed=is_dynamic)
        envs.launch()
        runs.append([(envs.ready_obs, play(envs)) for _ in range(25)])
    np.testing.assert_equal(*runs)
    np.testing.assert_array_equal(runs[1][0][0][2], gymnasium.make("CartPole-v1").reset(seed=7)[0])
    assert (len({seen[0].tobytes() for seen, _ in runs[1]}) == 25) == (is_dynamic is not False)


def test_a_registered_env_runs_in_di_engines_other_managers():
    gymbal.to_ding(halved, name="toy")
    envs = manager("subprocess", 1)
    envs.launch()
    try:
        assert [play(envs)[0].obs.item() for _ in range(4)] == [1, 2, 3, 101]
    finally:
        envs.close()
    envs = manager("base_v2", 2)
    envs.launch()
    assert [envs.step([np.array([0])] * 2) for _ in range(3)][-1][0].info.eval_episode_return == 3


def test_a_factory_of_one_size_serves_any_manager_that_is_no_larger():
    gymbal.to_ding(lambda: halved(3), name="toy")
    for count in (3, 2):
        envs = manager("toy", count)
        envs.launch()
        assert [[step.obs.item() for step in play(envs).values()] for _ in range(4)][2:] == [
            [3] * count,
            [101] * count,
        ]
    with pytest.raises(gymbal.UsageError, match="made 3 worlds, where DI-engine needs 4"):
        manager("toy", 4).launch()
    with pytest.raises(AttributeError, match="pass the batch itself"):
        gymbal.to_ding(lambda: halved(3)).launch()


def test_a_vector_env_with_one_generator_gets_the_learners_seed():
    from tests.sources.test_vector import SAME, NativeVectorEnv

    envs = gymbal.to_ding(gymbal.make(simulator := NativeVectorEnv(SAME)))
    envs.seed(4)
    envs.launch()
    assert simulator.np_random_seed == 4


def test_envs_stop_after_episode_num_and_wait_without_auto_reset():
    gymbal.to_ding(partial(counters, 1, 2), name="toy")
    envs = manager("toy", 2, episode_num=2)
    envs.launch()
    assert [(list(play(envs)), envs.done) for _ in range(4)] == [([0, 1], False)] * 2 + [
        ([1], False),
        ([1], True),
    ]
    envs = manager("toy", 2, auto_reset=False)
    envs.launch()
    play(envs)
    assert envs.ready_obs == {1: 1}
    envs.reset({0: None})
    assert envs.ready_obs == {0: 100, 1: 1}
    envs.close(), envs.launch()
    assert envs.ready_obs == {0: 0, 1: 0}


def test_seeds_and_options_go_by_env_and_fix_the_random_actions():
    runs = []
    for seed in ([8, 3], {0: 8, 1: 3}):
        envs = gymbal.to_ding(gymbal.make("MountainCar-v0", 2))
        envs.seed(seed)
        envs.launch({0: {"low": -0.3, "high": -0.3}, 1: None})
        assert envs.ready_obs[0][0] == np.float32(-0.3)
        np.testing.assert_array_equal(envs.ready_obs[1], gymnasium.make("MountainCar-v0").reset(seed=3)[0])
        runs.append([envs.random_action() for _ in range(9)])
    np.testing.assert_equal(*runs)


def test_each_agent_is_an_env_and_one_who_is_away_needs_padding():
    with pytest.raises(gymbal.UsageError, match='dead="pad"'):
        gymbal.to_ding(Relay()).launch()
    envs = gymbal.to_ding(Relay(2), dead="pad")
    envs.launch()
    with pytest.raises(gymbal.UsageError, match="move together"):
        envs.step({0: 0})
    *_, last = (play(envs) for _ in range(5))
    assert [step.info["eval_episode_return"] for step in last.values()] == [3, 13] * 2


def test_each_world_is_filmed_and_drawn():
    gymbal.to_ding(halved, name="toy")
    for kind in ("toy", "base"):
        envs = manager(kind, 2)
        envs.enable_save_replay([f"{kind}-0", f"{kind}-1"])
        envs.launch()
        play(envs)
        assert [picture.max() for picture in envs.ready_imgs.values()] == [10, 10]
        play(envs), play(envs), envs.close()
        assert [len(frames(film)) for film in Path().glob(f"{kind}-?/*")] == [4, 4]


def test_what_the_simulator_cannot_do_is_refused():
    envs = gymbal.to_ding(limited(counters(3, 3), can_pause=False, can_reseed=False))
    envs.seed(0)
    envs.launch()
    with pytest.raises(gymbal.UsageError, match="cannot pause"):
        envs.step({0: 0})
    assert [play(envs)[0].obs.item() for _ in range(4)] == [1, 2, 3, 101]
    envs.seed(0, dynamic_seed=False)
    with pytest.raises(gymbal.UsageError, match="evaluator_env_num=1"):
        envs.reset()


def test_no_world_serves_two_managers():
    gymbal.to_ding(env := halved(3), name="toy")
    first, second = manager("toy", 2), manager("base", 1)
    first.launch(), second.launch(), play(second)
    with pytest.raises(gymbal.UsageError, match=r"collector_env_num \+ evaluator_env_num"):
        manager("toy", 1).launch()
    first.close()
    assert env.get_attr("steps") == [0, 0, 1]
    second.close()
    with pytest.raises(gymbal.UsageError, match="closed"):
        env.reset()
    same = halved(1)
    gymbal.to_ding(lambda: same, name="toy")
    manager("toy", 1).launch()
    with pytest.raises(gymbal.UsageError, match="a new Env at each call"):
        manager("toy", 1).launch()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda envs: envs.step([0, 0]), "a dict"),
        (lambda envs: envs.step({2: 0}), "from 0 to 1"),
        (lambda envs: envs.step({0: [0, 1]}), "has shape"),
        (lambda envs: envs.seed([1]), "each of the 2 envs"),
        (lambda envs: envs.enable_save_replay(3), "must be a path"),
        (lambda envs: envs.launch(), "is running"),
        (lambda envs: envs.close() or envs.reset(), "call launch"),
    ],
)
def test_a_bad_call_is_refused(misuse, message):
    envs = gymbal.to_ding(counters(3, 3))
    envs.launch()
    with pytest.raises(gymbal.UsageError, match=message):
        misuse(envs)


def test_the_example_runs():
    trained, random = importlib.import_module("examples.ding_mountain_car").main(steps=100, episodes=4)
    assert random == -200
    assert -200 <= trained < -80  # the raw return: a scaled one is above -3
