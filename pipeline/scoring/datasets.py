"""A run's datasets as they are about to be published, and the checks against the stored ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pipeline.data.classes import Labels
from pipeline.progress import Progress
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.outputs import Outputs
from store.db.files import Files, key
from store.db.reader import Store
from store.errors import UserError
from store.records import CALIBRATION, ID, NO_LABEL, Dataset, Metadata, Role, RunRecord
from store.tuning import given_as
from store.wording import NAME, SOURCE, option


@dataclass(frozen=True)
class PlannedDataset:
    """A dataset's description, before its scores are computed and published."""

    name: str
    role: Role
    samples: int
    source: str
    fingerprint: str
    labels: Labels | None
    group: str | None = None
    origin: Callable[[int], str] | None = None
    """Names each sample. None keeps the samples that the store has."""
    skipped: Sequence[tuple[str, str]] = ()
    metadata: Metadata = field(default_factory=dict)

    def outputs(self, files: Files, run: RunRecord) -> Outputs:
        folder = files.run_folder(run.run) / "data" / key(self.fingerprint)
        precision = ScoreSettings.model_validate(run.scoring).precision
        return Outputs(folder, self.samples, precision, len(run.class_names))


def stored_dataset(store: Store, run: str, dataset: Dataset) -> PlannedDataset:
    """A published dataset, planned to keep its samples and their labels."""
    labels = store.labels(run, dataset.dataset).astype(np.int64)
    return PlannedDataset(
        dataset.dataset,
        dataset.role,
        dataset.samples,
        dataset.source,
        dataset.fingerprint,
        labels if (labels != NO_LABEL).any() else None,
        dataset.ood_group,
    )


def as_validation_if_tuned_on(
    run: RunRecord, dataset: PlannedDataset, progress: Progress
) -> PlannedDataset:
    """The role goes with the images, whatever their name. `check_overlap` refuses them as ID."""
    tuned_on = ScoreSettings.model_validate(run.scoring).tuned_on
    if dataset.role not in ("ood", "shift") or dataset.fingerprint not in tuned_on:
        return dataset
    progress.note(f"{dataset.name!r} has tuned the scores, so it stays validation data.")
    return replace(dataset, role="validation")


def check_replacement(
    run: RunRecord, old: Dataset, new: PlannedDataset, follows_source: bool = True
) -> None:
    """Refuse other data under a taken name. `new` has the role that it was given as.

    With `follows_source`, data from the same place counts as the same, however it has changed.
    """
    same = old.fingerprint == new.fingerprint or (follows_source and old.source == new.source)
    same_role = given_as(run, old) == new.role
    if same_role and same:
        return
    remedy = f"Add {option('overwrite', True)} to replace it"
    if new.role not in (ID, CALIBRATION):
        remedy += f", or give the new one another name: {option(new.role, {NAME: SOURCE})}"
    differs = "other samples" if same_role else "another role"
    raise UserError(
        f"The run already has the {old.role} dataset {old.dataset!r}, from {old.source}, and the "
        f"new one has {differs}. {remedy}."
    )
