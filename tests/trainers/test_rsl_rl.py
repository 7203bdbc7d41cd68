"""rsl-rl's own runner, on simulators with known answers."""

import importlib
from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal import transforms as T
from gymbal.core.arguments import world_seeds
from gymbal.testing import Counter, Nim
from tests.toys import NESTED, Relay, Says, limited
from tests.trainers.test_sb3 import pendulum_return
from tests.trainers.test_tianshou import CrashedInInfo
from tests.transforms.test_libraries import devices, without_float64, without_synchronisation

pytestmark = pytest.mark.needs("rsl-rl-lib")

BOX = spaces.Box(-1, 1, (1,))
ENDS = [{"length": 2}, {"length": 3, "end": "truncated"}, {"length": 3, "end": "both"}]


def continuous(simulator, space=BOX):
    simulator.action_space = space
    return simulator


def continuous_counters(*settings, **options):
    return gymbal.make(lambda **kwargs: continuous(Counter(**kwargs)), env_kwargs=list(settings), **options)


def on_device(env):
    return gymbal.ToTorch(env, devices()[-1])


def count_reads(patch):
    import torch

    reads = []
    for name in ("numpy", "tolist"):
        way = getattr(torch.Tensor, name)
        patch.setattr(torch.Tensor, name, lambda x, way=way: reads.append(x) or way(x))
    return reads


class Pays(gymbal.Wrapper):
    """A first step pays 10."""

    def reset(self, **arguments):
        step = self.env.reset(**arguments)
        return replace(step, reward=step.first * np.float32(10), raw_reward=None)


def train(env, steps, algorithm="PPO", critic="policy", log_dir=None, more=(), **arguments):
    from rsl_rl.runners import OnPolicyRunner

    is_ppo = algorithm == "PPO"
    settings = {"num_learning_epochs": 1, "num_mini_batches": 1}
    if not is_ppo:
        settings = {
            "num_warmup_transitions": 6,
            "replay_buffer_capacity": 60,
            "batch_size": 4,
            "num_updates": 1,
        }
    distribution = {"class_name": "GaussianDistribution" if is_ppo else "SquashedGaussianDistribution"}
    config = {
        "num_steps_per_env": steps,
        "save_interval": 9,
        "obs_groups": {"actor": ["policy"], "critic": [critic]},
        "algorithm": {"class_name": algorithm, "gamma": 0.9, **settings, **dict(more)},
        "actor": {"class_name": "MLPModel", "hidden_dims": [4], "distribution_cfg": distribution},
        "critic": {"class_name": "MLPModel" if is_ppo else "QMLPModel", "hidden_dims": [4]},
    }
    runner = OnPolicyRunner(env, config, log_dir, str(env.device))
    runner.learn(1, **arguments)
    return runner


def rows(stored):
    """A list for each row, from `[time, rows, ...]`."""
    return stored.transpose(0, 1).flatten(1).tolist()


def play(env, steps):
    import torch

    return [env.step(torch.zeros(env.num_envs, env.num_actions, device=env.device)) for _ in range(steps)]


def returns(steps):
    return [extras["log"]["Episode/return"].tolist() if extras["log"] else [] for *_, extras in steps]


@pytest.mark.parametrize("place", [lambda env: env, on_device])
def test_ppo_gets_true_episodes_and_bootstraps_only_a_time_out(place):
    storage = train(gymbal.to_rsl_rl(place(continuous_counters(*ENDS))), 6).alg.storage
    assert rows(storage.observations["policy"]) == [
        [0, 1, 100, 101, 200, 201],
        *[[0, 1, 2, 100, 101, 102]] * 2,
    ]
    assert rows(storage.dones) == [[0, 1] * 3, [0, 0, 1] * 2, [0, 0, 1] * 2]
    time_outs = np.array([[0] * 6, [0, 0, 1] * 2, [0] * 6])
    np.testing.assert_allclose(rows(storage.rewards), 1 + 0.9 * time_outs * rows(storage.values), atol=1e-5)


