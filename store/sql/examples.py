"""What a user can query: the store's public views, and examples that run on any store."""

from typing import NamedTuple

from store.db import schema
from store.db.reader import Store
from store.records import Series


class Field(NamedTuple):
    """A column of a view."""

    name: str
    kind: str
    meaning: str


def views(store: Store) -> dict[str, list[Field]]:
    """The columns of each public view, and of each table that the user added."""
    found: dict[str, list[Field]] = {}
    for view, name, kind, meaning in store.rows(
        "SELECT table_name, column_name, data_type, comment FROM duckdb_columns() "
        "WHERE database_name = current_database() AND schema_name = 'main' AND NOT internal "
        "ORDER BY table_name, column_index"
    ):
        found.setdefault(view, []).append(Field(name, kind, meaning or ""))
    return found


def examples(run: str, dataset: str, series: Series) -> dict[str, str]:
    """Queries by title, about one run, one of its OOD datasets and one of its scores."""
    of_run, of_dataset, score = map(schema.literal, (run, dataset, series.score))
    member = "member IS NULL" if series.member is None else f"member = {series.member}"
    of_member = "" if series.member is None else f", of_member := {series.member}"
    return {
        "Scores ranked by mean AUROC": f"""\
SELECT score, member IS NULL AS ensemble, avg(auroc) AS auroc,
       avg(fpr95_id_pos) AS fpr95_id_pos, avg(fpr95_ood_pos) AS fpr95_ood_pos
FROM metrics
WHERE run = {of_run}
GROUP BY ALL
ORDER BY auroc DESC""",
        "Quantiles of a score in each dataset": f"""\
SELECT dataset, count(*) AS samples, quantile_cont(value, 0.05) AS q05,
       median(value) AS median, quantile_cont(value, 0.95) AS q95
FROM counted_scores
WHERE run = {of_run} AND score = {score} AND {member}
GROUP BY dataset
ORDER BY median""",
        "The most OOD-looking ID images": f"""\
SELECT sample, source, label, value
FROM scores JOIN samples USING (run, dataset, sample)
WHERE run = {of_run} AND dataset = 'id' AND score = {score} AND {member}
ORDER BY value DESC
LIMIT 50""",
        "Images that the members disagree on": f"""\
SELECT dataset, sample, count(DISTINCT prediction) AS classes,
       list(prediction ORDER BY member) AS predictions
FROM predictions
WHERE run = {of_run} AND member IS NOT NULL
GROUP BY dataset, sample
ORDER BY classes DESC, dataset, sample
LIMIT 50""",
        "AUROC by ensemble size": f"""\
SELECT score, size, avg(auroc) AS mean, min(auroc) AS lowest, max(auroc) AS highest
FROM ablation
WHERE run = {of_run} AND dataset = {of_dataset}
GROUP BY score, size
ORDER BY score, size""",
        "A whole ROC curve": f"FROM roc_points({of_run}, {of_dataset}, {score}{of_member})",
        "Counts at a threshold": f"FROM threshold_counts({of_run}, {score}, 0.5{of_member})",
    }
