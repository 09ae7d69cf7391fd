"""Making a run of results from elsewhere."""

from pipeline.api.base import ProjectBase


class Importing(ProjectBase):
    """Making a run of results from elsewhere."""
