"""Small simulators and helpers that several test files share."""

import os
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

import gymbal
from gymbal.testing import Counter

ROOT = Path(__file__).parent.parent
TAXI = next(name for name in ("Taxi-v4", "Taxi-v3") if name in gymnasium.registry)

NESTED = spaces.Dict(
    {
        "arm": spaces.Tuple([spaces.Box(-1, 1, (2, 3)), spaces.Discrete(3, start=-1)]),
        "keys": spaces.MultiBinary(4),
        "more": spaces.Dict({"dials": spaces.MultiDiscrete([3, 5], start=[1, -2])}),
        "pixels": spaces.Box(0, 255, (2, 2), np.uint8),
    }
)


class Echo(gymnasium.Env):
    """It shows the action that it was given, and ends at random."""

    def __init__(self, space=NESTED):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action) if np.isscalar(action) else action), action
        return action, self.np_random.normal(), self.np_random.random() < 0.2, False, {}


class Says(Counter):
    """A Counter whose steps have these entries in place of their own."""

    def __init__(self, space=None, length=100, **entries):
        super().__init__(length)
        self.entries = entries
        if space is not None:
            self.observation_space = space

    def _observe(self):
        self.observation_space.seed(0)
        return self.observation_space.sample()

    def step(self, action):
        names = ("observation", "reward", "terminated", "truncated", "info")
        return tuple((dict(zip(names, super().step(action), strict=True)) | self.entries).values())


class ReportsSteps(Counter):
    def step(self, action):
        return *super().step(action)[:4], {"at": self.steps}


class Scripted(Counter):
    """A Counter that calls `fault` at step `at`."""

    def __init__(self, fault=None, at=1, length=100):
        super().__init__(length)
        self.fault, self.at = fault, at

    def step(self, action):
        if self.fault and self.steps + 1 == self.at:
            self.fault()
        return super().step(action)

    def do(self, function):
        return function()


class Relay(gymbal.Env):
    """Two agents who act at once. The second joins at step 2, and the first leaves at step 3.

    The world ends at step 5. A step pays 1 to each agent who acted, and joining pays 10.
    """

    def __init__(self, num_envs=1):
        space = spaces.Box(0, 9, (1,))
        self.spec = gymbal.Spec(
            num_envs=num_envs, observation_space=space, action_space=spaces.Discrete(2), agents=("a", "b")
        )
        self.time = np.full((num_envs, 1), 9)
        self.seen = np.zeros((num_envs, 2), np.float32)

    def reset(self, *, seed=None, where=None, options=None):
        moved = np.ones_like(self.time, bool) if where is None else np.array(where)[:, None]
        self.time[moved] = 0
        return self._report(moved)

    def step(self, actions, *, where=None):
        moved = (self.time < 5) & (True if where is None else np.array(where)[:, None])
        self.time += moved
        return self._report(moved)

    def _report(self, moved):
        begins, ends = np.array([0, 2]), np.array([3, 5])
        valid = moved & (begins <= self.time) & (self.time <= ends)
        first = valid & (self.time == begins)
        np.copyto(self.seen, self.time, where=valid)
        return gymbal.Step(
            observation=self.seen.reshape(-1, 1).copy(),
            reward=(valid * np.where(first, [0, 10], 1)).astype(np.float32).ravel(),
            valid=valid.ravel(),
            first=first.ravel(),
            terminated=(valid & (self.time == ends)).ravel(),
            truncated=np.zeros(valid.size, bool),
            acting=((begins <= self.time) & (self.time < ends)).ravel(),
            world_done=self.time.ravel() >= 5,
        )


class Fused(Relay):
    """A user's Env with a `step_and_reset` of its own, which counts its calls."""

    fused = 0

    def step_and_reset(self, actions, **arguments):
        self.fused += 1
        return super().step_and_reset(actions, **arguments)


class TwoCalls(gymbal.Wrapper):
    """It overrides `step`, so the env inside gets a step and a reset in place of `step_and_reset`."""

    def step(self, actions, *, where=None):
        return self.env.step(actions, where=where)


def limited(env, **facts):
    """`env`, with these facts in its spec."""
    wrapper = gymbal.Wrapper(env)
    wrapper.spec = replace(env.spec, **facts)
    return wrapper


def counters(*lengths, **options):
    return gymbal.make(Counter, env_kwargs=[{"length": length} for length in lengths], **options)


def zeros(step):
    """The policy that always takes action 0."""
    return np.zeros(len(step.acting), int)


def frames(path):
    import av  # every worker that runs a toy imports this file

    with av.open(str(path)) as film:
        return [frame.to_ndarray(format="rgb24") for frame in film.decode(video=0)]


BRIEF_COMMAND = [
    sys.executable,
    "-c",
    "import sys, gymbal.cli; sys.modules['gymbal.cli.bench']._SECONDS = 0.005; gymbal.cli.main()",
]
"""The `gymbal` command with short rounds in `bench`, for a test that has many contenders."""


def python(code, **environment):
    """What `code` prints in a new interpreter."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        capture_output=True,
        text=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT)]), **environment},
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
