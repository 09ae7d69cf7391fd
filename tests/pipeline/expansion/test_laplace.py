"""The last layer's posterior, against dense matrices from autograd and against laplace-torch."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar
from torch import nn

from pipeline.expansion.laplace import LastLayer, Posterior

CLASSES, WIDTH, SAMPLES = 3, 4, 60


@pytest.fixture(scope="module")
def case():
    """A layer, its features and labels, and some other features."""
    generator = torch.Generator().manual_seed(0)
    weight, bias, features = (
        torch.randn(shape, generator=generator, dtype=torch.float64)
        for shape in ((CLASSES, WIDTH), (CLASSES,), (SAMPLES + 5, WIDTH))
    )
    layer = LastLayer(weight, bias, torch.eye(CLASSES, dtype=torch.float64))
    features, others = (features + 0.5).relu().split(SAMPLES)
    return layer, features, layer.logits(features).argmax(-1), 2 * others


class UnitNoise:
    """A generator whose noise is one unit vector, since a draw is linear in its noise."""

    def __init__(self, place):
        self.rest = np.eye(CLASSES * (WIDTH + 1))[place]

    def standard_normal(self, shape):
        noise, self.rest = np.split(self.rest, [np.prod(shape)])
        return noise.reshape(shape)


def logit_covariances(posterior, features):
    """Exactly those of the draws: (samples, classes, classes)."""
    draws = [posterior.sample(UnitNoise(place)) for place in range(CLASSES * (WIDTH + 1))]
    steps = torch.stack([each.logits(features) for each in draws])
    steps -= posterior.layer.logits(features)
    return torch.einsum("dni,dnj->nij", steps, steps)


def centred(covariances):
    centring = torch.eye(CLASSES, dtype=torch.float64) - 1 / CLASSES
    return centring @ covariances @ centring


def best_precision(log_marginal_likelihood):
    found = minimize_scalar(lambda x: -float(log_marginal_likelihood(np.exp(x))), bounds=(-9, 9))
    return np.exp(found.x)


def test_the_posterior_equals_its_dense_definition(case):
    layer, features, labels, others = case
    posterior = Posterior(layer, features.split(25))

    def loss(bias):
        return nn.functional.cross_entropy(
            features @ layer.weight.T + bias, labels, reduction="sum"
        )

    of_bias = torch.autograd.functional.hessian(loss, layer.bias)
    hessian = torch.block_diag(torch.kron(of_bias, features.T @ features / SAMPLES), of_bias)
    theta, identity = torch.cat([layer.weight.flatten(), layer.bias]), torch.eye(len(hessian))

    def log_marginal_likelihood(delta):
        prior = len(theta) * np.log(delta) - delta * theta @ theta
        return (prior - (hessian + delta * identity.double()).logdet()) / 2

    delta = best_precision(log_marginal_likelihood)
    assert posterior.prior_precision == pytest.approx(delta, rel=1e-4)
    ones = torch.eye(CLASSES, dtype=torch.float64)
    jacobians = torch.stack([torch.cat([torch.kron(ones, h[None]), ones], 1) for h in others])
    expected = jacobians @ (hessian + delta * identity.double()).inverse() @ jacobians.mT
    np.testing.assert_allclose(logit_covariances(posterior, others), centred(expected), 1e-4, 1e-6)


@pytest.mark.filterwarnings("ignore")
def test_the_predictive_agrees_with_laplace_torch(case):
    laplace = pytest.importorskip("laplace", reason="laplace-torch is not installed")
    layer, features, labels, others = case
    model = nn.Sequential(nn.Identity(), nn.Linear(WIDTH, CLASSES)).double()
    model[1].load_state_dict({"weight": layer.weight, "bias": layer.bias})
    theirs = laplace.Laplace(model, "classification", "last_layer", "kron")
    theirs.fit(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(features, labels), 25))
    ours = Posterior(layer, features.split(25))

    delta = best_precision(lambda x: theirs.log_marginal_likelihood(torch.tensor(x)).detach())
    assert ours.prior_precision == pytest.approx(delta, rel=1e-4)
    theirs.prior_precision = torch.tensor(delta)
    _, covariances = theirs._glm_predictive_distribution(others)
    np.testing.assert_allclose(logit_covariances(ours, others), centred(covariances), 1e-4, 1e-6)

    torch.manual_seed(0)
    expected = theirs(others, pred_type="glm", link_approx="mc", n_samples=100_000)
    generator = np.random.default_rng(0)
    found = torch.stack([ours.sample(generator).logits(others).softmax(-1) for _ in range(4000)])
    np.testing.assert_allclose(found.mean(0), expected, atol=0.015)
    assert (layer.logits(others).softmax(-1) - expected).abs().max() > 0.05


def test_one_logit_has_the_curvature_of_logistic_regression(case):
    layer, features, *_ = case
    halves = torch.tensor([[-0.5], [0.5]], dtype=torch.float64)
    posterior = Posterior(LastLayer(layer.weight[:1], None, halves), [features])
    p = (features @ layer.weight[0]).sigmoid()
    assert float(posterior.outputs.values) == pytest.approx(float((p * (1 - p)).sum()))
    assert not posterior.sample(np.random.default_rng(0)).weight.equal(layer.weight[:1])
