"""A run's scores in words, for titles, axes and legends."""

from store.analysis.run_results import RunResults
from store.records import Series

_IN_NATS = ("entropy", "avg_entropy", "ens_entropy", "mutual_information")


def score_title(run: RunResults, score: str) -> str:
    """A score in words that also say whose it is."""
    return run.labels[score] + ("" if run.of_ensemble(score) else " (single)")


def series_title(run: RunResults, series: Series) -> str:
    """A score in words, with its member."""
    return run.labels[series.score] + (f", member {series.member}" if series.member else "")


def axis_title(run: RunResults, series: Series) -> str:
    """A score in words, with its unit."""
    in_nats = series.score in _IN_NATS and run.record.method != "imported-scores"
    return series_title(run, series) + (" (nats)" if in_nats else "")
