"""A network's gradient in its input, for the scores that perturb images."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from pipeline.scores.declaration import InapplicableError

if TYPE_CHECKING:
    from torch import Tensor

Forward = Callable[["Tensor"], tuple["Tensor", "Tensor"]]
"""From network inputs to logits and features. It leaves its input as it was."""


def input_gradient(
    network: Forward, images: Tensor, objective: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Each image's gradient of one value of its logits, and the features of that pass."""
    import torch

    images, gradient = images.detach().requires_grad_(), None
    with torch.enable_grad():
        logits, features = network(images)
        if logits.requires_grad:
            # On the CPU, since not every device has float64.
            total = objective(logits.cpu()).sum()
            [gradient] = torch.autograd.grad(total, images, allow_unused=True)
    if gradient is None:
        raise InapplicableError("No gradient reaches its input, as under no_grad or detach.")
    if not gradient.isfinite().all():
        raise InapplicableError("Its gradient is not finite.")
    return gradient, features.detach()
