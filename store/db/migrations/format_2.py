"""The migration from store format 1 to format 2."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from duckdb import DuckDBPyConnection

if TYPE_CHECKING:
    from numpy.typing import NDArray

_VIEWS_OF_FORMAT_1 = (
    "runs", "members", "training", "datasets", "samples", "skipped", "predictions", "scores",
    "classification", "metrics", "ablation", "thresholds",
)  # fmt: skip

_TABLES_OF_FORMAT_2 = """
ALTER TABLE _store.epochs_data ADD COLUMN validation_accuracy DOUBLE;
ALTER TABLE _store.score_info_data ADD COLUMN level VARCHAR;
ALTER TABLE _store.score_info_data ADD COLUMN member_score VARCHAR;
ALTER TABLE _store.score_info_data ADD COLUMN version INTEGER;
CREATE TABLE _store.metadata_data (
    dataset_id INTEGER NOT NULL, key VARCHAR NOT NULL, sample INTEGER NOT NULL,
    value VARCHAR NOT NULL
);
CREATE TABLE _store.map_data (
    dataset_id INTEGER NOT NULL, sample INTEGER NOT NULL, x FLOAT NOT NULL, y FLOAT NOT NULL
);
CREATE TABLE _store.selective_data (
    dataset_id INTEGER NOT NULL, score VARCHAR NOT NULL, member INTEGER, aurc DOUBLE NOT NULL,
    error_auroc DOUBLE
);
CREATE TABLE _store.class_thresholds_data (
    dataset_id INTEGER NOT NULL, score VARCHAR NOT NULL, member INTEGER, members INTEGER[],
    class INTEGER NOT NULL, threshold DOUBLE NOT NULL, rank INTEGER, samples INTEGER NOT NULL
);
"""

# Format 1 described only member scores, and told the others' kind by their names.
_SCORE_INFO_OF_FORMAT_2 = """
CREATE TEMP TABLE found AS
SELECT run_id, score, bool_or(member IS NOT NULL) AS of_members, max(position) AS position,
       any_value(method) = 'imported-scores' AS imported
FROM _store.series_data JOIN _store.datasets_data USING (dataset_id)
JOIN _store.runs_data USING (run_id) GROUP BY run_id, score;

INSERT INTO _store.score_info_data BY NAME
SELECT f.run_id, f.score, CASE
    WHEN f.score = 'ens_msp' THEN 'Ensemble MSP'
    WHEN f.score = 'ens_entropy' THEN 'Ensemble entropy'
    WHEN f.score = 'mutual_information' THEN 'Mutual information'
    WHEN f.score = 'ens_undef_logit' THEN 'Ensemble undefined log-odds'
    WHEN NOT starts_with(f.score, 'avg_') THEN f.score
    WHEN i.label[2:] = lower(i.label[2:]) AND NOT starts_with(i.label, 'Mahalanobis')
        THEN 'Average ' || lower(i.label)
    ELSE 'Average ' || coalesce(i.label, f.score[5:]) END AS label
FROM found f LEFT JOIN _store.score_info_data i ON i.run_id = f.run_id AND i.score = f.score[5:]
WHERE NOT EXISTS (FROM _store.score_info_data o WHERE o.run_id = f.run_id AND o.score = f.score)
ORDER BY f.run_id, f.position;

UPDATE _store.score_info_data SET level = 'member';
UPDATE _store.score_info_data i SET level = 'ensemble' FROM found f
WHERE f.run_id = i.run_id AND f.score = i.score AND NOT f.of_members;
UPDATE _store.score_info_data i
SET member_score = f.score, level = if(starts_with(i.score, 'avg_'), 'average', 'ensemble')
FROM found f WHERE f.run_id = i.run_id AND f.of_members AND i.level = 'ensemble'
AND i.score IN ('avg_' || f.score, 'ens_' || f.score);

