"""KL matching: the KL divergence from a prediction to the nearest class's mean prediction."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from pipeline.scores.declaration import InapplicableError, fitted, member_score
from pipeline.scores.probabilities import entropy_of

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.scores.fit import Fit, Head


_MOST_CLASSES = 5000
"""The limit on classes, at which the (classes, classes) table of templates takes 200 MB."""


class Templates(NamedTuple):
    """The log of the mean softmax output for each predicted class, over the feature bank."""

    logs: Tensor


@fitted(Templates)
def templates(fit: Fit, head: Head) -> Templates:
    """Average the softmax outputs of the feature bank by predicted class. It needs no labels."""
    classes = len(head.bias)
    if classes > _MOST_CLASSES:
        raise InapplicableError(f"It supports at most {_MOST_CLASSES:,} classes.")
    sums = head.bias.new_zeros(classes, classes)
    for h in fit.bank.split(1024):
        p = head(h.double()).softmax(-1)
        sums.index_add_(0, p.argmax(-1), p)
    sums = sums[sums.sum(-1) > 0]
    return Templates((sums / sums.sum(-1, keepdim=True)).clamp(min=1e-300).log())


@member_score(
    label="KL matching",
    definition="The smallest KL(p ‖ d) over the classes' mean predictions d on the training images",
    paper="Hendrycks et al., 2022",
    uses={"templates": templates},
    works_on_logits=True,
    optional=True,
    position=24,
)
def kl_matching(features: Tensor, head: Head, templates: Templates) -> Tensor:
    """KL divergence is cross-entropy minus entropy."""
    p = head(features).softmax(-1)
    return -(p @ templates.logs.T).amax(-1) - entropy_of(p)
