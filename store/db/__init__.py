"""The DuckDB file and the folder beside it: schema, reading, writing and publishing."""

__all__: list[str] = []
