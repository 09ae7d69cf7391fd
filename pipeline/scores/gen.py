"""GEN, the generalised entropy."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.scores.declaration import member_score
from pipeline.scores.probabilities import other_mass, top_mask

if TYPE_CHECKING:
    from torch import Tensor


@member_score(
    label="GEN",
    definition="Σ p^0.1 (1 − p)^0.1 over the top 100 classes",
    paper="Liu et al., 2023",
    position=5,
)
def gen(logits: Tensor) -> Tensor:
    """For precision, the top class's 1 − p is computed as the sum of the others."""
    p = logits.softmax(-1)
    rest = other_mass(p).unsqueeze(-1)
    if p.shape[-1] > 100:
        p = p.topk(100, sorted=False).values
    return ((p * rest.where(top_mask(p), 1 - p)).log() / 10).exp().sum(-1)
