"""The choices that pages share: run, score, datasets and metric."""

from collections.abc import Collection, Iterable, Sequence
from typing import Literal

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from app.components import selection
from app.components.database import open_run
from app.components.text import plain, prose
from store.analysis import gaps
from store.analysis.run_results import RunResults
from store.analysis.titles import score_title
from store.db.reader import Store
from store.display import METRICS
from store.figures import joint
from store.records import Series
from store.stats.histograms import can_log, crowded
from store.stats.metrics import Values


def toolbar() -> DeltaGenerator:
    """A row for pickers, which wraps on a narrow screen."""
    return st.container(horizontal=True, vertical_alignment="bottom")


def pick_run(store: Store) -> RunResults:
    """One run; at first, the oldest."""
    names = {name: name for name in store.run_names()}
    return open_run(store, selection.one("Run", "run", names, pin=True, width=170))


def pick_runs(store: Store) -> list[RunResults]:
    """One or more runs. The first is the one that other pages show."""
    names = {name: name for name in store.run_names()}
    chosen = selection.several("Runs", "run", names, list(names)[:1], pin=True, width=240)
    return [open_run(store, name) for name in chosen]


def score_options(run: RunResults, name: str = "score") -> dict[str, str]:
    """A run's scores in words, the best first. One that repeats another is there if chosen."""
    return {
        score: score_title(run, score)
        for score in run.ranked_scores
        if score not in run.repeats or score in selection.get(name)
    }


def pick_series(
    run: RunResults, label: str = "Score", name: str = "score", default: str | None = None
) -> Series:
    """One score, and its member if it has any."""
    gaps.require_scores(run)
    default = default and run.shown_as(default)
    score = selection.one(label, name, score_options(run, name), default, pin=True, width=250)
    if not run.members(score):
        return Series(score)
    owners = {"ensemble": "Ensemble"} if run.of_ensemble(score) else {}
    owners |= {str(member): str(member) for member in run.members(score)}
    key = "member" if name == "score" else f"{name}_member"
    owner = selection.one("Member", key, owners, width=100)
    return Series(score, None if owner == "ensemble" else int(owner))


def pick_members(runs: Sequence[RunResults], scores: Sequence[str]) -> list[int]:
    """Some of the members that have these scores, if any has; at first, the first."""
    numbers = sorted({m for run in runs for score in scores for m in run.members(score)})
    if not numbers:
        return []
    names = {str(member): str(member) for member in numbers}
    return list(map(int, selection.several("Members", "member", names, list(names)[:1], width=180)))


def pick_pair(run: RunResults) -> tuple[Series, Series]:
    """Two scores to plot against each other; at first, those of Xia & Bouganis's Figure 2."""
    x = pick_series(run, "Across", "x", joint.FIGURE_2[0].score)
    return x, pick_series(run, "Up", "y", joint.default_y(run, x.score))


def pick_datasets(
    names: Sequence[str],
    most: int | None = None,
    label: str = "OOD",
    width: int | None = None,
    also: Iterable[str] = (),
) -> list[str]:
    """Some of `names` or `also`; until the visitor chooses, the first `most` names, or all."""
    default, names = names[:most], [*names, *also]
    if not names:
        return []
    hint = "All" if len(default) == len(names) else f"The first {len(default)} of {len(names)}"
    options = {name: name for name in names}
    hint = hint if default else "None"
    return selection.several(
        f"{label} datasets", "dataset", options, default, placeholder=hint, width=width
    )


def pick_positive() -> Literal["id", "ood"]:
    """Which class counts as positive, and so which paper's FPR@95 is meant."""
    options = {"id": "ID positive", "ood": "OOD positive"}
    return "id" if selection.switch("FPR convention", "positive", options) == "id" else "ood"


def pick_fpr() -> str:
    """The name of FPR@95 in the chosen convention."""
    return f"fpr95_{pick_positive()}_pos"


def pick_metric() -> str:
    """The name of a metric, with the FPR convention beside it."""
    options = {"auroc": "AUROC", "fpr95": "FPR@95", "aupr_in": "AUPR in", "aupr_out": "AUPR out"}
    metric, fpr = selection.switch("Metric", "metric", options), pick_fpr()
    return metric if metric in METRICS else fpr


def pick_log(values: Collection[Values]) -> bool:
    """Whether a score's axis is logarithmic; at first, if a linear one would be crowded."""
    possible = can_log(values)
    default = possible and crowded(values)
    return selection.toggle("Log score axis", "log_score", default, disabled=not possible)


def note_gaps(run: RunResults, *series: Series) -> None:
    """Say where the results shown are of fewer members or datasets than the run has."""
    if warning := gaps.members_behind(run):
        st.warning(prose(warning))
    for each in dict.fromkeys(series):
        if note := gaps.datasets_lacking(run, each, run.named()):
            st.caption(plain(note))


def advise(message: str) -> None:
    """Say why a part of the page is missing, and go on."""
    st.info(prose(message), icon=":material/info:")
