import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from store.stats import decisions
from store.stats.decisions import Proportion, Selective
from store.stats.metrics import Sorted

RNG = np.random.default_rng(0)
IDS, OODS = RNG.normal(0, 1, 1000).round(2), RNG.normal(1, 1, 300).round(2)
CLASSES = RNG.integers(-1, 4, 1000)
PREDICTIONS = np.where(IDS + RNG.normal(0, 1, 1000) > 1, 0, CLASSES.clip(0))
KNOWN = CLASSES >= 0


@pytest.mark.parametrize("tenths", [1, 70, 500, 950, 999, 1000])
def test_a_threshold_is_the_tightest_that_meets_its_share(tenths):
    threshold = decisions.threshold_accepting(IDS, tenths / 10)
    assert (np.nextafter(threshold, -9) > IDS).sum() < tenths <= (threshold > IDS).sum()
    threshold = decisions.threshold_flagging(IDS, tenths / 10)
    assert (threshold < IDS).sum() < tenths <= (threshold <= IDS).sum()


def test_a_share_is_not_rounded_up_by_floating_point():
    values = np.arange(100.0)
    assert (values >= decisions.threshold_accepting(values, 7.0)).sum() == 93
    assert (values >= decisions.threshold_accepting(values, 0)).sum() == 100
    assert (values >= decisions.threshold_flagging(values, 0)).sum() == 0


@pytest.mark.parametrize("share", [Proportion(0, 9), Proportion(9, 9), Proportion(50, 1000)])
def test_the_interval_is_wilsons(share):
    expected = stats.binomtest(share.part, share.whole).proportion_ci(method="wilson")
    assert share.interval == pytest.approx(expected)
    hits = np.arange(share.whole) < share.part
    copies = Proportion.of(hits.repeat(7), np.arange(share.whole).repeat(7))
    assert copies.interval == pytest.approx(expected)


def test_counts_by_class():
    found = decisions.flagged_by_class(IDS, CLASSES, 0.5, np.arange(len(IDS)))
    parts = {c: IDS[c == CLASSES] for c in range(-1, 4)}
    assert found == {c: Proportion((part >= 0.5).sum(), len(part)) for c, part in parts.items()}


def test_precision_is_that_of_a_reweighted_sample():
    truth, flagged = np.repeat([0, 1], [1000, 300]), np.r_[IDS, OODS] >= 1
    weights = np.where(truth, 0.02 / 300, 0.98 / 1000)
    found = decisions.precision((OODS >= 1).mean(), (IDS >= 1).mean(), 0.02)
    assert found == pytest.approx(metrics.precision_score(truth, flagged, sample_weight=weights))
    assert decisions.precision(0, 0, 0.02) is None


def test_accuracy_counts_only_accepted_labelled_samples():
    selective, kept = Selective.of(IDS, CLASSES, PREDICTIONS), KNOWN & (IDS < 0.5)
    assert selective.right(0.5).rate == metrics.accuracy_score(CLASSES[kept], PREDICTIONS[kept])
    assert selective.right(-99) is None


@pytest.mark.parametrize("prevalence", [0, 0.3])
def test_risk_and_coverage(prevalence):
    values = np.r_[IDS[KNOWN], OODS]
    wrong = np.r_[(CLASSES != PREDICTIONS)[KNOWN], np.ones(300)]
    weights = np.repeat([(1 - prevalence) / KNOWN.sum(), prevalence / 300], [KNOWN.sum(), 300])
    mix = (Sorted(OODS), prevalence) if prevalence else ()
    curve = Selective.of(IDS, CLASSES, PREDICTIONS).curve(*mix)
    assert curve.coverage[-1] == pytest.approx(1)
    for coverage, risk, threshold in zip(*curve, strict=True):
        kept = values < threshold
        assert coverage == pytest.approx(weights[kept].sum())
        assert risk == pytest.approx(np.average(wrong[kept], weights=weights[kept]))
