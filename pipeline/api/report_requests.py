"""From the keywords of `report` and `compare` to their results."""

from typing import NamedTuple

from pipeline.api.base import Handle, PathLike
from pipeline.api.keywords import Names, Numbers, member_numbers, names
from pipeline.api.reports import ComparisonReport, Report
from pipeline.api.slice_report import SliceReport
from store.display import METRICS, SELECTIVE_METRICS
from store.errors import UserError, unknown
from store.wording import option


class Wanted(NamedTuple):
    """What a report is to cover."""

    runs: list[str]
    experiment: str | None
    metrics: list[str]
    scores: list[str]
    whole: bool


def make_report(
    handle: Handle, wanted: Wanted, by: str | None, figures: PathLike | None
) -> Report | SliceReport:
    """A report, split by a key if there is one, and with its figures written if they are wanted."""
    found = plain_report(handle, wanted) if by is None else _slice_report(handle, wanted, by)
    if figures is not None:
        found.save_figures(figures)
    return found


def _slice_report(handle: Handle, wanted: Wanted, key: str) -> SliceReport:
    from pipeline.api.plot_keywords import stored_scores
    from store.analysis.run_results import RunResults
    from store.analysis.slices import split_by
    from store.figures.alarms import slice_chart

    if wanted.experiment or wanted.metrics:
        raise UserError(
            f"{option('by')} splits a run's alarms, AUROC and error. Leave out "
            f"{option('experiment')} and {option('metric')}."
        )
    found = []
    with handle._open() as store:
        for name in wanted.runs or store.run_names():
            run = RunResults(store, name)
            for score in wanted.scores or [""]:
                slices = split_by(stored_scores(run, score or None), key)
                found.append((slices, slice_chart(run, slices)))
    return SliceReport(tuple(found), wanted.whole, handle._progress)


def plain_report(handle: Handle, wanted: Wanted) -> Report:
    """The report of some runs, or of an experiment."""
    from store.analysis.experiments import experiment_names, summarise_experiment
    from store.analysis.summary import summarise
    from store.db.schema import file_version

    runs, experiment, metrics, scores, whole = wanted
    for name in metrics:
        if name not in METRICS | SELECTIVE_METRICS:
            raise unknown("metric", name, METRICS | SELECTIVE_METRICS)
        if experiment and name in SELECTIVE_METRICS:
            raise UserError(f"An experiment's tables have no {name}. Report its runs instead.")
    of_ood = [name for name in metrics if name in METRICS]
    if experiment and runs:
        raise UserError(f"Give runs or {option('experiment', experiment)}, not both.")
    version = file_version(handle._files.database)
    with handle._open() as store:
        if not store.run_names():
            raise UserError(
                f"{store.files.database} has no runs. Make one with `auto`, `train`, `register` "
                "or `demo`."
            )
        named = [experiment] if experiment else []
        if not runs and not experiment:
            runs = store.run_names()
            named = experiment_names(store) if of_ood or not metrics else []
        summaries = [summarise(store, name) for name in runs]
        experiments = [summarise_experiment(store, name) for name in named]
    if scores:
        known = [row.score for summary in summaries for row in summary.rows]
        known += [row.score for summary in summaries for row in summary.selective]
        known += [at[0] for each in experiments for arm in each.arms for at in arm.metrics]
        for name in scores:
            if name not in known:
                raise unknown("score", name, dict.fromkeys(known))
        summaries = [summary.of_scores(scores) for summary in summaries]
    return Report(
        handle._files.database,
        version,
        tuple((summary, metrics) for summary in summaries),
        tuple((each, of_ood, scores) for each in experiments),
        scores,
        whole or bool(metrics or scores),
        handle._progress,
    )


def compare_runs(
    handle: Handle,
    runs: list[str],
    score: Names,
    dataset: Names,
    member: Numbers,
    everyone: bool,
    whole: bool = False,
) -> ComparisonReport:
    """The comparison of some runs, from the keywords of `compare`."""
    from pipeline.reports.comparison import ranking_verdict
    from store.analysis.comparison import compare
    from store.analysis.run_results import RunResults

    members = member_numbers(member)
    if members and everyone:
        raise UserError(
            f"{option('member', members)} and {option('all_members', True)} contradict each "
            "other. Give one."
        )
    if not runs:
        raise UserError("Name one run to compare its scores, or several.")
    with handle._open() as store:
        results = [RunResults(store, name) for name in runs]
        found = compare(results, names(dataset), names(score), None if everyone else members or [1])
        verdicts = [ranking_verdict(ranking, results) for ranking in found.rankings]
    return ComparisonReport(found, verdicts, whole, handle._progress)
