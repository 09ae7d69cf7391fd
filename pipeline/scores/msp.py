"""The maximum softmax probability, of a member and of the ensemble."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.scores.declaration import ensemble_score, member_score
from pipeline.scores.probabilities import other_mass

if TYPE_CHECKING:
    from torch import Tensor


@member_score(label="MSP", definition="1 − max p", paper="Hendrycks & Gimpel, 2017", position=1)
def msp(logits: Tensor) -> Tensor:
    """Summed from the other classes, so that rounding does not tie confident samples."""
    return other_mass(logits.softmax(-1))


@ensemble_score(
    label="Ensemble MSP",
    definition="1 − max p̄",
    paper="Lakshminarayanan et al., 2017",
    counterpart="msp",
    position=1,
)
def ens_msp(mean_probabilities: Tensor) -> Tensor:
    """`msp` of the members' mean prediction."""
    return other_mass(mean_probabilities)
