"""Simulators that every adapter is tried on."""

import numpy as np
from gymnasium import spaces

import gymbal
from gymbal.testing import Counter

RESERVED = [
    *("episode", "terminal_observation", "TimeLimit.truncated", "is_success", "success", "env_id"),
    *("final_obs", "final_info", "raw_episode", "time_outs", "log", "action_mask", "waiting"),
    *("eval_episode_return", "abnormal", "episode_info", "keys", "items", "shape"),
]


class Thing:
    def __eq__(self, other):
        return isinstance(other, Thing)


def awkward_info(tick):
    """It has every name that a learner reads, and values whose kind and shape change with `tick`."""
    return {
        "tick": tick,
        **{name: f"own {name}" for name in RESERVED},
        "cost": [0, 0.5, 2][tick % 3],
        "gap": [1.0, np.nan, None][tick % 3],
        "contacts": np.ones(tick % 3 + 1),
        "ragged": [[1], [2, 3]],
        "thing": Thing(),
        "either": {"deep": 1} if tick % 2 else 5,
        "nested": {7: "seven", **({"word": "even"} if tick % 2 == 0 else {})},
        "_private": 3,
        4: "four",
        **({"late": "word", "late_number": 6} if tick % 4 == 3 else {}),
    }


def assert_nothing_is_lost(info):
    """One env's info has each entry of `awkward_info`, under its own name or set aside."""

    def compare(expected, given):
        for name, value in expected.items():
            found = given[next(x for x in (f"simulator_{name}", name, str(name)) if x in given)]
            if isinstance(value, dict):
                compare(value, found)
            else:
                np.testing.assert_equal(found, value)

    compare(awkward_info(int(info["tick"])), info)


class Awkward(Counter):
    """Episodes of three steps that pay 1, with `awkward_info` from the tick `phase` on."""

    def __init__(self, phase=0, action_space=None):
        super().__init__(3)
        self.tick, self.action_space = phase, action_space or self.action_space

    def reset(self, **arguments):
        return super().reset(**arguments)[0], awkward_info(self.tick + 1)

    def step(self, action):
        self.tick += 1
        return *super().step(action)[:4], awkward_info(self.tick)


class MaskedMultiDiscrete(gymbal.Env):
    """Episodes of three steps. At step t, only [t % 3, t % 2] is legal, which it does not check."""

    def __init__(self, num_envs=1, start=(0, 0)):
        actions = spaces.MultiDiscrete([3, 2], start=start)
        self.spec = gymbal.Spec(
            num_envs=num_envs, observation_space=spaces.Box(0, 3, (1,)), action_space=actions, masked=True
        )
        self.time = np.full(num_envs, 3)

    def reset(self, *, seed=None, where=None, options=None):
        moved = np.ones(len(self.time), bool) if where is None else np.array(where)
        self.time[moved] = 0
        return self._report(moved)

    def step(self, actions, *, where=None):
        moved = (self.time < 3) & (True if where is None else np.array(where))
        self.time += moved
        return self._report(moved)

    def _report(self, moved):
        time, is_over = self.time[:, None], self.time == 3
        return gymbal.Step(
            observation=time.astype(np.float32),
            reward=(moved & (self.time > 0)).astype(np.float32),
            valid=moved,
            first=moved & (self.time == 0),
            terminated=moved & is_over,
            truncated=np.zeros_like(moved),
            acting=~is_over,
            world_done=is_over.copy(),
            legal=np.hstack([np.arange(3) == time % 3, np.arange(2) == time % 2]) | is_over[:, None],
        )
