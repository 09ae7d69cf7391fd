"""Gaussians fitted to the training features, for the Mahalanobis and RMDS scores."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from pipeline.scores.declaration import InapplicableError, fitted
from pipeline.scores.fit import AMPLE, Moments, unit

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.scores.fit import Fit


RIDGE = 1e-8
"""Added to each covariance's diagonal, as a share of the features' mean variance."""


class Gaussians(NamedTuple):
    """Gaussians with one covariance, in the coordinates that make it the identity."""

    centre: Tensor
    whitening: Tensor
    means: Tensor

    def nearest(self, features: Tensor) -> Tensor:
        """The least squared Mahalanobis distance of each row to a mean."""
        z = (features - self.centre) @ self.whitening
        # As products, since squaring would copy the means of all classes.
        squares = (self.means[:, None] @ self.means[:, :, None]).flatten()
        closest = (z @ self.means.T - squares / 2).argmax(-1)
        return (z - self.means[closest]).square().sum(-1)


@fitted(Gaussians)
def class_gaussians(fit: Fit, norm: bool = False, shrink: bool = True) -> Gaussians:
    """One Gaussian for each class that has samples. With `norm`, of unit-norm features."""
    moments = fit.unit if norm else fit.raw
    means, within = _by_class(fit, moments)
    if shrink and fit.scarce:
        within = _shrunk(within, fit, norm)
    return _whitened(means, within, moments)


@fitted(Gaussians)
def overall_gaussian(fit: Fit, norm: bool = False, shrink: bool = True) -> Gaussians:
    """One Gaussian for all samples."""
    moments = fit.unit if norm else fit.raw
    total = moments.about(moments.mean)
    if shrink and fit.scarce:
        # Only the part within classes is shrunk, so that it still cancels in RMDS.
        within = _by_class(fit, moments)[1]
        total = total - within + _shrunk(within, fit, norm)
    return _whitened(moments.mean[None].clone(), total, moments)


def _by_class(fit: Fit, moments: Moments) -> tuple[Tensor, Tensor]:
    """The classes' means, and the covariance about them."""
    if fit.bank_labels is None:
        raise InapplicableError("They need a label for every fit image.")
    present = moments.counts > 0
    counts, sums = moments.counts[present], moments.sums[present]
    means = sums / counts[:, None]
    return means, moments.squares - sums.T @ means / counts.sum()


def _shrunk(within: Tensor, fit: Fit, norm: bool) -> Tensor:
    """The covariance drawn towards a multiple of the identity (Ledoit & Wolf, 2004).

    The shrinkage fades out between AMPLE / 2 and AMPLE images a feature.
    """
    import torch

    moments = fit.unit if norm else fit.raw
    identity = torch.eye(fit.width, dtype=within.dtype, device=within.device)
    target = within.diagonal().mean() * identity
    if fit.samples - int((moments.counts > 0).sum()) < 2:
        # Too few deviations from the class means to show any shape, or even a size.
        return moments.about(moments.mean).diagonal().mean() * identity
    h = unit(fit.bank.double()) if norm else fit.bank.double()
    deviations = h - moments.sums[fit.bank_labels] / moments.counts[fit.bank_labels, None]
    fourth = deviations.square().sum(-1).square().mean()
    noise = float(fourth - within.square().sum()) / fit.samples
    distance = float((within - target).square().sum())
    shrinkage = min(max(noise, 0) / distance, 1) if distance else 0
    fading = min(1, 2 - 2 * fit.samples / (AMPLE * fit.width))
    return within.lerp(target, shrinkage * fading)


def _whitened(means: Tensor, covariance: Tensor, moments: Moments) -> Gaussians:
    """It writes to `means`, which may take hundreds of megabytes."""
    import torch

    variance = float(moments.about(moments.mean).diagonal().mean())
    if variance <= 1e-12 * float(moments.squares.diagonal().mean()):
        raise InapplicableError("The features are the same for all fit images.")
    variances, axes = torch.linalg.eigh(covariance)
    centre = means.mean(0)
    whitening = axes / (variances.clamp(min=0) + RIDGE * variance).sqrt()
    return Gaussians(centre, whitening, means.sub_(centre) @ whitening)
