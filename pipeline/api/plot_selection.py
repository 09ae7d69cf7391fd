"""Checks and defaults for what a chart shows: its runs, scores, members and datasets."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from pipeline.api.arguments import Names, Numbers, member_numbers, names
from pipeline.api.database import open_store
from pipeline.calibration import ComputedScores
from pipeline.progress import Progress
from store.analysis import curves
from store.analysis.requirements import (
    missing_data_message,
    missing_score_note,
    require_detection,
    require_ensemble,
    require_scores,
    unscored_members_warning,
)
from store.analysis.run_results import RunResults, clear_score_cache
from store.analysis.summary import Column, ood_columns
from store.analysis.thresholds import DetectionScore, StoredScores, detection_in_use
from store.errors import DataWarning, UserError, comma_list, unknown
from store.figures import joint
from store.figures.curves import detection_curve_chart
from store.figures.ensembles import Sizes, default_size_scores, measured_sizes
from store.records import ID, Series
from store.stats.curves import Kind, Positive

if TYPE_CHECKING:
    from store.figures.chart import Chart

Name = TypeVar("Name", bound=str)
_POSITIVES: tuple[Positive, ...] = ("id", "ood")


@contextmanager
def open_runs(database: Path, progress: Progress, wanted: list[str]) -> Iterator[list[RunResults]]:
    """Open the named runs, or all. Warn about each in which some members have not been scored."""
    try:
        with open_store(database) as store:
            runs = [RunResults(store, name) for name in wanted or store.run_names()]
            if not runs:
                raise UserError(f"{store.files.database} has no runs to plot.")
            for warning in filter(None, map(unscored_members_warning, runs)):
                progress.warn(warning, DataWarning)
            yield runs
    finally:
        clear_score_cache()


def one_of(kind: str, given: str, known: Collection[Name]) -> Name:
    """Return the given name, or raise `UserError` if it is unknown."""
    for name in known:
        if name == given:
            return name
    raise unknown(kind, str(given), known)


def some_of(kind: str, given: Names, known: Collection[str], default: Sequence[str]) -> list[str]:
    """Return the given names without repeats, or else the default. Unknown names are errors."""
    return [one_of(kind, name, known) for name in dict.fromkeys(names(given))] or list(default)


def warn(progress: Progress, *notes: str | None) -> None:
    """Issue each distinct, non-empty note as a warning."""
    for note in dict.fromkeys(notes):
        if note:
            progress.warn(note, DataWarning)


def one_series(run: RunResults, score: str | None, member: int | None = None) -> Series:
    """Select a score (default: the best) of a member (default: the ensemble, else the first)."""
    require_scores(run)
    if score is None:
        suitable = [each for each in run.ranked_scores if member is None or run.members(each)]
        score = (suitable or run.ranked_scores)[0]
    one_of("score", score, run.labels)
    if member is None:
        return Series(score, None if run.of_ensemble(score) else run.members(score)[0])
    [number] = member_numbers([member])
    _check_members([run], [score], [number])
    return Series(score, number)


def stored_scores(run: RunResults, score: str | None, member: int | None = None) -> StoredScores:
    """Select a score to apply a threshold to. Default: the one calibrated last."""
    require_scores(run)
    if score or member:
        return ComputedScores(run, DetectionScore(*one_series(run, score, member)))
    return ComputedScores(run, detection_in_use(run))


def _check_members(runs: Sequence[RunResults], scores: list[str], members: list[int]) -> None:
    known = sorted({m for run in runs for score in scores for m in run.members(score)})
    if members and not known:
        singles = dict.fromkeys(s for run in runs for s in run.labels if run.members(s))
        remedy = f" The scores of single members are: {comma_list(singles, 20)}." if singles else ""
        raise UserError(
            f"No single member has {comma_list(scores)}, but only the ensemble.{remedy}"
        )
    if beyond := [member for member in members if member not in known]:
        raise UserError(f"There is no member {beyond[0]}. Choose from: {comma_list(known, 20)}.")


def beside_id(run: RunResults, dataset: Names, progress: Progress, *series: Series) -> list[str]:
    """Select `id` and the named datasets (default: OOD and shift) that have these scores."""
    others = some_of("dataset", dataset, run.datasets, run.named("ood", "shift"))
    wanted = list(dict.fromkeys([*run.named("id"), *others]))
    warn(progress, *(missing_score_note(run, each, wanted) for each in series))
    if found := [name for name in wanted if run.has(name, *series)]:
        return found
    raise UserError(missing_data_message(run, "has no such dataset with these scores", ID, "ood"))


def score_pair(
    run: RunResults,
    x: str | None,
    y: str | None,
    dataset: Names,
    member: int | None,
    progress: Progress,
) -> joint.ScorePair:
    """Select two scores. `member` applies to whichever of them is a score of single members."""
    if x is None and joint.FIGURE_2[0].score in run.labels:
        x = joint.FIGURE_2[0].score
    across = one_series(run, x)
    up = one_series(run, y or joint.default_y(run, across.score))
    if member is not None:
        _check_members([run], [across.score, up.score], member_numbers([member]))
        across, up = (
            one_series(run, each.score, member) if run.members(each.score) else each
            for each in (across, up)
        )
    return joint.ScorePair(run, across, up, beside_id(run, dataset, progress, across, up))


def sizes(run: RunResults, score: Names, dataset: str | None, metric: str) -> tuple[Sizes, Column]:
    """Return a metric by ensemble size, on one OOD dataset or averaged over several."""
    require_detection(run)
    require_ensemble(run)
    columns = ood_columns(list(run.datasets.values()))
    by_name = {column.name: column for column in columns}
    column = columns[0] if dataset is None else by_name[one_of("OOD dataset", dataset, by_name)]
    found = measured_sizes(run, column, metric)
    scores = some_of("ensemble score", score, found, default_size_scores(found))
    return {each: found[each] for each in scores}, column


def curve_chart(
    runs: Sequence[RunResults],
    kind: Kind,
    score: Names,
    dataset: Names,
    member: Numbers,
    positive: str,
    log_x: bool,
    band: bool,
    progress: Progress,
) -> "Chart":
    """Draw the ROC or precision-recall curves of some runs."""
    for run in runs:
        require_detection(run)
    side, members = one_of("positive class", positive, _POSITIVES), member_numbers(member)
    known = dict.fromkeys(each for run in runs for each in run.labels)
    default = curves.default_scores(runs)
    if members and score is None:
        default = [one_series(runs[0], None, members[0]).score]
    scores = some_of("score", score, known, default)
    _check_members(runs, scores, members)
    if not members:
        members = sorted(m for run in runs for each in scores for m in run.members(each))[:1]
    ood = list(dict.fromkeys(name for run in runs for name in run.named("ood")))
    datasets = some_of("OOD dataset", dataset, ood, ood)
    chosen = curves.series_of(runs, scores, members)
    found = curves.detection_curves(chosen, datasets, kind, side, band)
    if not found:
        raise UserError(missing_data_message(runs[0], "lacks these scores on these datasets"))
    warn(progress, curves.missing_curves(runs, scores, members, datasets))
    return detection_curve_chart(found, kind, side, log_x)
