import numpy as np
import pytest
import torch
from scipy import special, stats
from scipy.spatial.distance import cdist
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from pipeline.scores.fit import Fit, Head, InapplicableError, gather
from pipeline.scores.registry import SCORES
from pipeline.scores.settings import ScoreSettings

NAMES = [name for name, score in SCORES.items() if "features" in score.needs]
RNG = np.random.default_rng(0)
LABELS = RNG.integers(4, size=900)
CENTRES = RNG.uniform(0, 3, (4, 20))
TRAIN = np.abs(CENTRES[LABELS] + RNG.normal(size=(900, 20))).astype(np.float32)
TEST = np.abs(RNG.normal(1.5, 1.5, (200, 20))).astype(np.float32).astype(float)
WEIGHT, BIAS = CENTRES - CENTRES.mean(0), RNG.normal(size=4)


def scorer(train=TRAIN, labels=LABELS, weight=WEIGHT, labelled=True, **changes):
    settings = ScoreSettings(**{"knn_k": 7} | changes)
    shards = zip(torch.tensor(train).split(256), torch.tensor(labels).split(256), strict=True)
    head = Head(torch.tensor(weight), torch.tensor(BIAS))
    fit = Fit(gather(shards, len(train), 4, settings.bank_size), labelled, head, settings)

    def score(name, test=TEST):
        inputs = {"features": torch.tensor(test), "fit": fit, "head": head, "settings": settings}
        return SCORES[name].function(**{need: inputs[need] for need in SCORES[name].needs}).numpy()

    return score, fit


def distances(train, test):
    means = np.stack([train[c == LABELS].mean(0) for c in range(4)])
    shared, overall = np.cov((train - means[LABELS]).T, ddof=0), np.cov(train.T, ddof=0)
    nearest = cdist(test, means, "mahalanobis", VI=np.linalg.inv(shared)).min(1) ** 2
    background = cdist(test, [train.mean(0)], "mahalanobis", VI=np.linalg.inv(overall))[:, 0] ** 2
    return nearest, nearest - background


def reference():
    train, h = TRAIN.astype(float), TEST

    def energy(features):
        return -special.logsumexp(features @ WEIGHT.T + BIAS, axis=1)

    found = dict(zip(["mahalanobis", "rmds"], distances(train, h), strict=True))
    of_unit = distances(normalize(train), normalize(h))
    found |= dict(zip(["mahalanobis_norm", "rmds_norm"], of_unit, strict=True))
    found["knn"] = NearestNeighbors().fit(normalize(train)).kneighbors(normalize(h), 7)[0][:, -1]
    offset = np.linalg.pinv(WEIGHT) @ BIAS
    outside = np.linalg.svd(train + offset, full_matrices=False)[2][10:].T
    residual = np.linalg.norm((train + offset) @ outside, axis=1).mean()
    alpha = (train @ WEIGHT.T + BIAS).max(1).mean() / residual
    found["vim"] = alpha * np.linalg.norm((h + offset) @ outside, axis=1) + energy(h)
    found["react"] = energy(np.minimum(h, np.percentile(train, 90)))
    above = np.where(h > np.percentile(h, 85, axis=1, keepdims=True), h, 0).sum(1)
    found["scale"] = energy(h * np.exp(h.sum(1) / above)[:, None])
    z, centred = h @ WEIGHT.T + BIAS, h - train.mean(0)
    top, length = z.argmax(1), np.linalg.norm(centred, axis=1)
    margins = [
        [(row[y] - row[c]) / np.linalg.norm(WEIGHT[y] - WEIGHT[c]) for c in range(4) if c != y]
        for row, y in zip(z, top, strict=True)
    ]
    found["fdbd"] = -np.mean(margins, 1) / length
    found["nci"] = -(WEIGHT[top] * centred).sum(1) / length - 1e-4 * np.abs(h).sum(1)
    return found


def test_all_ten_scores_equal_their_definitions():
    score, expected = scorer()[0], reference()
    assert len(NAMES) == len(expected) == 10
    for name in NAMES:
        np.testing.assert_allclose(score(name), expected[name], rtol=1e-5, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("k", [1, 14, 15, 899, 5000])
def test_knn_at_any_k_capped_by_the_bank(k):
    expected = np.sort(cdist(normalize(TEST), normalize(TRAIN)), 1)[:, min(k, 900) - 1]
    np.testing.assert_allclose(scorer(knn_k=k)[0]("knn"), expected, atol=1e-6)


def test_the_bank_is_a_bounded_sample_while_the_moments_use_everything():
    score, fit = scorer(bank_size=100)
    assert fit.bank.shape == (100, 20)
    assert (cdist(fit.bank, TRAIN).min(1) == 0).all()
    np.testing.assert_allclose(score("mahalanobis"), reference()["mahalanobis"], rtol=1e-5)


@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_mahalanobis_is_free_of_scale_and_of_constant_columns(factor):
    def widened(features):
        return np.pad(features * factor, [(0, 0), (0, 1)], constant_values=4096 * factor)

    train = widened(TRAIN).astype(np.float32)
    test = widened(TEST).astype(np.float32).astype(float)
    score = scorer(train, weight=np.pad(WEIGHT, [(0, 0), (0, 1)]))[0]
    assert stats.spearmanr(score("mahalanobis", test), reference()["mahalanobis"])[0] > 0.9999


def test_zero_rows_and_a_class_without_samples_leave_every_score_finite():
    train, test = TRAIN.copy(), TEST.copy()
    train[:3], test[0], train[:, 5] = 0, 0, 0
    score = scorer(train, np.minimum(LABELS, 2))[0]
    for name in NAMES:
        assert np.isfinite(score(name, test)).all(), name


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("scale", {"train": TRAIN - 1}, "never negative"),
        ("mahalanobis", {"labelled": False}, "label"),
        ("rmds", {"train": np.ones_like(TRAIN)}, "the same for all"),
        ("vim", {"vim_dimension": 20}, "below the 20 features"),
        ("vim", {"train": TRAIN[:6], "labels": LABELS[:6]}, "span at most"),
    ],
)
def test_a_score_that_does_not_apply_says_why(name, changes, reason):
    with pytest.raises(InapplicableError, match=reason):
        scorer(**changes)[0](name)
