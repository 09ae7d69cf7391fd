"""Scores and metrics in words, for reports and pages."""

from collections.abc import Mapping
from typing import NamedTuple

AVERAGE = "avg_"

ENSEMBLE_SCORES = {
    "ens_msp": "Ensemble MSP",
    "ens_entropy": "Ensemble entropy",
    "mutual_information": "Mutual information",
    "ens_undef_logit": "Ensemble undefined log-odds",
}


class Metric(NamedTuple):
    """How to name and read a metric."""

    label: str
    higher_is_better: bool
    meaning: str


METRICS = {
    "auroc": Metric("AUROC", True, "The chance that an OOD image scores above an ID image."),
    "fpr95_id_pos": Metric(
        "FPR@95, ID positive",
        False,
        "The share of OOD images accepted when 95% of ID images are (Xia & Bouganis).",
    ),
    "fpr95_ood_pos": Metric(
        "FPR@95, OOD positive",
        False,
        "The share of ID images flagged when 95% of OOD images are (Wang & Aitchison, OpenOOD).",
    ),
    "aupr_in": Metric("AUPR in", True, "Average precision with ID as the positive class."),
    "aupr_out": Metric("AUPR out", True, "Average precision with OOD as the positive class."),
}


def score_label(score: str, member_labels: Mapping[str, str]) -> str:
    """A score in words, such as "Average energy". Unknown names stay as they are."""
    if score in member_labels:
        return member_labels[score]
    if score.startswith(AVERAGE):
        base = score.removeprefix(AVERAGE)
        label = member_labels.get(base, base)
        plain_word = label[1:].islower() and not label.startswith("Mahalanobis")
        return f"Average {label[0].lower() + label[1:] if plain_word else label}"
    return ENSEMBLE_SCORES.get(score, score)
