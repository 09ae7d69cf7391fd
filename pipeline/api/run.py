"""`Run`: one ensemble and its results, with a method for each command on a run."""

from pipeline.api.auditing import Auditing
from pipeline.api.detecting import Calibrating
from pipeline.api.reading import Reading
from pipeline.api.reporting import RunReporting
from pipeline.api.scoring import Scoring


class Run(Scoring, Reading, RunReporting, Calibrating, Auditing):
    """A named ensemble in a project. Every method sees the store as it is at that moment.

    `Project.register`, `Project.train` and `project[name]` give one.
    """
