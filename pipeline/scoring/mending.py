"""Letting a writing command rebuild what it finds damaged. Until then, no torch is imported."""

from collections.abc import Callable
from typing import TypeVar

from pipeline.progress import Progress
from store.db.checksums import DamagedFileError
from store.db.files import Files

Result = TypeVar("Result")


def with_mending(files: Files, run: str, progress: Progress, work: Callable[[], Result]) -> Result:
    """Do some work on an owned run. If it meets damage, mend the run's files and do it again."""
    try:
        return work()
    except DamagedFileError:
        from pipeline.scoring.repair import Repair

        return Repair.of_stored(files, run, progress).then(work)
