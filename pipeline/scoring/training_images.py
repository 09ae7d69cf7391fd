"""The images that a run was trained, fitted or tuned on, so that `overlap` can find leaks.

Each set is stored as a file of pixel digests in the run's `seen` folder, and as rows in the
database. A warm start has also seen its ancestors' images. It lists them under `ancestors` in its
config and copies their digests, so that it still knows them after its parent is removed.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.data import related
from pipeline.data.batches import decoded_ahead, in_batches, load_batch
from pipeline.data.classes import Labels
from pipeline.data.preprocess import Preprocess
from pipeline.data.related import SIGNATURE_BYTES, Signatures
from pipeline.data.source import Indices, Source
from pipeline.progress import Progress
from pipeline.runs import stored_parent
from pipeline.scoring.datasets import open_unchanged
from pipeline.scoring.member_scores import fit_outputs, read_fit_labels
from pipeline.scoring.outputs import FEATURES, Outputs
from store.db import thumbnails
from store.db.array_files import load_array, save_array
from store.db.files import DamagedFileError, Files, key, shard_count
from store.db.reader import Store
from store.db.writer import Writer
from store.errors import UserError
from store.records import Member, RunRecord
from store.run_config import Ancestor
from store.wording import command

Digests = NDArray[np.uint64]
_TITLES = {"data": "training data", "fit": "fit data", "outliers": "outliers"}
TRAINING, OUTLIERS, TUNING = "training", "outliers", "tuning"
FIT_DATA = "the fit data"
_MAX_FEATURE_BYTES = 1 << 29

"""If a dataset's features exceed this many bytes, they are not used to find related images."""


# Sets of images


@dataclass(frozen=True)
class ImageSet:
    """A set of images and its role: a dataset's role, or TRAINING, OUTLIERS or TUNING."""

    title: str
    role: str
    fingerprint: str
    digests: Digests | None = None
    """None until the images have been decoded."""

    names: Sequence[str] = ()
    group_names: Sequence[str] = ()
    """`names` and `group_names` are empty if unknown."""

    outputs: Outputs | None = None
    """Its stored outputs, if any, which include the near-duplicate signatures."""

    is_new: bool = True
    """Whether the database lacks the set in its current form."""

    imported: bool = False
    """Whether only its outputs are known. The digests then hash those instead of pixels."""

    labels: Labels | None = None
    member: Member | None = None
    """The member whose features and predictions help to find related images."""

    decode_signatures: Callable[[], related.Signatures | None] | None = None
    """Computes the signatures if `outputs` has none."""

    @cached_property
    def described(self) -> related.Images:
        """The names, digests, signatures and labels, as input for near-duplicate detection."""
        assert self.digests is not None
        signatures = None
        if self.outputs and self.outputs.has_signatures:
            signatures = self.outputs.signatures()
        elif self.decode_signatures:
            signatures = self.decode_signatures()
        if signatures is None:
            signatures = np.zeros((len(self.digests), related.SIGNATURE_BYTES), np.uint8)
        return related.Images(self.names, self.digests, signatures, labels=self.labels)

    def with_outputs(self) -> related.Images:
        """Return `described` plus the member's predictions and, unless too large, its features."""
        member, outputs, features = self.member, self.outputs, None
        if member is None or outputs is None:
            return self.described
        if FEATURES in outputs.paths(member, 0):
            row_bytes = outputs.read(member, 0, FEATURES)[0].nbytes
            if row_bytes * outputs.samples <= _MAX_FEATURE_BYTES:
                features = np.concatenate(
                    [outputs.read(member, n, FEATURES) for n in outputs.shards]
                )
        return replace(self.described, features=features, predictions=outputs.predictions(member))

    def name(self, sample: int) -> str:
        return self.names[sample] if self.names else f"sample {sample}"


def training_sets(files: Files, run: RunRecord) -> list[ImageSet]:
    """Return the sets that trained, fitted or tuned a run or its ancestors, with stored digests."""
    sets: dict[tuple[str, str], ImageSet] = {}
    for each in training_inputs(files, run):
        title = each.title.removesuffix(f" of {run.run!r}")
        sets[each.role, each.fingerprint] = ImageSet(
            title, each.role, each.fingerprint, each.digests
        )
    if fit := run.fitting.fit:
        fitted = sets.get((TRAINING, fit.fingerprint)) or ImageSet(
            FIT_DATA, TRAINING, fit.fingerprint
        )
        if run.scoring.use_fit and run.has_networks:
            fitted = replace(fitted, outputs=fit_outputs(files, fit, run.scoring.precision))
        sets[TRAINING, fit.fingerprint] = fitted
    tuning = [
        ImageSet(
            f"the set {each.name!r} that tuned the scores",
            TUNING,
            fingerprint,
            load_digests(files, run.run, TUNING + fingerprint),
        )
        for fingerprint, each in run.fitting.tuned_on.items()
    ]
    return [*sets.values(), *tuning]


