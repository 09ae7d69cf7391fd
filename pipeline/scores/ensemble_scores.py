"""The scores that belong to an ensemble as a whole, and are not averages of its members'."""

from torch import Tensor

from pipeline.scores.probabilities import entropy_of, other_mass


def ensemble_scores(
    mean_probabilities: Tensor, entropies: Tensor, undef_logits: Tensor
) -> dict[str, Tensor]:
    """From p̄ (samples, classes), and members' `entropy` and `undef_logit` (members, samples)."""
    total = entropy_of(mean_probabilities)
    scores = {"ens_msp": other_mass(mean_probabilities), "ens_entropy": total}
    if len(entropies) > 1:
        scores["mutual_information"] = (total - entropies.mean(0)).clamp(min=0)
    undefined, defined = _log_sigmoid(undef_logits), _log_sigmoid(-undef_logits)
    return scores | {"ens_undef_logit": undefined.logsumexp(0) - defined.logsumexp(0)}


def _log_sigmoid(x: Tensor) -> Tensor:
    """Spelled out, since ONNX takes the log of the sigmoid, which is −inf far from 0."""
    return x.clamp(max=0) - (-x.abs()).exp().log1p()
