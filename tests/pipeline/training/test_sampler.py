import math

import pytest
import torch

from pipeline.training.optimisers import SGHMC, Schedule, Snapshot
from pipeline.training.settings import TrainSettings, layered


@pytest.mark.parametrize("temperature", [1.0, 0.1])
@pytest.mark.parametrize(("friction", "lr"), [(1.0, 0.02), (0.9, 0.02), (0.1, 0.004)])
def test_it_recovers_a_gaussian_posterior(temperature, friction, lr):
    """A quadratic mean loss and the prior make a Gaussian; 6,000 chains run side by side."""
    size, decay = 50, 0.3
    curvature, centre = torch.tensor([[2.0, 0.8], [0.8, 1.0]]), torch.tensor([1.0, -2.0])
    precision = curvature + decay * torch.eye(2)
    theta = torch.zeros(6000, 2, requires_grad=True)
    generator = torch.Generator().manual_seed(0)
    sampler = SGHMC([theta], lr, size, friction, temperature, decay, generator)
    for _ in range(450):
        theta.grad = (theta.detach() - centre) @ curvature
        sampler.step()
    covariance = precision.inverse() * temperature / size
    mean = precision.inverse() @ curvature @ centre
    spread = float(covariance.diagonal().max())
    torch.testing.assert_close(theta.detach().mean(0), mean, rtol=0, atol=0.06 * spread**0.5)
    torch.testing.assert_close(theta.detach().T.cov(), covariance, rtol=0, atol=0.06 * spread)


def test_without_noise_it_is_sgd_with_momentum():
    ours, theirs = (torch.ones(4, requires_grad=True) for _ in range(2))
    optimisers = {
        ours: SGHMC([ours], 0.1, 100, friction=0.25, temperature=0, weight_decay=0.01),
        theirs: torch.optim.SGD([theirs], 0.1, momentum=0.75, weight_decay=0.01),
    }
    for theta, optimiser in optimisers.items():
        for _ in range(10):
            optimiser.zero_grad()
            (theta * torch.arange(4)).sin().sum().backward()
            optimiser.step()
    torch.testing.assert_close(ours, theirs)


def test_channels_last_weights_each_get_their_own_noise():
    weights = [torch.zeros(8, 4, 3, 3).contiguous(memory_format=torch.channels_last) for _ in "ab"]
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    SGHMC(weights, 0.5, 1, friction=1.0, generator=torch.Generator().manual_seed(0)).step()
    values = torch.stack(weights)
    assert len(values.unique()) == values.numel()
    assert values.std().item() == pytest.approx(1, abs=0.1)


def schedule(**given):
    return Schedule(TrainSettings.resolve(layered({"data": "d", "outliers": "o"}, given)))


def test_paper_2s_schedule():
    found = schedule(preset="paper2-bnn-cifar10")
    assert [draw.epoch for draw in found.members()] == [
        50 * cycle + epoch for cycle in range(4) for epoch in (48, 49, 50)
    ]
    assert [e for e in range(1, 61) if found.temperature(e) == 0.1] == [46, 47, 48, 49, 50]
    for step in (0, 1, 2600, 4999, 5000, 12345):
        expected = 0.25 * (1 + math.cos(math.pi * (step % 5000) / 5000))
        assert found.learning_rate(step // 100 + 1, step % 100 / 100) == pytest.approx(expected)


def test_paper_1s_schedule():
    found = schedule(preset="paper1-resnet50")
    rates = [found.learning_rate(epoch, 0.5) for epoch in (1, 30, 31, 60, 61, 90)]
    assert rates == pytest.approx([0.1, 0.1, 0.01, 0.01, 0.001, 0.001])
    assert found.members() == [Snapshot(chain, 90) for chain in range(1, 6)]


def test_few_samples_spread_over_chains_and_cycles_and_more_keep_their_numbers():
    shape = {"method": "bnn", "epochs": 10, "cycles": 2, "chains": 2, "samples_per_cycle": 2}
    few = schedule(**shape, members=4).members()
    assert few == [(1, 5), (1, 10), (2, 5), (2, 10)]
    assert schedule(**shape, members=6).members(few) == [*few, (1, 9), (2, 9)]
