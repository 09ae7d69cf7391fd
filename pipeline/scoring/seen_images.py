"""The table of the images that a run has learned from, which `overlap` keeps out of its tests.

The database lists each set with its role, and each image with its pixel digest, name and group. A
set that trained the weights stays for good, and a warm start inherits it. A set that the scores are
fitted or tuned on stays while `run.fitting` lists it. Near-duplicate signatures are too large for
the database, so they are derived files.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.data import related
from pipeline.data.batches import in_batches, load_batch, prefetch_from
from pipeline.data.classes import Labels
from pipeline.data.preprocess import Preprocess
from pipeline.data.related import SIGNATURE_BYTES, Signatures
from pipeline.data.source import Indices, Source
from pipeline.progress import Progress
from pipeline.runs import stored_parent
from pipeline.scoring.datasets import open_unchanged
from pipeline.scoring.member_scores import fit_outputs, read_fit_labels
from pipeline.scoring.outputs import FEATURES, Outputs, with_repair_hint
from store.db.array_files import load_array, save_array
from store.db.files import Files, cached, key
from store.db.reader import Store
from store.db.writer import Writer
from store.errors import StoreWarning, UserError
from store.records import OUTLIERS, TRAINING, TUNING, Member, RunRecord, SeenSet, UsedFor
from store.wording import option

Digests = NDArray[np.uint64]
_TRAINING_SETS = {"data": ("the training data", TRAINING), "outliers": ("the outliers", OUTLIERS)}
"""The title and role of the images that each setting of `train` names."""
_MAX_FEATURE_BYTES = 1 << 29
"""If a set's features exceed this many bytes, they are not used to find related images."""


@dataclass(frozen=True)
class ImageSet:
    """A dataset, or a set that a run has learned from, with what is known of its images."""

    title: str
    role: str
    fingerprint: str
    digests: Digests | None = None
    """None until the images have been decoded."""

    names: Sequence[str] = ()
    group_names: Sequence[str] = ()
    """`names` and `group_names` are empty if unknown."""

    source: str | None = None
    used_for: UsedFor = "scores"
    hides_originals: bool = False
    """See `SeenSet` for these three."""

    is_new: bool = True
    """Whether it has yet to be compared with the run's datasets."""

    imported: bool = False
    """Whether only its outputs are known. The digests then hash those instead of pixels."""

    outputs: Outputs | None = None
    """Its stored outputs, if any, which include the near-duplicate signatures."""

    labels: Labels | None = None
    member: Member | None = None
    """The member whose features and predictions help to find related images."""

    decode_signatures: Callable[[], Signatures | None] | None = None
    """Computes the signatures if `outputs` has none."""

    @property
    def key(self) -> tuple[str, str]:
        return self.role, self.fingerprint

    def described(self) -> related.Images:
        """Read the names, digests, signatures and labels, as input for near-duplicate detection."""
        assert self.digests is not None
        signatures = None
        if self.outputs and self.outputs.has_signatures:
            signatures = self.outputs.signatures()
        elif self.decode_signatures:
            signatures = self.decode_signatures()
        if signatures is None:
            signatures = np.zeros((len(self.digests), SIGNATURE_BYTES), np.uint8)
        return related.Images(self.names, self.digests, signatures, labels=self.labels)

    def with_outputs(self) -> related.Images:
        """Return `described` plus the member's predictions and, unless too large, its features."""
        member, outputs, features = self.member, self.outputs, None
        if member is None or outputs is None:
            return self.described()
        if FEATURES in outputs.paths(member, 0):
            row_bytes = outputs.read(member, 0, FEATURES)[0].nbytes
            if row_bytes * outputs.samples <= _MAX_FEATURE_BYTES:
                features = outputs.read_all(member, FEATURES)
        predictions = outputs.predictions(member) if member.has_logits else None
        return replace(self.described(), features=features, predictions=predictions)

    def with_names(self, source: Source) -> "ImageSet":
        """Return the set with its source's current names, marked as new if they have changed."""
        names, groups = list(map(source.origin, range(len(source)))), list(source.group_names or ())
        groups = groups if any(groups) else []
        changed = (names, groups) != (list(self.names), list(self.group_names))
        named = replace(self, names=names, group_names=groups, is_new=self.is_new or changed)
        return replace(named, hides_originals=source.hides_originals)

    def name(self, sample: int) -> str:
        return self.names[sample] if self.names else f"sample {sample}"


