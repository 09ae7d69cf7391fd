"""Looking for reasons to distrust a run's results."""

from pipeline.api.base import RunBase


class Auditing(RunBase):
    """Looking for reasons to distrust a run's results."""
