"""Reports, comparisons and figures."""

from pipeline.api.base import ProjectBase, RunBase


class ProjectReporting(ProjectBase):
    """Reports, comparisons and figures."""


class RunReporting(RunBase):
    """Reports, comparisons and figures."""
