"""Scoring images, and scoring again from stored outputs."""

from pipeline.api.base import RunBase


class Scoring(RunBase):
    """Scoring images, and scoring again from stored outputs."""
