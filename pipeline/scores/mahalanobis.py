"""The Mahalanobis distance and the relative one (RMDS), on raw and L2-normalised features."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from pipeline.scores.declaration import InapplicableError, Setting, fitted, member_score
from pipeline.scores.fit import AMPLE, Moments, unit

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.scores.fit import Fit


RIDGE = 1e-8
"""Added to each covariance's diagonal, as a share of the features' mean variance."""

CORRECTION = Setting(
    "small_sample_correction",
    bool,
    True,
    "With few fit images, shrink the covariance of Mahalanobis and RMDS, and cross-validate ViM's "
    "scale. On by default; the papers do neither.",
)


class Gaussians(NamedTuple):
    """Gaussians with a shared covariance, in whitened coordinates."""

    centre: Tensor
    whitening: Tensor
    means: Tensor

    def nearest(self, features: Tensor) -> Tensor:
        """Each row's squared Mahalanobis distance to the nearest mean."""
        z = (features - self.centre) @ self.whitening
        # Squared norms by matmul, since `square()` would copy the means of all classes.
        squares = (self.means[:, None] @ self.means[:, :, None]).flatten()
        closest = (z @ self.means.T - squares / 2).argmax(-1)
        return (z - self.means[closest]).square().sum(-1)


@fitted(Gaussians, settings=[CORRECTION])
def class_gaussians(fit: Fit, small_sample_correction: bool, norm: bool = False) -> Gaussians:
    """Fit a Gaussian per class, with a shared covariance. `norm` L2-normalises the features.

    Data with no labels is one class.
    """
    fit = fit.by_class
    moments = fit.unit if norm else fit.raw
    means, within = _by_class(moments)
    if small_sample_correction and fit.scarce:
        within = _shrunk(within, fit, norm)
    return _whitened(means, within, moments)


@fitted(Gaussians, settings=[CORRECTION])
def overall_gaussian(fit: Fit, small_sample_correction: bool, norm: bool = False) -> Gaussians:
    """One Gaussian for all the samples that `class_gaussians` uses."""
    fit = fit.labelled
    moments = fit.unit if norm else fit.raw
    total = moments.about(moments.mean)
    if small_sample_correction and fit.scarce:
        # Only the part within classes is shrunk, so that it still cancels in RMDS.
        within = _by_class(moments)[1]
        total = total - within + _shrunk(within, fit, norm)
    return _whitened(moments.mean[None].clone(), total, moments)


def _by_class(moments: Moments) -> tuple[Tensor, Tensor]:
    """The class means, and the pooled within-class covariance."""
    present = moments.counts > 0
    counts, sums = moments.counts[present], moments.sums[present]
    means = sums / counts[:, None]
    return means, moments.squares - sums.T @ means / counts.sum()


def _shrunk(within: Tensor, fit: Fit, norm: bool) -> Tensor:
    """The covariance shrunk towards a multiple of the identity (Ledoit & Wolf, 2004).

    The shrinkage fades out between AMPLE / 2 and AMPLE images a feature.
    """
    import torch

    moments = fit.unit if norm else fit.raw
    identity = torch.eye(fit.width, dtype=within.dtype, device=within.device)
    target = within.diagonal().mean() * identity
    if fit.samples - int((moments.counts > 0).sum()) < 2:
        # Too few samples to estimate a within-class covariance.
        return moments.about(moments.mean).diagonal().mean() * identity
    h = unit(fit.bank.double()) if norm else fit.bank.double()
    deviations = h - moments.sums[fit.bank_classes] / moments.counts[fit.bank_classes, None]
    fourth = deviations.square().sum(-1).square().mean()
    noise = float(fourth - within.square().sum()) / fit.samples
    distance = float((within - target).square().sum())
    shrinkage = min(max(noise, 0) / distance, 1) if distance else 0
    fading = min(1, 2 - 2 * fit.samples / (AMPLE * fit.width))
    return within.lerp(target, shrinkage * fading)


def _whitened(means: Tensor, covariance: Tensor, moments: Moments) -> Gaussians:
    """Whiten the means. They are centred in place, since they may take hundreds of megabytes."""
    import torch

    variance = float(moments.about(moments.mean).diagonal().mean())
    if variance <= 1e-12 * float(moments.squares.diagonal().mean()):
        raise InapplicableError("The features are the same for all fit samples.")
    variances, axes = torch.linalg.eigh(covariance)
    centre = means.mean(0)
    whitening = axes / (variances.clamp(min=0) + RIDGE * variance).sqrt()
    return Gaussians(centre, whitening, means.sub_(centre) @ whitening)


@member_score(
    label="Mahalanobis",
    definition="The squared distance to the nearest class's Gaussian, with a shared covariance",
    paper="Lee et al., 2018",
    version=2,
    uses={"classes": class_gaussians},
    position=8,
)
def mahalanobis(features: Tensor, classes: Gaussians) -> Tensor:
    """min over classes of (h − μ_c)ᵀ Σ⁻¹ (h − μ_c)."""
    return classes.nearest(features)


@member_score(
    label="Mahalanobis, unit norm",
    definition="`mahalanobis` on h at unit norm",
    paper="Müller & Hein, 2025",
    version=2,
    uses={"classes": class_gaussians.given(norm=True)},
    position=9,
)
def mahalanobis_norm(features: Tensor, classes: Gaussians) -> Tensor:
    """The same on L2-normalised features."""
    return classes.nearest(unit(features))


@member_score(
    label="RMDS",
    definition="`mahalanobis` minus the squared distance to one Gaussian of all data",
    paper="Ren et al., 2021",
    version=2,
    uses={"to_class": mahalanobis, "overall": overall_gaussian},
    position=10,
)
def rmds(features: Tensor, to_class: Tensor, overall: Gaussians) -> Tensor:
    """The subtraction cancels the directions in which the classes don't differ."""
    return to_class - overall.nearest(features)


@member_score(
    label="RMDS, unit norm",
    definition="`rmds` on h at unit norm",
    paper="Müller & Hein, 2025",
    version=2,
    uses={"to_class": mahalanobis_norm, "overall": overall_gaussian.given(norm=True)},
    position=11,
)
def rmds_norm(features: Tensor, to_class: Tensor, overall: Gaussians) -> Tensor:
    """The same on L2-normalised features."""
    return to_class - overall.nearest(unit(features))
