"""RMDS, the relative Mahalanobis distance. Version 1 has no shrinkage."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.scores.declaration import member_score
from pipeline.scores.fit import unit
from pipeline.scores.gaussians import Gaussians, overall_gaussian
from pipeline.scores.mahalanobis import (
    mahalanobis,
    mahalanobis_1,
    mahalanobis_norm,
    mahalanobis_norm_1,
)

if TYPE_CHECKING:
    from torch import Tensor


@member_score(
    label="RMDS",
    definition="`mahalanobis`, less the squared distance to one Gaussian of all data",
    paper="Ren et al., 2021",
    version=2,
    uses={"to_class": mahalanobis, "overall": overall_gaussian},
    position=10,
)
def rmds(features: Tensor, to_class: Tensor, overall: Gaussians) -> Tensor:
    """The subtraction cancels the directions in which the classes don't differ."""
    return to_class - overall.nearest(features)


@member_score(
    label="RMDS, unit norm",
    definition="`rmds` on h at unit norm",
    paper="Müller & Hein, 2025",
    version=2,
    uses={"to_class": mahalanobis_norm, "overall": overall_gaussian.given(norm=True)},
    position=11,
)
def rmds_norm(features: Tensor, to_class: Tensor, overall: Gaussians) -> Tensor:
    """The same on the unit sphere."""
    return to_class - overall.nearest(unit(features))


_unshrunk = overall_gaussian.given(shrink=False)
rmds_1 = rmds.earlier(1, uses={"to_class": mahalanobis_1, "overall": _unshrunk})
rmds_norm_1 = rmds_norm.earlier(
    1, uses={"to_class": mahalanobis_norm_1, "overall": _unshrunk.given(norm=True)}
)
