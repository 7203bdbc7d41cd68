"""rsl-rl steps under `torch.inference_mode()`. A simulator that keeps a tensor must outlive that."""

import pytest
from gymnasium.vector import SyncVectorEnv, VectorWrapper

import gymbal
from gymbal.testing import Counter, Nim

pytestmark = pytest.mark.needs("torch")


class Keeps:
    """Changes its tensor in place in every call, and then makes a new one."""

    def __init__(self):
        super().__init__()
        self.touch()

    def touch(self):
        import torch

        self.kept = vars(self).get("kept", torch.zeros(1)).add_(1) + 0
        assert not self.kept.is_inference()

    def reset(self, **given):
        self.touch()
        return super().reset(**given)

    def step(self, *actions, **given):
        self.touch()
        return super().step(*actions, **given)


class Single(Keeps, Counter):
    pass


class Batch(Keeps, Nim):
    pass


class OnDevice(Keeps, gymbal.ToTorch):
    def __init__(self):
        gymbal.ToTorch.__init__(self, Nim())
        self.touch()


@pytest.mark.parametrize("source", [Single, Batch, OnDevice, lambda: VectorWrapper(SyncVectorEnv([Single]))])
def test_a_simulator_runs_outside_inference_mode_and_the_caller_stays_in_it(source):
    import torch

    with torch.inference_mode():
        env = gymbal.make(source)
        env.step(gymbal.random_policy(env.spec)(env.reset()))
        assert torch.is_inference_mode_enabled()
        assert not torch.is_grad_enabled()
    with env:
        env.step(gymbal.random_policy(env.spec)(env.reset()))
