"""SHE, the simplified Hopfield energy."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from pipeline.scores.declaration import InapplicableError, fitted, member_score

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.scores.fit import Fit, Head


class Patterns(NamedTuple):
    """For each class, the mean feature of its correctly classified samples in the bank."""

    means: Tensor


@fitted(Patterns)
def class_patterns(fit: Fit, head: Head) -> Patterns:
    """Compute each class's mean feature over its correctly classified samples in the bank."""
    fit = fit.labelled
    sums, counts = head.weight.new_zeros(head.weight.shape), head.bias.new_zeros(len(head.bias))
    for h, labels in zip(fit.bank.split(1024), fit.bank_classes.long().split(1024), strict=True):
        correct = head(h.double()).argmax(-1) == labels
        sums.index_add_(0, labels[correct], h[correct].double())
        counts += labels[correct].bincount(minlength=len(counts))
    if not counts.all():
        raise InapplicableError(
            "It needs a correctly classified fit sample of every class, and class "
            f"{int(counts.argmin())} has none."
        )
    return Patterns(sums / counts[:, None])


@member_score(
    label="SHE",
    definition="−h·(the mean h of the training images that are correctly classified as ŷ)",
    paper="Zhang et al., 2023",
    uses={"patterns": class_patterns},
    labels_index_head=True,
    optional=True,
    position=21,
)
def she(features: Tensor, head: Head, patterns: Patterns) -> Tensor:
    """Minus the inner product with the predicted class's pattern."""
    return -(features * patterns.means[head(features).argmax(-1)]).sum(-1)
