"""The images of an `auto` job: the data with its split, and the reviewed inliers and outliers.

A detector picked the reviewed images, so they are no random sample. They are only fitted on, and
the guarantee rests on calibration images drawn from the data alone. The split ignores which of the
data's images are also inliers: keeping flagged ones out of calibration would lower the threshold.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pipeline.auto.features import FrozenBackbone, Rows
from pipeline.auto.normal_data import NORMAL, classes_and_labels
from pipeline.auto.split import PARTS, TRAINING, Parts, Split, joined_groups
from pipeline.data.classes import Labels, match_labels, refuse_ood_marks
from pipeline.data.concatenation import check_alike
from pipeline.data.references import DataRef, InMemory, RunRange, concatenate
from pipeline.data.related import Images, find_groups
from pipeline.data.source import Indices, Source
from pipeline.data.spec import SourceSpec
from pipeline.progress import Progress
from pipeline.scoring.outputs import FEATURES, Array, Outputs
from pipeline.scoring.overlap import check_reviewed, check_reviewed_files
from pipeline.scoring.seen_images import Digests, ImageSet
from pipeline.training.frozen import fit_head
from store.db.array_files import load_array, save_array
from store.db.files import DamagedFileError, array_key, atomic_write, key
from store.errors import DataWarning, comma_list, plural
from store.records import CALIBRATION, ID, NO_LABEL, REVIEWED
from store.stats.groups import Groups, numbered_groups
from store.wording import option

Mask = NDArray[np.bool_]


class Opened(NamedTuple):
    """An open source, with its labels as indices into the data's classes."""

    ref: DataRef
    source: Source
    labels: Labels


@dataclass(frozen=True, eq=False)
class Inputs:
    """The job's open sources."""

    classes: list[str]
    data: Opened
    inliers: Sequence[Opened]
    outliers: Sequence[Opened]
    range: str | None
    """The black and white levels of images with over 8 bits."""

    @classmethod
    def open(
        cls,
        data: DataRef,
        inliers: Sequence[DataRef],
        outliers: Sequence[DataRef],
        skip_unreadable: bool,
    ) -> Self:
        """Open the sources, match their labels, and refuse an outlier that is a normal file."""
        pixel_range = RunRange(None, [str(data)])
        first = pixel_range.open(data, skip_unreadable)
        classes, labels = classes_and_labels(data, first)
        remedy = (
            f"Add a new class to {option('data')}. If these are no classes, add ::labels=none to "
            f"the source of {option('inliers')}."
        )

        def opened(ref: DataRef, is_normal: bool) -> Opened:
            source = pixel_range.open(ref, skip_unreadable, is_normal)
            if is_normal and classes == [NORMAL]:
                refuse_ood_marks(source)
                return Opened(ref, source, np.zeros(len(source), np.int64))
            labels = match_labels(source, classes, remedy) if is_normal else None
            return Opened(ref, source, np.full(len(source), NO_LABEL) if labels is None else labels)

        normal = [opened(each, True) for each in inliers]
        ood = [opened(each, False) for each in outliers]
        inputs = cls(classes, Opened(data, first, labels), normal, ood, pixel_range.text)
        known = [first.subset(inputs.labelled), *(each.source for each in inputs.inliers)]
        check_reviewed_files([each.source for each in ood], known)
        check_alike(known)
        return inputs

    @property
    def has_classes(self) -> bool:
        """False if the data is normal images alone. Their one class is then `NORMAL`."""
        return self.classes != [NORMAL]

    @property
    def labelled(self) -> Indices:
        """The rows of the data that have a label. The others are left out."""
        return np.flatnonzero(self.data.labels != NO_LABEL)

    def labelled_ref(self, folder: Path) -> DataRef:
        """Return the data without its unlabelled images."""
        if len(self.labelled) == (size := len(self.data.source)):
            return self.data.ref
        return _pinned(self.data, self.labelled, np.arange(size), folder, TRAINING)

    def split_path(self, folder: Path, seed: int) -> Path:
        """Return the file of the split, whose name is a hash of all the images and labels."""
        _, source, labels = self.data
        stated = None if source.groups is None else array_key(source.groups)
        reviewed = [(each.source.fingerprint, array_key(each.labels)) for each in self.inliers]
        reviewed += [(each.source.fingerprint, "") for each in self.outliers]
        return folder / f"{key(source.fingerprint, array_key(labels), stated, seed, *reviewed)}.npy"

    def saved_parts(self, folder: Path, seed: int) -> Parts | None:
        """Return each image's part, if the same images were split before with this seed."""
        with suppress(DamagedFileError):
            shape = (None, len(self.data.source))
            parts: Parts = load_array(self.split_path(folder, seed), shape, ("<i8",))[0]
            return parts
        return None

    def save_parts(self, folder: Path, seed: int, split: Split) -> None:
        save_array(self.split_path(folder, seed), split.parts[None])

    def report(self, progress: Progress) -> None:
        """Say what was assumed or left out of each source."""
        for _, source, _ in (self.data, *self.inliers, *self.outliers):
            for note in source.notes:
                progress.note(note)
            if skipped := [origin for origin, _ in source.skipped]:
                count = plural(len(skipped), "unreadable file")
                progress.note(f"Left out: {count}: {comma_list(skipped)}.")
            for warning in source.warnings:
                progress.warn(warning, DataWarning)
        if len(bare := np.flatnonzero(self.data.labels == NO_LABEL)):
            names = comma_list(map(self.data.source.origin, bare.tolist()))
            progress.note(f"Left out: {plural(len(bare), 'image')} without a label: {names}.")


