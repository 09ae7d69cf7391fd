"""The pixel digests of the images that a run was trained on, kept to find them in its datasets."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pipeline.data.batches import decoded_ahead, in_batches, load_batch
from pipeline.data.preprocess import Preprocess
from pipeline.data.related import SIGNATURE_BYTES, Signatures
from pipeline.data.source import Indices, Source
from pipeline.progress import Progress
from store.db import thumbnails
from store.db.array_files import load_array, save_array
from store.db.checksums import DamagedFileError
from store.db.files import Files, key, shard_count
from store.records import RunRecord

Digests = NDArray[np.uint64]


def decode_digests(source: Source, preprocess: Preprocess, progress: Progress) -> Digests:
    """The digests that scoring would store, which for generated sets depend on the size."""

    def digests(indices: Indices) -> Digests:
        return load_batch(source, indices, [preprocess]).digests

    batches, parts = in_batches(0, len(source), 64), []
    with progress.task(f"Hashing {source.name}", len(source)) as task:
        for part in decoded_ahead(digests, batches, source):
            parts.append(part)
            task.advance(len(part))
    return np.concatenate(parts)


def _path(files: Files, run: str, fingerprint: str) -> Path:
    return files.run_folder(run) / "seen" / f"{key(fingerprint)}.npy"


def keep_digests(
    files: Files, run: str, source: Source, preprocess: Preprocess, progress: Progress
) -> None:
    """Remember a training source's images, unless that is done already."""
    if kept_digests(files, run, source.fingerprint) is None:
        save_digests(files, run, source.fingerprint, decode_digests(source, preprocess, progress))


def save_digests(files: Files, run: str, fingerprint: str, digests: Digests) -> None:
    """Remember the digests of a training source that is decoded already."""
    save_array(_path(files, run, fingerprint), digests)


def fit_digests(files: Files, run: RunRecord) -> Digests | None:
    """The digests of the images that a run's feature scores were fitted on, if it has any."""
    if not (fit := run.scoring.get("fit")):
        return None
    folder, samples = files.root / fit["folder"], fit["samples"]
    tables = (thumbnails.read_shard(folder, n, samples) for n in range(shard_count(samples)))
    try:
        return np.concatenate([table["digest"].to_numpy().copy() for table in tables])
    except DamagedFileError:
        return None


def kept_digests(files: Files, run: str, fingerprint: str) -> Digests | None:
    """The remembered digests of a training source; None if they are missing or damaged."""
    try:
        return load_array(_path(files, run, fingerprint), (None,), ("<u8",))
    except DamagedFileError:
        return None


def kept_signatures(
    files: Files, run: RunRecord, fingerprint: str, open_source: Callable[[], Source | None]
) -> Signatures | None:
    """The signatures of images that no forward pass has described. They are decoded once."""
    path = _path(files, run.run, f"signatures {fingerprint}")
    with suppress(DamagedFileError):
        return load_array(path, (None, SIGNATURE_BYTES), ("|u1",))
    if (source := open_source()) is None:
        return None
    preprocess = Preprocess.model_validate(run.members[0].network["preprocess"])

    def describe(indices: Indices) -> Signatures | None:
        return load_batch(source, indices, [preprocess], signed=True).signatures

    if describe(np.zeros(1, np.int64)) is None:  # generated images
        return None
    parts = decoded_ahead(describe, in_batches(0, len(source), 64), source)
    save_array(path, signatures := np.concatenate([each for each in parts if each is not None]))
    return signatures
