"""The DuckDB store, and the statistics over stored scores."""

__all__: list[str] = []
