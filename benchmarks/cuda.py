"""The PPO stack over an idle batch of CUDA tensors, beside the same arithmetic in plain torch.

python -m benchmarks.cuda
"""

from itertools import cycle
from typing import Any

import torch
from gymnasium.spaces import Box
from rsl_rl.modules import EmpiricalNormalization

import gymbal
from benchmarks.contest import SECONDS, report
from gymbal import transforms as T
from gymbal.cli.timing import Runner, measure_rates

WORLDS, SIZE, ACTION_SIZE, LENGTH, CLIP, GAMMA = 4096, 48, 12, 500, 10.0, 0.99


class Idle(gymbal.Env):
    """Fixed numbers, and episodes of `LENGTH` steps. They are staggered, so some end at every step."""

    def __init__(self, device: str) -> None:
        spaces = {"observation_space": Box(-9, 9, (SIZE,)), "action_space": Box(-1, 1, (ACTION_SIZE,))}
        self.spec = gymbal.Spec(num_envs=WORLDS, device=torch.device(device), **spaces)
        self.obs, self.reward = torch.randn(WORLDS, SIZE, device=device), torch.randn(WORLDS, device=device)
        self.no_reward, self.all = torch.zeros_like(self.reward), torch.ones_like(self.reward, dtype=bool)
        self.none, phases = ~self.all, torch.arange(WORLDS, device=device) % LENGTH
        self.ends = cycle([(phases == time, phases != time) for time in range(LENGTH)])

    def reset(self, *, seed: Any = None, where: Any = None, options: Any = None) -> gymbal.Step:
        first = self.all if where is None else torch.as_tensor(where, device=self.spec.device)
        return self._report(self.no_reward, first, first, self.none, self.all)

    def step(self, actions: Any, *, where: Any = None) -> gymbal.Step:
        return self._report(self.reward, self.all, self.none, *next(self.ends))

    def _report(self, reward: Any, valid: Any, first: Any, ends: Any, acting: Any) -> gymbal.Step:
        flags = {"valid": valid, "first": first, "acting": acting, "terminated": self.none, "truncated": ends}
        return gymbal.Step(observation=self.obs.clone(), reward=reward, world_done=ends, **flags)


class Plain:
    """What a hand-written loop does with rsl-rl's normaliser: float32, and no last observation."""

    def __init__(self, device: str) -> None:
        self.idle = Idle(device)
        self.obs_moments, self.return_moments = (EmpiricalNormalization(n).to(device) for n in (SIZE, 1))
        self.discounted, self.returns, self.lengths = torch.zeros(3, WORLDS, device=device)
        self.totals = torch.zeros(3, device=device)

    def step(self, actions: torch.Tensor) -> Any:
        step = self.idle.step(actions.clamp(-1, 1))
        ends, goes_on = step.terminated | step.truncated, step.acting
        self.obs_moments.update(step.observation)
        discounted = self.discounted * GAMMA + step.reward
        self.return_moments.update(discounted[:, None])
        returns, lengths = self.returns + step.reward, self.lengths + 1
        self.totals += torch.stack([returns * ends, lengths * ends, ends]).sum(1)
        self.discounted, self.returns, self.lengths = (x * goes_on for x in (discounted, returns, lengths))
        reward = step.reward / self.return_moments.std
        return self.obs_moments(step.observation).clamp(-CLIP, CLIP), reward.clamp(-CLIP, CLIP), ends


def runners(device: str) -> dict[str, Runner]:
    """Launching the kernels takes far longer than running them, so no queue is left when a round ends."""
    stack = [T.Clip("action"), T.RunningNormalize("observation", CLIP), T.NormalizeReward(GAMMA, CLIP)]
    ours = gymbal.AutoReset(gymbal.Monitor(gymbal.Transformed(Idle(device), stack, learn=True)))
    ours.reset(seed=0)
    actions = list(torch.randn(8, WORLDS, ACTION_SIZE, device=device))
    steps = {"gymbal": ours.step, "plain torch with rsl-rl's normaliser": Plain(device).step}
    return {name: Runner(step, cycle(actions), WORLDS) for name, step in steps.items()}


def main(rounds: int = 15) -> None:
    if not torch.cuda.is_available():
        print("\nthe PPO stack on CUDA tensors: not timed, since torch finds no GPU")
        return
    title = f"the PPO stack, {WORLDS:,} x {SIZE}, on {torch.cuda.get_device_name()}"
    report(title, measure_rates(runners("cuda"), rounds, SECONDS))


if __name__ == "__main__":
    main()
