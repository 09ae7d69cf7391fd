"""The part of the migration to format 3 that fills the tables of seen images.

Formats 1 and 2 listed a run's training sets in its settings, and kept their pixel digests in files.
A set whose files are lost gets no images here, and `score` hashes its source again.
"""

import hashlib
import io
import json
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from duckdb import DuckDBPyConnection

_TABLES = """
CREATE TABLE _store.seen_sets_data (
    run_id INTEGER NOT NULL, title VARCHAR NOT NULL, role VARCHAR NOT NULL,
    fingerprint VARCHAR NOT NULL, used_for VARCHAR NOT NULL, source VARCHAR,
    checked BOOLEAN NOT NULL, hides_originals BOOLEAN NOT NULL
);
CREATE TABLE _store.seen_images_data (
    run_id INTEGER NOT NULL, role VARCHAR NOT NULL, fingerprint VARCHAR NOT NULL,
    sample INTEGER NOT NULL, source VARCHAR, digest UBIGINT NOT NULL, group_name VARCHAR
);
"""
_TITLES = {"data": "the training data", "fit": "the fit data", "outliers": "the outliers"}
_ROLES = {"data": "training", "fit": "training", "outliers": "outliers"}
_FOOTER = struct.Struct("<II8s")
_FOOTER_MARK = b"\x00oodCRC\n"


class _Run(NamedTuple):
    run_id: int
    name: str
    config: dict[str, Any]
    scoring: dict[str, Any]


class _Set(NamedTuple):
    title: str
    role: str
    fingerprint: str
    used_for: str


def fill(connection: DuckDBPyConnection, root: Path) -> None:
    """Create and fill the tables, from format 2's settings and the store's folder `root`."""
    connection.execute(_TABLES)
    query = "SELECT run_id, run, config, scoring FROM _store.runs_data WHERE method NOT LIKE 'imp%'"
    runs = [
        _Run(run_id, name, json.loads(config), json.loads(scoring))
        for run_id, name, config, scoring in connection.execute(query).fetchall()
    ]
    for run in runs:
        # Any run with the same images knows their source and digests. Its own record comes first.
        knowing, known = [run, *runs], set()
        for each in _sets(run):
            if (each.role, each.fingerprint) in known:
                continue
            known.add((each.role, each.fingerprint))
            connection.execute(
                "INSERT INTO _store.seen_sets_data VALUES (?, ?, ?, ?, ?, ?, false, false)",
                [run.run_id, *each, _source(knowing, each.fingerprint)],
            )
            if each.role == "tuning":
                digests = _digests(root, [run], f"tuning{each.fingerprint}")
            else:
                digests = _digests(root, knowing, each.fingerprint)
            if digests is not None:
                _insert_images(connection, run, each, digests)


def _sets(run: _Run) -> Iterator[_Set]:
    for setting, fingerprint in run.config.get("fingerprints", {}).items():
        if setting in _TITLES:
            yield _Set(_TITLES[setting], _ROLES[setting], fingerprint, "weights")
    for each in run.config.get("ancestors", []):
        title, used_for = _TITLES[each["setting"]], "weights"
        if each["run"] != run.name:
            title, used_for = f"{title} of {each['run']!r}", "parent"
        yield _Set(title, _ROLES[each["setting"]], each["fingerprint"], used_for)
    if fit := run.scoring.get("fit"):
        yield _Set(_TITLES["fit"], "training", fit["fingerprint"], "scores")
    for fingerprint, each in run.scoring.get("tuned_on", {}).items():
        title = f"the set {each['name']!r} that tuned the scores"
        yield _Set(title, "tuning", fingerprint, "scores")


def _source(runs: Sequence[_Run], fingerprint: str) -> str | None:
    for run in runs:
        for setting, known in run.config.get("fingerprints", {}).items():
            if known == fingerprint and run.config.get(setting):
                return str(run.config[setting])
        if (fit := run.scoring.get("fit")) and fit["fingerprint"] == fingerprint:
            return str(fit["source"])
    return None


def _digests(root: Path, runs: Sequence[_Run], fingerprint: str) -> Any:
    """Read a set's digests from a run's `seen` folder, or from its fit data's thumbnails."""
    import numpy as np
    import pyarrow as pa

    for run in runs:
        # A parser of garbled bytes can raise almost anything.
        with suppress(Exception):
            path = root / "runs" / _key(run.name) / "seen" / f"{_key(fingerprint)}.npy"
            return np.load(io.BytesIO(_verified(path))).astype(np.uint64, casting="no")
        if (fit := run.scoring.get("fit")) and fit["fingerprint"] == fingerprint:
            with suppress(Exception):
                paths = sorted((root / fit["folder"]).glob("pictures/*.arrow"))
                shards = (pa.ipc.open_file(_verified(each)).read_all() for each in paths)
                digests = np.concatenate([each["digest"].to_numpy().copy() for each in shards])
                return digests.reshape(fit["samples"])
    return None


def _insert_images(connection: DuckDBPyConnection, run: _Run, images: _Set, digests: Any) -> None:
    import pyarrow as pa

    connection.register("incoming", pa.table({"sample": range(len(digests)), "digest": digests}))
    connection.execute(
        "INSERT INTO _store.seen_images_data BY NAME "
        "SELECT ? AS run_id, ? AS role, ? AS fingerprint, * FROM incoming",
        [run.run_id, images.role, images.fingerprint],
    )
    connection.unregister("incoming")


def _verified(path: Path) -> bytes:
    """Return a file's content. In format 2 a footer with its CRC-32 follows."""
    whole = path.read_bytes()
    checksum, _, mark = _FOOTER.unpack(whole[-_FOOTER.size :])
    if mark != _FOOTER_MARK:
        return whole
    if zlib.crc32(content := whole[: -_FOOTER.size]) != checksum:
        raise ValueError(f"{path} is damaged.")
    return content


def _key(name: str) -> str:
    return hashlib.sha256(json.dumps([name]).encode()).hexdigest()[:20]
