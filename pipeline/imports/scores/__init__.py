"""Scores that were computed elsewhere. Nothing here imports torch."""

__all__: list[str] = []