UPDATE _store.score_info_data i SET version = 1 FROM _store.runs_data r
WHERE r.run_id = i.run_id AND r.method <> 'imported-scores' AND NOT list_contains(
    coalesce(json_keys(r.scoring, '$.custom'), []), if(i.level = 'average', i.member_score, i.score)
);
DROP TABLE found;
"""


def upgrade(connection: DuckDBPyConnection, _root: Path) -> None:
    """Add the tables and columns of format 2, and fill those that follow from the scores."""
    for view in _VIEWS_OF_FORMAT_1:
        connection.execute(f"DROP VIEW IF EXISTS {view}")
    for macro in ("roc_points", "threshold_counts"):
        connection.execute(f"DROP MACRO TABLE IF EXISTS {macro}")
    connection.execute(_TABLES_OF_FORMAT_2)
    connection.execute(_SCORE_INFO_OF_FORMAT_2)
    _fill_selective(connection)


def _fill_selective(connection: DuckDBPyConnection) -> None:
    """Compute the `selective` rows, which format 1 did not store."""
    import pyarrow as pa  # only an older store pays for this import, and for NumPy's

    if rows := list(_selective_rows(connection)):
        connection.register("incoming", pa.Table.from_pylist(rows))
        connection.execute("INSERT INTO _store.selective_data BY NAME FROM incoming")
        connection.unregister("incoming")


def _selective_rows(connection: DuckDBPyConnection) -> Iterator[dict[str, Any]]:
    for key, samples, names in connection.execute(
        "SELECT dataset_id, samples, list(DISTINCT score) FROM _store.datasets_data "
        "JOIN _store.series_data USING (dataset_id) "
        "WHERE dataset_id IN (SELECT dataset_id FROM _store.classification_data) GROUP BY ALL"
    ).fetchall():
        own = f"WHERE dataset_id = {key}"
        labelled = f"0, sample, coalesce(label, -1) FROM _store.samples_data {own}"
        labels = _by_member(connection, labelled, samples)[None]
        if not (known := labels != -1).any():
            continue
        predicted = f"coalesce(member, 0), sample, prediction FROM _store.predictions_data {own}"
        predictions = _by_member(connection, predicted, samples)
        for name in names:
            quoted = name.replace("'", "''")
            scored = f"coalesce(member, 0), sample, value FROM _store.scores_data {own}"
            scores = _by_member(connection, f"{scored} AND score = '{quoted}'", samples)
            for member, values in scores.items():
                if member in predictions:
                    wrong = (predictions[member] != labels)[known]
                    row = {"dataset_id": key, "score": name, "member": member}
                    yield row | _selective_metrics(values[known], wrong)


def _by_member(
    connection: DuckDBPyConnection, selection: str, samples: int
) -> "dict[int | None, NDArray[Any]]":
    """Return each member's vector from the columns member (0 for the ensemble), sample, value."""
    import numpy as np

    member, sample, value = map(
        np.asarray, connection.execute(f"SELECT {selection}").fetchnumpy().values()
    )
    counts = np.bincount(member)
    table = np.empty((len(counts), samples), value.dtype)
    table[member, sample] = value
    return {int(each) or None: table[each] for each in np.flatnonzero(counts)}


def _selective_metrics(values: "NDArray[Any]", wrong: "NDArray[Any]") -> dict[str, float | None]:
    """AURC and error AUROC as format 2 defined them: a frozen copy of that release's code."""
    import numpy as np

    low, high = float(values.min()), float(values.max())
    single = all(abs(end) < 1e38 and float(np.float32(end)) == end for end in (low, high))
    rounding = 4 * float(np.finfo(np.float32 if single else np.float64).eps) * max(-low, high)
    if high - low <= rounding:
        values = np.zeros(len(values))
    every, mistakes = np.sort(values), np.sort(values[wrong])
    count, errors = len(every), len(mistakes)
    if errors in (0, count):
        return {"aurc": errors / count, "error_auroc": None}
    below, up_to = every.searchsorted(mistakes, "left"), every.searchsorted(mistakes, "right")
    costs = np.concatenate([[0.0], np.cumsum(np.cumsum(1 / np.arange(count, 0, -1))[::-1])])
    aurc = min(1.0, float(((costs[up_to] - costs[below]) / (up_to - below)).sum()) / count)
    twice_wins = int((below + up_to).sum()) - errors**2
    return {"aurc": aurc, "error_auroc": twice_wins / (2 * errors * (count - errors))}
