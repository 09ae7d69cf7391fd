"""SCALE: the energy of rescaled features."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.scores.declaration import InapplicableError, Setting, member_score

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.scores.fit import Fit, Head


PERCENTILE = Setting(
    "scale_percentile",
    float,
    85.0,
    "The percentile of each sample's activations that sets SCALE's factor.",
    {"gt": 0, "lt": 100},
    candidates=(65, 70, 75, 80, 85, 90, 95),
)


@member_score(
    label="SCALE",
    definition="The energy after h · exp(Σh / Σ of h above its percentile)",
    paper="Xu et al., 2024",
    settings=[PERCENTILE],
    position=14,
)
def scale(features: Tensor, fit: Fit, head: Head, scale_percentile: float) -> Tensor:
    """A row of zeros is left as it is."""
    if fit.least < 0:
        raise InapplicableError("It is defined only for features that are never negative.")
    top = features.topk(max(1, fit.width - round(fit.width * scale_percentile / 100))).values
    kept = top.sum(-1, keepdim=True)
    factor = (features.sum(-1, True) / kept.masked_fill(kept == 0, 1)).exp()
    return -head(features * factor).logsumexp(-1)
