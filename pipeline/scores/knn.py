"""kNN: the distance to the k-th nearest training feature."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from pipeline.scores.declaration import Setting, fitted, member_score
from pipeline.scores.fit import length, unit

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.scores.fit import Fit
    from pipeline.scores.settings import ScoreSettings


DEFAULT_K = 50
_LARGE_CLASS = 75
_GROUP = 16

K = Setting(
    "knn_k",
    int,
    None,
    f"kNN's number of neighbours, k. Default {DEFAULT_K}, or a quarter of the smallest class if "
    f"that has under {_LARGE_CLASS} fit images.",
    {"ge": 1},
    candidates=(1, 5, 10, 20, 50, 100, 200, 500, 1000),
)


class Neighbours(NamedTuple):
    """The kNN search index.

    `bank` holds the L2-normalised features b, padded to a multiple of `_GROUP` rows. `offsets`
    holds −‖b‖²/2 for each row, and −inf for the padding.
    """

    bank: Tensor
    offsets: Tensor
    k: int


@fitted(Neighbours, settings=[K], stored=False)
def neighbours(fit: Fit, knn_k: int | None) -> Neighbours:
    """The search index. k is at most the size of the bank."""
    from torch.linalg import vector_norm
    from torch.nn.functional import pad

    rows = len(fit.bank)
    # In place, since the bank may take hundreds of megabytes.
    bank = pad(fit.bank, (0, 0, 0, -rows % _GROUP))
    lengths = vector_norm(bank, dim=-1, keepdim=True)
    bank /= lengths.masked_fill(lengths == 0, 1)
    offsets = -vector_norm(bank, dim=-1).square() / 2
    offsets[rows:] = -math.inf
    return Neighbours(bank, offsets, min(knn_k or _default_k(fit), rows))


def _default_k(fit: Fit) -> int:
    """Return `DEFAULT_K`, or a quarter of the smallest class's size if that class is small."""
    smallest = len(fit.bank) // fit.classes
    if fit.has_labels:
        # Unlabelled samples are assumed to have the labelled ones' class proportions.
        counts = fit.labelled.bank_classes.unique(return_counts=True)[1]
        smallest = int(counts.min()) * len(fit.bank) // len(fit.labelled.bank)
    return DEFAULT_K if smallest >= _LARGE_CLASS else max(1, smallest // 4)


def _chosen_k(neighbours: Neighbours, settings: ScoreSettings) -> str | None:
    expected = getattr(settings, K.name) or DEFAULT_K
    return None if neighbours.k == expected else f"k = {neighbours.k}"


@member_score(
    label="kNN",
    definition="The distance to the k-th nearest training feature, at unit norm",
    paper="Sun et al., 2022",
    version=2,
    uses={"neighbours": neighbours},
    detail=_chosen_k,
    position=7,
)
def knn(features: Tensor, neighbours: Neighbours) -> Tensor:
    """The nearest rows of the bank are those with the largest h·b − ‖b‖²/2."""
    h, (bank, offsets, k) = unit(features), neighbours
    nearness = offsets.addmm(h.float(), bank.T)
    # The search runs in float32; the distance that is reported is exact.
    return length(h - bank[_kth_largest(nearness, k)])


def _kth_largest(values: Tensor, k: int) -> Tensor:
    """Return the column index of each row's k-th largest value.

    For speed, wide rows are split into groups, and only the k groups with the largest maxima are
    searched.
    """
    import torch

    groups = values.shape[1] // _GROUP
    if groups < 4 * k:
        return values.topk(k).indices[:, -1]
    maxima = values.reshape(-1, _GROUP, groups).amax(1)
    starts = torch.arange(_GROUP, device=values.device) * groups
    columns = (maxima.topk(k, sorted=False).indices[:, :, None] + starts).flatten(1)
    return columns.gather(1, values.gather(1, columns).topk(k).indices[:, -1:])[:, 0]
