"""The few-shot score: `fused`, plus a linear classifier of confirmed outliers.

After Fort et al. (2021). With u the centred, L2-normalised feature, r a ridge regression on u of
"is an outlier" that is standardised on the fit data by leave-one-out, and t the trust in `fused`:

    few_shot = t · fused + 0.7 · (max(0, r − 2.5 t) + (1 − t) · min(r, 1))

The classifier alone misses kinds of OOD that it was not shown, so at t = 1 it adds to the score
only where it is sure. The more of the outliers `fused` misses, the lower is t, and the more the
classifier decides. The form and the constants were chosen on CIFAR-10 and photos of flowers.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from pipeline.scores.declaration import InapplicableError, fitted, member_score
from pipeline.scores.fit import unit
from pipeline.scores.fused import Scale, alignment_scale, distance_scale, fused
from pipeline.scores.mahalanobis import CORRECTION, Gaussians, class_gaussians, mahalanobis_norm
from pipeline.scores.nci import ALPHA, nci

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.scores.fit import Fit, Head

_PENALTY = 1.0
_WEIGHT, _MARGIN = 0.7, 2.5
_TYPICAL_THRESHOLD = 3.5
"""`fused` is in standard deviations of the fit data. An outlier below this counts as missed."""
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
    """The weight of `fused`, from `_MIN_TRUST` to 1."""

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


@fitted(Gaussians, settings=[CORRECTION])
def normal_gaussians(fit: Fit, small_sample_correction: bool) -> Gaussians:
    """Fit `mahalanobis_norm`'s class Gaussians to the ID data. Without labels, fit just one."""
    gaussians: Gaussians = class_gaussians(fit.as_labelled(), small_sample_correction, norm=True)
    return gaussians


@fitted(Scale, settings=[CORRECTION], uses={"classes": normal_gaussians})
def normal_scale(fit: Fit, classes: Gaussians, small_sample_correction: bool) -> Scale:
    """Return the mean and std of the ID data's Mahalanobis distance to `normal_gaussians`."""
    scale: Scale = distance_scale(fit.as_labelled(), classes, small_sample_correction)
    return scale


_FUSED_STATE = {
    "classes": normal_gaussians,
    "of_distance": normal_scale,
    "of_alignment": alignment_scale,
}


@fitted(Trust, settings=[ALPHA], uses=_FUSED_STATE)
def trust_in_fused(
    outliers: Tensor,
    fit: Fit,
    head: Head,
    nci_alpha: float,
    classes: Gaussians,
    of_distance: Scale,
    of_alignment: Scale,
) -> Trust:
    """Return the weight of `fused`: 1 − m³, but at least `_MIN_TRUST`.

    m is the soft miss rate of `fused` on the n outliers: a sum of sigmoids, divided by n + 1/2.
    """
    alignment = nci(outliers, fit, head, nci_alpha)
    values = fused(mahalanobis_norm(outliers, classes), alignment, of_distance, of_alignment)
    missed = (_TYPICAL_THRESHOLD - values).sigmoid().sum() / (len(outliers) + 0.5)
    return Trust((1 - missed**3).clamp(min=_MIN_TRUST))


@member_score(
    label="Few-shot",
    definition="`fused`, plus a linear classifier of confirmed outliers",
    paper="After Fort et al., 2021",
    uses={
        **_FUSED_STATE,
        "alignment": nci,
        "classifier": outlier_classifier,
        "trust": trust_in_fused,
    },
    optional=True,
    position=17.5,
)
def few_shot(
    features: Tensor,
    alignment: Tensor,
    classes: Gaussians,
    of_distance: Scale,
    of_alignment: Scale,
    classifier: Classifier,
    trust: Trust,
) -> Tensor:
    """It uses no calibration data, so a threshold's guarantee holds for it."""
    base: Tensor = fused(mahalanobis_norm(features, classes), alignment, of_distance, of_alignment)
    r, t = classifier(features), trust.value
    return t * base + _WEIGHT * ((r - _MARGIN * t).clamp(min=0) + (1 - t) * r.clamp(max=1))
