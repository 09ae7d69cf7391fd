import numpy as np
import pytest
from scipy import stats

from store.stats import histograms
from store.stats.histograms import Bins

RNG = np.random.default_rng(0)
X, Y = RNG.normal(0, 1, 3000), RNG.normal(5, 0.1, 3000)


@pytest.mark.parametrize("values", [X, X.round(1), np.arange(101) / 100, X * 1e-30])
def test_counts_equal_numpys(values):
    bins = Bins.over([values], 50)
    np.testing.assert_array_equal(bins.counts(values), np.histogram(values, 50)[0])


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("values", [[0, 0], [3, 3], [-2, 1], [0, 1e-300, 1], [1, 1 + 2e-16]])
def test_no_sample_is_dropped(values, log):
    values = np.array(values, float)
    bins = Bins.over([values], 20, log)
    assert (np.diff(bins.edges) > 0).all()
    assert bins.counts(values).sum() == len(values)


def test_log_bins_are_even_in_the_logarithm():
    values = np.exp(X)
    counts = Bins.over([values], 30, log=True).counts(values)
    np.testing.assert_array_equal(counts, np.histogram(X, 30)[0])


def test_a_long_tail_crowds_a_linear_axis():
    assert histograms.prefers_log_axis([np.exp(2 * X)])
    assert not histograms.prefers_log_axis([X])


def test_an_entropy_is_binned_up_to_ln_classes_unless_it_cannot_be_one():
    assert histograms.score_bins("avg_entropy", 10, [np.array([0.5, 1])], 10).high == np.log(10)
    assert histograms.score_bins("avg_entropy", 10, [np.array([0.5, 3])], 10).high == 3


def test_conditional_columns_sum_to_one_and_empty_ones_stay_empty():
    x_bins, y_bins = Bins(-4, 12, 10), Bins.over([Y], 20)
    expected = np.histogram2d(X, Y, (x_bins.edges, y_bins.edges))[0].T
    counts = histograms.joint_counts(X, Y, x_bins, y_bins)
    np.testing.assert_array_equal(counts, expected)
    sums = histograms.conditional(counts).sum(0)
    np.testing.assert_allclose(sums, np.where(expected.any(0), 1, np.nan))


def test_density_matches_scipy_and_its_contours_enclose_their_mass():
    x_bins, y_bins = Bins(-5, 5, 64), Bins(4.5, 5.5, 64)
    shares = histograms.density(X, Y, x_bins, y_bins)
    grid = np.array(np.meshgrid(x_bins.centres, y_bins.centres)).reshape(2, -1)
    expected = stats.gaussian_kde([X, Y])(grid).reshape(64, 64)
    np.testing.assert_allclose(shares, expected / expected.sum(), atol=0.04 * shares.max())
    levels = histograms.enclosing_levels(shares, [0.5, 0.95])
    assert [shares[shares >= each].sum() for each in levels] == pytest.approx([0.5, 0.95], abs=0.01)


def test_clusters_are_the_cells_means():
    bins = Bins(0, 10, 2)
    found = histograms.clusters(np.array([1.0, 2, 9]), np.array([1.0, 4, 7]), bins, bins)
    np.testing.assert_array_equal(found, [[1.5, 9], [2.5, 7], [2, 1]])


def test_classes_come_highest_first():
    parts = histograms.by_class(np.array([1.0, 9, 2, 5]), np.array([0, 7, 0, -1]))
    assert [(c, part.tolist()) for c, part in parts.items()] == [(7, [9]), (-1, [5]), (0, [1, 2])]
