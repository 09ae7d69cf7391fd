"""The dashboard's pages, grouped by the user's job."""

from collections.abc import Callable
from typing import NamedTuple

from store.analysis.experiments import experiment_names
from store.analysis.reliability import has_selective
from store.analysis.run_results import RunResults
from store.analysis.slices import usable_keys


class Page(NamedTuple):
    """A module of `app.screens` with a function `show(store)`. Its name is the page's path."""

    module: str
    title: str
    has_data: Callable[[RunResults], object] = lambda run: run.labels
    """Whether the menu lists it for a run. A link opens it anyway, and it says what to run."""


def _has_metrics(run: RunResults) -> bool:
    return bool(run.named("id") and run.named("ood"))


def _has_failures(run: RunResults) -> bool:
    return bool(run.named("id") and (run.corrupted or has_selective(run) or usable_keys(run)))


HOME = Page("overview", "Overview", lambda _: True)
MENU = {
    "Evaluate": [
        HOME,
        Page("curves", "Curves", _has_metrics),
        Page("distributions", "Distributions"),
        Page("ensemble", "Ensemble size", lambda r: _has_metrics(r) and len(r.record.members) > 1),
        Page("compare", "Compare", lambda run: _has_metrics(run) or experiment_names(run.store)),
    ],
    "Decide": [Page("threshold", "Threshold"), Page("reliability", "Reliability", _has_failures)],
    "Monitor": [
        Page("unlabelled", "Unlabelled", lambda run: run.named("unlabelled")),
        Page("review", "Review", lambda run: run.named("unlabelled")),
    ],
    "Query": [Page("samples", "Samples"), Page("sql", "SQL", lambda _: True)],
}
PAGES = [page for pages in MENU.values() for page in pages]

TABS = {"experiments": "compare", "slices": "reliability", "map": "samples"}
"""The tabs that also have a path of their own, and the page that each is on."""
