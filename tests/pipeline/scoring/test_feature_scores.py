import contextlib

import numpy as np
import pytest
import torch
from scipy import special, stats
from scipy.spatial.distance import cdist
from sklearn.covariance import LedoitWolf
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from pipeline.scores.declaration import InapplicableError
from pipeline.scores.fit import Head
from pipeline.scores.registry import SCORES
from pipeline.scores.scorer import FeatureScorer
from pipeline.scores.settings import ScoreSettings
from pipeline.scores.vim import residual_space

NAMES = [name for name, score in SCORES.items() if "features" in score.needs]
RNG = np.random.default_rng(0)
LABELS = RNG.integers(4, size=900)
CENTRES = RNG.uniform(0, 3, (4, 20))
TRAIN = np.abs(CENTRES[LABELS] + RNG.normal(size=(900, 20))).astype(np.float32)
TEST = np.abs(RNG.normal(1.5, 1.5, (200, 20))).astype(np.float32).astype(float)
WEIGHT, BIAS = CENTRES - CENTRES.mean(0), RNG.normal(size=4)


def scorer(train=TRAIN, labels=LABELS, weight=WEIGHT, labelled=True, first=False, **changes):
    """With `first`, the scores have no small-sample correction."""
    settings = ScoreSettings.newest(**{"knn_k": 7, "small_sample_correction": not first} | changes)
    head = Head(torch.tensor(weight), torch.tensor(np.resize(BIAS, len(weight))))
    classes = torch.tensor(labels) if labelled else None
    fitted = FeatureScorer(torch.tensor(train), classes, head, settings)
    return lambda name, test=TEST: fitted(name, torch.tensor(test)).numpy(), fitted.fit


def nci(train, h):
    centred, top = h - train.mean(0), (h @ WEIGHT.T + BIAS).argmax(1)
    return -(WEIGHT[top] * normalize(centred)).sum(1) - 1e-4 * np.abs(h).sum(1)


def standardised(values, of_fit):
    return (values - of_fit.mean()) / of_fit.std()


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
    found["nci"] = nci(train, h)
    distance = standardised(of_unit[0], distances(normalize(train), normalize(train))[0])
    found["fused"] = (distance + standardised(found["nci"], nci(train, train))) / 2
    return found


def test_on_ample_data_all_scores_equal_their_definitions():
    score, expected = scorer()[0], reference()
    assert set(NAMES) == set(expected)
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
        ("rmds", {"labelled": False}, "label"),
        ("rmds", {"train": np.ones_like(TRAIN)}, "the same for all"),
        ("vim", {"vim_dimension": 20}, "below the 20 features"),
        ("vim", {"train": TRAIN[:6], "labels": LABELS[:6], "first": True}, "span at most"),
        ("fused", {"train": TRAIN[:4], "labels": np.arange(4)}, "two fit samples"),
    ],
)
def test_a_score_that_does_not_apply_says_why(name, changes, reason):
    with pytest.raises(InapplicableError, match=reason):
        scorer(**changes)[0](name)


def test_on_ample_data_the_correction_changes_no_bit():
    old, new = scorer(first=True, knn_k=None)[0], scorer(knn_k=None)[0]
    for name in NAMES:
        np.testing.assert_array_equal(old(name), new(name), err_msg=name)


def shrunk_distances(train, labels, test):
    means = np.stack([train[labels == c].mean(0) for c in range(4)])
    within = LedoitWolf(assume_centered=True).fit(train - means[labels]).covariance_
    total = within + np.cov(means[labels].T, ddof=0)
    nearest = cdist(test, means, "mahalanobis", VI=np.linalg.inv(within)).min(1) ** 2
    background = cdist(test, [train.mean(0)], "mahalanobis", VI=np.linalg.inv(total))[:, 0] ** 2
    return nearest, nearest - background


@pytest.mark.parametrize("each", [3, 5, 25])
def test_on_scarce_data_the_scores_shrink_and_use_held_out_images(each):
    rows = np.concatenate([np.flatnonzero(c == LABELS)[:each] for c in range(4)])
    score, train, labels = (
        scorer(TRAIN[rows], LABELS[rows])[0],
        TRAIN[rows].astype(float),
        LABELS[rows],
    )
    found = dict(zip(["mahalanobis", "rmds"], shrunk_distances(train, labels, TEST), strict=True))
    on_sphere = normalize(train)
    of_unit = shrunk_distances(on_sphere, labels, normalize(TEST))
    found |= dict(zip(["mahalanobis_norm", "rmds_norm"], of_unit, strict=True))
    folds = [np.arange(len(rows)) % 5 == fold for fold in range(5)]
    held_out = [shrunk_distances(on_sphere[~f], labels[~f], on_sphere[f])[0] for f in folds]
    distance = standardised(of_unit[0], np.concatenate(held_out))
    found["fused"] = (distance + standardised(nci(train, TEST), nci(train, train))) / 2

    def residual(fit, h):
        offset = np.linalg.pinv(WEIGHT) @ BIAS
        outside = np.linalg.svd(fit + offset)[2][min(10, len(rows) // 2) :].T
        return np.linalg.norm((h + offset) @ outside, axis=1)

    usual = np.concatenate([residual(train[~f], train[f]) for f in folds]).mean()
    alpha = (train @ WEIGHT.T + BIAS).max(1).mean() / usual
    found["vim"] = alpha * residual(train, TEST) - special.logsumexp(TEST @ WEIGHT.T + BIAS, 1)
    for name, expected in found.items():
        np.testing.assert_allclose(score(name), expected, rtol=1e-5, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("count", [1, 2, 4, 5, 8])
def test_a_handful_of_fit_images_gives_finite_scores_or_a_reason(count):
    score = scorer(TRAIN[:count], np.arange(count) % 4, knn_k=None)[0]
    for name in NAMES:
        with contextlib.suppress(InapplicableError):
            assert np.abs(score(name)).max() < 1e6, name


@pytest.mark.parametrize(("smallest", "k"), [(1, 1), (20, 5), (74, 18), (75, 50)])
def test_k_fits_the_smallest_class(smallest, k):
    rows = np.r_[np.flatnonzero(LABELS > 0), np.flatnonzero(LABELS == 0)[:smallest]]
    expected = np.sort(cdist(normalize(TEST), normalize(TRAIN[rows])), 1)[:, k - 1]
    found = scorer(TRAIN[rows], LABELS[rows], knn_k=None)[0]("knn")
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_fdbd_takes_21000_classes_without_a_table_of_their_pairs():
    weight, h = np.random.default_rng(1).normal(size=(21_000, 20)), TEST[:9]
    z = h @ weight.T + np.resize(BIAS, len(weight))
    margins = (z.max(1, keepdims=True) - z) / cdist(weight[z.argmax(1)], weight).clip(1e-9)
    expected = -margins.sum(1) / 20_999 / np.linalg.norm(h - TRAIN.astype(float).mean(0), axis=1)
    np.testing.assert_allclose(scorer(weight=weight)[0]("fdbd", h), expected, rtol=1e-9)


@pytest.mark.parametrize("rank", [20, 12])
def test_vims_origin_for_a_tall_head_is_the_pseudoinverses(rank):
    rng = np.random.default_rng(1)
    weight, bias = rng.normal(size=(9000, rank)) @ rng.normal(size=(rank, 20)), rng.random(9000)
    fitted = FeatureScorer(torch.tensor(TRAIN), None, Head(*map(torch.tensor, (weight, bias))))
    origin = fitted.state(residual_space).origin
    np.testing.assert_allclose(origin, -np.linalg.pinv(weight, 1e-10) @ bias, 1e-8, 1e-14)
