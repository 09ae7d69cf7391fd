"""AdaSCALE-A: SCALE at a percentile set by how far a perturbation shifts an image's features."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from pipeline.scores.declaration import (
    Forward,
    InapplicableError,
    Setting,
    fitted,
    member_score,
    perturbation,
)
from pipeline.scores.odin import in_float64, input_gradient, nan_unless_finite

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.scores.fit import Head


_BOUNDS, _PERCENTILES = {"gt": 0, "lt": 100}, (60, 65, 70, 75, 80, 85, 90, 95, 99)
LOW = Setting(
    "adascale_low", float, 75.0, "AdaSCALE's lowest percentile.", _BOUNDS, _PERCENTILES[:-1]
)
HIGH = Setting(
    "adascale_high", float, 85.0, "AdaSCALE's highest percentile.", _BOUNDS, _PERCENTILES[1:]
)

# The paper's values, which it keeps for all networks: ε, o, k₁, k₂ and λ.
_STEP, _PERTURBED, _SHIFTED, _CORRECTING, _WEIGHT = 0.5, 0.05, 0.01, 0.05, 10


@perturbation()
def activation_shift(images: Tensor, network: Forward) -> Tensor:
    """Q′ = λ Σ|hᵉ − h| + Σ max(hᵉ, 0), over the largest k₁ and the largest k₂ of h.

    hᵉ are the features after a step on the inputs that matter least to the top logit.
    """
    gradient, before = input_gradient(network, images, lambda logits: logits.amax(-1))
    slopes = gradient.flatten(1)
    least = slopes.abs().topk(int(_PERTURBED * slopes.shape[1]), largest=False).indices
    step = (0 * slopes).scatter(-1, least, _STEP * slopes.gather(-1, least).sign())
    h, after = in_float64(before), in_float64(network(images + step.view(images.shape))[1])

    def over_largest(share: float, values: Tensor) -> Tensor:
        return values.gather(-1, h.topk(max(1, int(share * h.shape[1]))).indices).sum(-1)

    shift = over_largest(_SHIFTED, (after - h).abs())
    return nan_unless_finite(_WEIGHT * shift + over_largest(_CORRECTING, after.relu()), gradient)


class FitShifts(NamedTuple):
    """The `activation_shift` values (Q′) of a sample of the fit images."""

    values: Tensor


@fitted(FitShifts, uses={"shifts": activation_shift}, stored=False)
def fit_shifts(shifts: Tensor) -> FitShifts:
    """The empirical distribution against which an image's Q′ is ranked."""
    return FitShifts(shifts)


@member_score(
    label="AdaSCALE",
    definition="`scale`, at a percentile that falls as the largest activations shift more when the "
    "image is perturbed (AdaSCALE-A)",
    paper="Regmi, 2025",
    settings=[LOW, HIGH],
    uses={"shift": activation_shift, "reference": fit_shifts},
    optional=True,
    position=25,
)
def adascale(
    features: Tensor,
    head: Head,
    shift: Tensor,
    reference: FitShifts,
    adascale_low: float,
    adascale_high: float,
) -> Tensor:
    """A likely OOD image gets a low percentile, and so is scaled up less."""
    if adascale_low > adascale_high:
        raise InapplicableError("The setting adascale_low is above adascale_high.")
    above = (reference.values > shift[:, None]).double().mean(-1, keepdim=True)
    percentile, width = adascale_low + above * (adascale_high - adascale_low), features.shape[1]
    count = (width - (width * percentile / 100).round()).clamp(min=1).long()
    sums = features.relu().sort(descending=True).values.cumsum(-1)
    kept = sums.gather(-1, count - 1)
    return -head(features * (sums[:, -1:] / kept.masked_fill(kept == 0, 1)).exp()).logsumexp(-1)
