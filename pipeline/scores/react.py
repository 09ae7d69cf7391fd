"""ReAct: the energy of clipped features."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from pipeline.scores.declaration import Setting, fitted, member_score

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.scores.fit import Fit, Head


PERCENTILE = Setting(
    "react_percentile",
    float,
    90.0,
    "The percentile of the training activations at which ReAct clips.",
    {"gt": 0, "lt": 100},
    candidates=(85, 90, 95, 99),
)


class Clipping(NamedTuple):
    """ReAct's clipping threshold: a percentile of all activations in the feature bank."""

    ceiling: Tensor


@fitted(Clipping, settings=[PERCENTILE])
def clipping(fit: Fit, react_percentile: float) -> Clipping:
    """The value at which the features are clipped."""
    import numpy as np

    ceiling = np.percentile(fit.bank.cpu().numpy(), react_percentile)
    return Clipping(fit.mean.new_tensor(float(ceiling)))


@member_score(
    label="ReAct",
    definition="The energy after min(h, c), with c a percentile of the training activations",
    paper="Sun et al., 2021",
    uses={"clipping": clipping},
    position=13,
)
def react(features: Tensor, head: Head, clipping: Clipping) -> Tensor:
    """Clipping removes the few huge activations that OOD images cause."""
    return -head(features.minimum(clipping.ceiling)).logsumexp(-1)
