"""Telling of the thresholds that went because their scores changed, and how to set each again."""

from collections.abc import Sequence

from pipeline.progress import Progress
from store.analysis.calibration import recalibrate_command
from store.analysis.run_results import RunResults
from store.analysis.thresholds import Threshold, saved_thresholds
from store.db.files import Files
from store.db.reader import Store
from store.errors import StoreWarning, counted, listed


def warn_of_lost_thresholds(
    files: Files, run: str, before: Sequence[Threshold], progress: Progress
) -> None:
    """Warn of those of a run's thresholds that its last publishing dropped."""
    if not before:
        return
    with Store.open(files.database) as store:
        kept = {each.detection for each in saved_thresholds(store, run)}
        lost = [each for each in before if each.detection not in kept]
        possible = [e for e in lost if e.detection.series in store.series(run, e.dataset)]
        results = RunResults(store, run)
        lines = [f"  {recalibrate_command(results, each)}" for each in possible]
    if lines:
        them = "it" if len(lines) == 1 else "them"
        cause = f"The scores behind {counted(len(lines), 'threshold')} changed. Set {them} again:"
        progress.warn("\n".join([cause, *lines]), StoreWarning)
    if gone := dict.fromkeys(each.detection.score for each in lost if each not in possible):
        progress.warn(
            f"The run no longer has {listed(gone)}, so their thresholds are dropped too.",
            StoreWarning,
        )
