"""Every set of images that a run has met, with all that can still be known of it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from pipeline.data.classes import Labels, match_labels
from pipeline.data.preprocess import Preprocess
from pipeline.data.reader import open_source
from pipeline.data.references import IN_MEMORY, hid_originals
from pipeline.data.source import Source
from pipeline.data.spec import parse_source
from pipeline.progress import Progress
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.overlap import OUTLIERS, TRAINING
from pipeline.training_images import Digests, decode_digests, fit_digests, kept_digests
from store.db.reader import Store
from store.errors import UserError
from store.records import NO_LABEL, Dataset, RunRecord

IMPORTED = "Imported results have no images."
WAS_IN_MEMORY = "Its images were given in memory, and have no source to open."
TRANSFORMED = (
    "It came from a torch dataset that names no image files, so what its images were before any "
    "resizing or other transform is unknown."
)
NOT_OPENED = "The sources were not opened."


def _by_number(sample: int) -> str:
    return f"sample {sample}"


@dataclass(frozen=True)
class ImageSet:
    """A set of images as the run met it."""

    title: str
    role: str
    fingerprint: str
    source: str | None
    """The text of its SOURCE; None for imported results."""
    digests: Digests | None = None
    why_unknown: str = ""
    """Why its digests are not known."""
    labels: Labels | None = None
    name: Callable[[int], str] = _by_number
    is_stored: bool = False
    """It is one of the run's datasets, so the store has its samples' names and labels."""

    @property
    def is_transformed(self) -> bool:
        """Whether its digests may differ from those of the same images in another set."""
        return hid_originals(self.source or "")


class Reopened:
    """A run's sources as they are now. Each is opened once, and never downloaded."""

    def __init__(self, run: RunRecord, enabled: bool, progress: Progress) -> None:
        self.run, self._progress, self.enabled = run, progress, enabled
        self._opened: dict[str, Source | str] = {}

    def open(self, text: str) -> Source | str:
        """The source without its unreadable files, or why it cannot be opened."""
        if text.startswith(IN_MEMORY):
            return WAS_IN_MEMORY
        if not self.enabled:
            return NOT_OPENED
        if text not in self._opened:
            self._progress.note(f"Reading {text}")
            try:
                spec = parse_source(text)
                spec = replace(spec, options=replace(spec.options, download=False))
                self._opened[text] = open_source(spec, skip_unreadable=True)
            except (UserError, OSError) as error:
                self._opened[text] = str(error)
        return self._opened[text]

    def labels(self, source: Source) -> Labels | None:
        """Its labels as the run's classes, or None if it has others."""
        try:
            return match_labels(source, self.run.class_names, "")
        except UserError:
            return None

    def digests(self, source: Source) -> Digests:
        preprocess = Preprocess.model_validate(self.run.members[0].network["preprocess"])
        return decode_digests(source, preprocess, self._progress)


def dataset_images(store: Store, run: RunRecord, dataset: Dataset) -> ImageSet:
    """One of the run's datasets."""
    name, imported = dataset.dataset, not run.has_networks
    digests, labels = store.digests(run.run, name), store.labels(run.run, name).astype(np.int64)
    names = cache(lambda: list(store.sources(run.run, name)))
    return ImageSet(
        name,
        dataset.role,
        dataset.fingerprint,
        None if imported else dataset.source,
        digests if len(digests) else None,
        IMPORTED,
        labels if (labels != NO_LABEL).any() else None,
        lambda sample: names()[sample],
        is_stored=True,
    )


def training_images(store: Store, run: RunRecord, sources: Reopened) -> Iterator[ImageSet]:
    """The training data, the fit data where that is other, and the training outliers."""
    settings, known = ScoreSettings.model_validate(run.scoring), run.config.get("fingerprints", {})
    image_sets = [
        ImageSet(title, role, known[setting], run.config[setting])
        for setting, title, role in (
            ("data", "training data", TRAINING),
            ("outliers", "training outliers", OUTLIERS),
        )
        if setting in known
    ]
    kept = {each: kept_digests(store.files, run.run, each) for each in known.values()}
    if fit := settings.active_fit:
        if fit.fingerprint != known.get("data"):
            image_sets.append(ImageSet("fit data", TRAINING, fit.fingerprint, fit.source))
        if (digests := fit_digests(store.files, run)) is not None:
            kept[fit.fingerprint] = digests
    for images in image_sets:
        yield from _completed(replace(images, digests=kept.get(images.fingerprint)), sources)


def _completed(images: ImageSet, sources: Reopened) -> Sequence[ImageSet]:
    """The set with what its source adds. A changed source stands beside it, not for it."""
    assert images.source is not None
    source = sources.open(images.source)
    if isinstance(source, str):
        return [replace(images, why_unknown=f"Its digests are not stored. {source}")]
    same = source.fingerprint == images.fingerprint
    if not same and images.digests is not None:
        return [images]
    now = replace(
        images,
        digests=sources.digests(source) if images.digests is None else images.digests,
        labels=sources.labels(source) if images.role == TRAINING else None,
        name=source.origin,
    )
    if same:
        return [now]
    return [
        replace(images, why_unknown="Its digests are not stored, and its source has changed."),
        replace(now, title=f"{images.title} as now", fingerprint=source.fingerprint, source=None),
    ]
