"""Real PettingZoo games, each beside the raw one."""

import copy
from functools import partial

import mpe2  # noqa: F401
import numpy as np
import pettingzoo
import pytest

import gymbal
from gymbal.testing import conformance
from tests.toys import frames

TIC_TAC_TOE, FOUR, CHESS = "classic/tictactoe-v3", "classic/connect_four-v3", "classic/chess-v6"
LEDUC, SPREAD, SPEAKER = "classic/leduc_holdem-v4", "mpe/simple_spread-v4", "mpe/simple_speaker_listener-v4"
ZOMBIES, CROWD = "butterfly/knights_archers_zombies-v11", {"spawn_delay": 2, "max_zombies": 20}
SEEDS = [0, 7]
slow = partial(pytest.param, marks=pytest.mark.slow)


def play(env, policy, episodes):
    """For each world and episode: the valid steps by agent, the moves, and what each move paid."""
    agents = env.spec.agents
    logs, step = [[] for _ in SEEDS], env.reset(seed=SEEDS)
    moved = opened = np.ones(len(SEEDS), bool)
    while True:
        for world in np.flatnonzero(moved):
            if opened[world]:
                logs[world].append(({agent: [] for agent in agents}, [], []))
            else:
                logs[world][-1][2].append(step.info["move_reward"].reshape(len(SEEDS), -1)[world].tolist())
            for row, agent in enumerate(agents, world * len(agents)):
                if step.valid[row]:
                    legal = step.legal[row] if step.acting[row] and step.legal is not None else None
                    ends = bool(step.terminated[row]), bool(step.truncated[row])
                    logs[world][-1][0][agent].append((step.observation[row], step.reward[row], *ends, legal))
        opened = step.world_done & [len(log) < episodes for log in logs]
        if opened.any():
            step, moved = env.reset(where=opened), opened
        elif step.world_done.all():
            return logs
        else:
            actions, moved = policy(step), ~step.world_done
            for world in np.flatnonzero(moved):
                rows = enumerate(agents, world * len(agents))
                logs[world][-1][1].append({agent: actions[row] for row, agent in rows if step.acting[row]})
            step = env.step(actions)


def raw_turns(raw, seed, moves):
    steps, paid, moves = {agent: [] for agent in raw.possible_agents}, [], iter(moves)
    raw.reset(seed=seed)
    for agent in raw.agent_iter():
        observation, reward, terminated, truncated, _ = raw.last()
        steps[agent].append((copy.deepcopy(observation), reward, terminated, truncated))
        raw.step(None if terminated or truncated else next(moves)[agent])
        if not (terminated or truncated):
            paid.append([raw.rewards.get(each, 0) for each in raw.possible_agents])
    return steps, paid


def raw_rounds(raw, seed, moves):
    steps, paid = {agent: [(seen, 0, False, False)] for agent, seen in raw.reset(seed=seed)[0].items()}, []
    for actions in moves:
        assert list(actions) == raw.agents
        observations, rewards, terminations, truncations, _ = raw.step(actions)
        for agent, seen in observations.items():
            steps[agent].append((seen, rewards[agent], terminations[agent], truncations[agent]))
        paid.append([rewards.get(each, 0) for each in raw.possible_agents])
    assert not raw.agents
    return steps, paid


def assert_replays(logs, form, name, **kwargs):
    for seed, log in zip(SEEDS, logs, strict=True):
        raw = pettingzoo.make(form, name, **kwargs)
        for episode, (steps, moves, paid) in enumerate(log):
            expected, expected_paid = (raw_turns if form == "aec" else raw_rounds)(
                raw, None if episode else seed, moves
            )
            np.testing.assert_array_equal(paid, np.float32(expected_paid))
            for agent in steps:
                for (seen, reward, *ends, legal), (theirs, pay, *flags) in zip(
                    steps[agent], expected[agent], strict=True
                ):
                    mask = np.ones(getattr(raw.action_space(agent), "n", 0))
                    theirs, mask = (
                        (theirs["observation"], theirs["action_mask"])
                        if isinstance(theirs, dict)
                        else (theirs, mask)
                    )
                    np.testing.assert_array_equal(
                        seen, np.pad(theirs, [(0, more) for more in np.subtract(seen.shape, theirs.shape)])
                    )
                    assert (reward, ends) == (pytest.approx(pay, rel=1e-6), flags)
                    assert legal is None or np.flatnonzero(legal).tolist() == np.flatnonzero(mask).tolist()


@pytest.mark.parametrize(
    ("form", "name", "episodes", "workers"),
    [
        ("aec", TIC_TAC_TOE, 6, 0),
        ("aec", FOUR, 3, 0),
        slow("aec", CHESS, 1, 0),
        ("aec", LEDUC, 12, 0),
        ("aec", LEDUC, 12, 2),
        ("parallel", SPREAD, 2, 0),
        ("parallel", SPEAKER, 2, 0),
        ("parallel", SPEAKER, 2, 2),
    ],
)
def test_every_agent_gets_what_the_raw_game_gives(form, name, episodes, workers):
    with gymbal.make(f"pettingzoo:{name}", len(SEEDS), workers=workers) as env:
        assert env.spec.turn_based == (form == "aec")
        assert_replays(play(env, gymbal.random_policy(env.spec, 0), episodes), form, name)


@pytest.mark.parametrize(("name", "kwargs"), [(SPREAD, {}), (SPEAKER, {"continuous_actions": True})])
def test_a_factory_may_give_the_turn_based_form(name, kwargs):
    with gymbal.make(lambda: pettingzoo.make("aec", name, **kwargs), len(SEEDS)) as env:
        logs = play(env, gymbal.random_policy(env.spec, 0), 2)
    for _, moves, _ in (episode for log in logs for episode in log if kwargs):
        for move in moves:
            move |= {agent: x[: env.spec.action_space_of(agent).shape[0]] for agent, x in move.items()}
    assert_replays(logs, "aec", name, **kwargs)


