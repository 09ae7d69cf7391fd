"""Scores of one member's features h, the input of its last linear layer. Higher means more OOD."""

import torch
from torch import Tensor

from pipeline.scores.fit import NEIGHBOUR_GROUP, Fit, Head, InapplicableError, unit
from pipeline.scores.logit_scores import energy
from pipeline.scores.settings import ScoreSettings


def _length(vectors: Tensor) -> Tensor:
    return vectors.square().sum(-1).sqrt()


def knn(features: Tensor, fit: Fit, settings: ScoreSettings) -> Tensor:
    """The distance to the k-th nearest unit-norm training feature (Sun et al., 2022)."""
    h, (bank, offsets) = unit(features), fit.neighbours
    nearness = torch.addmm(offsets, h.float(), bank.T)
    # The search runs in float32; the distance that is reported is exact.
    return _length(h - bank[_kth_largest(nearness, min(settings.knn_k, len(fit.bank)))])


def _kth_largest(values: Tensor, k: int) -> Tensor:
    """Its column in each row. The top k lie in the k groups with the largest maxima."""
    groups = values.shape[1] // NEIGHBOUR_GROUP
    if groups < 4 * k:
        return values.topk(k).indices[:, -1]
    maxima = values.reshape(-1, NEIGHBOUR_GROUP, groups).amax(1)
    starts = torch.arange(NEIGHBOUR_GROUP, device=values.device) * groups
    columns = (maxima.topk(k, sorted=False).indices[:, :, None] + starts).flatten(1)
    return columns.gather(1, values.gather(1, columns).topk(k).indices[:, -1:])[:, 0]


def mahalanobis(features: Tensor, fit: Fit) -> Tensor:
    """The least squared distance to a class's Gaussian (Lee et al., 2018)."""
    return fit.raw.classes.nearest(features)


def mahalanobis_norm(features: Tensor, fit: Fit) -> Tensor:
    """`mahalanobis` on unit-norm features."""
    return fit.unit.classes.nearest(unit(features))


def rmds(features: Tensor, fit: Fit) -> Tensor:
    """`mahalanobis` minus the squared distance to one Gaussian of all data (Ren et al., 2021)."""
    return mahalanobis(features, fit) - fit.raw.overall.nearest(features)


def rmds_norm(features: Tensor, fit: Fit) -> Tensor:
    """`rmds` on unit-norm features."""
    return mahalanobis_norm(features, fit) - fit.unit.overall.nearest(unit(features))


def vim(features: Tensor, fit: Fit, head: Head) -> Tensor:
    """α‖residual of h + W⁺b outside the principal space‖ − LSE(z) (Wang et al., 2022)."""
    origin, axes = fit.residual_space
    return _length((features - origin) @ axes) + energy(head(features))


def react(features: Tensor, fit: Fit, head: Head) -> Tensor:
    """The energy after clipping h at a training percentile (Sun et al., 2021)."""
    return energy(head(features.minimum(fit.ceiling)))


def scale(features: Tensor, fit: Fit, head: Head, settings: ScoreSettings) -> Tensor:
    """The energy after h · exp(Σh / Σ of h above its percentile) (Xu et al., 2024)."""
    if fit.least < 0:
        raise InapplicableError("It is defined only for features that are never negative.")
    width = len(fit.mean)
    top = features.topk(max(1, width - round(width * settings.scale_percentile / 100))).values
    kept = top.sum(-1, keepdim=True)
    return energy(head(features * (features.sum(-1, True) / kept.masked_fill(kept == 0, 1)).exp()))


def fdbd(features: Tensor, fit: Fit, head: Head) -> Tensor:
    """Minus the mean distance to the decision boundaries, over ‖h − μ‖ (Liu & Qin, 2024)."""
    logits = head(features)
    margins = (logits.amax(-1, keepdim=True) - logits) / head.distances[logits.argmax(-1)]
    spread = _length(features - fit.mean).clamp(min=1e-30)
    return -margins.sum(-1) / (len(head.bias) - 1) / spread


def nci(features: Tensor, fit: Fit, head: Head, settings: ScoreSettings) -> Tensor:
    """−w_ŷ·(h − μ)/‖h − μ‖ − α‖h‖₁ (Liu & Qin, 2025)."""
    alignment = (head.weight[head(features).argmax(-1)] * unit(features - fit.mean)).sum(-1)
    return -alignment - settings.nci_alpha * features.abs().sum(-1)
