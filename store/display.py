"""User-facing text that reports and pages share: labels of metrics and scores, and remedies."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from store.errors import plural
from store.records import RunRecord
from store.wording import FILE, SOURCE, command, option

if TYPE_CHECKING:
    from store.records import Dataset, ScoreInfo


NO_FIT_DATA = "They are fitted on the training images."
"""The stored reason why a run without fit data has no feature scores."""

NO_CLASSIFIER = "They need a classifier, and the network has no head."
NO_FIT_LABELS = "They need class labels, and the fit data has none."
"""The stored reasons why scores don't apply to a one-class run. Its reports don't list those."""

HEADLINE = ("auroc", "fpr95_id_pos", "fpr95_ood_pos")
"""The metrics that reports show by default."""


class Metric(NamedTuple):
    """A metric's display label, direction and one-sentence definition."""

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

SELECTIVE_METRICS = {
    "aurc": Metric(
        "AURC", False, "AURC is the mean error among the accepted images; lower is better."
    ),
    "error_auroc": Metric(
        "Error AUROC", True, "Error AUROC is the chance that a mistake scores above a right answer."
    ),
}
"""Metrics of misclassification detection on a labelled dataset."""


def with_remedy(reason: str) -> str:
    """Append a remedy, if there is one, to the stored reason why a score was left out."""
    if reason == NO_FIT_DATA:
        return f"{reason.removesuffix('.')}: give {option('fit', SOURCE)} to `score`."
    return reason


def collapse_corrupted(datasets: Sequence["Dataset"]) -> list["Dataset"]:
    """Replace the corrupted copies of `id` with one entry, such as "30 corrupted sets"."""
    copies = [each for each in datasets if each.corruption]
    entry = [replace(each, dataset=plural(len(copies), "corrupted set")) for each in copies[:1]]
    return [each for each in datasets if not each.corruption] + entry


def average_name(score: str) -> str:
    """Return the name of a member score's mean over the members."""
    return f"avg_{score}"


def average_info(of: "ScoreInfo") -> "ScoreInfo":
    """Return the `ScoreInfo` of a member score's average, such as "Average energy"."""
    label = of.label
    if label[1:].islower() and not label.startswith("Mahalanobis"):
        label = label[0].lower() + label[1:]
    name = average_name(of.score)
    return replace(of, score=name, label=f"Average {label}", level="average", member_score=of.score)


def add_data_command(run: RunRecord, *roles: str, overwrite: bool = False) -> str:
    """Return the command that adds datasets of these roles to a run.

    That is `score`, or the matching import command for an imported run.
    """
    replacing = {"overwrite": overwrite or None}
    if run.method == "imported-scores":
        directions = dict(run.settings.higher)
        distinct = set(directions.values())
        higher = distinct.pop() if len(distinct) == 1 else directions or None
        # A file with no header or no column of datasets states neither its score nor its role.
        score = next(iter(directions)) if len(directions) == 1 else None
        files, by_role = [] if roles else [FILE], dict.fromkeys(roles, FILE)
        return command(
            "import_scores", run.run, *files, **by_role, score=score, higher=higher, **replacing
        )
    if run.method == "imported-logits":
        return command(
            "import_logits", run.run, **dict.fromkeys(roles or ["id"], FILE), **replacing
        )
    return command("score", run.run, **dict.fromkeys(roles, SOURCE), **replacing)
