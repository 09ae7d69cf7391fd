"""The free energy of the logits."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.scores.declaration import member_score

if TYPE_CHECKING:
    from torch import Tensor


@member_score(
    label="Energy",
    definition="−LSE(z)",
    paper="Liu et al., 2020",
    needs_raw_logits=True,
    position=3,
)
def energy(logits: Tensor) -> Tensor:
    """Free energy, −log Σ exp z."""
    return -logits.logsumexp(-1)
