"""Checks for faults in a run's data that make its results mean other than they seem."""

__all__: list[str] = []
