"""The threshold's rank and the batch test, against SciPy and by simulation."""

import numpy as np
import pytest
from scipy import stats

from store.analysis.thresholds import CalibrationSplit
from store.errors import UserError
from store.stats.decisions import threshold_above_rank
from store.stats.excess import EXCESS_LEVEL, excess_p_value
from store.stats.guarantee import FalseAlarmBound


def test_the_figures_of_the_method():
    alarm_bound = FalseAlarmBound(0.05, 0.95)
    assert [alarm_bound.rank(n) for n in (0, 58, 59, 200)] == [None, None, 59, 196]
    assert alarm_bound.samples_needed == 59


@pytest.mark.parametrize(("alpha", "gamma"), [(0.05, 0.95), (0.01, 0.99), (0.3, 0.6), (1e-4, 0.9)])
def test_the_rank_is_the_least_that_the_binomial_allows(alpha, gamma):
    alarm_bound = FalseAlarmBound(alpha, gamma)
    assert alarm_bound.samples_needed == np.ceil(np.log1p(-gamma) / np.log1p(-alpha))
    for n in (1, 7, 59, 458, 459, 2000, 50_000):
        enough = np.flatnonzero(stats.binom.cdf(np.arange(n), n, 1 - alpha) >= gamma)
        assert alarm_bound.rank(n) == (enough[0] + 1 if len(enough) else None)


@pytest.mark.parametrize("value", [0, 1, 5, -0.1, float("nan")])
def test_a_share_outside_0_and_1_is_refused(value):
    with pytest.raises(UserError, match="false_alarm"):
        FalseAlarmBound(false_alarm=value)
    with pytest.raises(UserError, match="confidence"):
        FalseAlarmBound(confidence=value)


def kept(law, n, rank, trials=10_000):
    """The share of calibration sets whose threshold truly flags at most 5%."""
    scores = law.rvs((trials, n), random_state=np.random.default_rng(n)).astype(np.float64)
    thresholds = np.array([threshold_above_rank(row, rank) for row in scores])
    # P(score >= t), for discrete laws too.
    return (law.sf(np.nextafter(thresholds, -np.inf)) <= 0.05).mean()


@pytest.mark.parametrize("n", [59, 200, 1000])
def test_the_guarantee_holds_at_its_confidence_and_no_lower_rank_does(n):
    rank = FalseAlarmBound().rank(n)
    exact = stats.binom.cdf(rank - 1, n, 0.95)
    assert exact >= 0.95
    assert kept(stats.norm(), n, rank) == pytest.approx(exact, abs=0.006)
    assert kept(stats.norm(), n, rank - 1) < 0.95


@pytest.mark.parametrize(
    "law", [stats.poisson(3), stats.randint(0, 100), stats.bernoulli(0.051), stats.bernoulli(0)]
)
def test_the_guarantee_holds_with_ties(law):
    assert kept(law, 200, FalseAlarmBound().rank(200)) >= 0.95


def test_a_tie_at_the_threshold_is_accepted_whole():
    values = np.repeat([1.0, 2.0, 3.0], [10, 189, 1])
    assert (values >= threshold_above_rank(values, 196)).sum() == 1


@pytest.mark.parametrize(("flagged", "images"), [(0, 5), (1, 1), (9, 100), (5300, 100_000)])
def test_the_batch_p_value_is_the_larger_of_two_tails(flagged, images):
    tails = (
        stats.binom.sf(flagged - 1, images, 0.05),
        stats.betabinom.sf(flagged - 1, images, 5, 196),
    )
    assert excess_p_value(flagged, images, 0.05, 196, 200) == pytest.approx(max(tails), rel=1e-6)


@pytest.mark.parametrize("images", [20, 5000])
def test_clean_batches_rarely_show_an_excess_and_mixed_ones_do(images):
    rng = np.random.default_rng(0)
    rates = 1 - np.sort(rng.random((3000, 200)))[:, 195]

    def alarms(shares):
        counts, times = np.unique(rng.binomial(images, shares), return_counts=True)
        found = [excess_p_value(k, images, 0.05, 196, 200) < EXCESS_LEVEL for k in counts.tolist()]
        return times[found].sum() / len(shares)

    assert alarms(rates) <= 0.015
    assert alarms(0.5 * rates + 0.5) > 0.95


def test_a_split_is_fixed_by_its_seed():
    # Saved thresholds keep only the seed, so no release may pick other samples.
    assert np.flatnonzero(CalibrationSplit(4, 0).mask(10)).tolist() == [1, 2, 3, 8]
    assert (CalibrationSplit(50, 1).mask(100) != CalibrationSplit(50, 2).mask(100)).any()
