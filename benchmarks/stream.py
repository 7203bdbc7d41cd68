"""A robot's tick: one forward and one inverse of a stream without a batch axis, beside the same in torch."""

from itertools import repeat

import numpy as np
from gymnasium.spaces import Box

import gymbal
from benchmarks.contest import SECONDS, report
from gymbal import transforms as T
from gymbal.cli.timing import Runner, measure_rates

WIDTH = 14
STATE = "observation.state"


def main(rounds: int) -> None:
    import torch

    rng = np.random.default_rng(0)
    state, action, *numbers = rng.uniform(1, 2, (6, WIDTH)).astype(np.float32)
    stats = {
        STATE: {"mean": numbers[0], "std": numbers[1]},
        "action": {"mean": numbers[2], "std": numbers[3]},
    }
    spaces = dict.fromkeys(stats, Box(-np.inf, np.inf, (WIDTH,)))
    stream = gymbal.Pipeline([T.Normalize(list(stats), stats)], spaces).stream()
    state_mean, state_std, action_mean, action_std = map(torch.from_numpy, numbers)
    state_tensor, action_tensor = torch.from_numpy(state), torch.from_numpy(action)

    def ours(_: None) -> tuple:
        return stream({STATE: state})[STATE], stream.inverse({"action": action})["action"]

    def from_numpy(_: None) -> tuple:
        features = (torch.from_numpy(state) - state_mean) / state_std
        return features.numpy(), (torch.from_numpy(action) * action_std + action_mean).numpy()

    def on_tensors(_: None) -> tuple:
        return (state_tensor - state_mean) / state_std, action_tensor * action_std + action_mean

    def bare(_: None) -> tuple:
        return (state - numbers[0]) / numbers[1], action * numbers[3] + numbers[2]

    ticks = {
        "gymbal": ours,
        "torch, NumPy in and out": from_numpy,
        "torch, on tensors": on_tensors,
        "bare NumPy": bare,
    }
    for tick in ticks.values():
        np.testing.assert_allclose([np.asarray(x) for x in tick(None)], bare(None), 1e-6)
    runners = {name: Runner(tick, repeat(None), 1) for name, tick in ticks.items()}
    report(f"a stream of {WIDTH} dimensions, forward and back", measure_rates(runners, rounds, SECONDS))
