"""Training runs, alone or as an experiment."""

from pipeline.api.base import ProjectBase


class Training(ProjectBase):
    """Training runs, alone or as an experiment."""
