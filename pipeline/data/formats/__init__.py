"""One reader for each kind of source."""

__all__: list[str] = []
