import numpy as np
import pytest
from sklearn import metrics

from store.stats.curves import SortedPair, band
from store.stats.metrics import Sorted


def scores(ids, oods, decimals, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(0, 1, ids).round(decimals), rng.normal(1.5, 1, oods).round(decimals)


def detector(inliers, outliers):
    return SortedPair(Sorted(inliers), Sorted(outliers))


def oracle_input(inliers, outliers, positive):
    truth, values = np.repeat([0, 1], [len(inliers), len(outliers)]), np.r_[inliers, outliers]
    return (truth, values) if positive == "ood" else (1 - truth, -values)


def pairs(x, y):
    return set(zip(x.round(12).tolist(), y.round(12).tolist(), strict=True))


@pytest.mark.parametrize("positive", ["id", "ood"])
@pytest.mark.parametrize("decimals", [0, 1, 12])
def test_a_small_curve_has_all_of_scikit_learns_points(positive, decimals):
    data = scores(70, 40, decimals)
    oracle = oracle_input(*data, positive)
    false, true, _ = metrics.roc_curve(*oracle, drop_intermediate=False)
    assert pairs(*detector(*data).curve("roc", positive)[:2]) == pairs(false, true)
    precision, recall, _ = metrics.precision_recall_curve(*oracle)
    assert pairs(*detector(*data).curve("pr", positive)[:2]) == pairs(recall[:-1], precision[:-1])


@pytest.mark.parametrize("positive", ["id", "ood"])
@pytest.mark.parametrize("decimals", [0, 12])
def test_a_large_curve_is_thinned_to_exact_points(positive, decimals):
    data = scores(30_000, 9_000, decimals)
    oracle = oracle_input(*data, positive)
    x, y, _ = detector(*data).curve("roc", positive)
    assert len(x) < 300
    assert pairs(x, y) <= pairs(*metrics.roc_curve(*oracle, drop_intermediate=False)[:2])
    assert (x[0], y[0], x[-1], y[-1]) == (0, 0, 1, 1)
    assert metrics.auc(x, y) == pytest.approx(metrics.roc_auc_score(*oracle), abs=2e-4)


def test_each_threshold_gives_its_point():
    inliers, outliers = scores(5000, 700, 2)
    for x, y, threshold in zip(*detector(inliers, outliers).curve("roc", "ood"), strict=True):
        assert (x, y) == ((inliers >= threshold).mean(), (outliers >= threshold).mean())


def test_the_marks_are_the_two_fprs():
    found = detector(np.arange(1.0, 21), np.r_[5.5, 10.5, np.arange(15.25, 33)])
    assert found.at(found.thresholds_95, "roc", "id").x[0] == 0.30
    assert found.at(found.thresholds_95, "roc", "ood").x[1] == 0.50


def test_a_constant_score_gives_the_diagonal():
    assert pairs(*detector(np.ones(999), np.ones(5)).curve("roc", "ood")[:2]) == {(0, 0), (1, 1)}


def test_the_band_spans_the_members():
    members = [scores(4000, 4000, 12, seed) for seed in range(3)]
    x, low, high = band([detector(*each).curve("roc", "ood") for each in members])
    full = [metrics.roc_curve(*oracle_input(*each, "ood"))[:2] for each in members]
    heights = np.array([np.interp(x, *curve) for curve in full])
    np.testing.assert_allclose([low, high], [heights.min(0), heights.max(0)], atol=0.015)
