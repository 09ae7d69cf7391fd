"""The Python front end: `Project` and `Run`. Heavy imports stay inside their methods."""

__all__: list[str] = []