# Reading and writing the table


def seen_sets(store: Store, run: RunRecord) -> list[ImageSet]:
    """Return the image sets that a stored run was trained, fitted or tuned on.

    `run` may list fit or tuning sets that are not in the store yet.
    """
    recorded = [_read_set(store, run.run, each) for each in store.seen_sets(run.run)]
    trained_on = [each for each in recorded if each.used_for != "scores"]
    # A registered parent may have got its fit data after the warm start.
    if parent := stored_parent(store.files, run):
        trained_on += _passed_on(store, parent)
    sets = {each.key: each for each in distinct(trained_on)}
    known = {each.key: each for each in recorded} | sets
    for each in scoring_sets(store.files, run):
        old = known.get(each.key, each)
        source = old.source if old.used_for == "weights" else each.source
        sets[each.key] = replace(old, source=source, outputs=each.outputs)
    return list(sets.values())


def scoring_sets(files: Files, run: RunRecord) -> list[ImageSet]:
    """Return the sets that a run's scores are fitted or tuned on, without their images."""
    sets, has_outputs = [], run.scoring.use_fit and run.has_networks
    for title, role, _, fit in run.fit_sets:
        outputs = fit_outputs(files, fit, run.scoring.precision) if has_outputs else None
        sets.append(ImageSet(title, role, fit.fingerprint, source=fit.source, outputs=outputs))
    for fingerprint, each in run.fitting.tuned_on.items():
        sets.append(ImageSet(f"the set {each.name!r} that tuned the scores", TUNING, fingerprint))
    return sets


def record_seen(writer: Writer, run: str, sets: Sequence[ImageSet]) -> None:
    """Replace the stored list of the images that a run was trained, fitted or tuned on."""
    writer.remove_seen(run)
    for each in sets:
        images = None
        if each.digests is not None:
            texts = {"source": each.names, "group_name": each.group_names}
            columns = {n: [text or None for text in own] for n, own in texts.items() if any(own)}
            images = pa.table({"digest": each.digests, **columns})
        record = SeenSet(
            each.title, *each.key, each.used_for, each.source, not each.is_new, each.hides_originals
        )
        writer.put_seen(run, record, images)


def distinct(sets: Iterable[ImageSet]) -> list[ImageSet]:
    """Drop repeats of a set in the same role, keeping the first whose images are known."""
    found: dict[tuple[str, str], ImageSet] = {}
    for each in sets:
        if found.setdefault(each.key, each).digests is None and each.digests is not None:
            found[each.key] = each
    return list(found.values())


def _read_set(store: Store, run: str, record: SeenSet) -> ImageSet:
    table = store.seen_images(run, record)
    names, groups = (table[column].tolist() for column in ("source", "group_name"))
    return ImageSet(
        record.title,
        record.role,
        record.fingerprint,
        table["digest"] if names else None,
        names if any(names) else (),
        groups if any(groups) else (),
        record.source,
        record.used_for,
        record.hides_originals,
        is_new=not record.checked,
    )


# Training


def training_set(setting: str, source: Source, text: str, digests: Digests) -> ImageSet:
    """Describe the images of `train`'s setting `data` or `outliers`. `text` is their SOURCE."""
    title, role = _TRAINING_SETS[setting]
    images = ImageSet(title, role, source.fingerprint, digests, source=text, used_for="weights")
    return images.with_names(source)


def inherited_sets(files: Files, parent: RunRecord, progress: Progress) -> list[ImageSet]:
    """Return the sets that a new run inherits with a parent's weights."""
    with Store.open(files.database) as store, with_repair_hint(parent):
        sets = [_with_digests(each) for each in _passed_on(store, parent)]
    sets = [_with_source(each, None, files, parent, progress) for each in sets]
    if lost := [each for each in sets if each.digests is None]:
        raise UserError(unknown_images(parent.run, lost[0]))
    return [replace(each, outputs=None, decode_signatures=None) for each in sets]


