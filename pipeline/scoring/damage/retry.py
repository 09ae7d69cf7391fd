"""Letting a writing command rebuild what it finds damaged. Until then, no torch is imported."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from pipeline.progress import Progress
from store.db.checksums import DamagedFileError
from store.db.files import Files

if TYPE_CHECKING:
    from pipeline.scoring.damage.repair import Repair

Result = TypeVar("Result")


def with_repair(
    files: Files,
    run: str,
    progress: Progress,
    work: Callable[[], Result],
    ranks: int = 1,
    repair: "Repair | None" = None,
) -> Result:
    """Do some work on an owned run. If it meets damage, repair the run and do it again.

    The default `repair` is that of the run as it is published.
    """
    try:
        return work()
    except DamagedFileError as error:
        if ranks > 1:  # the others are elsewhere, and cannot start again
            raise error.of_run(run) from error
    from pipeline.scoring.damage.repair import Repair

    repair = repair or Repair.of_stored(files, run, progress)
    repair.outputs()
    try:
        result = work()
    except DamagedFileError as error:
        repair.raise_lost()
        raise error.of_run(run) from error
    repair.warn_of_lost()
    return result