@pytest.mark.slow
@pytest.mark.parametrize(("form", "workers"), [("aec", 0), ("parallel", 1)])
def test_knights_and_archers_die_one_by_one(form, workers):
    with gymbal.make(lambda: pettingzoo.make(form, ZOMBIES, **CROWD), len(SEEDS), workers=workers) as env:
        logs = play(env, lambda step: np.full(len(step.acting), 5), 1)
    assert len({len(steps) for steps in logs[0][0][0].values()}) > 1
    assert_replays(logs, form, ZOMBIES, **CROWD)


@pytest.mark.parametrize(
    ("name", "workers"),
    [(TIC_TAC_TOE, 0), (LEDUC, 0), slow(SPEAKER, 0), slow(FOUR, 2), slow(SPREAD, 0), slow(ZOMBIES, 0)],
)
def test_it_conforms(name, workers):
    conformance(lambda: gymbal.make(f"pettingzoo:{name}", 3, workers=workers), steps=40)


def test_the_critic_sees_the_state():
    raw, env = pettingzoo.make("parallel", SPEAKER), gymbal.make(f"pettingzoo:{SPEAKER}", critic=True)
    seen = env.reset(seed=3).observation
    np.testing.assert_array_equal(seen["observation"][1], raw.reset(seed=3)[0]["listener_0"])
    np.testing.assert_array_equal(seen["critic"], [raw.state()] * 2)
    with pytest.raises(gymbal.UsageError, match="critic needs the simulator's state"):
        gymbal.make(f"pettingzoo:{FOUR}", critic=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [TIC_TAC_TOE, FOUR, CHESS, LEDUC, SPREAD, ZOMBIES, "classic/rps-v2", "butterfly/cooperative_pong-v6"],
)
def test_an_id_renders_as_if_it_had_been_made_to(name):
    with (
        gymbal.make(f"pettingzoo:{name}") as env,
        gymbal.make(f"pettingzoo:{name}", env_kwargs={"render_mode": "rgb_array"}) as twin,
    ):
        actions = gymbal.random_policy(env.spec, 0)(env.reset(seed=0))
        twin.reset(seed=0), twin.step(actions), env.step(actions)
        assert env.get_attr("render_mode") == [None]
        np.testing.assert_array_equal(env.render(), twin.render())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["butterfly/pistonball-v6", "butterfly/cooperative_pong-v6"])
def test_rendering_changes_no_observation(name):
    with gymbal.make(f"pettingzoo:{name}", 2) as env:
        actions = np.zeros_like(gymbal.random_policy(env.spec)(env.reset(seed=[3, 3])))
        assert env.render(0).std() > 0
        np.testing.assert_array_equal(*np.split(env.step(actions).observation, 2))


def test_a_wrapper_has_its_way_with_rewards_but_not_with_restarts():
    from pettingzoo.utils import conversions, wrappers

    class Tenfold(wrappers.BaseWrapper):
        def last(self, observe=True):
            seen, reward, *rest = super().last(observe)
            return seen, 10 * reward, *rest

    def score(wrapper, *args):
        env = gymbal.make(wrapper(pettingzoo.make("aec", TIC_TAC_TOE), *args))
        return gymbal.evaluate(env, lambda step: step.legal.argmax(axis=1), 1).returns.tolist()

    assert score(Tenfold) == [[10, -10]]
    with pytest.raises(gymbal.SimulatorError, match="let gymbal do the restarts"):
        score(wrappers.MultiEpisodeEnv, 3)
    with pytest.raises(gymbal.UsageError, match="pass the AEC env itself"):
        score(conversions.turn_based_aec_to_parallel)


def test_a_video_has_a_frame_for_each_move(tmp_path):
    kwargs = {"screen_height": 100}
    with gymbal.Video(gymbal.make(f"pettingzoo:{TIC_TAC_TOE}", env_kwargs=kwargs), tmp_path) as env:
        report = gymbal.evaluate(env, gymbal.random_policy(env.spec, 0), 1)
    assert len(frames(tmp_path / "world-0-episode-0.mp4")) == report.lengths.sum() + 1


def test_text_is_reached_through_call_and_attributes_through_the_wrappers():
    env = gymbal.make(f"pettingzoo:{CHESS}", env_kwargs={"render_mode": "ansi"})
    env.reset()
    assert env.call("render")[0].startswith("r n b q k b n r")
    env = gymbal.make(lambda: pettingzoo.make("parallel", SPREAD))
    env.set_attr("max_cycles", 2)
    assert gymbal.evaluate(env, gymbal.random_policy(env.spec), 1).lengths.tolist() == [[2, 2, 2]]


def test_mistakes_are_named_and_move_nothing():
    with pytest.raises(gymbal.UsageError, match="close matches: pettingzoo:classic/chess-v6"):
        gymbal.make("pettingzoo:classic/ches-v6")
    with pytest.raises(gymbal.UsageError, match="unexpected keyword argument 'colour'"):
        gymbal.make(f"pettingzoo:{FOUR}", env_kwargs={"colour": "red"})
    with pytest.raises(gymbal.UsageError, match="critic is for PettingZoo"):
        gymbal.make("CartPole-v1", critic=True)
    env = gymbal.make(pettingzoo.make("aec", TIC_TAC_TOE))
    env.reset(), env.step([4, 99])
    with pytest.raises(gymbal.UsageError, match=r"world 0 \(row 1\): action 4 is illegal"):
        env.step([99, 4])
    assert env.step([99, 0]).observation[0].sum() == 2