def _passed_on(store: Store, parent: RunRecord) -> list[ImageSet]:
    sets = seen_sets(store, parent)
    # For a network trained elsewhere, the fit data is the only known training data.
    trained_on = [each for each in sets if each.used_for != "scores"] or [
        each for each in sets if each.role == TRAINING
    ]
    return [
        replace(
            each,
            title=each.title if each.used_for == "parent" else f"{each.title} of {parent.run!r}",
            used_for="parent",
            is_new=True,
        )
        for each in trained_on
    ]


def _with_digests(images: ImageSet) -> ImageSet:
    if images.digests is None and images.outputs:
        return replace(images, digests=images.outputs.digests(), is_new=True)
    return images


# Scoring


def completed_sets(
    store: Store, run: RunRecord, opened: Sequence[Source], progress: Progress
) -> list[ImageSet]:
    """Return `seen_sets`, completed from their stored outputs and their sources."""
    files, sources, completed = store.files, {each.fingerprint: each for each in opened}, []
    fitted = {(each.role, each.data.fingerprint): each.data for each in run.fit_sets}
    for images in seen_sets(store, run):
        if images.outputs and (fit := fitted.get(images.key)):
            labels = read_fit_labels(files, fit) if fit.labels else None
            images = replace(_with_digests(images), labels=labels, member=run.members[0])
        else:
            images = replace(images, outputs=None)
        if images.role != TUNING:
            images = _with_source(images, sources.get(images.fingerprint), files, run, progress)
        if images.digests is None and images.used_for != "scores":
            progress.warn(unknown_images(run.run, images), StoreWarning)
        completed.append(images)
    return completed


def unknown_images(run: str, images: ImageSet) -> str:
    """Return the message for a training set whose pixel hashes and image files are both lost."""
    return (
        f"The digests of {images.title} are missing, so no new images can be checked against it. "
        f"Put the images back, or repeat the `train` of {run!r}, with {option('overwrite', True)} "
        "if they have changed."
    )


def _with_source(
    images: ImageSet, given: Source | None, files: Files, run: RunRecord, progress: Progress
) -> ImageSet:
    """Add what a set lacks from its source, which is opened only if that is needed."""

    @cache
    def open_source() -> Source | None:
        if given is None and images.source:
            with suppress(UserError):
                return open_unchanged(images.source, images.fingerprint, skip_unreadable=True)
        return given

    completed = images
    is_needed = given or images.digests is None or (images.is_new and not images.names)
    if is_needed and (source := open_source()):
        completed = images.with_names(source)
        if images.digests is None:
            digests = decode_digests(source, _preprocess(run), progress)
            completed = replace(completed, digests=digests, is_new=True)
    decode = partial(cached_signatures, files, run, images.fingerprint, open_source)
    return replace(completed, decode_signatures=decode)


# Decoding images without a forward pass


def decode_digests(source: Source, preprocess: Preprocess, progress: Progress) -> Digests:
    """Decode a source and hash its pixels, as scoring does. Generated sets depend on the size."""

    def digests(indices: Indices) -> Digests:
        return load_batch(source, indices, [preprocess]).digests

    batches, parts = in_batches(0, len(source), 64), []
    with progress.task(f"Hashing {source.name}", len(source)) as task:
        for part in prefetch_from(digests, batches, source):
            parts.append(part)
            task.advance(len(part))
    return np.concatenate(parts)


def cached_signatures(
    files: Files, run: RunRecord, fingerprint: str, open_source: Callable[[], Source | None]
) -> Signatures | None:
    """Return a set's near-duplicate signatures, or None if it has none or cannot be opened."""

    def decode() -> Signatures | None:
        if (source := open_source()) is None:
            return None
        preprocess = _preprocess(run)

        def signatures(indices: Indices) -> Signatures | None:
            return load_batch(source, indices, [preprocess], signed=True).signatures

        if signatures(np.zeros(1, np.int64)) is None:  # generated images have none
            return None
        parts = prefetch_from(signatures, in_batches(0, len(source), 64), source)
        return np.concatenate([each for each in parts if each is not None])

    path = files.run_folder(run.run) / "seen" / f"{key('signatures', fingerprint)}.npy"
    read = partial(load_array, shape=(None, SIGNATURE_BYTES), types=("|u1",))
    return cached(path, read, decode, save_array)


def _preprocess(run: RunRecord) -> Preprocess:
    return Preprocess.model_validate(run.members[0].network["preprocess"])
