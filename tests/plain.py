"""Wrappers and transforms as the manual describes them, for one world of one agent, in plain Python.

A plain env has `reset(seed, options)`, which gives the observation by key, and `step(action)`, which gives a
`Result`. Nothing here runs gymbal's code.
"""

from typing import NamedTuple

import numpy as np

import gymbal
from gymbal import transforms as T
from tests.stacks import Arm, Smooth, Toll


class Result(NamedTuple):
    observation: dict
    reward: float
    terminated: bool
    truncated: bool


class Simulator:
    def __init__(self):
        self.arm = Arm()

    def reset(self, seed, options):
        return _by_key(self.arm.reset(seed=seed, options=options)[0])

    def step(self, action):
        observation, *rest, _ = self.arm.step(np.float32(action))
        return Result(_by_key(observation), *rest)


class Layer:
    """A plain wrapper that changes nothing, and counts the steps of the episode."""

    def __init__(self, env, *settings):
        self.env, self.settings = env, settings

    def reset(self, seed, options):
        self.time = 0
        return self.env.reset(seed, options)

    def step(self, action):
        self.time += 1
        return self.env.step(action)


class Tolled(Layer):
    def step(self, action):
        result = super().step(action)
        return result._replace(reward=result.reward - self.time)


class Limited(Layer):
    def step(self, action):
        result = super().step(action)
        return result._replace(truncated=result.truncated or self.time == self.settings[0])


class Bootstrapped(Layer):
    def step(self, action):
        result, truncates = super().step(action), self.settings == ("always",)
        ends = result.terminated or result.truncated
        return result._replace(terminated=ends and not truncates, truncated=ends and truncates)


class Repeated(Layer):
    def step(self, action):
        return _play(self.env, [action] * self.settings[0])


class LateActions(Layer):
    def step(self, action):
        self.actions = [*(self.actions if self.time else [action] * self.settings[0]), action]
        return super().step(self.actions.pop(0))


class Transformed(Layer):
    """The stages but for a delay of actions, which is the simulator's: it counts the steps that are taken."""

    def __init__(self, env, stages, learn=False):
        self.stages = []
        for stage in stages:
            if stage.func is T.Delay and stage.args[0] == "action":
                env = LateActions(env, stage.args[1])
            else:
                self.stages.append(stage)
        super().__init__(env)

    def reset(self, seed, options):
        self.inputs = [[] for _ in self.stages]
        return self.forward(super().reset(seed, options))

    def step(self, action):
        return self.step_raw(self.inverse(action))

    def step_raw(self, action):
        result = super().step(action)
        return result._replace(observation=self.forward(result.observation))

    def forward(self, sample):
        for stage, inputs in zip(self.stages, self.inputs, strict=True):
            inputs.append(sample)
            key, *settings = stage.args
            if key != "action":
                sample = sample | {key: FORWARD[stage.func]([each[key] for each in inputs], *settings)}
        return sample

    def inverse(self, action):
        for stage, inputs in zip(self.stages[::-1], self.inputs[::-1], strict=True):
            key, *settings = stage.args
            if stage.func is T.Relative:
                action = action + np.eye(action.shape[-1])[0] * inputs[-1][stage.keywords["to"]][0]
            elif key == "action":
                action = INVERSE[stage.func](action, *settings)
        return action


class Chunked(Transformed):
    """It keeps every chunk of the episode, with the time of its observation and that of its arrival."""

    def __init__(self, env, n, stages, execute, ensemble, delay):
        super().__init__(env, stages)
        self.execute = execute or (1 if ensemble is not None or delay else n)
        self.ensemble, self.delay = ensemble, delay

    def step(self, chunk):
        now, delay = self.time, self.delay if self.time else 0
        self.chunks = [*(self.chunks if now else []), (now, now + delay, self.inverse(chunk))]
        return _play(self, map(self.command, range(now, now + max(self.execute, delay))), self.step_raw)

    def command(self, time):
        chunks = self.chunks
        votes = [x[time - start] for start, arrival, x in chunks if arrival <= time < start + len(x)]
        if self.ensemble is None:
            return votes[-1]
        return np.average(votes, axis=0, weights=np.exp(-self.ensemble * np.arange(len(votes))))


def _play(env, actions, step=None):
    total = 0
    for action in actions:
        result = (step or env.step)(action)
        total += result.reward
        if result.terminated or result.truncated:
            break
    return result._replace(reward=total)


def _by_key(observation):
    return {f"observation.{name}": x for name, x in observation.items()}


def _ago(frames, steps):
    return frames[max(len(frames) - 1 - steps, 0)]


def _tokens(frames, words, length):
    return np.array([*(words.index(word) + 1 for word in frames[-1].split()), *[0] * length][:length])


FORWARD = {
    T.Stack: lambda frames, n: np.stack([_ago(frames, steps) for steps in reversed(range(n))]),
    T.Delay: _ago,
    T.Tokenize: _tokens,
    T.Pad: lambda frames, size: np.insert(frames[-1], size - 1, 0, axis=-1),
    T.Slice: lambda frames, indices: frames[-1][..., indices],
    Smooth: lambda frames: (frames[-1] + _ago(frames, 1)) / 2,
}
INVERSE = {
    T.Pad: lambda action, size: action[..., :-1],
    T.Slice: lambda action, indices: action[..., np.argsort(indices)],
    T.Discretize: lambda action, bins: (action + 0.5) * 2 / bins - 1,
}
WRAPPERS = {
    Toll: Tolled,
    gymbal.TimeLimit: Limited,
    gymbal.ActionRepeat: Repeated,
    gymbal.Bootstrap: Bootstrapped,
    gymbal.Transformed: Transformed,
    gymbal.Chunked: Chunked,
    **dict.fromkeys([gymbal.Monitor, gymbal.Record, gymbal.ToTorch, gymbal.ToNumpy], Layer),
}


def covers(wrappers, stages):
    """Whether all of these Parts have a plain form. One that draws or learns has none."""
    known = {*WRAPPERS, *FORWARD, *INVERSE, T.Relative}
    return all(part.func in known and (0, 2) not in part.args for part in (*wrappers, *stages))


def build(wrappers):
    env = Simulator()
    for part in wrappers:
        env = WRAPPERS[part.func](env, *part.args, **part.keywords)
    return env
