"""Intervals and comparisons, against SciPy, Newcombe's own examples and known distributions."""

import numpy as np
import pytest
from scipy import stats

import gymbal

RNG = np.random.default_rng


def report(returns=None, success=None, seeds=None, teams=("agent",)):
    """A report of these values, which are `[episodes]` or `[episodes, agents]`."""
    returns = np.array(success if returns is None else returns, float).reshape(-1, len(teams))
    flags = returns * np.nan if success is None else np.array(success, float).reshape(returns.shape)
    return gymbal.Report(
        returns=returns,
        lengths=np.where(np.isnan(returns), np.nan, 1),
        success_once=flags,
        success_at_end=flags,
        terminated=returns * 0,
        by_agent={},
        by_team={team: {} for team in teams},
        seeds=[None] * len(returns) if seeds is None else list(seeds),
        teams={f"{team}_{number}": team for number, team in enumerate(teams)},
        infos={},
    )


def iqm(x, axis=-1):
    return stats.trim_mean(x, 0.25, axis)


def scipy_interval(samples, statistic, **options):
    found = stats.bootstrap(samples, statistic, method="percentile", rng=RNG(1), **options)
    return pytest.approx(tuple(found.confidence_interval), abs=0.15 * found.standard_error)


@pytest.mark.parametrize(("name", "statistic"), [("mean", np.mean), ("iqm", iqm)])
@pytest.mark.parametrize("confidence", [0.8, 0.95])
def test_the_bootstrap_agrees_with_scipy(name, statistic, confidence):
    scores = report(returns := RNG(0).exponential(size=43))
    assert scores.score(statistic=name) == pytest.approx(statistic(returns))
    ours = scores.interval("return", statistic=name, confidence=confidence)
    assert ours == scipy_interval([returns], statistic, confidence_level=confidence)
    assert ours == scores.interval("return", statistic=name, confidence=confidence)


@pytest.mark.parametrize("wins", [0, 1, 13, 20])
def test_a_share_has_scipys_wilson_interval(wins):
    theirs = stats.binomtest(wins, 20).proportion_ci(method="wilson")
    assert report(success=np.arange(20) < wins).interval("success") == pytest.approx(tuple(theirs))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "truth"), [("mean", 1), ("iqm", 1 - 1.5 * np.log(0.75) - 0.5 * np.log(4))])
def test_the_bootstrap_covers_the_truth_of_a_skewed_distribution(name, truth, monkeypatch):
    monkeypatch.setattr("gymbal.evaluation.intervals._RESAMPLES", 1000)
    found = np.array([report(x).interval(statistic=name) for x in RNG(0).exponential(size=(400, 100))])
    assert 0.92 <= np.mean((found[:, 0] <= truth) & (truth <= found[:, 1])) <= 0.98


def test_wilsons_interval_covers_a_rare_success():
    found = [report(success=np.arange(50) < wins).interval("success") for wins in range(51)]
    assert sum(stats.binom.pmf(wins, 50, 0.1) for wins, (a, b) in enumerate(found) if a <= 0.1 <= b) > 0.95


def test_many_episodes_get_the_normal_interval():
    returns = RNG(0).exponential(size=200_000)
    theirs = stats.norm.interval(0.95, returns.mean(), error := stats.sem(returns))
    assert report(returns).interval() == pytest.approx(theirs, abs=0.15 * error)


def test_agents_that_share_a_return_are_no_more_evidence_than_one():
    returns = RNG(0).normal(size=30)
    assert report(returns.repeat(3), teams="aab").interval() == pytest.approx(report(returns).interval())


def test_an_agent_or_a_team_is_scored_without_the_episodes_that_it_missed():
    scores = report([[1, 3, 8], [np.nan, 5, 9]], teams="aab")
    assert [scores.score(agent=name) for name in ("a_0", "a", "b", None)] == [1, 3, 8.5, 5.2]


def test_reports_of_the_same_seeds_are_paired_in_any_order():
    rng = RNG(0)
    one, order = rng.normal(size=40) * 10, rng.permutation(40)
    other = one + rng.normal(size=40)

    def difference(a, b, axis):
        return a.mean(axis) - b.mean(axis)

    paired = gymbal.compare(report(one, seeds=range(40)), report(other[order], seeds=order))
    assert paired.paired
    assert paired.difference == pytest.approx(one.mean() - other.mean())
    assert paired.interval == scipy_interval([one, other], difference, paired=True)
    for seeds in (None, range(1, 41), [None, *range(1, 40)]):
        apart = gymbal.compare(report(one, seeds=range(40)), report(other, seeds=seeds))
        assert (apart.paired, apart.interval) == (False, scipy_interval([one, other], difference))


@pytest.mark.parametrize(
    ("counts", "interval"),
    [
        ((56, 70, 48, 80), (0.0524, 0.3339)),
        ((0, 10, 0, 10), (-0.2775, 0.2775)),
        ((10, 10, 0, 20), (0.6791, 1)),
    ],
)
def test_two_shares_have_the_intervals_in_newcombes_paper(counts, interval):
    a, b = (report(success=np.arange(size) < wins) for wins, size in (counts[:2], counts[2:]))
    assert gymbal.compare(a, b, "success").interval == pytest.approx(interval, abs=1e-4)


def test_paired_shares_have_the_interval_in_newcombes_paper():
    outcomes = np.repeat([[1, 1], [1, 0], [0, 1], [0, 0]], [36, 12, 2, 0], axis=0)
    result = gymbal.compare(*(report(success=x, seeds=range(50)) for x in outcomes.T), "success")
    assert result.interval == pytest.approx((0.0569, 0.3404), abs=1e-4)
    assert str(result) == "mean success differs by +0.2 (95% interval +0.05693 to +0.3404, paired by seed)"


def test_one_episode_has_no_interval():
    assert np.isnan(report([3]).interval()).all()


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"measure": "reward"}, "measure"),
        ({"measure": "success"}, "success_key"),
        ({"statistic": "median"}, "statistic"),
        ({"confidence": 95}, "between 0 and 1"),
        ({"agent": "nobody"}, "agent or team"),
    ],
)
def test_a_mistake_is_named(arguments, problem):
    with pytest.raises(gymbal.UsageError, match=problem):
        report([1, 2]).interval(**arguments)
