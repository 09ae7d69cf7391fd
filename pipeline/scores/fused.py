"""The fused score: the mean of two scores, each standardised on the fit data."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from pipeline.scores.declaration import Fitted, InapplicableError, Score, fitted, member_score
from pipeline.scores.fit import unit
from pipeline.scores.mahalanobis import CORRECTION, Gaussians, class_gaussians, mahalanobis_norm
from pipeline.scores.nci import ALPHA, nci

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.scores.fit import Fit, Head


_MOST_ROWS = 5000
"""Enough rows of the bank to estimate a standard deviation to about 2%."""


class Scale(NamedTuple):
    """A score's mean and standard deviation on the fit data."""

    mean: Tensor
    deviation: Tensor

    def standardised(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.deviation


def standardised(score: Score, scale: Fitted) -> Score:
    """Return a score in standard deviations of the fit data, as a part of another score."""
    return Score(
        name=f"standardised_{score.name}",
        function=lambda values, scale: scale.standardised(values),
        uses={"values": score, "scale": scale},
        level="member",
        label=score.label,
    )


def scale_of(parts: list[Tensor]) -> Scale:
    """Return the mean and std of a score's values, which come in parts."""
    import torch

    if sum(map(len, parts)) < 2:
        raise InapplicableError("It needs a class with at least two fit samples.")
    values = torch.cat(parts)
    mean, deviation = values.mean(), values.std(correction=0)
    if not deviation > 1e-9 * mean.abs():
        raise InapplicableError("One of its two scores is constant on the fit data.")
    return Scale(mean, deviation)


def _chunks(fit: Fit) -> list[Tensor]:
    rows = fit.bank[:: math.ceil(len(fit.bank) / _MOST_ROWS)]
    return list(rows.double().split(256))


@fitted(Scale, settings=[CORRECTION], uses={"classes": mahalanobis_norm.uses["classes"]})
def distance_scale(fit: Fit, classes: Gaussians, small_sample_correction: bool) -> Scale:
    """Estimate the mean and std of `mahalanobis_norm` on the fit data.

    With few samples it uses cross-validation, since in-sample distances are far too small.
    """
    fit = fit.by_class
    if not fit.scarce:
        return scale_of([classes.nearest(unit(h)) for h in _chunks(fit)])
    folds = (_left_out_distances(fit, rows, small_sample_correction) for rows in fit.folds())
    return scale_of([each for fold in folds for each in fold])


def _left_out_distances(fit: Fit, rows: Tensor, shrink: bool) -> list[Tensor]:
    rest = fit.without(rows)
    # Skip held-out samples whose class has no samples left in the other folds.
    known = rows[rest.unit.counts[fit.bank_classes[rows]] > 0]
    if not len(known):
        return []
    return [class_gaussians(rest, shrink, norm=True).nearest(unit(fit.bank[known].double()))]


@fitted(Scale, settings=[ALPHA])
def alignment_scale(fit: Fit, head: Head, nci_alpha: float) -> Scale:
    """Estimate the mean and std of `nci` on the fit data.

    It needs no cross-validation, since NCI estimates only a mean from that data.
    """
    return scale_of([nci(h, fit, head, nci_alpha) for h in _chunks(fit)])


@member_score(
    label="Fused",
    definition="The mean of `mahalanobis_norm` and `nci`, each standardised on the fit data",
    uses={
        "distance": mahalanobis_norm,
        "alignment": nci,
        "of_distance": distance_scale,
        "of_alignment": alignment_scale,
    },
    position=17,
)
def fused(distance: Tensor, alignment: Tensor, of_distance: Scale, of_alignment: Scale) -> Tensor:
    """It uses neither OOD nor calibration data, so a threshold's guarantee holds for it."""
    return (of_distance.standardised(distance) + of_alignment.standardised(alignment)) / 2
