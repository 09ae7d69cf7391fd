"""The migration from store format 2 to format 3."""

import json
import re
from pathlib import Path
from typing import Any

from duckdb import DuckDBPyConnection

from store.db.migrations import run_config_3, seen_images

_VIEWS_OF_FORMAT_2 = (
    "runs", "members", "training", "datasets", "corruptions", "samples", "metadata", "feature_map",
    "skipped", "predictions", "scores", "classification", "selective", "metrics", "ablation",
    "thresholds", "class_thresholds", "score_info",
)  # fmt: skip


_TABLES = """
ALTER TABLE _store.datasets_data ADD COLUMN groups_stated BOOLEAN;
ALTER TABLE _store.datasets_data ADD COLUMN independent BOOLEAN;
ALTER TABLE _store.datasets_data ADD COLUMN overlap_checked BOOLEAN;
ALTER TABLE _store.datasets_data ADD COLUMN hides_originals BOOLEAN;
ALTER TABLE _store.thresholds_data ADD COLUMN limits VARCHAR[];
CREATE TABLE _store.sampling_data (
    dataset_id INTEGER NOT NULL, sample INTEGER NOT NULL, group_id INTEGER NOT NULL,
    group_name VARCHAR, left_out VARCHAR
);
"""

_VIDEO = "3gp|avi|flv|m2ts|m4v|mkv|mov|mp4|mpeg|mpg|mts|ogv|webm|wmv"
_FRAME_NAMES = (
    rf"(.+\.(?:{_VIDEO}))\[[0-9]+\]",
    r".* \(group (.*)\)",
    rf"(.+[._](?:{_VIDEO}))[-_ ./#]+(?:frame|f)?[-_ ]?[0-9]+\.\w+",
    r"((?:.*[^a-z])?frame)[-_ ]?[0-9]+\.\w+",
    r"((?:.*[^a-z])?(?:video|vid|clip|seq|sequence)[-_ ]?[0-9]+)[-_/][a-z_]*[0-9]+\.\w+",
)
_VIDEO_COLUMNS = ("video", "clip", "sequence")
_GROUP_COLUMNS = ("patient", "subject", "lesion", "study", *_VIDEO_COLUMNS)

_FLAG = "::normalisation=other"
_GENERATED = ("builtin:gaussian", "builtin:rademacher", "builtin:blobs")

# Format 2 counted the training images of a dataset, and kept any other overlap with a warning.
_OVERLAP = """
WITH images AS (
    SELECT DISTINCT run_id, dataset_id, role, digest FROM _store.samples_data
    JOIN _store.datasets_data USING (dataset_id) WHERE role IN ('id', 'calibration', 'ood')
)
SELECT DISTINCT one.dataset_id FROM images one JOIN images other USING (run_id, digest)
WHERE one.role <> other.role AND one.role <> 'calibration'
"""


def upgrade(connection: DuckDBPyConnection, root: Path) -> None:
    """Add the tables and columns of format 3, and state what format 2 left implicit."""
    _drop_views(connection)
    connection.execute(_TABLES)
    _store_groups(connection)
    _mark_overlap(connection)
    _keep_parts(connection)
    _move_normalisation_flags(connection)
    _mark_unhashed_data(connection)
    seen_images.fill(connection, root)
    _move_originals_flags(connection)
    run_config_3.upgrade(connection)


def _drop_views(connection: DuckDBPyConnection) -> None:
    """Drop format 2's views and macros. A view is in `_store` if a user's table took its name."""
    views = connection.execute(
        "SELECT schema_name, view_name FROM duckdb_views() "
        "WHERE database_name = current_database() AND schema_name IN ('main', '_store')"
    ).fetchall()
    displaced = {view for place, view in views if place == "_store"}
    for place, view in views:
        if view in _VIEWS_OF_FORMAT_2 and (place == "_store" or view not in displaced):
            connection.execute(f"DROP VIEW {place}.{view}")
    for macro in ("roc_points", "threshold_counts"):
        connection.execute(f"DROP MACRO TABLE IF EXISTS {macro}")


def _store_groups(connection: DuckDBPyConnection) -> None:
    """Store each sample's group, which format 2 derived on read from metadata or file names."""
    query = "SELECT dataset_id FROM _store.thresholds_data WHERE split_seed IS NOT NULL"
    splits = connection.execute(query).fetchall()
    query = "SELECT dataset_id, source FROM _store.datasets_data"
    for dataset, source in connection.execute(query).fetchall():
        together = [None, *re.findall(r"::together=(.+?)(?=::|$)", source)][-1]
        column = _group_column(connection, dataset, together)
        # Don't group duplicates in a dataset with a saved split, since the split would change.
        digest = "NULL" if (dataset,) in splits else "digest"
        name, key = ("value", "value") if column else ("NULL", _by_name(together))
        [(grouped,)] = connection.execute(
            f"""
            INSERT INTO _store.sampling_data
            WITH keyed AS (
                SELECT sample, {digest} AS digest, {name} AS name, {key} AS key
                FROM (FROM _store.samples_data WHERE dataset_id = $dataset) LEFT JOIN (
                    SELECT sample, value FROM _store.metadata_data
                    WHERE dataset_id = $dataset AND key = $column
                ) USING (sample)
            )
            SELECT $dataset, sample, min(sample) OVER own, name, NULL FROM keyed
            WHERE key IS NOT NULL OR digest IS NOT NULL
            WINDOW own AS (PARTITION BY key, if(key IS NULL, digest, NULL))
            QUALIFY count(*) OVER own > 1 OR name IS NOT NULL
            """,
            {"dataset": dataset, "column": column},
        ).fetchall()
        connection.execute(
            "UPDATE _store.datasets_data SET groups_stated = ?, independent = ? "
            "WHERE dataset_id = ?",
            [bool(grouped), together == "none", dataset],
        )


