"""The few-shot score: a base score, plus a linear classifier of confirmed outliers.

After Fort et al. (2021). With u the centred, L2-normalised feature, r a ridge regression on u of
"is an outlier" that is standardised on the fit data by leave-one-out, and t the trust in the base:

    few_shot = t · base + 0.7 · (max(0, r − 2.5 t) + (1 − t) · min(r, 1))

The base is `fused`. For a network with no head it is `patch_fused` if the run has patches, and
else the standardised `mahalanobis_norm`.

The classifier alone misses kinds of OOD that it was not shown, so at t = 1 it adds to the score
only where it is sure. The more of the outliers the base misses, the lower is t, and the more the
classifier decides. The form and the constants were chosen on CIFAR-10 and photos of flowers.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from pipeline.scores.declaration import Fitted, InapplicableError, Score, fitted
from pipeline.scores.fit import unit
from pipeline.scores.fused import distance_scale, fused, standardised
from pipeline.scores.mahalanobis import mahalanobis_norm
from pipeline.scores.patch_knn import patch_fused

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.scores.fit import Fit

_PENALTY = 1.0
_WEIGHT, _MARGIN = 0.7, 2.5
_TYPICAL_THRESHOLD = 3.5
"""The base is in standard deviations of the fit data. An outlier below this counts as missed."""
_MIN_TRUST = 0.2
_CHUNK = 4096


class Classifier(NamedTuple):
    """A linear function of the centred, L2-normalised features."""

    centre: Tensor
    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return (unit(features - self.centre) * self.weight).sum(-1) + self.bias


class Trust(NamedTuple):
    """The weight of the base score, from `_MIN_TRUST` to 1."""

    value: Tensor


@fitted(Classifier)
def outlier_classifier(fit: Fit, outliers: Tensor) -> Classifier:
    """Fit a ridge regression with target 0 for the ID features and 1 for the outliers."""
    import torch

    def inputs(features: Tensor) -> Tensor:
        return torch.nn.functional.pad(unit(features.double() - fit.mean), (0, 1), value=1)

    gram = _PENALTY * torch.eye(fit.width + 1, dtype=fit.mean.dtype, device=fit.mean.device)
    for x in map(inputs, [*fit.bank.split(_CHUNK), *outliers.split(_CHUNK)]):
        gram += x.T @ x
    lower = torch.linalg.cholesky(gram)
    solution = torch.cholesky_solve(inputs(outliers).sum(0)[:, None], lower)[:, 0]

    def left_out(x: Tensor) -> Tensor:
        leverage = torch.linalg.solve_triangular(lower, x.T, upper=False).square().sum(0)
        values: Tensor = x @ solution / (1 - leverage)
        return values

    values = torch.cat([left_out(inputs(each)) for each in fit.bank.split(_CHUNK)])
    if not (deviation := values.std(correction=0)) > 1e-12:
        raise InapplicableError("The features are the same for all fit samples.")
    bias = (solution[-1] - values.mean()) / deviation
    return Classifier(fit.mean.clone(), solution[:-1] / deviation, bias)


def _trust(outliers: Tensor, base: Tensor) -> Trust:
    """Return the weight of the base score: 1 − m³, but at least `_MIN_TRUST`.

    m is its soft miss rate on the n outliers: a sum of sigmoids, divided by n + 1/2.
    """
    missed = (_TYPICAL_THRESHOLD - base).sigmoid().sum() / (len(outliers) + 0.5)
    return Trust((1 - missed**3).clamp(min=_MIN_TRUST))


def _few_shot(features: Tensor, base: Tensor, classifier: Classifier, trust: Trust) -> Tensor:
    """It uses no calibration data, so a threshold's guarantee holds for it."""
    r, t = classifier(features), trust.value
    return t * base + _WEIGHT * ((r - _MARGIN * t).clamp(min=0) + (1 - t) * r.clamp(max=1))


def _few_shot_on(base: Score, fallback: Score | None = None) -> Score:
    """Declare `few_shot` on a base score, which must be in standard deviations of the fit data."""
    trust = Fitted(name="trust_in_base", function=_trust, state=Trust, uses={"base": base})
    return Score(
        name="few_shot",
        function=_few_shot,
        level="member",
        label="Few-shot",
        definition="`fused`, plus a linear classifier of confirmed outliers",
        paper="After Fort et al., 2021",
        uses={"base": base, "classifier": outlier_classifier, "trust": trust},
        optional=True,
        position=17.5,
        fallback=fallback,
    )


few_shot = _few_shot_on(
    fused, _few_shot_on(patch_fused, _few_shot_on(standardised(mahalanobis_norm, distance_scale)))
)
