"""The images that tuning may look at: none that tests the run, and none that sets a threshold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pipeline.data.references import stored_ref
from pipeline.data.source import Indices, Source
from pipeline.progress import Progress
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.datasets import stored_dataset
from pipeline.scoring.member_scores import FIT_IMAGES, fit_outputs, seeded_rows
from pipeline.scoring.outputs import Outputs
from pipeline.scoring.training_images import TRAINING, Digests, ImageSet
from store.db.reader import Store
from store.errors import UserError, counted, listed
from store.records import Dataset, Member, RunRecord, given_as
from store.wording import NAME, SOURCE, command, option

MOST_IMAGES = FIT_IMAGES
"""Of each set. Held-out fit images are then among those that were perturbed."""

_LEAST_IMAGES = 5
_HELD_OUT_SHARE = 5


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
    """Of all its images. Imported logits have none."""
    of_fit: bool = False

    def read(self, member: Member, name: str) -> Tensor:
        """A member's logits or features of these rows."""
        return torch.from_numpy(self.outputs.read_rows(member, self.rows, name))

    def images(self) -> Source:
        """The source that the rows are of. Raises if it cannot be had as it was scored."""
        if (ref := stored_ref(self.source)) is None:
            raise UserError(f"The images of {self.title} were in memory.")
        source = ref.open(skip_unreadable=self.skips_unreadable)
        if source.fingerprint != self.fingerprint:
            raise UserError(f"The images of {self.title} have changed since they were scored.")
        return source


@dataclass(frozen=True)
class Validation:
    """One ID set and some OOD sets, and the names of the run's datasets among them."""

    inliers: ValidationSet
    outliers: list[ValidationSet]
    id_name: str | None
    ood_names: list[str]

    @property
    def sets(self) -> list[ValidationSet]:
        return [self.inliers, *self.outliers]


def choose_validation(
    store: Store, run: RunRecord, ood: Sequence[str], id_name: str | None, progress: Progress
) -> Validation:
    """The named datasets, or else those of the last tuning. ID images default to fit images."""
    datasets = {each.dataset: each for each in store.datasets(run.run)}
    settings = ScoreSettings.model_validate(run.scoring)
    earlier = [name for name, each in datasets.items() if each.role == "validation"]
    named = {datasets[name].fingerprint: name for name in earlier}
    used = [named[fingerprint] for fingerprint in settings.tuned_on if fingerprint in named]
    of_id = [name for name in used if given_as(run, datasets[name]) == "shift"]
    names = list(dict.fromkeys(ood)) or [name for name in used if name not in of_id]
    if not names:
        known = listed(name for name, each in datasets.items() if each.role == "ood") or "none"
        raise UserError(
            f"Name an OOD set to tune on with {option('ood', NAME)}. It then no longer counts as a "
            f"test set. The run has: {known}."
        )
    for name in names:
        if given_as(run, store.dataset(run.run, name)) != "ood":
            raise UserError(f"{name!r} is not an OOD set, which {option('ood')} takes.")
    id_name = id_name or (of_id[-1] if of_id else None)
    if id_name is None:
        inliers = _held_out_fit(store, run, settings)
    else:
        _check_inliers(run, store.dataset(run.run, id_name))
        inliers = _of_dataset(store, run, datasets[id_name])
    has_digests = run.has_networks
    tests = [
        ImageSet(name, e.role, e.fingerprint, store.digests(run.run, name) if has_digests else None)
        for name, e in datasets.items()
        if name not in (*names, *earlier, id_name)
    ]
    fitted = []
    if fit := settings.active_fit:
        outputs = fit_outputs(store.files, fit, settings.precision)
        digests = outputs.digests() if has_digests else None
        fitted = [ImageSet("the fit data", TRAINING, fit.fingerprint, digests)]
    sets = [inliers, *(_of_dataset(store, run, datasets[name]) for name in names)]
    inliers, *outliers = (
        _apart(each, tests if each.of_fit else tests + fitted, progress) for each in sets
    )
    return Validation(inliers, outliers, id_name, names)


def _giving_inliers(run: RunRecord) -> str:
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
        raise UserError(f"{dataset.dataset!r} {why}. {_giving_inliers(run)}")


def _of_dataset(store: Store, run: RunRecord, dataset: Dataset) -> ValidationSet:
    outputs = stored_dataset(store, run.run, dataset).outputs(store.files, run)
    return ValidationSet(
        repr(dataset.dataset),
        outputs,
        seeded_rows(dataset.samples, MOST_IMAGES),
        dataset.source,
        dataset.fingerprint,
        bool(store.skipped(run.run, dataset.dataset)),
        outputs.digests() if run.has_networks else None,
    )


def _held_out_fit(store: Store, run: RunRecord, settings: ScoreSettings) -> ValidationSet:
    if (fit := settings.active_fit) is None:
        raise UserError(
            "Tuning needs ID images that neither test the run nor set its thresholds, and the run "
            f"has no fit data to take them from. {_giving_inliers(run)}"
        )
    outputs = fit_outputs(store.files, fit, settings.precision)
    rows = seeded_rows(fit.samples, min(MOST_IMAGES, fit.samples // _HELD_OUT_SHARE))
    return ValidationSet(
        "the fit data", outputs, rows, fit.source, fit.fingerprint, bool(fit.skipped),
        outputs.digests() if run.has_networks else None, of_fit=True,
    )  # fmt: skip


def _apart(given: ValidationSet, others: list[ImageSet], progress: Progress) -> ValidationSet:
    """Without the images that a test, calibration or fit set has too, going by their hashes."""
    rows = given.rows
    sharing: list[str] = []
    for other in others:
        shared = np.full(len(rows), other.fingerprint == given.fingerprint)
        if given.digests is not None and other.digests is not None:
            shared |= np.isin(given.digests[rows], other.digests)
        if shared.any():
            rows, sharing = rows[~shared], [*sharing, other.title]
    also = f"{counted(len(given.rows) - len(rows), 'image')} that {listed(sharing)} has too"
    if len(rows) < _LEAST_IMAGES:
        without = f", without {also}" if sharing else ""
        raise UserError(
            f"Tuning takes at least {_LEAST_IMAGES} images of each set, and {given.title} gives "
            f"{len(rows)}{without}. Give more, or other ones."
        )
    if sharing:
        progress.note(f"Of {given.title}, tuning leaves out {also}.")
    return replace(given, rows=rows)