@pytest.mark.parametrize("place", [lambda env: env, on_device])
def test_sac_stores_the_last_observation_and_tells_a_time_out_from_a_termination(place):
    storage = train(gymbal.to_rsl_rl(place(continuous_counters(*ENDS))), 6, "SAC").alg.storage
    after = rows(storage.next_observations["policy"][:6])
    assert after == [[1, 2, 101, 102, 201, 202], *[[1, 2, 3, 101, 102, 103]] * 2]
    assert rows(storage.terminated[:6]) == [[0, 1] * 3, [0] * 6, [0, 0, 1] * 2]


@pytest.mark.parametrize("place", [lambda env: env, on_device])
def test_the_runner_logs_the_mean_raw_return_of_its_episodes(place, capsys):
    train(
        gymbal.to_rsl_rl(place(gymbal.Transformed(continuous_counters(*ENDS), T.Scale("reward", 2)))),
        6,
        log_dir="log",
    )
    printed = capsys.readouterr().out
    assert f"Episode/return: {18 / 7:.4f}" in printed
    assert f"Episode/length: {18 / 7:.4f}" in printed
    assert f"Mean reward: {36 / 7:.2f}" in printed


@pytest.mark.parametrize("place", [lambda env: env, on_device])
def test_a_first_steps_reward_joins_the_first_action(place):
    steps = play(gymbal.to_rsl_rl(place(Pays(continuous_counters({"length": 2})))), 4)
    assert [reward.item() for _, reward, *_ in steps] == [11, 1, 11, 1]
    assert returns(steps) == [[], [12], [], [12]]


@pytest.mark.parametrize("place", [lambda env: env, on_device])
def test_an_episode_in_which_a_car_has_crashed_is_logged(place):
    assert returns(play(gymbal.to_rsl_rl(place(CrashedInInfo(continuous_counters({"length": 2})))), 2)) == [
        [],
        [2],
    ]


@pytest.mark.filterwarnings("ignore:The observation configuration")
def test_curiosity_adds_its_reward_at_the_weight_that_the_config_gives():
    rnd = {"weight": 0.5, "num_outputs": 2, "predictor_hidden_dims": [4], "target_hidden_dims": [4]}
    algorithm = train(gymbal.to_rsl_rl(continuous_counters({}, {})), 2, more={"rnd_cfg": rnd}).alg
    assert algorithm.rnd.weight == 0.5
    assert (algorithm.storage.rewards > 1).all()


def test_the_key_critic_is_a_group_of_its_own_and_the_rest_is_flat():
    space = spaces.Dict({**NESTED.spaces, "critic": spaces.Box(5, 6, (2, 2), np.float64)})
    space.seed(0)
    sample = space.sample()
    env = gymbal.to_rsl_rl(gymbal.make(lambda: continuous(Says(space)), 2))
    runner = train(env, 2, critic="critic")
    assert (runner.alg.actor.obs_dim, runner.alg.critic.obs_dim) == (spaces.flatdim(NESTED), 4)
    for groups in (runner.alg.storage.observations[0], play(env, 1)[0][3]["final_obs"]):
        np.testing.assert_allclose(groups["policy"][1], spaces.flatten(NESTED, sample), rtol=1e-6)
        np.testing.assert_allclose(groups["critic"][1], sample["critic"].ravel(), rtol=1e-6)


def test_the_seed_goes_to_the_first_reset_alone():
    bare = gymbal.AutoReset(gymbal.TimeLimit(gymbal.make("Pendulum-v1", 2), 1))
    env = gymbal.to_rsl_rl(gymbal.TimeLimit(gymbal.make("Pendulum-v1", 2), 1), seed=3)
    assert env.get_observations()["policy"].tolist() == bare.reset(seed=3).observation.tolist()
    assert play(env, 1)[0][0]["policy"].tolist() == bare.step(np.zeros((2, 1))).observation.tolist()


def test_actions_take_the_shape_of_the_box_and_only_clip_bounds_them():
    import torch

    for stages, wanted in (([], [[3, 0], [0, -3]]), ([T.Clip("action")], [[1, 0], [0, -1]])):
        simulator = continuous(Counter(), spaces.Box(-1, 1, (2, 2)))
        env = gymbal.to_rsl_rl(gymbal.Transformed(gymbal.make(simulator), stages))
        env.step(torch.tensor([[3.0, 0, 0, -3]], requires_grad=True))
        assert simulator.actions[0].tolist() == wanted


