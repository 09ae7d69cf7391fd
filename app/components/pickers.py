"""The choices that pages share: run, score, datasets and metric."""

from collections.abc import Collection, Sequence
from typing import Literal

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from app.components import selection
from app.components.database import open_run
from app.components.text import plain, prose
from store.analysis.run_results import RunResults, Values
from store.db.reader import Store
from store.display import METRICS
from store.errors import UserError
from store.records import ID, Series
from store.stats.histograms import can_log, crowded

_NATS = ("entropy", "avg_entropy", "ens_entropy", "mutual_information")


def toolbar() -> DeltaGenerator:
    """A row for pickers, which wraps on a narrow screen."""
    return st.container(horizontal=True, vertical_alignment="bottom")


def pick_run(store: Store) -> RunResults:
    """One run; at first, the oldest."""
    names = _run_names(store)
    width = min(max(170, 60 + 7 * max(map(len, names))), 340)
    return open_run(store, selection.one("Run", "run", names, pin=True, width=width))


def pick_runs(store: Store) -> list[RunResults]:
    """One or more runs. The first is the one that other pages show."""
    names = _run_names(store)
    chosen = selection.several("Runs", "run", names, list(names)[:1], pin=True, width=240)
    return [open_run(store, name) for name in chosen]


def _run_names(store: Store) -> dict[str, str]:
    names = {name: name for name in store.run_names()}
    if unknown := [name for name in selection.get("run") if name not in names]:
        st.toast(plain(f"This store has no run named {unknown[0]}."), duration="long")
        selection.keep("run", *(name for name in selection.get("run") if name in names))
    return names


def score_options(run: RunResults) -> dict[str, str]:
    """A run's scores in words, the best ensemble score first."""
    return {score: score_title(run, score) for score in run.ranked_scores}


def score_title(run: RunResults, score: str) -> str:
    """A score in words that also say whose it is."""
    return run.labels[score] + ("" if run.of_ensemble(score) else " (single)")


def series_title(run: RunResults, series: Series) -> str:
    """A score in words, with its member."""
    return run.labels[series.score] + (f", member {series.member}" if series.member else "")


def axis_title(run: RunResults, series: Series) -> str:
    """A score in words, with its unit."""
    in_nats = series.score in _NATS and run.record.method != "imported-scores"
    return series_title(run, series) + (" (nats)" if in_nats else "")


def pick_series(
    run: RunResults, label: str = "Score", name: str = "score", default: str | None = None
) -> Series:
    """One score, and its member if it has any."""
    if not run.labels:
        raise UserError(next_step(run, "--id SOURCE --ood SOURCE", "has no scores yet"))
    score = selection.one(label, name, score_options(run), default, pin=True, width=250)
    if not run.members(score):
        return Series(score)
    owners = {"ensemble": "Ensemble"} if run.of_ensemble(score) else {}
    owners |= {str(member): str(member) for member in run.members(score)}
    key = "member" if name == "score" else f"{name}_member"
    owner = selection.one("Member", key, owners, width=100)
    return Series(score, None if owner == "ensemble" else int(owner))


def pick_pair(run: RunResults) -> tuple[Series, Series]:
    """Two scores to plot against each other; at first, those of paper 1's Figure 2."""
    x = pick_series(run, "Across", "x", "avg_entropy")
    others = ("mutual_information", "avg_energy", *run.ranked_scores)
    default = next((each for each in others if each in run.labels and each != x.score), None)
    return x, pick_series(run, "Up", "y", default)


def pick_datasets(
    names: Sequence[str], most: int | None = None, label: str = "OOD", width: int | None = None
) -> list[str]:
    """Some of `names`; until the visitor chooses, the first `most` of them, or all."""
    if not names:
        return []
    default = names[:most]
    hint = "All" if len(default) == len(names) else f"The first {len(default)} of {len(names)}"
    options = {name: name for name in names}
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


def next_step(run: RunResults, flags: str, lack: str) -> str:
    """What a run lacks, and the command that adds it."""
    if run.record.method == "imported-scores":
        command = "import-scores RUN FILE"
    elif run.record.method == "imported-logits":
        command = f"import-logits RUN {flags.replace('SOURCE', 'FILE')}"
    else:
        command = f"score RUN {flags}"
    return f"The run {run.name} {lack}. Next: `ood-pipeline {command.strip()}`."


def labels_step(run: RunResults, lack: str) -> str:
    """What a run lacks for want of labels or predictions, and how to add them."""
    if run.record.method.startswith("imported"):
        command = "`ood-pipeline import-logits RUN --id FILE.npz`, with `labels` in the file"
    else:
        command = "`ood-pipeline score RUN --id SOURCE`, with a labelled source"
    return f"The run {run.name} {lack}. Next: {command}."


def require_detection(run: RunResults) -> None:
    """Stop the page with advice, unless the run has both an ID and an OOD dataset."""
    roles = {each.role for each in run.datasets.values()}
    if missing := [role for role in (ID, "ood") if role not in roles]:
        flags = " ".join(f"--{role} SOURCE" for role in missing)
        lack = f"has no {' and no '.join(role.upper() for role in missing)} dataset"
        raise UserError(next_step(run, flags, lack))


def note_gaps(run: RunResults, *series: Series) -> None:
    """Say where the results shown are of fewer members or datasets than the run has."""
    members = len(run.record.members)
    behind = {name: each.members for name, each in run.datasets.items() if each.members < members}
    if behind and run.record.method != "imported-scores":
        counts = ", ".join(f"{name} by {count}" for name, count in behind.items())
        st.warning(
            plain(f"Only some of the {members} members of {run.name} have scored: {counts}.")
            + " `ood-pipeline score RUN` adds the others."
        )
    for each in dict.fromkeys(series):
        if lacking := [name for name in run.datasets if not run.has(name, each)]:
            names = ", ".join(lacking)
            st.caption(plain(f"Left out, having no {series_title(run, each)}: {names}."))


def advise(message: str) -> None:
    """Say why a part of the page is missing, and go on."""
    st.info(prose(message), icon=":material/info:")
