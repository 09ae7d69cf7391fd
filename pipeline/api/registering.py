"""Making a run of networks that the user has."""

from pipeline.api.base import ProjectBase


class Registering(ProjectBase):
    """Making a run of networks that the user has."""
