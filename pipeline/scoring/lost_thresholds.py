"""Telling of the thresholds that went because their scores changed, and how to set each again."""

from collections.abc import Sequence
from contextlib import suppress

from pipeline.progress import Progress
from store.analysis.stored_scores import Draws
from store.analysis.thresholds import Threshold, saved_thresholds
from store.db.files import Files
from store.db.reader import Store
from store.errors import UserError, counted, listed
from store.wording import command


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
        lines = [f"  {_calibrating(store, run, each)}" for each in possible]
    if lines:
        them = "it" if len(lines) == 1 else "them"
        cause = f"The scores behind {counted(len(lines), 'threshold')} changed. Set {them} again:"
        progress.warn("\n".join([cause, *lines]))
    if gone := dict.fromkeys(each.detection.score for each in lost if each not in possible):
        progress.warn(f"The run no longer has {listed(gone)}, so their thresholds are dropped too.")


def _calibrating(store: Store, run: str, threshold: Threshold) -> str:
    """The command that sets a threshold as this one was set."""
    options = vars(threshold.detection) | vars(threshold.promise)
    if threshold.split_seed is not None:
        options |= {"split": _split(store, run, threshold), "seed": threshold.split_seed}
    return command("calibrate", run, **options, per_class=bool(threshold.per_class) or None)


def _split(store: Store, run: str, threshold: Threshold) -> int | str:
    """A split is given in samples, and a threshold counts a video as one."""
    from pipeline.data.references import stored_groups

    dataset = store.dataset(run, threshold.dataset)
    draws = dataset.samples
    with suppress(UserError):  # which `calibrate` will explain
        groups = stored_groups(dataset.source, list(store.sources(run, dataset.dataset)))
        draws = draws if groups is None else len(Draws(groups))
    if threshold.samples >= draws:  # a smaller dataset has taken its place
        return "50%"
    return -(-threshold.samples * dataset.samples // draws)
