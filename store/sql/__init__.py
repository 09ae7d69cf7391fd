"""Users' own SQL: ad-hoc queries, the dashboard's sandbox and the examples."""

__all__: list[str] = []
