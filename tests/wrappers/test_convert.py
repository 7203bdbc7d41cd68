import numpy as np
import pytest

import gymbal
from gymbal.arrays.convert import to_numpy
from gymbal.arrays.tree import map_tree
from gymbal.core.step import map_result
from gymbal.testing import Nim, conformance
from gymbal.testing.compare import require_equal
from tests.toys import Echo, Relay, Says, counters, zeros
from tests.transforms.test_libraries import devices

pytestmark = pytest.mark.needs("torch")


@pytest.mark.parametrize("source", [Echo, Nim, Relay])
def test_it_conforms(source):
    for device in devices():
        conformance(lambda device=device: gymbal.ToTorch(gymbal.make(source, 3), device), steps=30)


@pytest.mark.parametrize(
    "source", [Echo, Nim, Relay, lambda: Says(length=2, info={"success": True, "note": "text"})]
)
def test_autoreset_and_monitor_give_on_a_device_what_they_give_in_numpy(source):
    for device in devices():
        host, there = (
            gymbal.Monitor(gymbal.make(source, 3)),
            gymbal.Monitor(gymbal.ToTorch(gymbal.make(source, 3), device)),
        )
        ours, theirs, policy = (
            gymbal.AutoReset(there),
            gymbal.AutoReset(host),
            gymbal.random_policy(there.spec, 0),
        )
        now, expected = ours.reset(seed=0), theirs.reset(seed=0)
        for _ in range(20):
            require_equal(map_result(to_numpy, now), expected, "the transitions are equal")
            actions = policy(now)
            now, expected = ours.step(actions), theirs.step(map_tree(to_numpy, actions))
        np.testing.assert_equal({name: to_numpy(x) for name, x in there.last.items()}, host.last)
        assert there.summary() == pytest.approx(host.summary(), nan_ok=True)


def test_on_the_cpu_nothing_is_copied():
    class Keeps(gymbal.Wrapper):
        def reset(self, **arguments):
            self.kept = super().reset(**arguments)
            return self.kept

    inner = Keeps(counters(3))
    assert np.shares_memory(gymbal.ToNumpy(gymbal.ToTorch(inner)).reset().observation, inner.kept.observation)


def test_conversions_can_be_stacked_and_an_unknown_device_is_named():
    env = gymbal.ToTorch(counters(9))
    assert gymbal.evaluate(gymbal.ToTorch(gymbal.TimeLimit(gymbal.ToNumpy(env), 2)), zeros, 1).lengths == 2
    with pytest.raises(gymbal.UsageError, match="no device 'abacus'"):
        gymbal.ToTorch(env, "abacus")


@pytest.mark.needs("torch")
def test_a_device_without_float64_gets_float32_and_can_be_monitored():
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class NoFloat64(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result) and result.is_meta and result.dtype is torch.float64:
                raise TypeError("this device has no float64")
            assert not (kwargs or {}).get("non_blocking")
            return result

    with NoFloat64(), gymbal.Monitor(gymbal.ToTorch(gymbal.make("Hopper-v5"), "meta")) as env:
        step = env.reset() and env.step(np.zeros((1, 3)))
        assert step.observation.dtype is env.last["return"].dtype is torch.float32
        assert env.spec.observation_space.dtype == np.float32
