"""A run's stored results as DataFrames and arrays."""

from pipeline.api.base import RunBase


class Reading(RunBase):
    """A run's stored results as DataFrames and arrays."""
