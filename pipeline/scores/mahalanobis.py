"""The Mahalanobis distance to the nearest class. Version 1 has no shrinkage."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.scores.declaration import member_score
from pipeline.scores.fit import unit
from pipeline.scores.gaussians import Gaussians, class_gaussians

if TYPE_CHECKING:
    from torch import Tensor


@member_score(
    label="Mahalanobis",
    definition="The least squared distance to a class's Gaussian, with a shared covariance",
    paper="Lee et al., 2018",
    version=2,
    uses={"classes": class_gaussians},
    position=8,
)
def mahalanobis(features: Tensor, classes: Gaussians) -> Tensor:
    """min over classes of (h − μ_c)ᵀ Σ⁻¹ (h − μ_c)."""
    return classes.nearest(features)


@member_score(
    label="Mahalanobis, unit norm",
    definition="`mahalanobis` on h at unit norm",
    paper="Müller & Hein, 2025",
    version=2,
    uses={"classes": class_gaussians.given(norm=True)},
    position=9,
)
def mahalanobis_norm(features: Tensor, classes: Gaussians) -> Tensor:
    """The same on the unit sphere, where the features' lengths play no part."""
    return classes.nearest(unit(features))


_unshrunk = class_gaussians.given(shrink=False)
mahalanobis_1 = mahalanobis.earlier(1, uses={"classes": _unshrunk})
mahalanobis_norm_1 = mahalanobis_norm.earlier(1, uses={"classes": _unshrunk.given(norm=True)})
