"""Every set of images that a run has met, with all that can still be known of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pipeline.data.classes import Labels, match_labels
from pipeline.data.preprocess import Preprocess
from pipeline.data.reader import open_source
from pipeline.data.references import IN_MEMORY, hid_originals
from pipeline.data.source import Source
from pipeline.data.spec import parse_source
from pipeline.progress import Progress
from pipeline.scoring.datasets import stored_dataset
from pipeline.scoring.outputs import Outputs
from pipeline.scoring.overlap import TRAINING, TUNING, Images, as_recorded, learned_images
from pipeline.training_images import Digests, decode_digests
from store.db.checksums import is_intact
from store.db.reader import Store
from store.errors import UserError
from store.records import Dataset, RunRecord
from store.stats.groups import Groups

IMPORTED = "Imported results have no images."
WAS_IN_MEMORY = "Its images were given in memory, and have no source to open."
TRANSFORMED = (
    "It came from a torch dataset that names no image files, so what its images were before any "
    "resizing or other transform is unknown."
)
NOT_OPENED = "The sources were not opened."


@dataclass(frozen=True)
class ImageSet(Images):
    """A set of images as the run met it, with what only an audit asks of it."""

    source: str | None = None
    """The text of its SOURCE; None for imported results."""

    why_unknown: str = ""
    """Why its digests are not known."""

    groups: Groups | None = None
    """Those that scoring found, unless its source stated any."""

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
    name, planned = dataset.dataset, stored_dataset(store, run.run, dataset)
    digests = store.digests(run.run, name)
    return ImageSet(
        name,
        dataset.role,
        dataset.fingerprint,
        digests if len(digests) else None,
        list(store.sources(run.run, name)),
        planned.sampling.names or (),
        _if_intact(planned.outputs(store.files, run)) if run.has_networks else None,
        source=dataset.source if run.has_networks else None,
        why_unknown=IMPORTED,
        labels=planned.labels,
        groups=None if dataset.groups_stated else planned.sampling.groups,
        is_stored=True,
    )


def _if_intact(outputs: Outputs | None) -> Outputs | None:
    intact = outputs and all(is_intact(outputs.read_pictures, each) for each in outputs.shards)
    return outputs if intact else None


def training_images(store: Store, run: RunRecord, sources: Reopened) -> Iterator[ImageSet]:
    """The training data, the fit data and the outliers, of the run and of its ancestors."""
    known = run.config.get("fingerprints", {})
    texts = {known[name]: run.config[name] for name in ("data", "outliers") if name in known}
    if fit := run.scoring.get("fit"):
        texts.setdefault(fit["fingerprint"], fit["source"])
    for each in learned_images(store.files, run):
        if each.role == TUNING or not run.has_networks:  # tuning used a part of a dataset
            continue
        outputs, each = _if_intact(each.outputs), as_recorded(store, run.run, each)
        images = ImageSet(
            each.title.removeprefix("the ").replace("outliers", "training outliers", 1),
            each.role,
            each.fingerprint,
            outputs.digests() if each.digests is None and outputs else each.digests,
            each.names,
            each.group_names,
            outputs,
            source=texts.get(each.fingerprint),
            why_unknown="Its digests are not stored.",
        )
        yield from _completed(images, sources) if images.source else [images]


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
        names=list(map(source.origin, range(len(source)))),
        outputs=images.outputs if same else None,
    )
    if same:
        return [now]
    return [
        replace(images, why_unknown="Its digests are not stored, and its source has changed."),
        replace(now, title=f"{images.title} as now", fingerprint=source.fingerprint, source=None),
    ]
