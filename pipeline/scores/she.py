"""SHE, the simplified Hopfield energy."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from pipeline.scores.declaration import InapplicableError, fitted, member_score

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.scores.fit import Fit, Head


class Patterns(NamedTuple):
    """For each class, the mean feature of the bank's images that are rightly given it."""

    means: Tensor


@fitted(Patterns)
def class_patterns(fit: Fit, head: Head) -> Patterns:
    """The patterns that the Hopfield network stores."""
    if fit.bank_labels is None:
        raise InapplicableError("It needs a label for every fit image.")
    sums, counts = head.weight.new_zeros(head.weight.shape), head.bias.new_zeros(len(head.bias))
    for h, labels in zip(fit.bank.split(1024), fit.bank_labels.long().split(1024), strict=True):
        right = head(h.double()).argmax(-1) == labels
        sums.index_add_(0, labels[right], h[right].double())
        counts += labels[right].bincount(minlength=len(counts))
    if not counts.all():
        raise InapplicableError(
            "It needs a rightly classified fit image of every class, and class "
            f"{int(counts.argmin())} has none."
        )
    return Patterns(sums / counts[:, None])


@member_score(
    label="SHE",
    definition="−h·(the mean h of the training images that are rightly classified as ŷ)",
    paper="Zhang et al., 2023",
    uses={"patterns": class_patterns},
    optional=True,
    position=21,
)
def she(features: Tensor, head: Head, patterns: Patterns) -> Tensor:
    """Minus the inner product with the predicted class's pattern."""
    return -(features * patterns.means[head(features).argmax(-1)]).sum(-1)
