import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

from pipeline.auto import choice
from pipeline.auto.choice import HoldOutResult, LabelledFeatures, Round
from pipeline.progress import Progress
from pipeline.scores.settings import ScoreSettings

SCORES = ["energy", "knn", "scale", "fused"]


def clusters(classes, each, frames=1):
    rng = np.random.default_rng(0)
    labels = np.arange(classes * each) % classes
    features = rng.normal(size=(classes, 16))[labels] * 2 + rng.normal(size=(len(labels), 16))
    units = np.arange(len(labels)).repeat(frames)
    return LabelledFeatures(features[units].astype(np.float32), labels[units], units)


def choose(pool):
    return choice.choose_score(pool, SCORES, 0.1, ScoreSettings.newest(), 0, Progress())


def made_up(gaps, images):
    """A trial of knn and fused, whose strangers lie that many deviations above the known."""
    rng = np.random.default_rng(0)
    rounds = [
        Round(rng.normal(size=(2, images)), {label: rng.normal(size=(images, 2)).T + np.c_[gap]})
        for label, gap in enumerate(np.array(gaps, float))
    ]
    return HoldOutResult(["knn", "fused"], rounds)


def test_a_round_is_fitted_without_its_strangers_and_its_test_images(monkeypatch):
    pool, fitted, tested = clusters(7, 12, frames=3), [], []
    units = {row.tobytes(): unit for row, unit in zip(pool.features, pool.groups, strict=True)}

    def watching(name, place, seen):
        def watched(*arguments, call=getattr(choice, name)):  # noqa: B008
            seen.append([units[row.tobytes()] for row in arguments[place]])
            return call(*arguments)

        monkeypatch.setattr(choice, name, watched)

    watching("_fit_scorer", 0, fitted)
    watching("_score_values", 2, tested)
    trial = choose(pool).trial
    assert sorted(trial.classes) == list(range(7))
    assert trial.scores == ["energy", "knn", "fused"]
    for each, learned, shown in zip(trial.rounds, fitted, tested, strict=True):
        assert not set(learned) & set(shown)
        assert not {unit % 7 for unit in learned} & set(each.unseen)
        assert len(set(shown)) == len(shown)
    assert trial.aurocs()[0].values[2] > 0.9


def test_the_aurocs_are_scikit_learns_and_the_share_caught_is_the_normal_tail():
    trial = made_up([[1, 2], [1, 3], [1, 1]], 4000)
    expected = [
        [roc_auc_score(np.arange(8000) >= 4000, row) for row in np.c_[each.known, each.unseen[c]]]
        for c, each in enumerate(trial.rounds)
    ]
    np.testing.assert_allclose(trial.aurocs()[1], expected)
    tails = norm.sf(norm.isf(0.02) - np.array([2, 3, 1]))
    np.testing.assert_allclose(trial.caught("fused", 0.02), tails, atol=0.03)


@pytest.mark.parametrize(
    ("gaps", "images", "chosen", "words"),
    [
        ([[1.5, 1]] * 4, 400, "knn", "clearly above"),
        ([[1.5, 1]] * 4, 8, "fused", "It is the default"),
        ([[4, 0], [0.8, 1], [0.8, 1]], 2000, "fused", "too little evidence"),
        ([[1, 2]] * 4, 400, "fused", "no score does better"),
    ],
)
def test_the_default_yields_only_to_clear_and_wide_evidence(
    gaps, images, chosen, words, monkeypatch
):
    monkeypatch.setattr(choice, "hold_classes_out", lambda *_: made_up(gaps, images))
    found = choose(clusters(3, 5))
    assert found.score == chosen
    assert words in found.reason


@pytest.mark.parametrize(("pool", "words"), [(clusters(2, 50), "two"), (clusters(4, 4, 9), "5 or")])
def test_without_a_trial_the_default_is_stated(pool, words):
    found = choose(pool)
    assert (found.score, found.trial) == ("fused", None)
    assert "default, untested" in found.reason
    assert words in found.reason
