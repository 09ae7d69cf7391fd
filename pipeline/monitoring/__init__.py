"""Monitoring of new data: drift tests and a 2-D map of the features."""

__all__: list[str] = []
