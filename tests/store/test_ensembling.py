import itertools
from functools import reduce

import numpy as np
import pytest
from scipy import special
from sklearn import metrics

from store.analysis import ensembles
from store.analysis.run_results import RunResults
from store.db.reader import Store
from store.records import Series
from tests.synthetic import add_run, reference_scores

RNG = np.random.default_rng(0)
IDS = RNG.normal(0, 1, 400) + RNG.normal(0, 0.5, (3, 400))
OODS = RNG.normal(2, 1, 150) + RNG.normal(0, 0.5, (3, 150))


def test_sizes_are_over_subsets_of_the_mean_over_datasets(tmp_path):
    made = add_run(tmp_path / "s.duckdb", samples=80)
    with Store.open(tmp_path / "s.duckdb") as store:
        found = ensembles.metric_by_size(RunResults(store, "run"), ["near", "far"], "auroc")

    def auroc(score, subset):
        values = {n: reference_scores(z[list(subset)])[Series(score)] for n, (z, _) in made.items()}
        pairs = (np.r_[values["id"], values[name]] for name in ("near", "far"))
        return np.mean([metrics.roc_auc_score(np.repeat([0, 1], 80), each) for each in pairs])

    assert [each.size for each in found["mutual_information"]] == [2, 3]
    for score in ("avg_energy", "ens_entropy", "mutual_information"):
        before = None
        for size in found[score]:
            each = [auroc(score, subset) for subset in itertools.combinations(range(3), size.size)]
            assert size[1:5] == pytest.approx((len(each), np.mean(each), min(each), max(each)))
            assert size.change == (before and pytest.approx(np.mean(each) - before))
            before = np.mean(each)


def test_error_overlap():
    cut = np.sort(IDS, 1)[:, [379]]
    for overlap, wrong in zip(
        ensembles.error_overlap(IDS, OODS), (cut < IDS, cut >= OODS), strict=True
    ):
        assert overlap.by_count.tolist() == [(wrong.sum(0) == n).sum() for n in range(4)]
        assert overlap.unanimous == wrong.all(0).sum() / wrong.any(0).sum()
        assert overlap.jaccard[0, 2] == pytest.approx(metrics.jaccard_score(wrong[0], wrong[2]))
        chances = reduce(np.convolve, ([1 - rate, rate] for rate in wrong.mean(1)))
        assert overlap.if_independent == pytest.approx(chances * wrong.shape[1])
    assert overlap.average_rate == (OODS.mean(0) <= np.sort(IDS.mean(0))[379]).mean()


def test_no_errors_have_no_overlap():
    _, misses = ensembles.error_overlap(IDS, OODS + 99)
    assert misses.unanimous is None
    assert np.isnan(misses.jaccard).all()


def test_jensen_gap_is_of_the_log_loss():
    every = np.c_[IDS, OODS]
    chance = np.interp(every, [every.min(), every.max()], [0.01, 0.99])
    right = 1 - chance[:, :400], chance[:, 400:]
    for sides, each in zip(ensembles.jensen(IDS, OODS), right, strict=True):
        members = -special.xlogy(1, each).mean()
        average = metrics.log_loss(np.ones(each.shape[1]), each.mean(0), labels=[0, 1])
        assert sides == pytest.approx((members, average))
        assert sides.gap > 0


def test_identical_or_constant_members_have_no_gap():
    for inliers, outliers in ((IDS[[0, 0]], OODS[[0, 0]]), (np.ones((2, 5)), np.ones((2, 5)))):
        assert [each.gap for each in ensembles.jensen(inliers, outliers)] == pytest.approx([0, 0])
