"""Random stacks of a source, wrappers and transforms, and the parts that a user would write for them."""

from functools import partial

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Text

import gymbal
from gymbal import transforms as T
from gymbal.arrays.convert import to_device
from gymbal.testing import Nim, Respawn

WORDS = ["push", "pull", "the", "cube"]
SEEN = Dict(state=Box(-50, 50, (3,)), camera=Box(0, 255, (6, 6, 3), np.uint8), task=Text(20))


class Arm(gymnasium.Env):
    """A simulator with a state, a camera, a text and the parameter `g`. It ends by chance."""

    observation_space, action_space = SEEN, Box(-1, 1, (2,))

    def __init__(self):
        self.g = 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 3) + (options or {}).get("x_init", 0)
        return self.observe(), {}

    def step(self, action):
        self.state = self.state / 2 + self.g * np.append(action, self.np_random.random())
        terminated, truncated, success = self.np_random.random(3) < (0.08, 0.04, 0.3)
        return self.observe(), self.state.sum(), terminated, truncated, {"success": success}

    def observe(self):
        camera = self.np_random.integers(0, 256, (6, 6, 3), np.uint8)
        task = " ".join(WORDS[self.np_random.integers(4) :])
        return {"state": self.state.astype(np.float32), "camera": camera, "task": task}


def team():
    """Three arms that act at once. One that has ended may come back, and the last joins late."""
    from pettingzoo import ParallelEnv

    class Team(ParallelEnv):
        possible_agents, metadata, render_mode = ("left", "right", "late"), {}, None

        def __init__(self):
            self.g, self.arms = 1.0, {name: Arm() for name in self.possible_agents}

        def observation_space(self, agent):
            return Arm.observation_space

        def action_space(self, agent):
            return Arm.action_space

        def reset(self, seed=None, options=None):
            self.agents = ["left", "right"]
            seeds = [None] * 3 if seed is None else range(seed, seed + 3)
            seen = {name: self.arms[name].reset(seed=s)[0] for name, s in zip(self.arms, seeds, strict=True)}
            return {name: seen[name] for name in self.agents}, {name: {} for name in self.agents}

        def step(self, actions):
            results = {name: self.arms[name].step(self.g * actions[name]) for name in self.agents}
            self.agents = [name for name, result in results.items() if not any(result[2:4])]
            for name, arm in self.arms.items():
                if self.agents and name not in results and arm.np_random.random() < 0.15:
                    results[name] = arm.reset()[0], 0.5, False, False, {}
                    self.agents.append(name)
            return tuple({name: result[part] for name, result in results.items()} for part in range(5))

    return Team()


class Toll(gymbal.Wrapper):
    """A user's wrapper with state: the `n`-th step of an episode costs `n`."""

    def __init__(self, env):
        super().__init__(env)
        self.row_state["steps"] = on(env.spec.device, np.zeros(env.spec.rows, np.float32))

    def on_step(self, step):
        self.row_state["steps"] = (self.row_state["steps"] + step.valid) * ~step.first
        step.reward = step.reward - self.row_state["steps"] * step.valid
        return step


class Smooth(T.Transform):
    """A user's transform with state: the mean of this frame and the one before."""

    history = 1

    def space(self, space, key):
        return space

    def apply(self, sample, context):
        for key in self.keys_in(sample):
            now = sample[key]
            sample[key] = (now + context.recall(key, now)) / 2
            context.remember(key, now)


def on(device, array):
    return array if device is None else to_device(array, device)


def gravity(rng):
    return rng.uniform(0.5, 1.5)


def opponent(spec):
    """A policy that depends on nothing but its own row."""
    shape, value = spec.action_space.shape, 0.25 if isinstance(spec.action_space, Box) else 1
    return lambda step: (
        np.full((len(step.valid), *shape), value) if step.legal is None else (step.legal * 1).argmax(1)
    )


def versus(env, seat):
    return gymbal.Versus(env, opponent(env.spec), seat=seat)


