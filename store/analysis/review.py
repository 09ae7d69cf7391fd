"""Reviewing an unlabelled set: its images in order of suspicion, and marking them."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import repeat
from typing import NamedTuple

import numpy as np

from store.analysis.calibration import verdicts
from store.analysis.run_results import RunResults
from store.analysis.samples import original_sizes
from store.analysis.thresholds import StoredScores, saved_detector
from store.analysis.unlabelled import unlabelled_sets
from store.analysis.updates import marks_file
from store.db import thumbnails
from store.db.marks import Mark, Verdict
from store.db.originals import SCREEN_SIDE, Original, ScoredImage, find_original
from store.errors import UserError, unknown


class Candidate(NamedTuple):
    """An image to review, with the detector's verdict."""

    sample: int
    name: str
    digest: int
    score: float
    threshold: float
    """The threshold that applies to it, which may be its predicted class's own."""
    flagged: bool
    prediction: str | None
    is_known: bool
    """Whether the run was trained, calibrated or tested on it, as a normal image."""


class Picture(NamedTuple):
    """A JPEG of an image, or None if even its thumbnail is lost."""

    jpeg: bytes | None
    is_original: bool


class ReviewQueue:
    """An unlabelled set under the run's saved detector, furthest above its threshold first.

    It is a snapshot, and needs no open store. The marks are read anew each time.
    """

    COLUMNS = ("sample", "source", "score", "threshold", "flagged", "class_name", "mark", "label")

    def __init__(self, run: RunResults, dataset: str | None = None) -> None:
        """`dataset` defaults to the newest unlabelled set."""
        known, store = unlabelled_sets(run), run.store
        self.dataset = known[-1] if dataset is None else dataset
        if self.dataset not in known:
            raise unknown("unlabelled dataset", self.dataset, known)
        self.threshold = saved_detector(run)
        self.file = marks_file(run)
        self.classes = list(run.record.class_names)
        stored = StoredScores(run, self.threshold.detection)
        self._verdicts = verdicts(stored, self.threshold, self.dataset)
        self._predictions = stored.known_predictions(self.dataset)
        self._record, self._root = run.datasets[self.dataset], store.files.root
        self._names = list(store.sources(run.name, self.dataset))
        self._digests = store.digests(run.name, self.dataset)
        self._groups = store.sampling(run.name, self.dataset).names
        self._known = _normal_digests(run, self.dataset)
        self._sizes = original_sizes(store, run.name, self.dataset)

        samples, scores, limits = self._verdicts
        order = np.argsort(limits - scores, kind="stable")
        is_flagged = self._verdicts.flagged[order]
        self.flagged: list[int] = samples[order[is_flagged]].tolist()
        """The flagged samples."""
        self.accepted: list[int] = samples[order[~is_flagged]].tolist()
        """The other samples, those just under the threshold first."""

    def marked(self, marks: Mapping[int, Mark]) -> list[int]:
        """Return the samples that have one of these marks, in the queue's order."""
        samples = np.array(self.flagged + self.accepted)
        has_mark = np.isin(self._digests[samples], np.array(list(marks), np.uint64))
        return list(samples[has_mark].tolist())

    def sample_of(self, image: object) -> int:
        """Return the sample that has this number or name. Raises `UserError` if there is none."""
        sample = self._samples_by_name.get(image) if isinstance(image, str) else image
        # A mask of booleans would otherwise mark the samples 0 and 1.
        if (
            isinstance(sample, int | np.integer)
            and not isinstance(sample, bool)
            and sample in self._verdicts.samples
        ):
            return int(sample)
        raise UserError(
            f"{self.dataset} has no image {image!r}. Give a value of the column `sample` or "
            "`source`."
        )

    @cached_property
    def _samples_by_name(self) -> dict[str, int]:
        return {name: sample for sample, name in enumerate(self._names)}

    def candidates(self, samples: Sequence[int]) -> list[Candidate]:
        """Describe some samples."""
        counted, scores, limits = self._verdicts
        flagged, predictions = self._verdicts.flagged, self._predictions
        return [
            Candidate(
                sample,
                self._names[sample],
                int(self._digests[sample]),
                float(scores[row]),
                float(limits[row]),
                bool(flagged[row]),
                None if predictions is None else self.classes[predictions[row]],
                int(self._digests[sample]) in self._known,
            )
            for sample, row in zip(samples, counted.searchsorted(samples), strict=True)
        ]

    def row(self, image: Candidate, marks: Mapping[int, Mark]) -> tuple[object, ...]:
        """Return an image's values of `COLUMNS`."""
        mark = marks.get(image.digest)
        found = (image.score, image.threshold, image.flagged, image.prediction)
        return image.sample, image.name, *found, mark and mark.verdict, mark and mark.label

    def pictures(self, images: Sequence[Candidate], side: int = SCREEN_SIDE) -> list[Picture]:
        """Return each image from its original file if that is unchanged, or else its thumbnail."""
        folder = self._root / (self._record.folder or "")
        small = thumbnails.read(folder, [each.sample for each in images], self._record.samples)
        with ThreadPoolExecutor(4) as pool:
            large = pool.map(self._original, images, repeat(side))
        return [
            Picture(original.jpeg if original else thumbnail, original is not None)
            for original, thumbnail in zip(large, small, strict=True)
        ]

    def mark(
        self, labels: Mapping[Candidate, str | None], verdict: Verdict, replace: bool = True
    ) -> None:
        """Save a verdict on some images, each with its class if it is normal.

        Without `replace`, the images that have a mark keep it.
        """
        for label in labels.values():
            if label is not None and not self.classes:
                raise UserError(f"The run has no classes. Leave out the label {label!r}.")
            if label is not None and label not in self.classes:
                raise unknown("class", label, self.classes)
        with self.file.editing() as marks:
            # A known image that has a mark was learned as an inlier, and may be corrected.
            known = {each for each in labels if each.is_known and each.digest not in marks}
            if known and verdict == "ood":
                raise UserError(
                    f"{min(known).name} is also among the run's normal images, so it cannot be an "
                    "outlier. If it is one, take it out of them, and make the run again."
                )
            for image, label in labels.items():
                if image in known or (image.digest in marks and not replace):
                    continue
                group = self._groups[image.sample] if self._groups else None
                place = (self.dataset, self._record.source, image.name, group or None)
                marks[image.digest] = Mark(verdict, label if verdict == "normal" else None, *place)
                if original := self._original(image):
                    with original.location.open() as content:
                        self.file.keep_copy(image.digest, content)

    def unmark(self, images: Iterable[Candidate]) -> None:
        """Remove the marks of some images, if they have any."""
        with self.file.editing() as marks:
            for image in images:
                marks.pop(image.digest, None)

    def _original(self, image: Candidate, side: int = SCREEN_SIDE) -> Original | None:
        if self._sizes is None:
            return None
        width, height = self._sizes[image.sample].tolist()
        scored = ScoredImage(self._record.source, image.name, image.digest, (width, height))
        return find_original(scored, side, self.file.copy_path(image.digest))


def _normal_digests(run: RunResults, dataset: str) -> set[int]:
    """Return the digests that a dataset shares with the training, calibration and test images."""
    rows = run.store.rows(
        f"SELECT digest FROM _store.samples_data WHERE {run.among([dataset])} INTERSECT ("
        f"SELECT digest FROM _store.samples_data WHERE {run.among(run.named('id', 'calibration'))} "
        "UNION ALL SELECT digest FROM _store.seen_images_data "
        f"WHERE run_id = {run.store.run_id(run.name)} AND role = 'training')"
    )
    return {digest for (digest,) in rows}