def test_results_may_be_kept_and_changed():
    env = gymbal.to_rsl_rl(continuous_counters({"length": 3}))
    steps = play(env, 4)
    assert env.get_observations() is steps[-1][0]
    assert [seen["policy"].item() for seen, *_ in steps] == [1, 2, 100, 101]
    for seen, *_ in steps:
        seen["policy"].zero_()
    assert [extras["final_obs"]["policy"].item() for *_, extras in steps] == [1, 2, 3, 101]


@pytest.mark.parametrize("place", [lambda env: env, on_device])
def test_a_longer_episode_length_cuts_that_episode_short_and_it_is_not_logged(place):
    import torch

    env = gymbal.to_rsl_rl(place(gymbal.TimeLimit(continuous_counters({"length": 9}, {"length": 9}), 4)))
    assert (env.max_episode_length, env.episode_length_buf.tolist()) == (4, [0, 0])
    env.episode_length_buf = torch.tensor([0, 2])
    steps = play(env, 6)
    assert [seen["policy"][1].item() for seen, *_ in steps] == [1, 100, 101, 102, 103, 200]
    assert [extras["final_obs"]["policy"][1].item() for *_, extras in steps] == [1, 2, 101, 102, 103, 104]
    for flags in ([done for _, _, done, _ in steps], [extras["time_outs"] for *_, extras in steps]):
        assert rows(torch.stack(flags)) == [[0, 0, 0, 1, 0, 0], [0, 1, 0, 0, 0, 1]]
    assert returns(steps) == [[], [], [], [4], [], [4]]
    assert env.episode_length_buf.tolist() == [2, 0]


def test_the_runner_spreads_the_first_time_outs_on_request():
    import torch

    torch.manual_seed(0)
    env = gymbal.to_rsl_rl(gymbal.TimeLimit(continuous_counters(*[{"length": 9}] * 16), 3))
    dones = rows(train(env, 6, init_at_random_ep_len=True).alg.storage.dones)
    assert set(map(tuple, dones)) == {(1, 0, 0) * 2, (0, 1, 0) * 2, (0, 0, 1) * 2}


def relay():
    game = Relay()
    game.spec = replace(game.spec, action_space=BOX, max_episode_steps=5)
    return gymbal.make(game)


def test_agents_are_rows_which_are_padded_on_request():
    steps = play(gymbal.to_rsl_rl(relay(), dead="pad"), 5)
    assert [done.tolist() for _, _, done, _ in steps] == [[0, 0]] * 4 + [[1, 1]]
    assert (steps[-1][3]["final_obs"]["policy"].tolist(), returns(steps)[-1]) == ([[3], [5]], [3, 13])


def test_an_episode_without_an_action_is_passed_over_on_the_host_and_refused_on_a_device():
    class Folds(gymbal.Wrapper):
        """The second episode is over at once."""

        def reset(self, **arguments):
            step = self.env.reset(**arguments)
            over = step.observation[:, 0] == 100
            return replace(step, terminated=over, world_done=over, acting=~over)

    for place in (lambda env: env, lambda env: gymbal.ToNumpy(on_device(env))):
        assert (
            play(gymbal.to_rsl_rl(place(Folds(continuous_counters({"length": 1})))), 1)[0][0]["policy"].item()
            == 200
        )
    with pytest.raises(gymbal.UsageError, match=r"world 0 had no action to take.*ToNumpy"):
        play(gymbal.to_rsl_rl(on_device(Folds(continuous_counters({"length": 1})))), 2)


