"""Stratified train/calibration/test split that keeps each group of related images together."""

import json
import math
from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.data.classes import Labels
from pipeline.data.references import DataRef, InMemory
from pipeline.data.related import Images, find_groups
from pipeline.data.source import Indices, Source
from pipeline.data.spec import SourceSpec
from pipeline.device import Compute
from pipeline.distributed import ProcessGroup
from pipeline.progress import Progress
from pipeline.scoring.forward import Pass, forward
from pipeline.scoring.outputs import FEATURES, Outputs, backbone_key
from pipeline.scoring.repair import discard_damaged
from store.db import thumbnails
from store.db.array_files import load_array, save_array
from store.db.files import SHARD, DamagedFileError, Files, array_key, atomic_write, delete, key
from store.records import CALIBRATION, ID, NO_LABEL, Member, RunRecord
from store.stats.groups import Groups

TRAINING = "training"
PARTS = (TRAINING, CALIBRATION, ID)
LEFT_OUT = -1
_PRECISION = "float32"

_CALIBRATION_SHARE, _MAX_CALIBRATION_SHARE, _TEST_SHARE = 0.25, 0.4, 0.15
_MAX_HELD_OUT = 5000
"""The most groups in the test split, and in the calibration split unless it needs more."""


@dataclass(frozen=True, eq=False)
class Split:
    """The part and the group of each image of a source."""

    parts: NDArray[np.int64]
    """Each image's index in `PARTS`, or `LEFT_OUT`."""
    groups: Groups

    def rows(self, part: str) -> Indices:
        return np.flatnonzero(self.parts == PARTS.index(part))

    def group_count(self, part: str | None = None) -> int:
        """Count the groups in one part, or in all."""
        rows = np.flatnonzero(self.parts != LEFT_OUT) if part is None else self.rows(part)
        return len(np.unique(self.groups[rows]))

    def separates(self, groups: Groups) -> bool:
        """Whether some group has images in two parts."""
        pairs = np.unique(np.stack([groups, self.parts])[:, self.parts != LEFT_OUT], axis=1)
        return len(np.unique(pairs[0])) < len(pairs[0])


