"""The charts of the HTML report and of saved figures. Their size does not grow with the data."""

from collections.abc import Sequence

from pipeline.reports.html import Menus
from pipeline.reports.output_files import file_stem
from store.analysis.curves import detection_curves, series_of
from store.analysis.ensembles import metric_by_size
from store.analysis.experiments import TOTAL, Experiment
from store.analysis.operating_point import OperatingPoint
from store.analysis.reliability import by_severity, selective_curves, selective_ranking
from store.analysis.run_results import RunResults, series_title
from store.analysis.summary import Summary
from store.analysis.thresholds import DetectionScore, StoredScores
from store.display import METRICS, SELECTIVE_METRICS
from store.figures import joint
from store.figures.alarms import severity_curves
from store.figures.chart import Chart
from store.figures.curves import detection_curve_chart, risk_coverage_by_score
from store.figures.distributions import Histograms
from store.figures.ensembles import size_curves
from store.figures.metrics import (
    default_bar_scores,
    method_bars,
    metric_bars,
    metric_dots,
    uncertainty_parts,
)
from store.records import ID, Series

_VISIBLE_LINES = 5
"""Number of lines that are visible until the reader clicks others in the legend."""
_MAX_RISK_CURVES = 12
"""Maximum number of scores in a risk-coverage chart."""


def run_charts(run: RunResults, summary: Summary, metrics: Sequence[str]) -> Menus:
    """Build the HTML report's charts for the scores in `summary`."""
    menus = _detection_charts(run, summary, [each for each in metrics if each in METRICS])
    if any(each in SELECTIVE_METRICS for each in metrics):
        menus["Risk and coverage"] = _risk_charts(run, summary)
    menus["As images degrade"] = _corruption_charts(run, summary)
    return {heading: charts for heading, charts in menus.items() if charts}


def experiment_charts(
    experiment: Experiment, metrics: Sequence[str], scores: Sequence[str]
) -> Menus:
    """Build bar charts that compare the methods, for `scores` or else for total uncertainty."""
    known = {score for arm in experiment.arms for score, _, _ in arm.metrics}
    return {
        f"Methods by dataset: {score}": {
            METRICS[metric].label: method_bars(experiment, score, metric) for metric in metrics
        }
        for score in scores or [TOTAL]
        if score in known
    }


def run_figures(run: RunResults, summary: Summary, metrics: Sequence[str]) -> dict[str, Chart]:
    """Build a run's ROC curves and the Xia & Bouganis figures it has data for, by file name."""
    if not summary.rows:
        return {}
    known = {row.score for row in summary.rows}
    metric = next((each for each in metrics if each in METRICS), "fpr95_id_pos")
    bars, ood = default_bar_scores(summary), run.named("ood")
    best = [score for score in run.ranked_scores if score in known][:_VISIBLE_LINES]
    curves = detection_curves(series_of([run], best, [1]), ood, "roc", "ood")
    figures = {
        "scores": metric_bars(run, bars, metric),
        "roc": detection_curve_chart(curves, "roc", "ood"),
    }
    if datasets := run.named("id", "ood", having=joint.FIGURE_2):
        pair = joint.ScorePair(run, *joint.FIGURE_2, datasets)
        figures["conditional-histograms"] = joint.conditional_histograms(pair)
        if pair.can_detect:
            figures["conditional-auroc"] = joint.conditional_auroc(pair)
        figures["joint-density"] = joint.joint_density(pair)
    found = metric_by_size(run, ood, metric)
    if sizes := {score: found[score] for score in bars if len(found.get(score, [])) > 1}:
        figures["ensemble-size"] = size_curves(run, sizes, metric, summary.columns[0])
    return {file_stem(run.name, name): chart for name, chart in figures.items()}


def experiment_figures(
    experiment: Experiment, metrics: Sequence[str], scores: Sequence[str]
) -> dict[str, Chart]:
    """Build the figures that compare methods as in Wang & Aitchison, keyed by file name."""
    known = {score for arm in experiment.arms for score, _, _ in arm.metrics}
    figures = {
        file_stem(score, metric): method_bars(experiment, score, metric)
        for score in scores or [TOTAL]
        for metric in metrics or ("auroc", "fpr95_ood_pos")
        if score in known
    }
    figures["uncertainty"] = uncertainty_parts(experiment)
    return {file_stem(experiment.name, f"methods-{name}"): each for name, each in figures.items()}


def _risk_charts(run: RunResults, summary: Summary) -> dict[str, Chart]:
    wanted, charts = {row.score for row in summary.selective}, {}
    for dataset in run.named("id", "shift"):
        scores = dict.fromkeys(
            row.score for row in selective_ranking(run, dataset) if row.score in wanted
        )
        chosen = [series for _, series in series_of([run], list(scores)[:_MAX_RISK_CURVES], [1])]
        if curves := selective_curves(run, chosen, dataset):
            charts[dataset] = risk_coverage_by_score(run, curves, dataset).showing_first(
                _VISIBLE_LINES
            )
    return charts


def _corruption_charts(run: RunResults, summary: Summary) -> dict[str, Chart]:
    """Chart only the best few scores, since each is read for up to 30 datasets."""
    if not (run.corrupted and ID in run.datasets):
        return {}
    wanted = {row.score for row in summary.rows} | {row.score for row in summary.selective}
    scores = [score for score in run.ranked_scores if score in wanted or not wanted]
    charts = {}
    for _, series in series_of([run], scores[:_VISIBLE_LINES], [1]):
        point = OperatingPoint.of(StoredScores(run, DetectionScore(*series)))
        charts[series_title(run, series)] = severity_curves(point, by_severity(point))
    return charts


def _detection_charts(
    run: RunResults, summary: Summary, metrics: Sequence[str]
) -> dict[str, dict[str, Chart]]:
    if not (summary.rows and metrics):
        return {}
    order = {score: place for place, score in enumerate(run.ranked_scores)}
    rows = sorted(summary.rows, key=lambda row: (row.single, order[row.score]))
    series = [Series(row.score, run.members(row.score)[0] if row.single else None) for row in rows]
    ood = run.named("ood")
    curves = detection_curves([(run, each) for each in series], ood, "roc", "ood")
    ensemble_scores = [row.score for row in rows if not row.single]
    sizes = {}
    for metric in metrics:
        found = metric_by_size(run, ood, metric)
        if shown := {s: found[s] for s in ensemble_scores if len(found.get(s, [])) > 1}:
            chart = size_curves(run, shown, metric, summary.columns[0])
            sizes[METRICS[metric].label] = chart.showing_first(_VISIBLE_LINES)
    datasets = [ID, *ood, *run.named("shift")]
    return {
        "Scores by dataset": {METRICS[m].label: metric_dots(run, summary, m) for m in metrics},
        "ROC curves": {
            name: detection_curve_chart(own, "roc", "ood").showing_first(_VISIBLE_LINES)
            for name in ood
            if (own := [curve for curve in curves if curve.dataset == name])
        },
        "Distributions": {
            series_title(run, each): Histograms(run, each, datasets, bins=60).overlaid()
            for each in series
        },
        "Ensemble size": sizes,
    }