def test_what_cannot_be_exact_is_refused_with_the_way_out():
    import torch

    def set_ahead(env, lengths=None, **arguments):
        adapter = gymbal.to_rsl_rl(env, **arguments)
        adapter.episode_length_buf = adapter.episode_length_buf + 1 if lengths is None else lengths

    rigid, game = limited(continuous_counters({}), can_reset=False), gymbal.make(Nim())
    whole, blind = spaces.Box(0, 9, (1,), int), spaces.Dict(critic=BOX)
    for message, wrong in {
        "Versus": lambda: gymbal.to_rsl_rl(game),
        "`legal` mask": lambda: gymbal.to_rsl_rl(gymbal.Versus(game, gymbal.random_policy(game.spec))),
        "not Discrete.*to_torchrl": lambda: gymbal.to_rsl_rl(gymbal.make(Counter)),
        "a Box of floats": lambda: gymbal.to_rsl_rl(gymbal.make(continuous(Counter(), whole))),
        'dead="pad"': lambda: gymbal.to_rsl_rl(relay()),
        "only the key `critic`": lambda: gymbal.to_rsl_rl(gymbal.make(continuous(Says(blind)))),
        "no device 'abacus'": lambda: gymbal.to_rsl_rl(continuous_counters({}), device="abacus"),
        r"shape \(1, 2\), not \(2, 1\)": lambda: gymbal.to_rsl_rl(continuous_counters({}, {})).step(
            torch.zeros(1, 2)
        ),
        "no time limit.*init_at_random_ep_len=False": lambda: set_ahead(continuous_counters({})),
        "cannot restart at any time": lambda: set_ahead(rigid),
        "a padded agent": lambda: set_ahead(relay(), dead="pad"),
        "whole numbers": lambda: set_ahead(continuous_counters({}), torch.ones(1)),
    }.items():
        with pytest.raises(gymbal.UsageError, match=message):
            wrong()


def test_the_tensors_go_to_the_device_that_is_asked_for():
    import torch

    env = gymbal.to_rsl_rl(continuous_counters({"length": 1}), device="meta")
    seen, reward, done, extras = env.step(torch.zeros(1, 1))
    tensors = [seen, reward, done, extras["time_outs"], extras["final_obs"], *extras["log"].values()]
    assert {x.device.type for x in (*tensors, env, env.episode_length_buf)} == {"meta"}


@pytest.mark.needs("mani-skill")
def test_on_a_device_a_step_waits_once(monkeypatch):
    import torch

    from tests.sources.robots import sliders

    for device in devices():
        batch = gymbal.Transformed(gymbal.make(sliders(2, device)), T.NormalizeReward(), learn=True)
        env, actions = gymbal.to_rsl_rl(batch, seed=0), torch.tensor([[0.0], [1]], device=device)
        start = env.get_observations()["policy"][:, 0].tolist()
        with monkeypatch.context() as patch, without_synchronisation():
            reads = count_reads(patch)
            steps = [env.step(actions) for _ in range(4)]
        assert len(reads) == 4
        assert returns(steps)[1] == pytest.approx([2 * start[1] + 3])
        assert (steps[3][2].tolist(), steps[3][3]["time_outs"].tolist()) == ([True, True], [True, False])
        assert train(env, 4).alg.storage.rewards.device.type == steps[0][0].device.type == device


def test_a_device_without_float64_gets_observations_and_returns():
    import torch

    space = spaces.Box(0, 1, (2,), np.float64)
    for place in (lambda env: env, gymbal.ToTorch):
        simulator = gymbal.make(continuous(Says(space, length=1)))
        with without_float64("meta"):
            observations, *_, extras = gymbal.to_rsl_rl(place(simulator), device="meta").step(
                torch.zeros(1, 1)
            )
        for tensor in (observations["policy"], extras["log"]["Episode/return"]):
            assert (tensor.device.type, tensor.dtype) == ("meta", torch.float32)


def test_returns_add_up_on_a_simulators_own_device_without_float64():
    with without_float64("cpu"):
        assert returns(play(gymbal.to_rsl_rl(gymbal.ToTorch(continuous_counters({"length": 2}))), 2)) == [
            [],
            [2],
        ]


def test_the_example_scores_the_raw_return_of_its_actor_in_gymnasiums_pendulum(monkeypatch):
    from rsl_rl.runners import OnPolicyRunner

    example = importlib.import_module("examples.rsl_rl_ppo")
    monkeypatch.setattr(example, "WORLDS", 8)
    # An actor whose torque depends on nothing, so that the score has a known answer.
    monkeypatch.setattr(
        OnPolicyRunner, "get_inference_policy", lambda _: lambda x: 0 * x["policy"][:, :1] + 9
    )
    starts = world_seeds(1, 4)
    expected = np.mean([pendulum_return(seed, lambda _: [2.0]) for seed in starts])
    assert example.main(iterations=1, episodes=4) == pytest.approx(expected, rel=1e-4)
