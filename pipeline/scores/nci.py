"""NCI: the alignment of a feature with its predicted class's weight vector (neural collapse)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.scores.declaration import Setting, member_score
from pipeline.scores.fit import unit

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.scores.fit import Fit, Head


ALPHA = Setting(
    "nci_alpha",
    float,
    1e-4,
    "The weight α of the L1 norm in NCI.",
    {"ge": 0},
    (0, 1e-4, 1e-3, 1e-2),
)


@member_score(
    label="NCI",
    definition="−w_ŷ·(h − μ)/‖h − μ‖ − α‖h‖₁",
    paper="Liu & Qin, 2025",
    settings=[ALPHA],
    position=16,
)
def nci(features: Tensor, fit: Fit, head: Head, nci_alpha: float) -> Tensor:
    """ID features align with their class's weight vector, and have a large norm."""
    alignment = (head.weight[head(features).argmax(-1)] * unit(features - fit.mean)).sum(-1)
    return -alignment - nci_alpha * features.abs().sum(-1)