class Part(partial):
    """A wrapper or a transform with its arguments. Each call builds a new one, and it prints as code."""

    def __call__(self, *env):
        args = [[stage() for stage in x] if isinstance(x, Stages) else x for x in self.args]
        return self.func(*env, *args, **self.keywords)

    def __repr__(self):
        arguments = [*map(repr, self.args), *(f"{name}={x!r}" for name, x in self.keywords.items())]
        return f"{self.func.__name__}({', '.join(arguments)})"


class Stages(list):
    """The Parts of a pipeline."""


SOURCES = {
    "arm": Arm,
    "team": team,
    "turns": Nim,
    "respawn": Respawn,
    "compiled": "compiled:Pendulum-v1",
}


def draw_wrapper(rng, spec, has_parameter):
    """A wrapper that may suit an env with this spec."""
    n = rng.randint(1, 5)
    schedule = {
        "execute": rng.choice([None, 1, rng.randint(1, n)]),
        "ensemble": rng.choice([None, None, 0.3]),
        "delay": rng.choice([0, rng.randint(0, n // 2)]),
    }
    can_cut = len(spec.agents) > 1 and (spec.turn_based or not spec.counts_episodes)
    choices = [
        lambda: Part(Toll),
        lambda: Part(gymbal.TimeLimit, rng.randint(1, 9)),
        lambda: Part(gymbal.ActionRepeat, rng.randint(1, 3)),
        lambda: Part(gymbal.Monitor),
        lambda: Part(gymbal.Bootstrap, rng.choice(["always", "never"])),
        lambda: Part(gymbal.ToTorch if spec.device is None else gymbal.ToNumpy),
        *[lambda: Part(gymbal.Chunked, n, draw_stages(rng, spec, rng.randint(0, 3)), **schedule)] * 2,
        *[lambda: Part(gymbal.Transformed, draw_stages(rng, spec, rng.randint(1, 4)), learn=n > 2)] * 3,
        *[lambda: Part(gymbal.Randomize, {"g": gravity})] * has_parameter,
        *[lambda: Part(versus, rng.choice(["random", 0, 1]))] * 2 * can_cut,
        *[lambda: Part(gymbal.Record)] * (n > 3),
    ]
    return rng.choice(choices)()


def draw_stages(rng, spec, count):
    """Up to `count` transforms, each of which suits the spaces that the earlier ones leave."""
    seen = spec.observation_space
    spaces = {f"observation.{x}": seen[x] for x in seen} if isinstance(seen, Dict) else {"observation": seen}
    state = "observation.state" if isinstance(seen, Dict) else "observation"
    stages, now = Stages(), (spaces := spaces | {"action": spec.action_space})
    for _ in range(count):
        key, camera = rng.choice([state, "action"]), "observation.camera"
        width = (now[key].shape or (1,))[-1]
        choices = [
            Part(T.Stack, rng.choice([state, camera]), rng.randint(1, 3)),
            Part(T.Relative, "action", to=state, indices=[0] + [None] * (sum(now["action"].shape[-1:]) - 1)),
            Part(T.RunningNormalize, state),
            Part(T.Tokenize, "observation.task", WORDS, 5),
            Part(T.Pad, key, width + 1),
            Part(T.Slice, key, rng.sample(range(width), width)),
            Part(T.Discretize, "action", 8, low=-1, high=1),
            Part(T.RandomCrop, camera, rng.randint(4, 5)),
            Part(Smooth, state),
        ]
        if all(stage.func in (T.Noise, T.Delay) for stage in stages):  # they go first
            choices += [Part(T.Noise, key, 0.1), Part(T.Delay, key, rng.choice([1, 2, (0, 2)]))] * 2
        stage = rng.choice(choices)
        if stage.func in (Smooth, T.Discretize) and now[stage.args[0]].dtype.kind != "f":
            continue
        try:
            now = gymbal.Pipeline([each() for each in (*stages, stage)], spaces).output_spaces
        except gymbal.UsageError:
            continue
        stages.append(stage)
    return stages
