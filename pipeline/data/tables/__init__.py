"""Text files and delimited tables, for sources and importers alike."""

__all__: list[str] = []
