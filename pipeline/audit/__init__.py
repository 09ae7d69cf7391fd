"""The `audit` job: checks for faults in a run's data that make its results misleading."""

__all__: list[str] = []
