"""What feature scores know of a member's training data, gathered in one streaming pass."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pipeline.scores.settings import ScoreSettings

RIDGE = 1e-8
"""Added to each covariance's diagonal, as a share of the features' mean variance."""

NEIGHBOUR_GROUP = 16


class InapplicableError(Exception):
    """A score is not defined for a network or its fit data. The message says why."""


def unit(features: Tensor) -> Tensor:
    """Rows scaled to length 1; a row of zeros stays so."""
    length = features.square().sum(-1, keepdim=True).sqrt()
    return features / length.masked_fill(length == 0, 1)


@dataclass(frozen=True)
class Head:
    """The last linear layer: logits = features · weightᵀ + bias."""

    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return features @ self.weight.T + self.bias

    @cached_property
    def distances(self) -> Tensor:
        """‖w_i − w_j‖ for every two classes; infinite where they have no boundary."""
        between = torch.cdist(self.weight, self.weight, compute_mode="donot_use_mm_for_euclid_dist")
        return between.masked_fill(between == 0, math.inf)


def gather(
    shards: Iterable[tuple[Tensor, Tensor]], samples: int, classes: int, bank_size: int
) -> dict[str, Tensor]:
    """Sums, and a seeded sample, of (features, labels) shards. Memory is bounded by the bank."""
    chosen = np.random.default_rng(0).choice(samples, min(samples, bank_size), replace=False)
    chosen.sort()
    sums: dict[str, Tensor] = {}
    bank, start, least = torch.empty(0), 0, math.inf
    for features, labels in shards:
        if not start:
            bank = features.new_empty(len(chosen), features.shape[1])
        first, last = chosen.searchsorted([start, start + len(features)])
        bank[first:last] = features[chosen[first:last] - start]
        start, least = start + len(features), min(least, float(features.min()))
        parts = {"counts": labels.bincount(minlength=classes).double()}
        for form, h in {"raw": features.double(), "unit": unit(features.double())}.items():
            parts[f"{form}_sums"] = h.new_zeros(classes, h.shape[1]).index_add_(0, labels, h)
            parts[f"{form}_squares"] = h.T @ h
        sums = {name: sums[name].add_(part) if sums else part for name, part in parts.items()}
    return sums | {"bank": bank, "least": torch.tensor(least)}


class Gaussians:
    """Gaussians with one covariance, as squared distances to their means."""

    def __init__(self, means: Tensor, covariance: Tensor, ridge: float) -> None:
        variances, axes = torch.linalg.eigh(covariance)
        self._centre = means.mean(0)
        self._whiten = axes / (variances.clamp(min=0) + ridge).sqrt()
        self._means = (means - self._centre) @ self._whiten

    def nearest(self, features: Tensor) -> Tensor:
        """The least squared Mahalanobis distance of each row to a mean."""
        z = (features - self._centre) @ self._whiten
        closest = (z @ self._means.T - self._means.square().sum(-1) / 2).argmax(-1)
        distance: Tensor = (z - self._means[closest]).square().sum(-1)
        return distance


class Moments:
    """The first two moments of one form of the features."""

    def __init__(self, counts: Tensor, sums: Tensor, squares: Tensor, labelled: bool) -> None:
        self._counts, self._sums, self._labelled = counts, sums, labelled
        self.mean = sums.sum(0) / counts.sum()
        self._squares = squares / counts.sum()

    def about(self, origin: Tensor) -> Tensor:
        """The mean of (h − origin)(h − origin)ᵀ."""
        offset = self.mean - origin
        return self._squares - self.mean.outer(self.mean) + offset.outer(offset)

    @cached_property
    def _ridge(self) -> float:
        variance = float(self.about(self.mean).diagonal().mean())
        if variance <= 1e-12 * float(self._squares.diagonal().mean()):
            raise InapplicableError("The features are the same for all fit images.")
        return RIDGE * variance

    @cached_property
    def classes(self) -> Gaussians:
        """One Gaussian for each class that has samples."""
        if not self._labelled:
            raise InapplicableError("It needs a label for every image of --fit.")
        counts, sums = self._counts[self._counts > 0], self._sums[self._counts > 0]
        means = sums / counts[:, None]
        return Gaussians(means, self._squares - sums.T @ means / counts.sum(), self._ridge)

    @cached_property
    def overall(self) -> Gaussians:
        """One Gaussian for all samples."""
        return Gaussians(self.mean[None], self.about(self.mean), self._ridge)


class Fit:
    """One member's training statistics. What a score needs is derived at its first use."""

    def __init__(
        self,
        sums: Mapping[str, Tensor],
        labelled: bool,
        head: Head | None,
        settings: ScoreSettings,
    ) -> None:
        self.raw, self.unit = (
            Moments(sums["counts"], sums[f"{form}_sums"], sums[f"{form}_squares"], labelled)
            for form in ("raw", "unit")
        )
        self.mean = self.raw.mean
        """The mean of the training features."""
        self.bank = sums["bank"]
        """A seeded sample of the training features, in float32."""
        self.least = float(sums["least"])
        self._head, self._settings = head, settings

    @cached_property
    def neighbours(self) -> tuple[Tensor, Tensor]:
        """The unit-norm bank b, padded to whole groups, and −‖b‖²/2 (−inf for the padding)."""
        bank, padding = unit(self.bank), -len(self.bank) % NEIGHBOUR_GROUP
        offsets = torch.nn.functional.pad(-bank.square().sum(-1) / 2, (0, padding), value=-math.inf)
        return torch.nn.functional.pad(bank, (0, 0, 0, padding)), offsets

    @cached_property
    def ceiling(self) -> Tensor:
        """ReAct's clipping value: a percentile of all activations in the bank."""
        values = self.bank.cpu().numpy()
        return self.mean.new_tensor(float(np.percentile(values, self._settings.react_percentile)))

    @cached_property
    def residual_space(self) -> tuple[Tensor, Tensor]:
        """ViM's origin −W⁺b, and the axes outside the principal space, scaled by α."""
        assert self._head is not None
        width = len(self.mean)
        usual = 1000 if width >= 2048 else 512 if width >= 768 else width // 2
        dimension = self._settings.vim_dimension or usual
        if dimension >= width:
            raise InapplicableError(f"--vim-dimension must be below the {width} features.")
        origin = -torch.linalg.pinv(self._head.weight) @ self._head.bias
        variances, axes = torch.linalg.eigh(self.raw.about(origin))
        if variances[: width - dimension].sum() <= 1e-12 * variances.sum():
            raise InapplicableError(
                f"The fit features span at most {dimension} dimensions. Lower --vim-dimension."
            )
        axes = axes[:, : width - dimension]
        top = residual = 0.0
        for h in map(Tensor.double, self.bank.split(1024)):
            top += float(self._head(h).amax(-1).sum())
            residual += float(((h - origin) @ axes).norm(dim=-1).sum())
        if top <= 0:
            raise InapplicableError("The mean top logit on the fit data is not positive.")
        return origin, axes * (top / residual)
