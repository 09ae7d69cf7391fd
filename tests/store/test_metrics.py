import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import average_precision_score, roc_auc_score

from store.db.evaluation import ablation_subsets
from store.stats.metrics import Sorted, detection_metrics


def metrics(inliers, outliers):
    return detection_metrics(Sorted(inliers), Sorted(outliers))


def test_the_worked_example_tells_the_two_fprs_apart():
    found = metrics(np.arange(1, 21), [5.5, 10.5, *np.arange(15.25, 33)])
    assert (found.auroc, found.fpr95_id_pos, found.fpr95_ood_pos) == (0.9, 0.3, 0.5)


def test_scores_outside_the_unit_interval_and_constant_scores():
    assert metrics([98, 99], [100, 101]).auroc == 1
    constant = metrics([3] * 5, [3] * 7)
    assert (constant.auroc, constant.fpr95_id_pos, constant.fpr95_ood_pos) == (0.5, 1, 1)


@pytest.mark.parametrize("scores", [[], [1, np.nan], [np.inf, 1], [0, -np.inf]])
def test_only_finite_scores_are_taken(scores):
    with pytest.raises(ValueError, match="finite"):
        Sorted(scores)


tied = st.lists(st.integers(0, 12), min_size=2, max_size=60)
untied = st.lists(st.floats(-1e9, 1e9), min_size=2, max_size=60)


@settings(max_examples=120, derandomize=True, deadline=None)
@given(st.one_of(st.tuples(tied, tied), st.tuples(untied, untied)))
def test_metrics_equal_scikit_learn_and_their_definitions(scores):
    ids, oods = (np.array(each, float) for each in scores)
    found, both = metrics(ids, oods), np.concatenate([ids, oods])
    is_ood = np.arange(len(both)) >= len(ids)
    assert found.auroc == pytest.approx(roc_auc_score(is_ood, both))
    assert found.aupr_out == pytest.approx(average_precision_score(is_ood, both))
    assert found.aupr_in == pytest.approx(average_precision_score(~is_ood, -both))
    accept = min(t for t in both if 100 * (ids <= t).sum() >= 95 * len(ids))
    flag = max(t for t in both if 100 * (oods >= t).sum() >= 95 * len(oods))
    assert found.fpr95_id_pos == pytest.approx((oods <= accept).mean())
    assert found.fpr95_ood_pos == pytest.approx((ids >= flag).mean())

    wins = (oods[:, None] > ids) + (oods[:, None] == ids) / 2
    variance = wins.mean(1).var(ddof=1) / len(oods) + wins.mean(0).var(ddof=1) / len(ids)
    ends = wins.mean() + stats.norm.ppf([0.025, 0.975]) * np.sqrt(variance)
    assert [found.auroc_low, found.auroc_high] == pytest.approx(ends.clip(0, 1), abs=1e-9)


@pytest.mark.parametrize("members", [1, 2, 5])
def test_small_ensembles_get_every_subset(members):
    assert len(set(ablation_subsets(members))) == 2**members - 1


def test_large_ensembles_get_a_repeatable_sample_of_each_size():
    chosen = ablation_subsets(12)
    sizes = np.bincount([len(subset) for subset in set(chosen)])
    assert sizes.tolist() == [0, *[12] * 11, 1]
    assert all(any(set(a) < set(b) for a in chosen if len(a) == len(b) - 1) for b in chosen[12:])
    assert chosen == ablation_subsets(12)
    assert chosen[-1] == tuple(range(1, 13))
