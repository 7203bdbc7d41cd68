"""Confidence intervals: the percentile bootstrap, Wilson's for a share, and Newcombe's for two shares.

A table is `[episodes, agents]`, with NaN for an absent agent. The agents of an episode depend on each
other, so whole episodes are resampled.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Real
from statistics import NormalDist
from typing import TypeAlias

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.errors import UsageError, require_known

Interval: TypeAlias = tuple[float, float]
Statistic: TypeAlias = Callable[[Array], Array]
"""A function from `[resamples, episodes]` indices into a table to the `[resamples]` values for them."""

_RESAMPLES = 10_000
_MOST_UNITS = 2_000
"""For a mean, more episodes are added up in so many groups, which are resampled in their place."""
_NUMBERS_AT_ONCE = 2**21


def estimate(table: Array, statistic: str) -> float:
    """The mean or the interquartile mean of a table's entries."""
    compute, units = _prepare(table, statistic)
    with np.errstate(invalid="ignore"):
        return float(compute(np.arange(units)[None])[0]) if units else math.nan


def resample(table: Array, statistic: str, seed: int) -> Array:
    """The bootstrap's values of a statistic. With one seed, tables of one length get the same episodes."""
    (compute, units), rng = _prepare(table, statistic), np.random.default_rng(seed)
    if units < 2:
        return np.array([np.nan])
    at_once = max(_NUMBERS_AT_ONCE // (units * table.shape[1]), 1)
    sizes = [min(at_once, _RESAMPLES - done) for done in range(0, _RESAMPLES, at_once)]
    with np.errstate(invalid="ignore"):
        return np.concatenate([compute(rng.integers(units, size=(size, units))) for size in sizes])


def percentiles(values: Array, confidence: float) -> Interval:
    """The middle part of the bootstrap's values. A resample in which nobody took part has none."""
    tail, known = _tail(confidence), values[~np.isnan(values)]
    with np.errstate(invalid="ignore"):
        low, high = np.quantile(known, [tail, 1 - tail]).tolist() if len(known) else (math.nan, math.nan)
    return low, high


def wilson(flags: Array, confidence: float) -> Interval:
    """The interval of the share of ones among `[episodes]` zeros and ones."""
    z, count, share = NormalDist().inv_cdf(1 - _tail(confidence)), len(flags), float(flags.mean())
    centre, weight = count * share + z**2 / 2, count + z**2
    reach = z * math.sqrt(count * share * (1 - share) + z**2 / 4)
    return (centre - reach) / weight if share > 0 else 0.0, (centre + reach) / weight if share < 1 else 1.0


def newcombe(a: Array, b: Array, is_paired: bool, confidence: float) -> Interval:
    """The interval of the share of ones in `a` less that in `b` (Newcombe, 1998, both methods 10)."""
    (a_low, a_high), (b_low, b_high), correlation = wilson(a, confidence), wilson(b, confidence), 0.0
    if is_paired and (spread := a.std() * b.std()):
        covariance = np.mean(a * b) - a.mean() * b.mean()
        correlation = (max(covariance - 0.5 / len(a), 0) if covariance > 0 else covariance) / spread

    def reach(one: float, other: float) -> float:
        return math.sqrt(max(one**2 - 2 * correlation * one * other + other**2, 0))

    one, other = float(a.mean()), float(b.mean())
    return one - other - reach(one - a_low, b_high - other), one - other + reach(a_high - one, other - b_low)


def _tail(confidence: float) -> float:
    if not (isinstance(confidence, Real) and 0 < confidence < 1):
        raise UsageError(f"confidence must lie between 0 and 1, such as 0.95, not {confidence!r}")
    return (1 - confidence) / 2


def _prepare(table: Array, statistic: str) -> tuple[Statistic, int]:
    """The statistic of a table, and the number of units that its indices count."""
    require_known("statistic", [statistic], ["mean", "iqm"])
    if statistic == "iqm":
        return lambda chosen: _interquartile_means(table[chosen].reshape(len(chosen), -1)), len(table)
    groups, is_known = np.arange(len(table)) % _MOST_UNITS, ~np.isnan(table)
    sums, counts = (np.bincount(groups, x.sum(axis=1)) for x in (np.where(is_known, table, 0), is_known))
    return lambda chosen: sums[chosen].sum(axis=1) / counts[chosen].sum(axis=1), len(sums)


def _interquartile_means(samples: Array) -> Array:
    """The mean of each row without its lowest and highest quarter, rounded down as in SciPy's `trim_mean`."""
    counts = (~np.isnan(samples)).sum(axis=1, keepdims=True)
    ranks = np.arange(samples.shape[1])
    is_kept = (ranks >= counts // 4) & (ranks < counts - counts // 4)
    means: Array = np.sort(samples).sum(axis=1, where=is_kept) / is_kept.sum(axis=1)
    return means
