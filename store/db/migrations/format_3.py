"""The migration from store format 2 to format 3."""

from importlib import import_module
from pathlib import Path

from duckdb import DuckDBPyConnection

_VIEWS_OF_FORMAT_2 = (
    "runs", "members", "training", "datasets", "corruptions", "samples", "metadata", "feature_map",
    "skipped", "predictions", "scores", "classification", "selective", "metrics", "ablation",
    "thresholds", "class_thresholds", "score_info",
)  # fmt: skip


def upgrade(connection: DuckDBPyConnection) -> None:
    """Add the tables and columns of format 3."""
    _drop_views(connection)
    for path in sorted(Path(__file__).parent.glob("format_3_*.py")):
        import_module(f"{__package__}.{path.stem}").upgrade(connection)


def _drop_views(connection: DuckDBPyConnection) -> None:
    """A view whose name a user's table had first lies in `_store`."""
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
