"""The risk-coverage curves of several scores on one labelled dataset."""

from collections.abc import Sequence
from typing import NamedTuple

from store.analysis.gaps import labels_step, require_scores
from store.analysis.run_results import RunResults
from store.analysis.summary import SelectiveRow
from store.errors import UserError
from store.records import Series
from store.stats.decisions import RiskCoverage, Selective


class SelectiveCurve(NamedTuple):
    """One series' curve, and the stored area under it."""

    series: Series
    points: RiskCoverage
    aurc: float


def selective_datasets(run: RunResults) -> list[str]:
    """The datasets that have labels and predictions, the corrupted ones last. There must be one."""
    require_scores(run)
    names = list(dict.fromkeys(row.dataset for row in run.summary.selective))
    if not names:
        lack = "lacks the labels or predictions that show its mistakes"
        raise UserError(labels_step(run, lack))
    return sorted(names, key=lambda name: name in run.corrupted)


def best_first(run: RunResults, dataset: str) -> list[SelectiveRow]:
    """A dataset's rows: the ensemble's scores and then the members', each by their AURC."""
    rows = [row for row in run.summary.without_repeats().selective if row.dataset == dataset]
    return sorted(rows, key=lambda row: (row.single, row.cells["aurc"].value))


def default_scores(run: RunResults, dataset: str) -> list[str]:
    """The best at finding mistakes, the best at finding OOD, and the usual baselines."""
    known = [row.score for row in best_first(run, dataset)]
    usual = [run.shown_as("ens_msp"), "mutual_information"]
    wanted = dict.fromkeys([known[0], run.ranked_scores[0], *usual])
    return [score for score in wanted if score in known]


def selective_curves(
    run: RunResults, chosen: Sequence[Series], dataset: str
) -> list[SelectiveCurve]:
    """The curves of those series whose owners have predictions for the dataset."""
    areas = {
        Series(score, member): aurc
        for score, member, aurc in run.store.rows(
            f"SELECT score, member, aurc FROM _store.selective_data WHERE {run.among([dataset])}"
        )
    }
    chosen = [each for each in chosen if each in areas]
    curves = []
    for series in chosen:
        labels, predictions = run.classes(dataset), run.predictions(series.member, dataset)
        assert labels is not None
        assert predictions is not None
        points = Selective.of(run.values(series, [dataset])[dataset], labels, predictions).curve()
        curves.append(SelectiveCurve(series, points, areas[series]))
    return curves