@dataclass(frozen=True, eq=False)
class Pool:
    """The inputs with their features. Rows count through the data, and then the inliers."""

    inputs: Inputs
    backbone: FrozenBackbone
    normal: Sequence[Outputs]
    outliers: Sequence[Outputs]

    @classmethod
    def compute(cls, inputs: Inputs, backbone: FrozenBackbone) -> Self:
        """Run the backbone where it is needed, and refuse an outlier with a normal's pixels."""
        normal = [backbone.outputs(each.source) for each in (inputs.data, *inputs.inliers)]
        outliers = [backbone.outputs(each.source) for each in inputs.outliers]

        def images(role: str, source: Source, digests: Digests) -> ImageSet:
            return ImageSet(source.name, role, "", digests).with_names(source)

        rows = inputs.labelled
        sets = [images(TRAINING, inputs.data.source.subset(rows), normal[0].digests()[rows])]
        roles = [TRAINING] * len(inputs.inliers) + [REVIEWED] * len(outliers)
        reviewed = zip(
            roles, [*inputs.inliers, *inputs.outliers], normal[1:] + outliers, strict=True
        )
        check_reviewed(sets + [images(r, each.source, o.digests()) for r, each, o in reviewed])
        return cls(inputs, backbone, normal, outliers)

    @property
    def size(self) -> int:
        """The number of images in the data, which is the first row of the inliers."""
        return len(self.inputs.data.source)

    @cached_property
    def images(self) -> Images:
        """The data and the inliers."""
        return self._described([self.inputs.data, *self.inputs.inliers], self.normal)

    @cached_property
    def found_groups(self) -> Groups:
        """The groups of related images that their pixels, names and features show."""
        if self.inputs.data.source.independent:
            return np.unique(self.images.digests, return_inverse=True)[1]
        return find_groups(self.images)

    def distinct_outliers(self) -> tuple[Images, Groups]:
        """Return the outliers without repeats, and their groups."""
        images = self._described(self.inputs.outliers, self.outliers)
        stated = numbered_groups(
            [
                (number, group)
                for number, (_, source, _) in enumerate(self.inputs.outliers)
                for group in (range(len(source)) if source.groups is None else source.groups)
            ]
        )
        groups = find_groups(replace(images, labels=None, groups=stated))
        rows = np.unique(images.digests, return_index=True)[1]
        assert images.features is not None
        distinct = Images((), images.digests[rows], images.signatures[rows], images.features[rows])
        return distinct, groups[rows]

    def held_out(self, parts: Parts) -> Mask:
        """Mark the calibration and test images, and all that are related to them."""
        return self._related_to(np.flatnonzero(parts > PARTS.index(TRAINING)))

    def inlier_rows(self, split: Split) -> Indices:
        """Return the inliers to add to training: no repeats, and none related to held-out data."""
        rows = np.r_[split.rows(TRAINING), self.size : len(self.found_groups)]
        rows = rows[np.sort(np.unique(self.images.digests[rows], return_index=True)[1])]
        added: Indices = rows[(rows >= self.size) & ~self.held_out(split.parts)[rows]]
        return added

    def prepare_training(self, split: Split, folder: Path) -> DataRef:
        """Return the training images as one source, with their features where `train` looks."""
        data, rows = self.inputs.data, split.rows(TRAINING)
        ref = _pinned(data, rows, split.groups, folder, TRAINING)
        source, pieces = data.source.subset(rows), [(self.normal[0], rows)]
        if len(added := self.inlier_rows(split)):
            refs, start = [ref], self.size
            for inliers, outputs in zip(self.inputs.inliers, self.normal[1:], strict=True):
                span = slice(start, start := start + outputs.samples)
                own = added[(added >= span.start) & (added < span.stop)] - span.start
                groups = joined_groups(inliers.source.groups, self.found_groups[span])
                if len(own):
                    refs.append(_pinned(inliers, own, groups, folder, "inliers"))
                    pieces.append((outputs, own))
            labels = np.concatenate([data.labels[rows], self._inlier_labels(rows, added)])
            ref = concatenate(refs, labels, self.inputs.classes, folder)
            source = ref.open()
        self._copy(pieces, "fit", source)
        return ref

    def prepare_scoring(self, split: Split, folder: Path) -> dict[str, DataRef]:
        """Return the held-out parts. Their and the outliers' features go where `score` looks."""
        data, refs = self.inputs.data, {}
        for part in (ID, CALIBRATION):
            rows = split.rows(part)
            refs[part] = _pinned(data, rows, split.groups, folder, part)
            self._copy([(self.normal[0], rows)], "data", data.source.subset(rows))
        for (_, source, _), outputs in zip(self.inputs.outliers, self.outliers, strict=True):
            self._copy([(outputs, np.arange(outputs.samples))], "fit", source)
        return refs

    def features(self, rows: Indices) -> Array:
        assert self.images.features is not None
        return self.images.features[rows]

    def _inlier_labels(self, training: Indices, inliers: Indices) -> Labels:
        """Return the inliers' labels, or else the classes that the training part predicts."""
        assert self.images.labels is not None
        labels: Labels = self.images.labels[inliers]
        if (labels == NO_LABEL).any():
            head = fit_head(self.features(training), self.images.labels[training])
            predicted = head.logits(self.features(inliers)).argmax(1)
            labels = np.where(labels == NO_LABEL, predicted, labels)
        return labels

    def _related_to(self, rows: Indices) -> Mask:
        """Mark the images that share a detected or named group, such as a patient, with `rows`."""
        opened = (self.inputs.data, *self.inputs.inliers)
        names = np.concatenate([e.source.group_names or [""] * len(e.source) for e in opened])
        same_name = np.isin(names, names[rows]) & (names != "")
        related: Mask = same_name | np.isin(self.found_groups, self.found_groups[rows])
        return related

    def _described(self, opened: Sequence[Opened], outputs: Sequence[Outputs]) -> Images:
        return Images(
            [each.source.origin(row) for each in opened for row in range(len(each.source))],
            np.concatenate([each.digests() for each in outputs]),
            np.concatenate([each.signatures() for each in outputs]),
            np.concatenate([each.read_all(self.backbone.member, FEATURES) for each in outputs]),
            np.concatenate([each.labels for each in opened]),
        )

    def _copy(self, pieces: Sequence[Rows], kind: str, source: Source) -> None:
        backbone = self.backbone
        folder = backbone.files.run_folder(backbone.run) / kind / key(source.fingerprint)
        backbone.ranks.broadcast(lambda: backbone.copy(pieces, folder))


def _pinned(images: Opened, rows: Indices, groups: Groups, folder: Path, title: str) -> DataRef:
    """Return some rows with their groups, as a source that ignores images added later."""
    ref, source, _ = images
    if isinstance(ref, InMemory):
        return ref.with_groups(groups).subset(rows, title)
    assert isinstance(ref, SourceSpec)
    by_group: dict[int, list[str]] = {}
    for row in rows.tolist():
        by_group.setdefault(int(groups[row]), []).append(source.origin(row))
    names = list(by_group.values())
    path = folder / f"{title}-{key(names)}.json"
    with atomic_write(path) as unfinished:
        unfinished.write_text(json.dumps(names, indent=0), encoding="utf-8")
    return ref.only(path)
