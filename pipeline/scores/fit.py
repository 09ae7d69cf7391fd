"""What feature scores know of a member's training data, gathered in one streaming pass."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

AMPLE = 10
"""With this many fit images for each feature, plain in-sample estimates serve."""

FOLDS = 5


def length(vectors: Tensor) -> Tensor:
    """Each row's Euclidean length."""
    return vectors.square().sum(-1).sqrt()


def unit(features: Tensor) -> Tensor:
    """Rows scaled to length 1; a row of zeros stays so."""
    lengths = features.square().sum(-1, keepdim=True).sqrt()
    return features / lengths.masked_fill(lengths == 0, 1)


@dataclass(frozen=True)
class Head:
    """The last linear layer: logits = features · weightᵀ + bias."""

    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return features @ self.weight.T + self.bias


def _bank_rows(samples: int, bank_size: int) -> NDArray[np.int64]:
    import numpy as np

    rows = np.random.default_rng(0).choice(samples, min(samples, bank_size), replace=False)
    return np.sort(rows)


def _sums(
    features: Tensor, labels: Tensor, classes: int, so_far: dict[str, Tensor] | None = None
) -> dict[str, Tensor]:
    """Counts, sums by class and sums of squares. They are added to those `so_far`, in place."""
    sums = so_far or {}

    def add(name: str, part: Tensor) -> None:
        sums[name] = sums[name].add_(part) if name in sums else part

    add("counts", labels.bincount(minlength=classes).double())
    for form, h in {"raw": features.double(), "unit": unit(features.double())}.items():
        add(f"{form}_sums", h.new_zeros(classes, h.shape[1]).index_add_(0, labels, h))
        add(f"{form}_squares", h.T @ h)
    return sums


def gather(
    shards: Iterable[tuple[Tensor, Tensor]], samples: int, classes: int, bank_size: int
) -> dict[str, Tensor]:
    """Sums, and a seeded sample, of (features, labels) shards. Memory is bounded by the bank."""
    import torch

    chosen = _bank_rows(samples, bank_size)
    sums: dict[str, Tensor] = {}
    bank, start, least = torch.empty(0), 0, math.inf
    for features, labels in shards:
        if not start:
            bank = features.new_empty(len(chosen), features.shape[1])
        first, last = chosen.searchsorted([start, start + len(features)])
        bank[first:last] = features[chosen[first:last] - start]
        start, least = start + len(features), min(least, float(features.min()))
        sums = _sums(features, labels, classes, sums)
    return sums | {"bank": bank, "least": bank.new_tensor(least)}


class Moments:
    """The first two moments of one form of the features."""

    def __init__(self, counts: Tensor, sums: Tensor, squares: Tensor) -> None:
        self.counts, self.sums = counts, sums
        self.mean = sums.sum(0) / counts.sum()
        self.squares = squares / counts.sum()

    def about(self, origin: Tensor) -> Tensor:
        """The mean of (h − origin)(h − origin)ᵀ."""
        offset = self.mean - origin
        return self.squares - self.mean.outer(self.mean) + offset.outer(offset)


class Fit:
    """The statistics of some training features, from which each score derives its own state."""

    def __init__(self, sums: Mapping[str, Tensor], bank_labels: Tensor | None) -> None:
        self._sums = sums
        self.raw, self.unit = (
            Moments(sums["counts"], sums[f"{form}_sums"], sums[f"{form}_squares"])
            for form in ("raw", "unit")
        )
        self.mean = self.raw.mean
        """The mean of the training features."""
        self.bank = sums["bank"]
        """A seeded sample of the training features, in float32."""
        self.bank_labels = bank_labels
        """The classes of the bank's rows; None unless every fit image has one."""
        self.least = float(sums["least"])
        self.samples, self.classes = int(sums["counts"].sum()), len(sums["counts"])
        self.width = len(self.mean)

    @classmethod
    def gathered(cls, sums: Mapping[str, Tensor], labels: Tensor | None) -> Fit:
        """From the result of `gather`, and the labels of all its samples."""
        if labels is None:
            return cls(sums, None)
        return cls(sums, labels[_bank_rows(len(labels), len(sums["bank"]))])

    @property
    def scarce(self) -> bool:
        """Whether estimates are so noisy that fit images look far more typical than new ones."""
        return self.samples < AMPLE * self.width

    @property
    def _bank_classes(self) -> Tensor:
        import torch

        if self.bank_labels is None:
            return self.bank.new_zeros(len(self.bank), dtype=torch.int64)
        return self.bank_labels

    def folds(self) -> list[Tensor]:
        """For out-of-sample statistics: the bank's rows, each class's dealt out in turn."""
        order = self._bank_classes.argsort(stable=True)
        return [order[fold::FOLDS] for fold in range(min(FOLDS, len(order)))]

    def without(self, rows: Tensor) -> Fit:
        """The fit without some rows of the bank. It takes as much memory as this one."""
        import torch

        labels, classes = self.bank_labels, self._bank_classes
        kept = torch.ones_like(classes, dtype=torch.bool).index_fill(0, rows, False)
        removed = _sums(self.bank[rows], classes[rows], self.classes)
        sums = {name: part.neg_().add_(self._sums[name]) for name, part in removed.items()}
        rest = {**self._sums, **sums, "bank": self.bank[kept]}
        return Fit(rest, None if labels is None else labels[kept])
