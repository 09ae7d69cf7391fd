"""The nearest training images of each sample of an unlabelled set, kept in that set's folder."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from store.db.array_files import load_array, save_array
from store.db.checksums import parsing, read_json, write_json
from store.db.files import key
from store.records import RunRecord


@dataclass(frozen=True)
class Neighbours:
    """Rows of the fit data, shaped (samples, neighbours) with the nearest first."""

    rows: NDArray[Any]
    described: Mapping[int, tuple[str, int]]
    """The name and the label of each row that is among them."""


def neighbours_path(folder: Path, run: RunRecord) -> Path | None:
    """Where a dataset's neighbours belong. None for a run without fit data or features."""
    fit, first = run.scoring.get("fit"), run.members[0] if run.members else None
    if not (fit and run.scoring.get("use_fit", True) and first):
        return None
    if first.network.get("head") is None:
        return None
    deciding = key(first.digest, fit["fingerprint"], fit["labels"], run.scoring.get("precision"))
    return folder / f"neighbours-{deciding}.npy"


def write_neighbours(path: Path, found: Neighbours) -> None:
    """Keep them."""
    write_json(path.with_suffix(".json"), [[row, *each] for row, each in found.described.items()])
    save_array(path, found.rows.astype("<i4"))


def read_neighbours(path: Path, samples: int) -> Neighbours:
    """Raises `DamagedFileError` unless both files are whole."""
    rows, names = load_array(path, (samples, None), ("<i4",)), path.with_suffix(".json")
    with parsing(names):
        status = names.stat()
        return Neighbours(
            rows, _described(names, (status.st_ino, status.st_ctime_ns, status.st_size))
        )


@lru_cache(maxsize=8)
def _described(path: Path, version: object) -> Mapping[int, tuple[str, int]]:
    """A page is drawn again and again, and this may name 50,000 images."""
    return {row: (name, label) for row, name, label in read_json(path)}
