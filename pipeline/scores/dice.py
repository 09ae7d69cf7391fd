"""DICE: the energy under a head that keeps only the weights that contribute most."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from pipeline.scores.declaration import InapplicableError, Setting, fitted, member_score

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.scores.fit import Fit, Head


PERCENTILE = Setting(
    "dice_percentile",
    float,
    90.0,
    "The percentage of the head's weights that DICE drops.",
    {"ge": 0, "lt": 100},
    candidates=(10, 30, 50, 70, 90),
)


class SparseHead(NamedTuple):
    """The head's weights, with zeros for those that are dropped."""

    weight: Tensor
    bias: Tensor


@fitted(SparseHead, settings=[PERCENTILE], stored=False)
def sparse_head(fit: Fit, head: Head, dice_percentile: float) -> SparseHead:
    """Zero the weights whose contribution (weight × mean feature) is not above the percentile."""
    import numpy as np

    contributions = head.weight * fit.mean
    kept = contributions > float(np.percentile(contributions.cpu().numpy(), dice_percentile))
    if not kept.any():
        raise InapplicableError("It drops every weight. Lower the setting dice_percentile.")
    return SparseHead(head.weight * kept, head.bias)


@member_score(
    label="DICE",
    definition="The energy with only those weights whose W·μ, element by element, is above a "
    "percentile",
    paper="Sun & Li, 2022",
    uses={"sparse": sparse_head},
    optional=True,
    position=20,
)
def dice(features: Tensor, sparse: SparseHead) -> Tensor:
    """The weights that matter little on ID images add only noise on others."""
    return -(features @ sparse.weight.T + sparse.bias).logsumexp(-1)
