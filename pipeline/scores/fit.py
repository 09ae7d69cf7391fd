"""Statistics of a member's training features, computed by streaming over them.

The *bank* is a seeded random subsample of the features, kept for scores such as kNN.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pipeline.scores.declaration import InapplicableError
from store.display import NO_FIT_LABELS

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Mapping

    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

AMPLE = 10
"""Below this many fit samples per feature dimension, scores apply small-sample corrections."""

FOLDS = 5

_LABELLED = "labelled_"
"""The prefix of the labelled samples' statistics, where only some samples have a label."""


def length(vectors: Tensor) -> Tensor:
    """Each row's Euclidean length."""
    return vectors.square().sum(-1).sqrt()


def unit(features: Tensor) -> Tensor:
    """L2-normalised rows. A row of zeros stays zero."""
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
    """Class counts, class sums and sums of outer products, added in place to any `so_far`."""
    sums = so_far or {}

    def add(name: str, part: Tensor) -> None:
        sums[name] = sums[name].add_(part) if name in sums else part

    add("counts", labels.bincount(minlength=classes).double())
    for form, h in {"raw": features.double(), "unit": unit(features.double())}.items():
        add(f"{form}_sums", h.new_zeros(classes, h.shape[1]).index_add_(0, labels, h))
        add(f"{form}_squares", h.T @ h)
    return sums


def _gather(
    shards: Iterable[tuple[Tensor, Tensor]], samples: int, classes: int, bank_size: int
) -> dict[str, Tensor]:
    """Accumulate `_sums` over (features, labels) shards, and subsample the feature bank."""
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


def fit_statistics(
    shards: Callable[[], Iterable[Tensor]],
    labels: Tensor,
    classes: int,
    bank_size: int,
    rows: Tensor | None = None,
) -> dict[str, Tensor]:
    """The tensors from which a `Fit` is made. Memory use is bounded by the bank.

    Args:
        shards: Yields the features in order. It is called twice if only some have a label.
        labels: Each sample's class, or a negative number for none.
        classes: The number of classes, if that is more than the labels show.
        bank_size: The most features that are kept.
        rows: A mask of the samples to use. Default: all.
    """

    def selected(mask: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        start = 0
        for features in shards():
            span, start = slice(start, start + len(features)), start + len(features)
            if mask[span].any():
                yield features[mask[span]], targets[span][mask[span]]

    def of(mask: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return _gather(selected(mask, targets), int(mask.sum()), classes, bank_size)

    classes = max(classes, int(labels.max()) + 1, 1)
    used = labels.new_ones(len(labels)).bool() if rows is None else rows
    labelled = used & (labels >= 0)
    if labelled.equal(used):
        return of(used, labels)
    found = of(used, labels.new_zeros(len(labels)))
    if labelled.any():
        found |= {_LABELLED + name: value for name, value in of(labelled, labels).items()}
    return found


class Moments:
    """The first two moments of the raw or of the L2-normalised features."""

    def __init__(self, counts: Tensor, sums: Tensor, squares: Tensor) -> None:
        self.counts, self.sums = counts, sums
        self.mean = sums.sum(0) / counts.sum()
        self.squares = squares / counts.sum()

    def about(self, origin: Tensor) -> Tensor:
        """Return the second moment about `origin`: the mean of (h − origin)(h − origin)ᵀ."""
        offset = self.mean - origin
        return self.squares - self.mean.outer(self.mean) + offset.outer(offset)


class Fit:
    """The statistics of some training features, from which each score derives its own state."""

    def __init__(
        self, sums: Mapping[str, Tensor], bank_labels: Tensor | None, labelled: Fit | None = None
    ) -> None:
        self._sums, self._labelled = sums, labelled
        self.raw, self.unit = (
            Moments(sums["counts"], sums[f"{form}_sums"], sums[f"{form}_squares"])
            for form in ("raw", "unit")
        )
        self.mean = self.raw.mean
        """The mean of the training features."""
        self.bank = sums["bank"]
        """A seeded sample of the training features, in float32."""
        self.bank_labels = bank_labels
        """The classes of the bank's rows; None unless every sample has one: see `labelled`."""
        self.least = float(sums["least"])
        """The smallest value of any feature."""
        self.samples, self.classes = int(sums["counts"].sum()), len(sums["counts"])
        self.width = len(self.mean)

    @classmethod
    def gathered(cls, sums: Mapping[str, Tensor], labels: Tensor | None) -> Fit:
        """Create a `Fit` from the result of `fit_statistics` and the labels of its samples."""
        if labels is None or (labels < 0).all():
            return cls(sums, None)
        if (labels >= 0).all():
            return cls(sums, labels[_bank_rows(len(labels), len(sums["bank"]))])
        part = {n.removeprefix(_LABELLED): v for n, v in sums.items() if n.startswith(_LABELLED)}
        return cls(sums, None, cls.gathered(part, labels[labels >= 0]))

    @classmethod
    def of(cls, features: Tensor, labels: Tensor | None, classes: int, bank_size: int) -> Fit:
        """Create a `Fit` from features in memory. A negative label means unlabelled."""
        labels = (features.new_full((len(features),), -1) if labels is None else labels).long()
        shards = features.detach().float().split(1024)
        return cls.gathered(fit_statistics(lambda: shards, labels, classes, bank_size), labels)

    @property
    def has_labels(self) -> bool:
        """Whether any sample has a label."""
        return self.bank_labels is not None or self._labelled is not None

    @property
    def labelled(self) -> Fit:
        """The fit of the labelled samples alone, for scores that need classes."""
        if not self.has_labels:
            raise InapplicableError(NO_FIT_LABELS)
        return self.by_class

    @property
    def by_class(self) -> Fit:
        """The fit of the labelled samples or, if there are none, of all samples as one class."""
        return self._labelled or self

    @property
    def scarce(self) -> bool:
        """Whether there are so few samples that in-sample estimates overfit."""
        return self.samples < AMPLE * self.width

    @property
    def bank_classes(self) -> Tensor:
        """`bank_labels`, or class 0 for every row where those are None."""
        import torch

        if self.bank_labels is None:
            return self.bank.new_zeros(len(self.bank), dtype=torch.int64)
        return self.bank_labels

    def folds(self) -> list[Tensor]:
        """Stratified cross-validation folds, as indices into the bank."""
        order = self.bank_classes.argsort(stable=True)
        return [order[fold::FOLDS] for fold in range(min(FOLDS, len(order)))]

    def without(self, rows: Tensor) -> Fit:
        """Return a copy that excludes these rows of the bank, for cross-validation.

        The copy takes as much memory as the original.
        """
        import torch

        labels, classes = self.bank_labels, self.bank_classes
        kept = torch.ones_like(classes, dtype=torch.bool).index_fill(0, rows, False)
        removed = _sums(self.bank[rows], classes[rows], self.classes)
        sums = {name: part.neg_().add_(self._sums[name]) for name, part in removed.items()}
        rest = {**self._sums, **sums, "bank": self.bank[kept]}
        return Fit(rest, None if labels is None else labels[kept])
