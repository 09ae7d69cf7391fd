"""fDBD: the distance to the decision boundaries."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from pipeline.scores.declaration import fitted, member_score
from pipeline.scores.fit import length

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.scores.fit import Fit, Head


_MOST_TABULATED = 2048
"""Up to this many classes, a table of every pair is small (32 MB), and faster to look up."""


class ClassDistances(NamedTuple):
    """‖w_i − w_j‖: a table, or for many classes the mean weight c and each ‖w − c‖²."""

    table: Tensor
    centre: Tensor
    squares: Tensor

    def of(self, classes: Tensor, head: Head) -> Tensor:
        """The distances from `classes` to every class. Infinite where two weights are equal."""
        if len(self.table):
            return self.table[classes]
        centred = head.weight[classes] - self.centre
        products = centred @ head.weight.T - (centred * self.centre).sum(-1, keepdim=True)
        both = self.squares[classes][:, None] + self.squares
        squared = both - 2 * products
        return squared.masked_fill(squared <= 1e-12 * both, math.inf).sqrt()


@fitted(ClassDistances, version=2)
def class_distances(head: Head) -> ClassDistances:
    """The distances between the classes' weights, in memory that grows linearly with them."""
    import torch

    weight, nothing = head.weight, head.weight.new_empty(0)
    if len(weight) > _MOST_TABULATED:
        centre = weight.mean(0)
        squares = [(rows - centre).square().sum(-1) for rows in weight.split(_MOST_TABULATED)]
        return ClassDistances(nothing, centre, torch.cat(squares))
    table = torch.cdist(weight, weight, compute_mode="donot_use_mm_for_euclid_dist")
    return ClassDistances(table.masked_fill(table == 0, math.inf), nothing, nothing)


@member_score(
    label="fDBD",
    definition="Minus the mean distance to the decision boundaries, over ‖h − μ‖",
    paper="Liu & Qin, 2024",
    uses={"distances": class_distances},
    position=15,
)
def fdbd(features: Tensor, fit: Fit, head: Head, distances: ClassDistances) -> Tensor:
    """The distance to the boundary of classes i and j is their logit gap over ‖w_i − w_j‖."""
    logits = head(features)
    margins = (logits.amax(-1, keepdim=True) - logits) / distances.of(logits.argmax(-1), head)
    spread = length(features - fit.mean).clamp(min=1e-30)
    return -margins.sum(-1) / (len(head.bias) - 1) / spread
