"""The pixel digests of the images that a run was trained on, kept to find them in its datasets."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pipeline.arrays import save_array
from pipeline.data.batches import in_batches, load_batch, prefetch
from pipeline.data.preprocess import Preprocess
from pipeline.data.source import Source
from pipeline.progress import Progress
from store.db import thumbnails
from store.db.files import Files, key, shard_count
from store.records import RunRecord

Digests = NDArray[np.uint64]


def decode_digests(source: Source, preprocess: Preprocess, progress: Progress) -> Digests:
    """The digests that scoring would store, which for generated sets depend on the size."""
    batches, parts = in_batches(0, len(source), 64), []
    with progress.task(f"Hashing {source.name}", len(source)) as task:
        for part in prefetch(lambda at: load_batch(source, at, [preprocess]).digests, batches):
            parts.append(part)
            task.advance(len(part))
    return np.concatenate(parts)


def _path(files: Files, run: str, fingerprint: str) -> Path:
    return files.run_folder(run) / "seen" / f"{key(fingerprint)}.npy"


def keep_digests(
    files: Files, run: str, source: Source, preprocess: Preprocess, progress: Progress
) -> None:
    """Remember a training source's images, unless that is done already."""
    if not (path := _path(files, run, source.fingerprint)).exists():
        save_array(path, decode_digests(source, preprocess, progress))


def save_digests(files: Files, run: str, fingerprint: str, digests: Digests) -> None:
    """Remember the digests of a training source that is decoded already."""
    save_array(_path(files, run, fingerprint), digests)


def fit_digests(files: Files, run: RunRecord) -> Digests | None:
    """The digests of the images that a run's feature scores were fitted on, if it has any."""
    if not (fit := run.scoring.get("fit")):
        return None
    parts = []
    for shard in range(shard_count(fit["samples"])):
        table = thumbnails.read_shard(files.root / fit["folder"], shard)
        if table is None:
            return None
        parts.append(table["digest"].to_numpy().copy())
    return np.concatenate(parts)


def kept_digests(files: Files, run: str, fingerprint: str) -> Digests | None:
    """The remembered digests of a training source, if there are any."""
    path = _path(files, run, fingerprint)
    return np.load(path) if path.exists() else None
