"""GradNorm: the size of the gradient, in the head's weights, of KL(uniform ‖ p)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.scores.declaration import member_score

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.scores.fit import Head


@member_score(
    label="GradNorm",
    definition="−‖h‖₁ ‖p − 1/C‖₁, for C classes: the L1 norm of a gradient in W",
    paper="Huang et al., 2021",
    optional=True,
    position=23,
)
def gradnorm(features: Tensor, head: Head) -> Tensor:
    """The gradient is the outer product (p − 1/C) hᵀ, so it takes no backward pass."""
    excess = head(features).softmax(-1) - 1 / len(head.bias)
    return -features.abs().sum(-1) * excess.abs().sum(-1)
