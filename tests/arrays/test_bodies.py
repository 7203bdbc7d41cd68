"""The two bodies of each primitive agree."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gymbal.arrays.coefficients import FLOAT32, FLOAT64, Affine, Running
from gymbal.arrays.compiled import Compiled
from gymbal.arrays.portable import PORTABLE
from gymbal.transforms.builtin.resize_weights import METHODS, resizing

pytestmark = [pytest.mark.both, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

BODIES = PORTABLE, Compiled(np.empty)
seeds = st.integers(0, 2**32).map(np.random.default_rng)
shapes = st.lists(st.integers(1, 9), min_size=2, max_size=4).map(tuple)
dtypes = st.sampled_from([np.float32, np.float64, np.uint8])


def numbers(rng, shape, dtype):
    """Some are not finite, and the array is not always contiguous."""
    x = rng.normal(50, 30, shape)
    if dtype == np.uint8:
        return x.clip(0, 255).astype(dtype)
    x = np.where(
        rng.random(shape) < rng.choice([0, 0.03]), rng.choice([np.nan, np.inf, -np.inf], shape), x
    ).astype(dtype)
    return np.asfortranarray(x) if rng.random() < 0.3 else x


def assert_agree(do):
    np.testing.assert_array_equal(*(do(body) for body in BODIES), strict=True)


@given(seeds, shapes, dtypes, st.sampled_from([FLOAT32, FLOAT64]))
def test_affine(rng, shape, dtype, wanted):
    sides = [side if rng.random() < 0.6 else 1 for side in shape[rng.integers(len(shape) + 1) :]]
    terms = {
        name: rng.normal(size=sides) for name in ("centre", "gain", "divisor", "offset") if rng.random() < 0.7
    }
    x, affine = numbers(rng, shape, dtype), Affine.of(**terms, low=-20, high=rng.uniform(0, 90, sides))
    assert_agree(lambda body: body.affine(x, affine, wanted))


@given(seeds, shapes, dtypes, st.booleans())
def test_standardize(rng, shape, dtype, is_centred):
    feature, rows = shape[1:2] if is_centred else (), int(rng.choice([shape[0], 300]))
    runnings = [Running(feature, 2.0, is_centred) for _ in BODIES]
    for _ in range(3):
        x = numbers(rng, (rows, *feature), dtype)
        outputs = [body.standardize(x, each, True, None) for body, each in zip(BODIES, runnings, strict=True)]
        np.testing.assert_allclose(runnings[0].table, runnings[1].table, rtol=1e-11, atol=1e-11)
        np.testing.assert_allclose(*outputs, atol=1e-6)
        assert_agree(lambda body, x=x: body.standardize(x, runnings[1], False, None))


@given(seeds, st.integers(1, 9))
def test_standardize_rewards(rng, rows):
    runnings, returns = [Running((), 2.0, False) for _ in BODIES], [None, None]
    for _ in range(4):
        reward = np.where(rng.random(rows) < 0.3, 0, numbers(rng, (rows,), np.float32)).astype(np.float32)
        first, learns = rng.random(rows) < 0.3 if rng.random() < 0.7 else None, bool(rng.random() < 0.8)
        outputs, returns = zip(
            *(
                body.standardize_rewards(reward, running, learns, None, old, first, 0.9)
                for body, running, old in zip(BODIES, runnings, returns, strict=True)
            ),
            strict=True,
        )
        np.testing.assert_array_equal(*returns, strict=True)
        np.testing.assert_allclose(runnings[0].table, runnings[1].table, rtol=1e-11, atol=1e-11)
        np.testing.assert_allclose(*outputs, atol=1e-6)


@pytest.mark.parametrize("body", BODIES)
def test_equal_returns_never_count_as_varying(body):
    running, reward = Running((), 10.0, False), np.full(333, 0.1, np.float32)
    for _ in range(3):
        assert (body.standardize_rewards(reward, running, True, None, None, None, 0.9)[0] == reward).all()
    assert running.table.ravel().tolist() == [999, float(reward[0]), 0]


@given(seeds, shapes, dtypes)
def test_range_clip(rng, shape, dtype):
    x = numbers(rng, shape, dtype)
    assert_agree(lambda body: body.range_clip(x, -0.5, 0.9, 80, 1))


@given(seeds, shapes, dtypes, st.sampled_from(METHODS), st.integers(1, 12))
def test_resample(rng, shape, dtype, method, length):
    x, axis = numbers(rng, shape, dtype), -1 - int(rng.integers(len(shape)))
    assert_agree(lambda body: body.resample(x, axis, resizing(shape[axis], length, method)))
