import numpy as np
import pytest

from gymbal.stats.compare import find_differences
from gymbal.stats.summary import QUANTILES, Summary


def summarise(values, parts=1):
    summary = Summary(values.shape[1:], values.dtype)
    for part in np.array_split(values, parts):
        summary.add(part)
    return summary


@pytest.mark.slow
def test_quantiles_are_within_a_thousandth_in_rank_for_any_order_and_shape():
    rng, count = np.random.default_rng(0), 1_100_003
    rising, spikes = np.arange(count), np.where(rng.random(count) < 0.001, 1e12, rng.random(count))
    columns = [rising, -rising, rising % 8, rising % 2**15, rng.standard_cauchy(count), spikes]
    values = np.stack(columns, axis=1).astype(np.float32)
    entry = summarise(values, 777).entry()
    for name, share in QUANTILES.items():
        assert ((values < entry[name]).mean(axis=0) <= share + 0.001).all()
        assert ((values <= entry[name]).mean(axis=0) >= share - 0.001).all()
    np.testing.assert_allclose(entry["std"], values.std(axis=0, dtype=np.float64), rtol=1e-9)
    np.testing.assert_array_equal([entry["min"], entry["max"]], [values.min(axis=0), values.max(axis=0)])


def test_a_small_spread_far_from_zero_survives_and_a_constant_has_none():
    values = np.c_[1e9 + np.tile([-0.25, 0.25], 3000), np.full(6000, 0.1)]
    entry = summarise(values, 3000).entry()
    assert (entry["mean"].tolist(), entry["std"].tolist()) == ([1e9, 0.1], [0.25, 0])


def test_a_very_wide_key_has_no_quantiles():
    assert summarise(np.ones((2, 1025))).entry().keys() == {"mean", "std", "min", "max", "count"}


def test_a_copy_goes_its_own_way():
    summary = summarise(np.array([1, 3]))
    summary.copy().add(np.full(2**19, 9))
    assert (summary.entry()["mean"], summary.entry()["q50"]) == (2, 2)


def test_stored_statistics_are_off_only_beyond_rounding_and_interpolation():
    summary = summarise(np.c_[np.arange(1001.0), np.arange(1001) > 500])
    found = summary.entry()
    stored = {name: x.astype(np.float32) for name, x in found.items()} | {"q50": np.array([501, 0.7])}
    assert list(find_differences("x", stored, found, summary)) == []
    assert list(find_differences("x", stored | {"q99": np.array([700.5, 1])}, found, summary)) == [
        "x: the stored q99 is off in dimension 0: it is 700.5, against 990 in the data, "
        "of which 70.0% lie below it"
    ]
    assert list(find_differences("x", {"mean": np.zeros(3)}, found, summary)) == [
        "x: the stored statistics have the shape [3], not [2]"
    ]
