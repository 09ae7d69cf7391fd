"""Format 3 keeps the finding that float tensors did not fit a run's mean and std in its members."""

import json
from typing import Any

from duckdb import DuckDBPyConnection

_FLAG = "::normalisation=other"
_GENERATED = ("builtin:gaussian", "builtin:rademacher", "builtin:blobs")


def upgrade(connection: DuckDBPyConnection) -> None:
    """Move the flag out of the texts of datasets and of fit data."""
    runs = connection.execute("SELECT run_id, scoring FROM _store.runs_data").fetchall()
    for run_id, text in runs:
        scoring = json.loads(text)
        sources = connection.execute(
            "SELECT source, fingerprint FROM _store.datasets_data WHERE run_id = ?", [run_id]
        ).fetchall()
        if fit := scoring.get("fit"):
            sources.append((fit["source"], fit["fingerprint"]))
        flagged = {mark for source, mark in sources if _is_flagged(source)}
        if not flagged:
            continue
        saw_pixels = not all(_is_flagged(s) or s.startswith(_GENERATED) for s, _ in sources)
        _mark_members(connection, run_id, sorted(flagged), saw_pixels)
        if fit:
            fit["source"] = fit["source"].removesuffix(_FLAG)
        connection.execute(
            "UPDATE _store.runs_data SET scoring = ? WHERE run_id = ?",
            [json.dumps(scoring), run_id],
        )
        connection.execute(
            "UPDATE _store.datasets_data SET source = replace(source, ?, '') "
            "WHERE run_id = ? AND contains(source, 'memory:')",
            [_FLAG, run_id],
        )


def _is_flagged(source: str) -> bool:
    return "memory:" in source and source.endswith(_FLAG)


def _mark_members(
    connection: DuckDBPyConnection, run_id: int, fingerprints: list[str], saw_pixels: bool
) -> None:
    """If no result depends on the run's mean and std, they become unknown, and can be stated."""
    rows = connection.execute(
        "SELECT member, network FROM _store.members_data WHERE run_id = ?", [run_id]
    ).fetchall()
    for member, text in rows:
        network: dict[str, Any] = json.loads(text)
        network["tensors"] = [{"fingerprint": each, "contradicts": True} for each in fingerprints]
        if not saw_pixels:
            network["hashed_preprocess"] = network["preprocess"]
            network["preprocess"] = network["preprocess"] | {"unknown": ["mean", "std"]}
        connection.execute(
            "UPDATE _store.members_data SET network = ? WHERE run_id = ? AND member = ?",
            [json.dumps(network), run_id, member],
        )