def _group_column(connection: DuckDBPyConnection, dataset: int, together: str | None) -> str | None:
    def plain(heading: str) -> str:
        return re.sub(r"[\W_]+", "", heading.casefold())

    if together in ("folder", "none"):
        return None
    query = "SELECT DISTINCT key FROM _store.metadata_data WHERE dataset_id = ? ORDER BY 1"
    columns = {plain(key): key for (key,) in connection.execute(query, [dataset]).fetchall()}
    words = _VIDEO_COLUMNS if together == "video" else _GROUP_COLUMNS
    wanted = [word + end for word in words for end in ("id", "name", "")]
    if together not in (None, "video"):
        wanted = [plain(str(together))]
    return next((columns[name] for name in wanted if name in columns), None)


def _by_name(together: str | None) -> str:
    """Return a SQL expression that extracts a sample's group key from its `source`, or NULL."""
    if together == "none":
        return "NULL"
    if together == "folder":
        return "regexp_replace(source, '/?[^/]*$', '')"
    patterns = [*_FRAME_NAMES, *([r"(.*?)[0-9]+\.\w+"] if together == "video" else [])]
    cases = (
        f"WHEN regexp_full_match(source, '{each}', 'i') "
        f"THEN regexp_extract(source, '^(?:{each})$', 1, 'i')"
        for each in patterns
    )
    return f"CASE {' '.join(cases)} END"


def _mark_overlap(connection: DuckDBPyConnection) -> None:
    """Set `overlap_checked` to false for datasets with leaked images, and true for the rest.

    Stored metrics are unchanged. The next `score` excludes the leaked images.
    """
    sharing = {dataset for (dataset,) in connection.execute(_OVERLAP).fetchall()}
    for dataset, name, role, scoring in connection.execute(
        "SELECT dataset_id, dataset, role, scoring FROM _store.datasets_data "
        "JOIN _store.runs_data USING (run_id)"
    ).fetchall():
        is_test = role not in ("unlabelled", "validation")
        shares = dataset in sharing or (
            is_test and name in json.loads(scoring).get("in_training", {})
        )
        connection.execute(
            "UPDATE _store.datasets_data SET overlap_checked = ? WHERE dataset_id = ?",
            [not shares, dataset],
        )


def _keep_parts(connection: DuckDBPyConnection) -> None:
    """Append `::cut-groups=yes` to grouped `::part=` sources, so they select the same samples.

    Format 2 ignored groups when it split a source.
    """
    query = (
        "SELECT dataset_id, source, groups_stated OR dataset_id IN (SELECT dataset_id FROM "
        "_store.samples_data WHERE sample = 0 AND source LIKE '%.rf.%') FROM _store.datasets_data"
    )
    datasets = connection.execute(query).fetchall()
    locations = {source.split("::")[0] for _, source, has_groups in datasets if has_groups}

    def restated(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: restated(each) for key, each in value.items()}
        if not isinstance(value, str) or "::part=" not in value or "::together=" in value:
            return value
        on_disk = not value.startswith("memory:") and value.split("::")[0] in locations
        return f"{value}::cut-groups=yes" if on_disk else value

    for dataset, source, _ in datasets:
        if (text := restated(source)) != source:
            update = "UPDATE _store.datasets_data SET source = ? WHERE dataset_id = ?"
            connection.execute(update, [text, dataset])
    for column in ("config", "scoring"):
        query = f"SELECT run_id, {column} FROM _store.runs_data WHERE {column} LIKE '%::part=%'"
        for run, stored in connection.execute(query).fetchall():
            if (settings := restated(json.loads(stored))) != json.loads(stored):
                update = f"UPDATE _store.runs_data SET {column} = ? WHERE run_id = ?"
                connection.execute(update, [json.dumps(settings), run])


def _move_normalisation_flags(connection: DuckDBPyConnection) -> None:
    """Move the `::normalisation=other` flag from in-memory sources to the members' specs."""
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


def _move_originals_flags(connection: DuckDBPyConnection) -> None:
    """Move the `::originals=unknown` flag from in-memory sources to `hides_originals`."""
    for table in ("datasets_data", "seen_sets_data"):
        connection.execute(
            f"UPDATE _store.{table} SET source = replace(source, $flag, ''), "
            "hides_originals = coalesce(contains(source, $flag), false)",
            {"flag": "::originals=unknown"},
        )
    connection.execute(
        "UPDATE _store.runs_data "
        "SET config = replace(config, $flag, ''), scoring = replace(scoring, $flag, '')",
        {"flag": "::originals=unknown"},
    )


def _mark_unhashed_data(connection: DuckDBPyConnection) -> None:
    """Set `ignores_data_files` for the FILE.py members of format 1, which have no checksum."""
    query = "SELECT run_id, member, network FROM _store.members_data WHERE contains(arch, '.py:')"
    for run_id, member, text in connection.execute(query).fetchall():
        if (network := json.loads(text)) and not network.get("checksum"):
            connection.execute(
                "UPDATE _store.members_data SET network = ? WHERE run_id = ? AND member = ?",
                [json.dumps(network | {"ignores_data_files": True}), run_id, member],
            )


def _is_flagged(source: str) -> bool:
    return "memory:" in source and source.endswith(_FLAG)


def _mark_members(
    connection: DuckDBPyConnection, run_id: int, fingerprints: list[str], saw_pixels: bool
) -> None:
    """Record in each member's spec the tensor datasets that contradict its normalisation.

    Unless `saw_pixels`, no result depends on mean and std, so they are marked as unknown and the
    user can set them later.
    """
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
