"""The largest logit."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.scores.declaration import member_score

if TYPE_CHECKING:
    from torch import Tensor


@member_score(
    label="Max logit",
    definition="−max z",
    paper="Hendrycks et al., 2022",
    needs_raw_logits=True,
    position=4,
)
def max_logit(logits: Tensor) -> Tensor:
    """Negated, so that higher means more OOD."""
    return -logits.amax(-1)
