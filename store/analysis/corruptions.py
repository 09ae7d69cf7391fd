"""What happens to a classifier and its detector as the ID images degrade."""

from typing import NamedTuple

import numpy as np

from store.analysis.run_results import RunResults
from store.corruptions import CORRUPTIONS
from store.errors import UserError
from store.records import ID, Series
from store.stats.decisions import Share, flagged, right_among
from store.wording import SOURCE, command


class Step(NamedTuple):
    """One dataset on the way from clean images, at severity 0, to the most corrupted."""

    severity: int
    dataset: str
    flagged: Share
    right: Share | None
    """The right predictions among the labelled images. None without labels."""
    right_if_accepted: Share | None


def require_corruptions(run: RunResults) -> None:
    """Refuse a run that has no corrupted copies of `id`, or no longer has `id`."""
    if run.corrupted and ID in run.datasets:
        return
    if run.record.method.startswith("imported"):
        raise UserError(f"The run {run.name} was imported, so it has no images to corrupt.")
    has_images = ID in run.datasets and not run.datasets[ID].source.startswith("memory:")
    step = command("score", run.name, id=None if has_images else SOURCE, corrupt="all")
    lack = "ID dataset" if run.corrupted else "corrupted datasets"
    raise UserError(f"The run {run.name} has no {lack}. Next: `{step}`.")


def by_severity(run: RunResults, series: Series, threshold: float) -> dict[str, list[Step]]:
    """The steps of each corruption, judged by the predictions of the series' owner."""
    values, labels = run.values(series, [ID, *run.corrupted]), run.classes()

    def step(severity: int, dataset: str) -> Step:
        groups = run.groups(dataset)
        alarms = flagged(values[dataset], threshold, groups)
        predictions = run.predictions(series.member, dataset)
        if labels is None or predictions is None:
            return Step(severity, dataset, alarms, None, None)
        right = right_among(labels, predictions, np.ones(len(labels), np.bool_), groups)
        if_accepted = right_among(labels, predictions, values[dataset] < threshold, groups)
        return Step(severity, dataset, alarms, right, if_accepted)

    clean = step(0, ID)
    found = {name: [clean] for name in CORRUPTIONS}
    for dataset, (name, severity) in sorted(run.corrupted.items(), key=lambda item: item[1]):
        found[name].append(step(severity, dataset))
    return {name: steps for name, steps in found.items() if len(steps) > 1}