def completed_training_sets(
    store: Store, run: RunRecord, opened: Sequence[Source]
) -> list[ImageSet]:
    """Like `training_sets`, completed from the database, the sources and the stored outputs."""
    files, sources, found = store.files, {each.fingerprint: each for each in opened}, []
    fit = run.active_fit
    for images in training_sets(files, run):
        images = as_recorded(store, run.run, images)
        if images.digests is None and images.outputs:
            images = replace(images, digests=images.outputs.digests())
        if images.role == TRAINING:
            given = sources.get(images.fingerprint)
            open_source = cache(partial(_find_source, files, images.fingerprint, given))
            if (given or images.is_new) and (source := open_source()):
                images = with_names(images, source)
            decode = partial(cached_signatures, files, run, images.fingerprint, open_source)
            images = replace(images, decode_signatures=decode)
        if fit and images.outputs:
            labels = read_fit_labels(files, fit) if fit.labels else None
            images = replace(images, labels=labels, member=run.members[0])
        found.append(images)
    return found


def as_recorded(store: Store, run: str, images: ImageSet) -> ImageSet:
    """Fill in a set's digests, names and groups from the database, if it has them."""
    table = store.learned(run, images.role, images.fingerprint)
    digests, names, groups = table["digest"], table["source"].tolist(), table["group_name"].tolist()
    if not len(digests) or (images.digests is not None and len(images.digests) != len(digests)):
        return images
    names, groups = (each if any(each) else () for each in (names, groups))
    return replace(images, digests=digests, names=names, group_names=groups, is_new=False)


def with_names(images: ImageSet, source: Source) -> ImageSet:
    """Return the set with its source's current names, marked as new if they have changed."""
    names, groups = list(map(source.origin, range(len(source)))), list(source.group_names or ())
    groups = groups if any(groups) else []
    changed = (names, groups) != (list(images.names), list(images.group_names))
    return replace(images, names=names, group_names=groups, is_new=images.is_new or changed)


def record_training_sets(writer: Writer, run: str, learned: Sequence[ImageSet]) -> None:
    """Update the database's table of the images that a run has learned from."""
    writer.keep_learned(run, [(each.role, each.fingerprint) for each in learned if not each.is_new])
    for each in learned:
        if each.is_new and each.digests is not None:
            texts = {"source": each.names, "group_name": each.group_names}
            columns = {n: [text or None for text in own] for n, own in texts.items() if any(own)}
            table = pa.table({"digest": each.digests, **columns})
            writer.put_learned(run, each.title, each.role, each.fingerprint, table)


def _find_source(files: Files, fingerprint: str, opened: Source | None) -> Source | None:
    """Open any known source that still has this fingerprint, unless one is already open."""
    if opened is not None:
        return opened
    for text in sources_of(files, fingerprint):
        with suppress(UserError):
            if (source := open_unchanged(text, fingerprint)) is not None:
                return source
    return None


# Training inputs and ancestors


@dataclass(frozen=True)
class TrainingInput:
    """The training data, outliers or fit data of a run or of one of its ancestors."""

    run: str
    setting: str
    """`data`, `outliers` or `fit`."""
    fingerprint: str
    digests: Digests | None

    @property
    def title(self) -> str:
        return f"the {_TITLES[self.setting]} of {self.run!r}"

    @property
    def role(self) -> Literal["training", "outliers"]:
        return "outliers" if self.setting == "outliers" else "training"


def training_inputs(files: Files, run: RunRecord) -> list[TrainingInput]:
    """Return the inputs that a run and its ancestors were trained on."""
    return _own_inputs(files, run) + _inherited_inputs(files, run)


def sources_of(files: Files, fingerprint: str) -> list[str]:
    """Return the source strings under which any run was trained or fitted on these images."""
    with Store.open(files.database) as store:
        runs = store.runs()
    found = []
    for run in runs:
        found += [
            run.settings.sources[n]
            for n, known in run.findings.fingerprints.items()
            if known == fingerprint
        ]
        if (fit := run.fitting.fit) and fit.fingerprint == fingerprint:
            found.append(fit.source)
    return list(dict.fromkeys(found))


def inherit_images(files: Files, parent: RunRecord, child: str) -> tuple[Ancestor, ...]:
    """Copy the digests of everything the parent has seen, and return the child's `ancestors`."""
    seen = _all_inputs(files, parent)
    for each in seen:
        if each.digests is None:
            raise UserError(
                f"The digests of {each.title} are missing or damaged, and a warm start must know "
                f"those images. Rebuild them: {command('score', parent.run)}"
            )
        save_digests(files, child, each.fingerprint, each.digests)
    return tuple(Ancestor(each.run, each.setting, each.fingerprint) for each in seen)


