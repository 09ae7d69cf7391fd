"""ASH-S: the energy of pruned and rescaled features."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.scores.declaration import Setting, member_score

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.scores.fit import Head


PERCENTILE = Setting(
    "ash_percentile",
    float,
    65.0,
    "The percentile of each sample's activations below which ASH prunes.",
    {"ge": 0, "lt": 100},
    candidates=(65, 70, 75, 80, 85, 90, 95),
)


@member_score(
    label="ASH",
    definition="As `scale`, but with h set to 0 below its percentile (ASH-S)",
    paper="Djurisic et al., 2023",
    settings=[PERCENTILE],
    optional=True,
    position=19,
)
def ash(features: Tensor, head: Head, ash_percentile: float) -> Tensor:
    """Where the features that are kept have no positive sum, they are not rescaled."""
    width = head.weight.shape[1]
    top, places = features.topk(max(1, width - round(width * ash_percentile / 100)))
    kept = top.sum(-1, keepdim=True)
    ratio = (features.sum(-1, keepdim=True) / kept).masked_fill(kept <= 0, 0)
    return -head((0 * features).scatter(-1, places, top * ratio.exp())).logsumexp(-1)
