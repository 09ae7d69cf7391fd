"""Choosing the validation images, which must not overlap the test or calibration images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pipeline.data.references import stored_ref
from pipeline.data.source import Indices, Source
from pipeline.progress import Progress
from pipeline.scoring.datasets import stored_dataset
from pipeline.scoring.member_scores import FIT_IMAGES, fit_outputs, seeded_rows
from pipeline.scoring.outputs import Outputs
from pipeline.scoring.seen_images import Digests, ImageSet
from store.db.reader import Store
from store.errors import UserError, comma_list, plural
from store.records import Dataset, Member, RunRecord, given_as
from store.wording import NAME, SOURCE, command, option

MAX_IMAGES = FIT_IMAGES
"""The most images in a validation set.

It equals `FIT_IMAGES`, so every held-out fit image has stored perturbed outputs.
"""

_MIN_IMAGES = 5
_HOLD_OUT_ONE_IN = 5


@dataclass(frozen=True)
class ValidationSet:
    """Some rows of a dataset, or of the fit data."""

    title: str
    outputs: Outputs
    rows: Indices
    source: str
    fingerprint: str
    skips_unreadable: bool
    digests: Digests | None
    """The hashes of all images of the source. Imported logits have none."""
    is_fit_data: bool = False

    def read(self, member: Member, name: str) -> Tensor:
        """Read a member's logits or features for these rows."""
        return torch.from_numpy(self.outputs.read_rows(member, self.rows, name))

    def images(self) -> Source:
        """Reopen the source, or raise UserError if it is gone or has changed since scoring."""
        if (ref := stored_ref(self.source)) is None:
            raise UserError(f"The images of {self.title} were in memory.")
        source = ref.open(skip_unreadable=self.skips_unreadable)
        if source.fingerprint != self.fingerprint:
            raise UserError(f"The images of {self.title} have changed since they were scored.")
        return source


@dataclass(frozen=True)
class ValidationSets:
    """The ID set and the OOD sets to tune on, with the names of their datasets."""

    inliers: ValidationSet
    outliers: list[ValidationSet]
    id_name: str | None
    ood_names: list[str]

    @property
    def sets(self) -> list[ValidationSet]:
        return [self.inliers, *self.outliers]


def choose_validation(
    store: Store, run: RunRecord, ood: Sequence[str], id_name: str | None, progress: Progress
) -> ValidationSets:
    """Take the named datasets, else those of the last tuning. ID images default to fit images."""
    datasets = {each.dataset: each for each in store.datasets(run.run)}
    earlier = [name for name, each in datasets.items() if each.role == "validation"]
    named = {datasets[name].fingerprint: name for name in earlier}
    used = [named[fingerprint] for fingerprint in run.fitting.tuned_on if fingerprint in named]
    used_as_id = [name for name in used if given_as(run, datasets[name]) == "shift"]
    names = list(dict.fromkeys(ood)) or [name for name in used if name not in used_as_id]
    if not names:
        known = comma_list(name for name, each in datasets.items() if each.role == "ood") or "none"
        raise UserError(
            f"Name an OOD set to tune on with {option('ood', NAME)}. It then no longer counts as a "
            f"test set. The run has: {known}."
        )
    for name in names:
        if given_as(run, store.dataset(run.run, name)) != "ood":
            raise UserError(f"{name!r} is not an OOD set, which {option('ood')} takes.")
    id_name = id_name or (used_as_id[-1] if used_as_id else None)
    if id_name is None:
        inliers = _from_fit_data(store, run)
    else:
        _check_inliers(run, store.dataset(run.run, id_name))
        inliers = _from_dataset(store, run, datasets[id_name])
    has_digests = run.has_networks
    tests = [
        ImageSet(name, e.role, e.fingerprint, store.digests(run.run, name) if has_digests else None)
        for name, e in datasets.items()
        if name not in (*names, *earlier, id_name)
    ]
    fitted = []
    for title, role, _, fit in run.fit_sets if run.scoring.use_fit else ():
        outputs = fit_outputs(store.files, fit, run.scoring.precision)
        digests = outputs.digests() if has_digests else None
        fitted.append(ImageSet(title, role, fit.fingerprint, digests))
    sets = [inliers, *(_from_dataset(store, run, datasets[name]) for name in names)]
    inliers, *outliers = (
        _without_overlap(each, tests if each.is_fit_data else tests + fitted, progress)
        for each in sets
    )
    return ValidationSets(inliers, outliers, id_name, names)


def _how_to_add_inliers(run: RunRecord) -> str:
    method = "score" if run.has_networks else "import_logits"
    scoring = command(method, run.run, shift={"held-out": SOURCE})
    return f"Add other ID images with `{scoring}`, and tune with {option('id', 'held-out')}."


def _check_inliers(run: RunRecord, dataset: Dataset) -> None:
    if dataset.corruption or given_as(run, dataset) != "shift":
        why = {
            "shift": "is a corrupted copy of the images that test the run",
            "id": "tests the run, and would flatter settings that were tuned on it",
            "calibration": "sets thresholds, whose guarantee fails for a score tuned on it",
        }.get(dataset.role, "is not known to hold ID images")
        raise UserError(f"{dataset.dataset!r} {why}. {_how_to_add_inliers(run)}")


def _from_dataset(store: Store, run: RunRecord, dataset: Dataset) -> ValidationSet:
    outputs = stored_dataset(store, run.run, dataset).outputs(store.files, run)
    return ValidationSet(
        repr(dataset.dataset),
        outputs,
        seeded_rows(dataset.samples, MAX_IMAGES),
        dataset.source,
        dataset.fingerprint,
        bool(store.skipped(run.run, dataset.dataset)),
        outputs.digests() if run.has_networks else None,
    )


def _from_fit_data(store: Store, run: RunRecord) -> ValidationSet:
    if (fit := run.active_fit) is None:
        raise UserError(
            "Tuning needs ID images that neither test the run nor set its thresholds, and the run "
            f"has no fit data to take them from. {_how_to_add_inliers(run)}"
        )
    outputs = fit_outputs(store.files, fit, run.scoring.precision)
    rows = seeded_rows(fit.samples, min(MAX_IMAGES, fit.samples // _HOLD_OUT_ONE_IN))
    return ValidationSet(
        "the fit data", outputs, rows, fit.source, fit.fingerprint, bool(fit.skipped),
        outputs.digests() if run.has_networks else None, is_fit_data=True,
    )  # fmt: skip


def _without_overlap(
    given: ValidationSet, others: list[ImageSet], progress: Progress
) -> ValidationSet:
    """Drop the images whose hashes are also in a test, calibration or fit set."""
    rows = given.rows
    sharing: list[str] = []
    for other in others:
        shared = np.full(len(rows), other.fingerprint == given.fingerprint)
        if given.digests is not None and other.digests is not None:
            shared |= np.isin(given.digests[rows], other.digests)
        if shared.any():
            rows, sharing = rows[~shared], [*sharing, other.title]
    also = f"{plural(len(given.rows) - len(rows), 'image')} that {comma_list(sharing)} has too"
    if len(rows) < _MIN_IMAGES:
        without = f", without {also}" if sharing else ""
        raise UserError(
            f"Tuning takes at least {_MIN_IMAGES} images of each set, and {given.title} gives "
            f"{len(rows)}{without}. Give more, or other ones."
        )
    if sharing:
        progress.note(f"Of {given.title}, tuning leaves out {also}.")
    return replace(given, rows=rows)
