"""Paired AUROCs and bootstrap intervals, against brute force and by simulation."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from store.stats.significance import (
    Ranked,
    bootstrap_id_positive,
    bootstrap_ood_positive,
    fpr_intervals,
    paired_aurocs,
    placements,
)
from store.stats.two_sample import holm


def paired(inliers, outliers):
    """From (scores, samples) arrays: one of ID, and one for each OOD dataset."""
    return paired_aurocs([*map(Ranked, inliers)], ([*map(Ranked, each)] for each in outliers))


def correlated(rng, shifts, samples):
    """Unit normal scores that share 64% of their variance."""
    own = rng.standard_normal((len(shifts), samples))
    return 0.8 * rng.standard_normal(samples) + 0.6 * own + np.array(shifts)[:, None]


def test_placements_match_counting_every_pair():
    rng = np.random.default_rng(0)
    for _ in range(300):
        sizes, shifts = rng.integers(1, 12, 2), rng.integers(-4, 4, 2)
        one, other = (rng.integers(0, 5, n) + float(s) for n, s in zip(sizes, shifts, strict=True))
        above = (np.sign(one[:, None] - other) + 1) / 2
        of_one, of_other = placements(Ranked(one), Ranked(other))
        assert of_one == pytest.approx(above.mean(1))
        assert of_other == pytest.approx(1 - above.mean(0))


def test_aurocs_and_their_covariance_match_the_definition_with_ties():
    rng = np.random.default_rng(0)
    ids = correlated(rng, [0, 0, 0], 40).round(1)
    oods = [correlated(rng, [1, 0.5, 0], size).round(1) for size in (25, 31)]
    mean, each = paired(ids, oods)
    kernels = [(np.sign(ood[:, None, :] - ids[:, :, None]) + 1) / 2 for ood in oods]
    of_ood = [np.cov(k.mean(1)) / k.shape[2] for k in kernels]
    for found, ood, kernel, own in zip(each, oods, kernels, of_ood, strict=True):
        truth = np.repeat([0, 1], [40, ood.shape[1]])
        assert found.values == pytest.approx([roc_auc_score(truth, s) for s in np.c_[ids, ood]])
        assert found.covariance == pytest.approx(np.cov(kernel.mean(2)) / 40 + own)
    of_id = np.cov(np.mean([k.mean(2) for k in kernels], 0)) / 40
    assert mean.covariance == pytest.approx(of_id + sum(of_ood) / 4)
    contrast = np.array([1, -1, 0])
    z = contrast @ mean.values / np.sqrt(contrast @ mean.covariance @ contrast)
    assert mean.p_values[0, 1] == pytest.approx(2 * stats.norm.sf(abs(z)))


@pytest.mark.parametrize("tied", [False, True])
def test_intervals_cover_at_about_95_percent(tied):
    rng, shifts = np.random.default_rng(1), np.array([[1.0, 0.7], [1.5, 1.4], [0.5, 0.6]])
    truth = stats.norm.cdf(shifts / np.sqrt(2))
    if tied:
        edges = np.arange(-9.5, 10)
        ids = np.diff(stats.norm.cdf(edges))
        oods = np.diff(stats.norm.cdf(edges - shifts[..., None]))
        truth = oods @ (ids.cumsum() - ids / 2)
    grain = np.round if tied else np.asarray
    covered = []
    for _ in range(2000):
        draws = [grain(correlated(rng, each, 150)) for each in ([0, 0], *shifts)]
        mean, (first, *_) = paired(draws[0], draws[1:])
        cases = [
            (first.interval(0), truth[0, 0]),
            (first.difference(0, 1)[1:], truth[0, 0] - truth[0, 1]),
            (mean.interval(0), truth[:, 0].mean()),
            (mean.difference(0, 1)[1:], (truth[:, 0] - truth[:, 1]).mean()),
        ]
        covered.append([low <= value <= high for (low, high), value in cases])
    assert np.mean(covered, 0) == pytest.approx(0.95, abs=0.015)


def test_equal_scores_all_tie_with_the_best_95_times_in_100():
    rng, corrected, uncorrected = np.random.default_rng(2), [], []
    for _ in range(600):
        found, _ = paired(correlated(rng, [0] * 10, 200), [correlated(rng, [1] * 10, 200)])
        corrected.append(all(map(found.tied, range(10))))
        uncorrected.append(found.p_values[found.best].min() >= 0.05)
    assert np.mean(corrected) >= 0.94
    assert np.mean(uncorrected) < 0.6


def test_a_worse_score_is_found_and_a_rescaled_copy_ties():
    rng = np.random.default_rng(3)
    ids, oods = correlated(rng, [0, 0], 300), correlated(rng, [1.5, 1], 300)
    found, _ = paired([*ids, np.exp(ids[0])], [[*oods, np.exp(oods[0])]])
    assert [found.tied(each) for each in range(3)] == [True, False, True]
    assert found.difference(2, 0) == pytest.approx((0, 0, 0), abs=1e-9)


def test_scores_without_any_variance():
    ids = np.array([[0.0, 1, 2], [0, 1, 2], [5, 5, 5]])
    found, _ = paired(ids, [ids + np.array([[9], [9], [0]])])
    assert found.values.tolist() == [1, 1, 0.5]
    assert found.corrected[0].tolist() == [1, 1, 0]


def test_holm_by_hand():
    adjusted = holm(np.array([0.01, 0.04, 0.03, 0.005, 0.7, 0.6]))
    assert adjusted == pytest.approx([0.05, 0.12, 0.12, 0.03, 1, 1])


def test_the_bootstrap_has_the_distribution_of_plain_resampling():
    rng = np.random.default_rng(4)
    ids, *oods = (np.sort(rng.normal(m, 1, n).round(1)) for m, n in [(0, 90), (2, 60), (1.5, 41)])
    resampled, *others = (rng.choice(each, (4000, len(each))) for each in (ids, *oods))

    def at_95(rows):
        return np.quantile(rows, 0.95, 1, method="inverted_cdf", keepdims=True)

    plain = {
        bootstrap_id_positive: [(each <= at_95(resampled)).mean(1) for each in others],
        bootstrap_ood_positive: [(resampled >= -at_95(-each)).mean(1) for each in others],
    }
    # Copies of each sample, which count once, change nothing.
    ids, *oods = (Ranked(each.repeat(3), len(each)) for each in (ids, *oods))
    intervals = fpr_intervals(ids, oods).values()
    for (method, rates), ends in zip(plain.items(), intervals, strict=True):
        ours, theirs = method(ids, oods, rng).round(9), np.mean(rates, 0).round(9)
        assert stats.ks_2samp(ours, theirs).pvalue > 0.01
        assert ends == pytest.approx(np.quantile(theirs, [0.025, 0.975]), abs=0.02)
