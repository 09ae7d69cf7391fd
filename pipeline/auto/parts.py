"""A source's split as three ordinary sources, kept in the run's folder."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np

from pipeline.auto.copies import find_copies
from pipeline.auto.split import LEFT_OUT, PARTS, Split, deal
from pipeline.data.classes import Labels
from pipeline.data.references import DataRef, InMemory, OnDisk
from pipeline.data.source import Source
from pipeline.progress import Progress
from store.db.array_files import load_array, save_array
from store.db.checksums import DamagedFileError
from store.db.files import array_key, key, whole_file
from store.errors import UserError, counted, listed
from store.records import CALIBRATION, ID, NO_LABEL

_FEW_UNITS = 10


def split_source(
    source: Source,
    labels: Labels,
    folder: Path,
    seed: int,
    needed: int,
    progress: Progress,
    *,
    resume: bool,
) -> Split:
    """Deal the images. To `resume` is to keep their earlier split, whatever is `needed` now."""
    groups = source.groups
    grouping = None if groups is None else array_key(groups)
    path = folder / f"{key(source.fingerprint, array_key(labels), grouping, seed)}.npy"
    if resume:
        with suppress(DamagedFileError):
            return Split(*load_array(path, (3, len(source)), ("<i8",)))
    split = deal(labels, groups, find_copies(source, labels, progress), seed, needed)
    if not (len(split.rows(CALIBRATION)) and len(split.rows(ID))):
        frames = " Frames that are in truth independent take ::together=none."
        raise UserError(
            f"{source.name} has too few images to train on each class, calibrate and test: "
            f"{split.unit_count():,}, where copies and a video's frames count once. Give at least "
            f"{_FEW_UNITS} of each class.{'' if groups is None else frames}"
        )
    save_array(path, np.stack([split.parts, split.units, split.copies]))
    return split


def part_refs(ref: DataRef, source: Source, split: Split, folder: Path) -> dict[str, DataRef]:
    """Each part's images. Those on disk get a list of their names, so any command can open them."""
    if isinstance(ref, InMemory):
        return {part: ref.subset(split.rows(part), part) for part in PARTS}
    assert isinstance(ref, OnDisk)
    refs: dict[str, DataRef] = {}
    for part in PARTS:
        names = [source.origin(row) for row in split.rows(part).tolist()]
        path = folder / f"{part}-{key(names)}.json"
        with whole_file(path) as partial:
            partial.write_text(json.dumps(names, indent=0), encoding="utf-8")
        refs[part] = ref.only(path)
    return refs


def split_warnings(source: Source, labels: Labels, classes: list[str], split: Split) -> list[str]:
    """What was left out, and what is amiss with the labels."""
    warnings = []
    if source.skipped:
        names = listed(origin for origin, _ in source.skipped)
        warnings.append(f"Left out: {counted(len(source.skipped), 'unreadable file')}: {names}.")
    if len(bare := np.flatnonzero(labels == NO_LABEL)):
        names = listed(map(source.origin, bare.tolist()))
        warnings.append(f"Left out: {counted(len(bare), 'image')} without a label: {names}.")
    labelled = np.flatnonzero(labels != NO_LABEL)
    _, first, places = np.unique(split.copies[labelled], return_index=True, return_inverse=True)
    clashes = [
        f"{source.origin(int(one))} and {source.origin(int(other))}"
        for one, other in zip(labelled[first][places], labelled, strict=True)
        if labels[one] != labels[other]
    ]
    if clashes:
        warnings.append(f"Copies of one image have different labels: {listed(clashes, 3)}.")
    used = split.parts != LEFT_OUT
    counts = np.bincount(np.unique([labels[used], split.units[used]], axis=1)[0])
    if small := [f"{classes[c]} ({n})" for c, n in enumerate(counts) if n < _FEW_UNITS]:
        warnings.append(
            f"These classes have under {_FEW_UNITS} independent images, so new ones of theirs may "
            f"often be flagged: {listed(small, 10)}."
        )
    return warnings
