"""Thresholds, bundles and gates."""

from pipeline.api.base import ProjectBase, RunBase


class Detecting(ProjectBase):
    """Thresholds, bundles and gates."""


class Calibrating(RunBase):
    """Thresholds, bundles and gates."""
