"""A member's entropy, the ensemble's, and their difference: the mutual information."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.scores.declaration import ensemble_score, member_score
from pipeline.scores.probabilities import entropy_of

if TYPE_CHECKING:
    from torch import Tensor


@member_score(label="Entropy", definition="−Σ p log p", paper="Malinin & Gales, 2018", position=2)
def entropy(logits: Tensor) -> Tensor:
    """The entropy of the prediction, in nats."""
    return entropy_of(logits.softmax(-1))


@ensemble_score(
    label="Ensemble entropy",
    definition="−Σ p̄ log p̄: the total uncertainty, whose aleatoric part is `avg_entropy`",
    paper="Lakshminarayanan et al., 2017",
    counterpart="entropy",
    position=2,
)
def ens_entropy(mean_probabilities: Tensor) -> Tensor:
    """The entropy of the members' mean prediction."""
    return entropy_of(mean_probabilities)


@ensemble_score(
    label="Mutual information",
    definition="`ens_entropy` − `avg_entropy`: the epistemic part. Absent for one member",
    paper="Malinin & Gales, 2018",
    uses={"total": ens_entropy, "entropies": entropy},
    least_members=2,
    position=3,
)
def mutual_information(total: Tensor, entropies: Tensor) -> Tensor:
    """How far the members disagree. It is negative only by rounding."""
    return (total - entropies.mean(0)).clamp(min=0)
