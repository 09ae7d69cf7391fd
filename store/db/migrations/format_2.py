"""The migration from store format 1 to format 2."""

from duckdb import DuckDBPyConnection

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


def upgrade(connection: DuckDBPyConnection) -> None:
    """Add the tables and columns of format 2, and fill those that follow from the scores."""
    from store.db.selective import fill_selective  # only an older store pays for NumPy

    for view in _VIEWS_OF_FORMAT_1:
        connection.execute(f"DROP VIEW IF EXISTS {view}")
    for macro in ("roc_points", "threshold_counts"):
        connection.execute(f"DROP MACRO TABLE IF EXISTS {macro}")
    connection.execute(_TABLES_OF_FORMAT_2)
    connection.execute(_SCORE_INFO_OF_FORMAT_2)
    fill_selective(connection)