def _own_inputs(files: Files, run: RunRecord) -> list[TrainingInput]:
    own = []
    for setting, fingerprint in run.findings.fingerprints.items():
        digests = load_digests(files, run.run, fingerprint)
        if digests is None and run.fitting.fit and run.fitting.fit.fingerprint == fingerprint:
            digests = _fit_digests(files, run)
        own.append(TrainingInput(run.run, setting, fingerprint, digests))
    return own


def _inherited_inputs(files: Files, run: RunRecord) -> list[TrainingInput]:
    """Return the inputs of a run's ancestors that are not also its own."""
    own = run.findings.fingerprints.items()
    return [
        each for each in _ancestor_inputs(files, run) if (each.setting, each.fingerprint) not in own
    ]


def _all_inputs(files: Files, run: RunRecord) -> list[TrainingInput]:
    own = _own_inputs(files, run)
    # For a network trained elsewhere, the fit data is the only known training data.
    if not own and (fit := run.fitting.fit):
        own.append(TrainingInput(run.run, "fit", fit.fingerprint, _fit_digests(files, run)))
    return own + _ancestor_inputs(files, run)


def _ancestor_inputs(files: Files, run: RunRecord) -> list[TrainingInput]:
    found = {
        (each.setting, each.fingerprint): TrainingInput(
            **vars(each), digests=load_digests(files, run.run, each.fingerprint)
        )
        for each in run.findings.ancestors
    }
    # A registered parent may have got its fit data since.
    if parent := stored_parent(files, run):
        for each in _all_inputs(files, parent):
            known = found.get((each.setting, each.fingerprint), each)
            copies = each.digests, load_digests(files, run.run, each.fingerprint)
            digests = next((copy for copy in copies if copy is not None), None)
            found[each.setting, each.fingerprint] = replace(known, digests=digests)
    return list(found.values())


# Digest files


def decode_digests(source: Source, preprocess: Preprocess, progress: Progress) -> Digests:
    """Decode a source and hash its pixels, as scoring does. Generated sets depend on the size."""

    def digests(indices: Indices) -> Digests:
        return load_batch(source, indices, [preprocess]).digests

    batches, parts = in_batches(0, len(source), 64), []
    with progress.task(f"Hashing {source.name}", len(source)) as task:
        for part in decoded_ahead(digests, batches, source):
            parts.append(part)
            task.advance(len(part))
    return np.concatenate(parts)


def ensure_digests(
    files: Files, run: str, source: Source, preprocess: Preprocess, progress: Progress
) -> None:
    """Compute and store a training source's digests, unless they are already stored."""
    if load_digests(files, run, source.fingerprint) is None:
        save_digests(files, run, source.fingerprint, decode_digests(source, preprocess, progress))


def save_digests(files: Files, run: str, fingerprint: str, digests: Digests) -> None:
    """Store the digests of a training source."""
    save_array(_digests_path(files, run, fingerprint), digests)


def load_digests(files: Files, run: str, fingerprint: str) -> Digests | None:
    """Read a training source's digests. Returns None if they are missing or damaged."""
    try:
        return load_array(_digests_path(files, run, fingerprint), (None,), ("<u8",))
    except DamagedFileError:
        return None


def save_tuning_digests(files: Files, run: str, fingerprint: str, digests: Digests) -> None:
    """Add to the stored digests of a dataset's images that tuning has used."""
    if (earlier := load_digests(files, run, TUNING + fingerprint)) is not None:
        digests = np.union1d(earlier, digests)
    save_digests(files, run, TUNING + fingerprint, digests)


def cached_signatures(
    files: Files, run: RunRecord, fingerprint: str, open_source: Callable[[], Source | None]
) -> Signatures | None:
    """Return near-duplicate signatures of images without a forward pass, decoding them once."""
    path = _digests_path(files, run.run, f"signatures {fingerprint}")
    with suppress(DamagedFileError):
        return load_array(path, (None, SIGNATURE_BYTES), ("|u1",))
    if (source := open_source()) is None:
        return None
    preprocess = Preprocess.model_validate(run.members[0].network["preprocess"])

    def describe(indices: Indices) -> Signatures | None:
        return load_batch(source, indices, [preprocess], signed=True).signatures

    # Generated images have no signatures.
    if describe(np.zeros(1, np.int64)) is None:
        return None
    parts = decoded_ahead(describe, in_batches(0, len(source), 64), source)
    save_array(path, signatures := np.concatenate([each for each in parts if each is not None]))
    return signatures


def _fit_digests(files: Files, run: RunRecord) -> Digests | None:
    """Read the digests of the run's fit data. Returns None if it has none, or they are damaged."""
    if not (fit := run.fitting.fit):
        return None
    folder, samples = files.root / fit.folder, fit.samples
    tables = (thumbnails.read_shard(folder, n, samples) for n in range(shard_count(samples)))
    try:
        return np.concatenate([table["digest"].to_numpy().copy() for table in tables])
    except DamagedFileError:
        return None


def _digests_path(files: Files, run: str, fingerprint: str) -> Path:
    return files.run_folder(run) / "seen" / f"{key(fingerprint)}.npy"