def held_out_sizes(groups: int, classes: int, needed: int) -> tuple[int, int]:
    """Return the numbers of calibration and test groups. Each class keeps one for training.

    Calibration takes more than its usual share if that brings it closer to `needed`.
    """
    test = min(max(1, int(_TEST_SHARE * groups)), _MAX_HELD_OUT, max(1, (groups - classes) // 3))
    most = min(max(1, int(_MAX_CALIBRATION_SHARE * groups)), groups - classes - test)
    usual = min(int(_CALIBRATION_SHARE * groups), _MAX_HELD_OUT)
    return min(max(usual, needed), most), test


def groups_needed(classes: int, needed: int) -> int:
    """Return the smallest number of groups whose split has `needed` calibration groups."""
    counts = range(math.ceil(needed / _MAX_CALIBRATION_SHARE) + 2 * classes + 4)
    return bisect_left(counts, needed, key=lambda count: held_out_sizes(count, classes, needed)[0])


def shuffled_by_class(groups: Groups, labels: Labels, seed: int) -> tuple[Indices, Labels]:
    """Shuffle the groups so that any slice is stratified, and return them with their labels.

    A group with several classes has the label of its first image.
    """
    numbers, first = np.unique(groups, return_index=True)
    _, classes, sizes = np.unique(labels[first], return_inverse=True, return_counts=True)
    # A bit generator's raw stream, unlike `permutation`, is the same in every NumPy release.
    raw = np.random.PCG64(seed).random_raw(len(numbers) + len(sizes))
    sort_keys, offsets = np.split(raw / 2.0**64, [len(numbers)])
    ranks = np.lexsort((sort_keys, classes)).argsort() - (sizes.cumsum() - sizes)[classes]
    order = ((ranks + offsets[classes]) / sizes[classes]).argsort(kind="stable")
    return numbers[order], labels[first][order]


def split_images(
    labels: Labels, stated: Groups | None, found: Groups, seed: int, needed: int
) -> Split:
    """Split the labelled images, with `needed` calibration groups if there are enough.

    Args:
        labels: Images without one are left out.
        stated: The groups that the source states, such as videos.
        found: Groups detected from the pixels and features. They don't merge stated groups, or
            one title frame would join all videos. Calibration and test drop such repeats instead.
        seed: Decides the split.
        needed: With too few groups, calibration gets as many as it can, which may be none.
    """
    labelled = np.flatnonzero(labels != NO_LABEL)
    groups = joined_groups(stated, found)
    order, _ = shuffled_by_class(groups[labelled], labels[labelled], seed)
    places = np.zeros(groups.max() + 1, np.int64)
    places[order] = np.arange(len(order))
    by_place = labelled[places[groups[labelled]].argsort(kind="stable")]
    first_of_class = by_place[np.unique(labels[by_place], return_index=True)[1]]
    free = order[~np.isin(order, groups[first_of_class])][::-1]

    # If dropping repeats leaves calibration too few groups, try again with its largest share.
    for wanted in (needed, len(order)):
        calibration, test = held_out_sizes(len(order), len(order) - len(free), wanted)
        part_of_group = np.zeros(len(places), np.int64)
        if calibration > 0:
            part_of_group[free[:calibration]] = PARTS.index(CALIBRATION)
            part_of_group[free[calibration : calibration + test]] = PARTS.index(ID)
        parts = np.where(labels == NO_LABEL, LEFT_OUT, part_of_group[groups])
        parts[_repeats(parts, groups, found)] = LEFT_OUT
        if (split := Split(parts, groups)).group_count(CALIBRATION) >= needed:
            break
    return split


def joined_groups(stated: Groups | None, found: Groups) -> Groups:
    """Return each image's stated group if that has other images, and else its detected group."""
    keys = found
    if stated is not None:
        keys = np.where(np.bincount(stated)[stated] > 1, -1 - stated, found)
    _, first, places = np.unique(keys, return_index=True, return_inverse=True)
    # Numbered as they first occur, so that the numbers depend on the images' order alone.
    groups: Groups = first.argsort().argsort()[places]
    return groups


def _repeats(parts: NDArray[np.int64], groups: Groups, found: Groups) -> Indices:
    """Return the calibration and test images that are near-duplicates of another group's image.

    The first occurrence, by split and then by index, is not returned.
    """
    rows = parts.argsort(kind="stable")[(parts == LEFT_OUT).sum() :]
    _, first, places = np.unique(found[rows], return_index=True, return_inverse=True)
    is_repeat = groups[rows] != groups[rows[first]][places]
    repeats: Indices = rows[is_repeat & (parts[rows] != PARTS.index(TRAINING))]
    return repeats


@dataclass(frozen=True, eq=False)
class SplitFiles:
    """The files in which a run keeps its split.

    Grouping needs the features of every image before there is a split. They are computed once, and
    then copied to where training and scoring look for each part's features.
    """

    files: Files
    run: str
    source: Source
    labels: Indices
    seed: int

    @property
    def _folder(self) -> Path:
        return self.files.run_folder(self.run) / "split"

    @property
    def _key(self) -> str:
        stated = None if self.source.groups is None else array_key(self.source.groups)
        return key(self.source.fingerprint, array_key(self.labels), stated, self.seed)

    @property
    def _outputs(self) -> Outputs:
        """The features of the whole source, which are deleted once each part has its copy."""
        folder = self._folder / "outputs" / key(self.source.fingerprint)
        return Outputs(folder, len(self.source), _PRECISION)

    def saved_parts(self) -> Indices | None:
        """Return each image's part, if the same images were split before with this seed."""
        with suppress(DamagedFileError):
            saved = load_array(
                self._folder / f"{self._key}.npy", (None, len(self.source)), ("<i8",)
            )
            parts: Indices = saved[0]
            return parts
        return None

    def save(self, split: Split) -> None:
        save_array(self._folder / f"{self._key}.npy", np.stack([split.parts, split.groups]))

    def found_groups(
        self, backbone: Member, compute: Compute, ranks: ProcessGroup, progress: Progress
    ) -> Groups:
        """Detect groups of related images, running the backbone unless the result is saved."""
        name = key(self._key, backbone_key(backbone, _PRECISION), self.source.independent)
        path = self._folder / f"{name}.groups.npy"

        def saved() -> Groups | None:
            with suppress(DamagedFileError):
                return load_array(path, (len(self.source),), ("<i8",))
            return None

        def find() -> Groups:
            save_array(path, groups := self._find_groups(backbone))
            return groups

        if (groups := ranks.broadcast(saved)) is not None:
            return groups
        backbone_run = RunRecord(self.run, "ensemble", [], [backbone])
        ranks.broadcast(partial(discard_damaged, self.files, backbone_run, self._outputs))
        whole = Pass(self.source.name, self.source, self._outputs)
        forward(self.files, backbone_run, [whole], compute, ranks, progress)
        return ranks.broadcast(find)

    def _find_groups(self, backbone: Member) -> Groups:
        source, outputs = self.source, self._outputs
        if source.independent:
            return np.unique(outputs.digests(), return_inverse=True)[1]
        names = [source.origin(row) for row in range(len(source))]
        features = outputs.read_rows(backbone, np.arange(len(source)), FEATURES)
        images = Images(names, outputs.digests(), outputs.signatures(), features, self.labels)
        return find_groups(images)

    def copy_features(self, backbone: Member, split: Split, part: str) -> None:
        """Copy a part's features and thumbnails to where `train` or `score` will find them."""
        whole, rows = self._outputs, split.rows(part)
        if not whole.complete([backbone]):
            return
        kind, fingerprint = (
            "fit" if part == TRAINING else "data",
            self.source.subset(rows).fingerprint,
        )
        folder = self.files.run_folder(self.run) / kind / key(fingerprint)
        outputs = Outputs(folder, len(rows), _PRECISION)
        for shard in outputs.shards:
            at = rows[slice(*outputs.span(shard))]
            pictures = pa.concat_tables(
                whole.read_thumbnails(each).take(at[at // SHARD == each] % SHARD)
                for each in np.unique(at // SHARD).tolist()
            )
            thumbnails.write_shard(folder, shard, pictures.combine_chunks())
            outputs.write_pass(
                shard, [(backbone, FEATURES, whole.read_rows(backbone, at, FEATURES))]
            )

    def delete_outputs(self) -> None:
        delete(self._outputs.folder.parent)

    def part_refs(self, ref: DataRef, split: Split) -> dict[str, DataRef]:
        """Return each part as a source with its groups, which later commands can reopen."""
        if isinstance(ref, InMemory):
            grouped = ref.with_groups(split.groups)
            return {part: grouped.subset(split.rows(part), part) for part in PARTS}
        assert isinstance(ref, SourceSpec)
        refs: dict[str, DataRef] = {}
        for part in PARTS:
            names: dict[int, list[str]] = {}
            for row in split.rows(part).tolist():
                names.setdefault(int(split.groups[row]), []).append(self.source.origin(row))
            groups = list(names.values())
            path = self._folder / f"{part}-{key(groups)}.json"
            with atomic_write(path) as unfinished:
                unfinished.write_text(json.dumps(groups, indent=0), encoding="utf-8")
            refs[part] = ref.only(path)
        return refs
