"""A conversion gives the values that its source had at the call, though a GPU runs far behind the host."""

import numpy as np
import pytest

from gymbal.arrays.convert import to_device
from tests.transforms.test_libraries import devices

pytestmark = [pytest.mark.needs("torch", "jax"), pytest.mark.slow]
SIZE, COUNT = 2**18, 8


def keep_torch_busy():
    import torch

    if torch.cuda.is_available():
        torch.cuda._sleep(500_000_000)


def slow_one():
    """The number 1 as a JAX array, which a GPU takes a while to compute."""
    import jax

    side = 2 if jax.default_backend() == "cpu" else 8192
    matrix = jax.numpy.ones((side, side))
    for _ in range(100):
        matrix = matrix @ matrix / side
    return matrix[0, 0]


def test_a_buffer_on_the_host_may_be_reused_once_it_is_sent_to_a_gpu():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    for buffer in torch.ones(SIZE), torch.ones(SIZE, pin_memory=True):
        to_device(buffer, "cuda")  # a first allocation would wait for the device
        keep_torch_busy()
        sent = to_device(buffer, "cuda")
        buffer.zero_()
        assert sent.min() == 1


def test_a_jax_array_may_be_dropped_once_it_is_a_tensor():
    import jax

    for _ in range(2):  # the first round allocates and compiles, which waits for the device
        keep_torch_busy()
        tensors = [to_device(jax.numpy.full(SIZE, float(n)), devices()[-1]) for n in range(COUNT)]
        assert [x.mean().item() for x in tensors] == list(range(COUNT))


def test_a_tensor_may_be_dropped_once_it_is_a_jax_array():
    import jax
    import torch

    for _ in range(2):
        one, tensors = slow_one(), (torch.full((SIZE,), float(n), device=devices()[-1]) for n in range(COUNT))
        products = [to_device(x, jax.devices()[0]) * one for x in tensors]
        assert [np.asarray(x).mean() for x in products] == list(range(COUNT))
