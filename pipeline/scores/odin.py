"""ODIN: the softmax score with temperature scaling and input perturbation."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from pipeline.scores.declaration import (
    Forward,
    InapplicableError,
    Setting,
    member_score,
    perturbation,
)
from pipeline.scores.probabilities import other_mass, top_mask

if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import Tensor


TEMPERATURE = Setting(
    "odin_temperature",
    float,
    1000.0,
    "ODIN's softmax temperature.",
    {"ge": 1e-3, "le": 1e6},
    candidates=(1, 10, 100, 1000),
)
EPSILON = Setting(
    "odin_epsilon",
    float,
    0.0014,
    "ODIN's perturbation size ε, for pixels from 0 to 1.",
    {"ge": 0, "le": 1},
    candidates=(0.0014, 0.0028),
)


def in_float64(values: Tensor) -> Tensor:
    """Convert values on their device, or on the CPU for MPS, which lacks float64."""
    return (values.cpu() if values.is_mps else values).double()


def nan_unless_finite(values: Tensor, gradient: Tensor) -> Tensor:
    """Mark the images whose gradient is not finite. To raise here would wait for the device."""
    is_finite = gradient.isfinite().flatten(1).all(-1)
    return values.masked_fill(~is_finite.to(values.device), math.nan)


def input_gradient(
    network: Forward, images: Tensor, objective: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """The gradient of `objective(logits)` with respect to the images, and their features."""
    import torch

    images, gradient = images.detach().requires_grad_(), None
    with torch.enable_grad():
        logits, features = network(images)
        if logits.requires_grad:
            total = objective(logits).sum()
            [gradient] = torch.autograd.grad(total, images, allow_unused=True)
    if gradient is None:
        raise InapplicableError("No gradient reaches its input, as under no_grad or detach.")
    return gradient, features.detach()


@perturbation(settings=[TEMPERATURE, EPSILON])
def perturbed_msp(
    images: Tensor, network: Forward, std: Tensor, odin_temperature: float, odin_epsilon: float
) -> Tensor:
    """1 − max softmax(z/T) of x + ε sign ∇ log max softmax(z/T)."""

    def log_odds(logits: Tensor) -> Tensor:
        # Its gradient has the signs of that of log max p, and does not vanish as p nears 1.
        z = in_float64(logits) / odin_temperature
        top = top_mask(z)
        return z.masked_fill(~top, 0).sum(-1) - z.masked_fill(top, -math.inf).logsumexp(-1)

    gradient, _ = input_gradient(network, images, log_odds)
    logits, _ = network(images + odin_epsilon * gradient.sign() / std)
    probabilities = (in_float64(logits) / odin_temperature).softmax(-1)
    return nan_unless_finite(other_mass(probabilities), gradient)


@member_score(
    label="ODIN",
    definition="1 − max softmax(z/T), after a step of ε on each pixel that raises that maximum",
    paper="Liang et al., 2018",
    uses={"perturbed": perturbed_msp},
    optional=True,
    position=18,
)
def odin(perturbed: Tensor) -> Tensor:
    """The step raises the confidence more on ID images than on others."""
    return perturbed
