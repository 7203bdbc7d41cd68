"""A user's own Env of tensors."""

import pytest
from gymnasium.spaces import Box, Discrete

import gymbal

pytestmark = pytest.mark.needs("torch")


class Reuses(gymbal.Env):
    """It counts to 2 in tensors that it changes in place. `faults` replace fields of its steps."""

    spec = gymbal.Spec(num_envs=1, observation_space=Box(0, 9, ()), action_space=Discrete(2), device="cpu")

    def __init__(self, **faults):
        import torch

        self.faults, self.count = faults, torch.zeros(1, dtype=torch.float64)
        self.done = torch.zeros(1, dtype=torch.bool)

    def reset(self, **_):
        self.count.fill_(-1)
        return self.step(None)

    def step(self, actions, **_):
        self.done.copy_(self.count.add_(1) == 2)
        flags = {"valid": self.count >= 0, "first": self.count == 0, "truncated": self.count < 0}
        flags |= {"terminated": self.done, "world_done": self.done, "acting": ~self.done}
        return gymbal.Step(**{"observation": self.count, "reward": self.count, **flags, **self.faults})


def test_its_tensors_are_copied_and_cast():
    import torch

    env = gymbal.AutoReset(gymbal.make(Reuses))
    env.reset(), env.step([0])
    now = env.step(torch.ones(1, dtype=torch.int32))
    assert (now.final_observation, now.observation, now.world_done) == (2, 0, True)
    assert now.observation.dtype == now.reward.dtype == torch.float32
    with pytest.raises(gymbal.UsageError, match="takes whole numbers"):
        env.step(torch.tensor([0.9]))


def test_a_wrong_kind_shape_or_dtype_is_named():
    import torch

    for faults, message in (
        ({"observation": torch.zeros(1).numpy()}, "observation is ndarray"),
        ({"world_done": torch.zeros(1, 1, dtype=torch.bool)}, r"world_done is Tensor of shape \(1, 1\)"),
        ({"terminated": torch.zeros(1, dtype=torch.int64)}, "terminated is torch.int64, not bool"),
    ):
        with pytest.raises(gymbal.SimulatorError, match=message):
            gymbal.make(Reuses(**faults)).reset()


def test_actions_may_be_bfloat16():
    import torch

    env = gymbal.ToTorch(gymbal.make("Pendulum-v1"))
    steps = [
        env.reset(seed=0) and env.step(torch.ones(1, 1, dtype=kind))
        for kind in (torch.bfloat16, torch.float32)
    ]
    assert torch.equal(steps[0].observation, steps[1].observation)


@pytest.mark.parametrize("check_values", [False, True])
def test_it_is_restored_in_inference_mode_and_after_a_failure(check_values):
    import torch

    env, other = (gymbal.make(lambda: gymbal.Wrapper(Reuses()), check_values=check_values) for _ in "ab")
    env.reset(), env.step([0])
    saved = env.snapshot()
    assert saved.stack == "Wrapper(Reuses)"
    env.set_attr("faults", {"terminated": None})
    with pytest.raises(gymbal.SimulatorError):
        env.step([0])
    with pytest.raises(gymbal.UsageError, match="failed part of the way"):
        env.snapshot()
    for each in (env, other):
        with torch.inference_mode():
            assert each.restore(saved).observation == 1
        if check_values:
            with pytest.raises(gymbal.UsageError, match="action"):
                each.step([2])
        assert each.step([0]).terminated
    assert other.restore(env.snapshot(episodes=False)).observation == 0


def test_its_worlds_branch():
    def walks(count):
        return gymbal.make(lambda: gymbal.ToTorch(gymbal.make("CartPole-v1", count)))

    real, plans = walks(2), walks(3)
    real.reset(seed=0)
    plans.restore(real.snapshot(), worlds=[1, 1, 0])
    assert plans.step([0, 0, 0]).observation.tolist() == real.step([0, 0]).observation[[1, 1, 0]].tolist()
