import mpmath
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from pipeline.scores.curation import curated_log_likelihood, undefined_log_odds
from pipeline.training.objectives import Curation, OutlierExposure


def random_logits(*shape, seed=0, spread=3.0):
    generator = torch.Generator().manual_seed(seed)
    return spread * torch.randn(*shape, generator=generator, dtype=torch.float64)


@mpmath.workdps(4500)
def equations_6_to_9(row, annotators, bias):
    """Written as the paper has them, with enough digits to hold 1 − e^−10000."""
    weights = [mpmath.exp(z) for z in row]
    agree = [(each / mpmath.fsum(weights)) ** annotators for each in weights]
    odds = [mpmath.exp(bias) * (1 - mpmath.fsum(agree)), *agree]
    return [float(mpmath.log(each / mpmath.fsum(odds))) for each in odds]


@pytest.mark.parametrize("gap", [0, 1e-3, 1, 20, 40, 100, 800, 1e4])
@pytest.mark.parametrize(("annotators", "bias"), [(10, 0.0), (10, -18.0), (2, 3.0)])
def test_the_likelihood_matches_high_precision_arithmetic(gap, annotators, bias):
    row = [0.0, gap, -1.5, 0.0]
    expected = torch.tensor([equations_6_to_9(row, annotators, bias)], dtype=torch.float64)
    for dtype, tolerance in [(torch.float64, 1e-12), (torch.float32, 1e-5)]:
        logits = torch.tensor([row], dtype=dtype, requires_grad=True)
        found = curated_log_likelihood(logits, annotators, bias)
        torch.testing.assert_close(found.double(), expected, rtol=tolerance, atol=tolerance)
        assert torch.autograd.grad(found[0, :2].sum(), logits)[0].isfinite().all()


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(2, 30), st.integers(2, 20), st.floats(-30, 30), st.floats(0, 300))
def test_it_sums_to_one_and_the_score_is_its_log_odds(classes, annotators, bias, spread):
    logits = random_logits(8, classes, spread=spread)
    found = curated_log_likelihood(logits, annotators, bias)
    torch.testing.assert_close(found.exp().sum(-1), torch.ones(8, dtype=torch.float64))
    odds = found[:, 0] - found[:, 1:].logsumexp(-1)
    torch.testing.assert_close(undefined_log_odds(logits, annotators, bias), odds)


def test_at_zero_bias_it_is_equations_2_and_3():
    logits = random_logits(20, 5)
    found, agree = curated_log_likelihood(logits, 10, 0.0).exp(), logits.softmax(-1) ** 10
    torch.testing.assert_close(found[:, 1:], agree)
    torch.testing.assert_close(found[:, 0], 1 - agree.sum(-1))


@pytest.mark.parametrize("spread", [0, 1, 30])
def test_gradcheck_also_at_ties(spread):
    logits = random_logits(3, 4, spread=spread).requires_grad_()
    bias = torch.tensor(-2.0, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda z, c: curated_log_likelihood(z, 10, c), (logits, bias))


def test_the_loss_is_equation_10_with_two_separate_means_over_s():
    inliers, outliers, labels = (
        random_logits(6, 4),
        random_logits(11, 4, seed=1),
        torch.arange(6) % 4,
    )
    undefined = (1 - (outliers.softmax(-1) ** 10).sum(-1)).log().mean()
    expected = cross_entropy(inliers, labels) - 0.7 * undefined / 10
    torch.testing.assert_close(Curation(10, 0.7, 0.0, False)(inliers, labels, outliers), expected)


@pytest.mark.parametrize(("annotators", "bias"), [(10, -17.0), (3, 1.5)])
def test_on_scaled_outputs_the_loss_is_equation_10_of_z_undivided(annotators, bias):
    inliers, outliers, labels = random_logits(3, 4), random_logits(2, 4, seed=1), [2, 0, 3]
    rows = [equations_6_to_9(z, annotators, bias) for z in [*inliers.tolist(), *outliers.tolist()]]
    labelled = sum(row[label + 1] for row, label in zip(rows, labels, strict=False)) / 3
    undefined = (rows[3][0] + rows[4][0]) / 2
    loss = Curation(annotators, 0.7, bias, True)
    found = loss(annotators * inliers, torch.tensor(labels), annotators * outliers)
    assert found.item() == pytest.approx(-labelled - 0.7 * undefined, rel=1e-9)


def test_outlier_exposure_is_the_cross_entropy_to_uniform():
    inliers, outliers, labels = (
        random_logits(6, 4),
        random_logits(11, 4, seed=1),
        torch.arange(6) % 4,
    )
    uniform = torch.full_like(outliers, 0.25)
    expected = cross_entropy(inliers, labels) + 0.5 * cross_entropy(outliers, uniform)
    torch.testing.assert_close(OutlierExposure(0.5)(inliers, labels, outliers), expected)
