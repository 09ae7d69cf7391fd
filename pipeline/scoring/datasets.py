"""`PlannedDataset`: a dataset as it will be published, and checks against the stored one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pipeline.data.classes import Labels
from pipeline.data.references import stored_ref
from pipeline.data.source import Source
from pipeline.progress import Progress
from pipeline.scoring.outputs import Outputs
from store.corruptions import split_source
from store.db.files import Files, key
from store.db.outputs import patch_output
from store.db.reader import Store
from store.errors import UserError
from store.records import CALIBRATION, ID, NO_LABEL, Dataset, Metadata, Role, RunRecord, given_as
from store.stats.groups import Sampling
from store.wording import NAME, SOURCE, option


@dataclass(frozen=True)
class PlannedDataset:
    """A dataset's description before its scores are computed."""

    name: str
    role: Role
    samples: int
    source: str
    fingerprint: str
    labels: Labels | None
    group: str | None = None
    origin: Callable[[int], str] | None = None
    """Returns a sample's name from its index. None keeps the stored sample rows."""
    skipped: Sequence[tuple[str, str]] = ()
    metadata: Metadata = field(default_factory=dict)
    known_sampling: Sampling | None = None
    """Its groups and left-out samples. None until these images have been decoded."""

    groups_stated: bool = False
    independent: bool = False
    overlap_checked: bool = True
    hides_originals: bool = False
    """See `Dataset` for these flags."""

    @property
    def sampling(self) -> Sampling:
        return self.known_sampling or Sampling.independent(self.samples)

    @property
    def counted_labels(self) -> Labels | None:
        """The labels for classification metrics, with NO_LABEL for left-out samples."""
        if self.labels is None or not self.sampling.left_out:
            return self.labels
        return np.where(self.sampling.counted, self.labels, NO_LABEL)

    @property
    def is_corrupted(self) -> bool:
        return self.role == "shift" and split_source(self.source)[0] is not None

    def outputs(self, files: Files, run: RunRecord) -> Outputs:
        folder = files.run_folder(run.run) / "data" / key(self.fingerprint)
        classes = len(run.class_names)
        return Outputs(folder, self.samples, run.scoring.precision, classes, patch_output(run))


def stored_dataset(store: Store, run: str, dataset: Dataset) -> PlannedDataset:
    """Return the plan for a published dataset that keeps its samples and labels."""
    labels = store.labels(run, dataset.dataset).astype(np.int64)
    return PlannedDataset(
        dataset.dataset,
        dataset.role,
        dataset.samples,
        dataset.source,
        dataset.fingerprint,
        labels if (labels != NO_LABEL).any() else None,
        dataset.ood_group,
        known_sampling=store.sampling(run, dataset.dataset),
        groups_stated=dataset.groups_stated,
        independent=dataset.independent,
        overlap_checked=dataset.overlap_checked,
        hides_originals=dataset.hides_originals,
    )


def open_unchanged(text: str, fingerprint: str, skip_unreadable: bool = False) -> Source | None:
    """Reopen a stored source. Returns None if it was in memory, or its images have changed."""
    if (ref := stored_ref(text)) is None:
        return None
    source = ref.open(skip_unreadable=skip_unreadable)
    return source if source.fingerprint == fingerprint else None


def as_validation_if_tuned_on(
    run: RunRecord, dataset: PlannedDataset, progress: Progress
) -> PlannedDataset:
    """Give an OOD or shift set the validation role if its images were used for tuning.

    The match is by fingerprint, not by name. `check_overlap` rejects such images as ID data.
    """
    if dataset.role not in ("ood", "shift") or dataset.fingerprint not in run.fitting.tuned_on:
        return dataset
    progress.note(f"{dataset.name!r} has tuned the scores, so it stays validation data.")
    return replace(dataset, role="validation")


def check_replacement(
    run: RunRecord, old: Dataset, new: PlannedDataset, follows_source: bool = True
) -> None:
    """Raise if `new` has other data or another role than the stored dataset of its name.

    With `follows_source`, data from the same source string counts as the same even if it changed.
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
