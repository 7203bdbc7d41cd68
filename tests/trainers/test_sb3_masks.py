"""Masks, games and several agents, as SB3 receives them."""

import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal import transforms as T
from gymbal.testing import Counter, Nim
from tests.toys import Echo, Relay
from tests.trainers.test_sb3 import by_row, ppo

pytestmark = pytest.mark.needs("stable-baselines3", "sb3-contrib")


class Wheel(Counter):
    """Only action `steps % 3` is legal."""

    def __init__(self):
        super().__init__(4)
        self.action_space = spaces.Discrete(3)

    def mask(self):
        return np.arange(3) == self.steps % 3

    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"legal": self.mask()}

    def step(self, action):
        return *super().step(action)[:4], {"legal": self.mask()}


class OwnWheel(Wheel):
    action_masks = Wheel.mask


@pytest.mark.parametrize(
    "make",
    [
        lambda: gymbal.Transformed(gymbal.make(Wheel, 2, legal_key="legal"), [T.Stack("observation", 2)]),
        lambda: gymbal.make(OwnWheel, 2),
    ],
    ids=["legal", "the simulator's own action_masks"],
)
def test_maskable_ppo_gets_the_mask_of_each_observation_also_after_a_restart(make):
    from sb3_contrib import MaskablePPO

    env = gymbal.to_sb3(make())
    buffer = ppo(MaskablePPO, env).rollout_buffer
    assert by_row(buffer, "actions").tolist() == [[0, 1, 2, 0, 0, 1]] * 2
    assert (buffer.action_masks.sum(axis=-1) == 1).all()
    assert env.get_attr("action_masks", 1)[0]().tolist() == [False, False, True]


@pytest.mark.parametrize(
    "space", [spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3], start=[4, 0]), spaces.MultiBinary(2)]
)
def test_maskable_ppo_may_take_any_action_of_an_unmasked_env_wherever_its_space_starts(space):
    from sb3_contrib import MaskablePPO

    class Blind(Echo):
        def __init__(self):
            self.observation_space, self.action_space = spaces.Box(-9, 9, (1,)), space

        def step(self, action):
            return np.float32([np.ravel(action)[0]]), *super().step(action)[1:2], False, False, {}

    buffer = ppo(MaskablePPO, gymbal.to_sb3(gymbal.make(Blind())), 16).rollout_buffer
    assert buffer.action_masks.all()
    start = np.ravel(getattr(space, "start", 0))[0]
    assert (buffer.observations[1:, 0] == buffer.actions[:-1, 0] + start).all()


def test_plain_ppo_on_a_masked_env_is_told_of_maskable_ppo():
    from stable_baselines3 import PPO

    env = gymbal.to_sb3(gymbal.make(Wheel, 4, legal_key="legal"))
    with pytest.raises(gymbal.UsageError, match=r"is illegal.*MaskablePPO"):
        ppo(PPO, env)
    with pytest.raises(gymbal.UsageError, match=r"is outside Discrete\(3\)$"):
        env.step(np.full(4, 3))


def test_the_loser_of_a_game_is_paid_through_versus_and_the_bare_game_is_refused():
    from sb3_contrib import MaskablePPO

    with pytest.raises(gymbal.UsageError, match="Versus"):
        gymbal.to_sb3(Nim())
    env = gymbal.Versus(
        Nim(4, stones=4), lambda step: np.clip(step.observation[:, 0], 1, 3) - 1, seat="first"
    )
    buffer = ppo(MaskablePPO, gymbal.to_sb3(env)).rollout_buffer
    assert (buffer.rewards == -1).all()


def test_an_agent_who_is_not_there_is_refused_or_padded():
    from stable_baselines3 import PPO

    with pytest.raises(gymbal.UsageError, match='dead="pad"'):
        ppo(PPO, gymbal.to_sb3(Relay()))
    model = ppo(PPO, gymbal.to_sb3(Relay(), dead="pad"), 5)
    assert by_row(model.rollout_buffer, "observations").tolist() == [[0, 1, 2, 0, 0], [0, 0, 2, 3, 4]]
    assert [(each["r"], each["l"]) for each in model.ep_info_buffer] == [(3, 3), (13, 3)]


def test_of_two_agents_only_the_truncated_one_is_a_time_out():
    from tests.sources.games import Script

    env = gymbal.to_sb3(gymbal.make(Script({"a": (0, 1), "b": (0, 1)}, truncates="b")))
    env.reset()
    _, _, done, infos = env.step(np.zeros(2, int))
    assert done.all()
    assert [(x["TimeLimit.truncated"], x["terminal_observation"][0]) for x in infos] == [
        (False, 1),
        (True, 1),
    ]
