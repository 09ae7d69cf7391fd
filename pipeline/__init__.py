"""The command line, and everything that needs torch."""

__all__: list[str] = []
