"""The ROC and precision-recall curves of any runs, scores, members and datasets."""

from collections.abc import Sequence
from dataclasses import dataclass

from store.analysis.run_results import RunResults, series_title
from store.analysis.thresholds import thresholds_of
from store.records import ID, Metrics, Series
from store.stats.curves import Band, Kind, Points, Positive, SortedPair, band
from store.stats.groups import effective_size
from store.stats.metrics import Sorted, detection_metrics

RunSeries = tuple[RunResults, Series]


@dataclass(frozen=True)
class Curve:
    """The ROC or precision-recall curve of one run's score on one OOD dataset."""

    name: str
    run: RunResults
    series: Series
    dataset: str
    separation: SortedPair
    points: Points
    marks: Points
    """The two operating points: 95% of ID accepted, and 95% of OOD flagged."""
    members: Band | None
    """For an ensemble's score, the range of its single members' curves."""

    def metrics(self) -> Metrics:
        return detection_metrics(self.separation.on_id, self.separation.on_ood)


def default_scores(runs: Sequence[RunResults]) -> list[str]:
    """Return the first run's saved and best scores, ensemble entropy and mutual information."""
    known = [score for run in runs for score in run.ranked_scores]
    saved = [each.detection.score for each in thresholds_of(runs[0])[-1:]]
    usual = [*saved, *known[:1], "ens_entropy", "mutual_information"]
    wanted = dict.fromkeys(map(runs[0].shown_as, usual))
    return [score for score in wanted if score in known]


def series_of(
    runs: Sequence[RunResults], scores: Sequence[str], members: Sequence[int]
) -> list[RunSeries]:
    """List each run's existing series of these scores: the ensemble's and those of `members`."""
    found = []
    for score in scores:
        for run in runs:
            if run.of_ensemble(score):
                found.append((run, Series(score)))
            found += [(run, Series(score, m)) for m in members if m in run.members(score)]
    return found


def missing_curves(
    runs: Sequence[RunResults],
    scores: Sequence[str],
    members: Sequence[int],
    datasets: Sequence[str],
) -> str | None:
    """Return a note on the requested curves that have no data, if there are any."""
    labels = {score: label for run in runs for score, label in run.labels.items()}
    absent = []
    for score in scores:
        for run in runs:
            if score not in run.labels:
                absent.append(f"{run.name}: {labels.get(score, score)}")
            elif own := run.members(score):
                absent += [
                    f"{run.name}: {labels[score]}, member {m}" for m in members if m not in own
                ]
    chosen = series_of(runs, scores, members)
    for name, (run, series) in zip(_names(chosen), chosen, strict=True):
        scored = _scored(run, series, datasets)
        absent += [f"{name} on {dataset}" for dataset in datasets if dataset not in scored]
    return f"Not scored, so not drawn: {'; '.join(absent)}." if absent else None


def detection_curves(
    chosen: Sequence[RunSeries],
    datasets: Sequence[str],
    kind: Kind,
    positive: Positive,
    with_bands: bool = False,
) -> list[Curve]:
    """Compute the requested curves that have data, in the order of `datasets`."""
    curves = []
    for name, (run, series) in zip(_names(chosen), chosen, strict=True):
        if not (scored := _scored(run, series, datasets)):
            continue
        values = run.values(series, [ID, *scored])
        id_scores = Sorted(values[ID], effective_size(run.groups(ID)))
        bands = _bands(run, series, scored, kind, positive) if with_bands else {}
        for dataset in scored:
            both = SortedPair(
                id_scores, Sorted(values[dataset], effective_size(run.groups(dataset)))
            )
            points, marks = both.curve(kind, positive), both.at(both.thresholds_95, kind, positive)
            members = bands.get(dataset)
            curves.append(Curve(name, run, series, dataset, both, points, marks, members))
    return sorted(curves, key=lambda curve: datasets.index(curve.dataset))


def _names(chosen: Sequence[RunSeries]) -> list[str]:
    if len({run.name for run, _ in chosen}) > 1:
        return [f"{run.name}: {series_title(run, series)}" for run, series in chosen]
    return [series_title(run, series) for run, series in chosen]


def _scored(run: RunResults, series: Series, datasets: Sequence[str]) -> list[str]:
    known = run.named("ood", having=[series]) if run.has(ID, series) else []
    return [name for name in datasets if name in known]


def _bands(
    run: RunResults, series: Series, datasets: Sequence[str], kind: Kind, positive: Positive
) -> dict[str, Band]:
    score = run.member_score(series.score)
    if series.member is not None or score is None or len(run.members(score)) < 2:
        return {}
    values = run.member_values(score, [ID, *datasets])
    id_scores = {member: Sorted(each) for member, each in values[ID].items()}
    curves = {
        name: [
            SortedPair(id_scores[member], Sorted(each)).curve(kind, positive)
            for member, each in values[name].items()
            if member in id_scores
        ]
        for name in datasets
    }
    return {name: band(found) for name, found in curves.items() if len(found) > 1}
