"""What holds for every transform."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gymbal
from gymbal.transforms.registry import KINDS
from gymbal.transforms.spaces import bounds
from tests.transforms.catalog import CASES, assert_same, build, draw, every_case

seeds = st.integers(0, 2**32)
some = settings(max_examples=5)


def test_the_catalog_has_every_transform_of_arrays():
    listed = {type(stage).__name__ for stages, _ in CASES.values() for stage in stages()}
    others = {"NormalizeReward", "AgentId", "Tokenize", "Noise", "Delay"}
    assert listed | others == set(gymbal.transforms.__all__) & set(KINDS)


@every_case
@some
@given(seeds, st.sampled_from([(1,), (7,), (2, 3)]))
def test_every_output_lies_in_its_declared_space(name, seed, leading):
    pipeline = build(name)
    sample = draw(pipeline.spaces, leading[:1] if name == "stack" else leading, seed)
    before = copy.deepcopy(sample)
    out = pipeline.replay(sample)
    assert_same(sample, before)
    assert out.keys() == pipeline.output_spaces.keys()
    for key, space in pipeline.output_spaces.items():
        low, high = bounds(space)
        assert out[key].dtype == space.dtype
        assert out[key].shape[out[key].ndim - len(space.shape) :] == space.shape
        assert ((low <= out[key]) & (out[key] <= high)).all()


@every_case
@some
@given(seeds)
def test_an_inverse_is_what_it_declares(name, seed):
    pipeline = build(name)
    sample = draw(pipeline.spaces, (6,), seed)
    out = pipeline.replay(sample)
    if pipeline.inverse_kind == "absent":
        with pytest.raises(
            gymbal.UsageError, match=f"x cannot be inverted: {type(pipeline.transforms[0]).__name__}"
        ):
            pipeline.inverse(out)
        return
    back = pipeline.inverse(out)
    for key, x in back.items():
        assert (x.dtype, x.shape) == (sample[key].dtype, sample[key].shape)
    if pipeline.inverse_kind == "exact":
        assert back.keys() == sample.keys()
        for key, space in pipeline.spaces.items():
            size = np.abs(bounds(space), dtype=float).max(axis=0)
            rounding = 4 * np.finfo(np.float32).eps * size if space.dtype.kind == "f" else 0
            assert (np.abs(back[key].astype(float) - sample[key]) <= rounding).all()


@every_case
@some
@given(seeds)
def test_a_robots_stream_gives_the_very_numbers_of_a_batch(name, seed):
    """The first uses the array API, and the second Numba."""
    pipeline = build(name)
    episodes = draw(pipeline.spaces, (4, 3), seed)
    batch, robot = pipeline.stream(3), pipeline.stream()
    for time in range(4):
        together = batch({key: x[time] for key, x in episodes.items()})
        alone = robot({key: x[time, 1] for key, x in episodes.items()})
        assert_same(alone, {key: y[1] for key, y in together.items()})
        if pipeline.inverse_kind != "absent":
            assert_same(robot.inverse(alone), {key: x[1] for key, x in batch.inverse(together).items()})


@every_case
def test_it_is_the_same_after_a_file_a_pickle_or_a_copy(name):
    pipeline = build(name)
    sample = draw(pipeline.spaces, (5,))
    out = pipeline.replay(sample)
    pipeline.save("pipeline.safetensors")
    for twin in (
        gymbal.Pipeline.load("pipeline.safetensors"),
        pickle.loads(pickle.dumps(pipeline)),
        copy.deepcopy(pipeline),
    ):
        assert_same(twin.replay(sample), out)
        assert (str(twin), twin.spaces, twin.output_spaces) == (
            str(pipeline),
            pipeline.spaces,
            pipeline.output_spaces,
        )


@every_case
def test_rows_that_are_not_valid_repeat_their_last_output(name):
    pipeline = build(name)
    stream, (one, other) = pipeline.stream(3), (draw(pipeline.spaces, (3,), seed) for seed in (1, 2))
    first = stream(one)
    assert_same(stream(other, valid=[False] * 3), first)
    second = stream(other, valid=[False, True, True])
    assert_same({key: y[0] for key, y in second.items()}, {key: y[0] for key, y in first.items()})
