"""Error and calibration of a classifier, summed over chunks of samples."""

import torch
from torch import Tensor

from store.records import NO_LABEL, Classification

BINS = 15


class Tally:
    """Running sums for one member, or for the ensemble."""

    def __init__(self, member: int | None) -> None:
        self._member, self._count = member, 0
        self._sums = torch.zeros(4, dtype=torch.float64)
        self._overconfidence = torch.zeros(BINS, dtype=torch.float64)

    def add(self, p: Tensor, log_p_label: Tensor, labels: Tensor) -> None:
        """Count the labelled rows. The label's log-probability comes apart, as p may underflow."""
        known = labels != NO_LABEL
        p, log_p_label, labels = p[known], log_p_label[known], labels[known]
        confidence, prediction = p.max(-1)
        right, p_label = (prediction == labels).double(), p.gather(-1, labels[:, None])
        # Ties go to the lower class, as they do in the prediction.
        earlier = torch.arange(p.shape[-1]) < labels[:, None]
        outside_top5 = ((p > p_label) | ((p == p_label) & earlier)).sum(-1) >= 5
        brier = p.square().sum(-1) - 2 * p_label[:, 0] + 1
        self._count += len(labels)
        self._sums += torch.stack([1 - right, outside_top5, -log_p_label, brier]).sum(-1)
        bins = ((confidence * BINS).ceil().long() - 1).clamp(0, BINS - 1)
        self._overconfidence.index_add_(0, bins, confidence - right)

    def result(self) -> Classification | None:
        if not self._count:
            return None
        error, top5_error, nll, brier = (self._sums / self._count).tolist()
        ece = float(self._overconfidence.abs().sum()) / self._count
        return Classification(self._member, self._count, error, top5_error, nll, brier, ece)
