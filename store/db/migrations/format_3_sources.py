"""Until format 3, `::part=` cut through groups. Old sources keep their samples by saying so."""

import json
from typing import Any

from duckdb import DuckDBPyConnection


def upgrade(connection: DuckDBPyConnection) -> None:
    """Add `::cut-groups=yes` to each stored part of a location that is known to have groups."""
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
