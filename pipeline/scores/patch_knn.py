"""Patch kNN: how far an image's oddest patches are from the nearest normal ones.

After PatchCore (Roth et al., 2022) and AnomalyDINO (Damm et al., 2024). The patch features are
reduced to `patch_distances` as the network gives them, and those are also the heat map.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from pipeline.scores.declaration import InapplicableError, Reduction, Setting, fitted, member_score
from pipeline.scores.fit import unit
from pipeline.scores.fused import Scale, distance_scale, scale_of, standardised
from pipeline.scores.mahalanobis import mahalanobis_norm

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.scores.fit import Fit

BANK_SIZE = Setting(
    "patch_bank_size",
    int,
    8192,
    "How many patches of the fit images `patch_knn` keeps and searches.",
    {"ge": 1, "le": 65_536},
)

_TOP_SHARE = 0.01
_SEARCH_ROWS = 1024
"""The bank is searched in pieces, so that memory does not grow with patches × bank size."""
_SCALE_IMAGES = 64


class PatchBank(NamedTuple):
    """A seeded sample of the fit images' patch features, at unit norm and in float32."""

    patches: Tensor


def _bank_rows(fit_patches: Tensor, size: int) -> Tensor:
    """Choose rows of the flattened patches by NumPy's raw stream, which no release changes."""
    import numpy as np
    import torch

    keys = np.random.PCG64(0).random_raw(math.prod(fit_patches.shape[:-1]))
    return torch.from_numpy(np.sort(keys.argsort()[:size])).to(fit_patches.device)


@fitted(PatchBank, settings=[BANK_SIZE], stored=False)
def patch_bank(fit_patches: Tensor, patch_bank_size: int) -> PatchBank:
    """Sample the bank from `fit_patches`, which is shaped (images, rows, columns, width)."""
    rows = _bank_rows(fit_patches, patch_bank_size)
    return PatchBank(unit(fit_patches.flatten(0, -2)[rows].float()))


def _patch_distances(patches: Tensor, bank: PatchBank) -> Tensor:
    """Each patch's cosine distance to the nearest in the bank, shaped (N, rows, columns)."""
    import torch

    queries = unit(patches)
    nearest = [(queries @ piece.T).amax(-1) for piece in bank.patches.split(_SEARCH_ROWS)]
    return 1 - torch.stack(nearest).amax(0)


patch_distances = Reduction(
    name="patch_distances", function=_patch_distances, uses={"bank": patch_bank}
)


@member_score(
    label="Patch kNN",
    definition="The mean of the highest 1% of the patches' cosine distances to the nearest normal "
    "patch",
    paper="After Roth et al., 2022",
    uses={"distances": patch_distances},
    optional=True,
    position=17.2,
)
def patch_knn(distances: Tensor) -> Tensor:
    """The number of patches in the mean is rounded up."""
    values = distances.flatten(1).double()
    return values.topk(math.ceil(_TOP_SHARE * values.shape[1])).values.mean(-1)


@fitted(Scale, settings=[BANK_SIZE], uses={"bank": patch_bank})
def patch_scale(fit_patches: Tensor, bank: PatchBank, patch_bank_size: int) -> Scale:
    """Estimate the mean and std of `patch_knn`, each fit image without its own patches."""
    owners = _bank_rows(fit_patches, patch_bank_size) // math.prod(fit_patches.shape[1:-1])
    if len(owners.unique()) < 2:
        raise InapplicableError("Its bank needs patches of at least two fit images.")
    images = range(0, len(fit_patches), math.ceil(len(fit_patches) / _SCALE_IMAGES))
    maps = (
        patch_distances(fit_patches[[n]].float(), PatchBank(bank.patches[owners != n]))
        for n in images
    )
    return scale_of([patch_knn(each) for each in maps])


class Weight(NamedTuple):
    """The weight of the patches in `patch_fused`, from 0 to 1."""

    value: Tensor


@fitted(Weight)
def patch_weight(fit: Fit) -> Weight:
    """Return the mean cosine similarity of the fit images' features.

    A bank covers the patches of images that are all alike, such as parts on a line, and there the
    whole image blurs small defects. Varied photos have many patches that are new but harmless.
    """
    return Weight(fit.unit.mean.square().sum())


@member_score(
    label="Patch and image",
    definition="A mean of `patch_knn` and `mahalanobis_norm`, each standardised on the fit data. "
    "The first one's weight is the fit images' mean cosine similarity",
    uses={
        "of_patches": standardised(patch_knn, patch_scale),
        "of_image": standardised(mahalanobis_norm, distance_scale),
        "weight": patch_weight,
    },
    optional=True,
    position=17.3,
)
def patch_fused(of_patches: Tensor, of_image: Tensor, weight: Weight) -> Tensor:
    """It uses neither OOD nor calibration data, so a threshold's guarantee holds for it."""
    return weight.value * of_patches + (1 - weight.value) * of_image
