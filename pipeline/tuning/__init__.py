"""Searching the scores' settings on validation data."""

__all__: list[str] = []
