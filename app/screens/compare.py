"""Compare page: scores ranked by AUROC, with significance tests and inference cost."""

import streamlit as st

from app.components import output, pickers, selection, text
from app.screens import experiments
from store.analysis.comparison import Candidate, Ranking, compare
from store.analysis.experiments import experiment_names
from store.analysis.requirements import require_detection
from store.db.reader import Store
from store.display import METRICS
from store.errors import plural
from store.figures.metrics import difference_chart


def show(store: Store) -> None:
    """Draw the page."""
    bar, empty = pickers.toolbar(), [] if experiment_names(store) else ["experiments"]
    tabs = {"scores": "Scores", "experiments": "Training methods"}
    if selection.tabs("compare", tabs, empty) == "experiments":
        experiments.show(store, bar)
        return
    with bar:
        runs = pickers.pick_runs(store)
        known = list(dict.fromkeys(name for run in runs for name in run.named("ood")))
        datasets = pickers.pick_datasets(known)
        fpr = f"fpr95_{pickers.pick_positive()}_pos"
        everyone = selection.toggle("Every member alone", "all_members")
    for run in runs:
        require_detection(run)
    found = compare(runs, [] if datasets == known else datasets, members=None if everyone else [1])
    for note in found.notes:
        st.caption(text.prose(note))
    for number, ranking in enumerate(found.rankings):
        if len(found.rankings) > 1:
            st.subheader(text.plain(", ".join(ranking.runs)), anchor=False)
        _ranking(ranking, fpr, f"-{number + 1}" if number else "")


def _ranking(ranking: Ranking, fpr: str, suffix: str) -> None:
    name = ranking.title
    best, cheapest, standings = ranking.standings[0], ranking.cheapest, ranking.standings
    others = f"of {len(standings) - 1} others are not shown to be worse"
    output.tiles(
        ("Best", name(best.candidate), f"Mean AUROC {text.percent(best.auroc.value)}"),
        ("Tied with it", str(len(ranking.tied) - 1), others),
        ("Cheapest of these", name(cheapest.candidate), _cost(cheapest.candidate)),
    )
    output.chart(difference_chart(ranking), f"differences{suffix}")
    if ranking.held_out:
        _held_out(ranking, suffix)
    _standings(ranking, fpr, suffix)


def _cost(candidate: Candidate) -> str:
    members, seconds = candidate.members, candidate.seconds_per_image
    time = f", {1000 * seconds:.3g} ms per image" if seconds else ""
    return f"{plural(members, 'member')}{time}"


def _standings(ranking: Ranking, fpr: str, suffix: str) -> None:
    best, name = ranking.standings[0], ranking.title
    output.titled_table(
        "Every score",
        f"Means over {text.plain(', '.join(ranking.datasets))}, with 95% intervals: DeLong's for "
        "AUROC, the bootstrap's for FPR. Times are of the forward passes.",
        f"ranking{suffix}",
        {"Score": None, "Verdict": None}
        | dict.fromkeys(("AUROC", "AUROC from", "AUROC to"), text.percent)
        | {"Corrected p": lambda p: "<0.001" if p < 0.001 else f"{p:.3f}"}
        | dict.fromkeys((METRICS[fpr].label, "FPR from", "FPR to"), text.percent)
        | {"Members": text.count, "ms per image": "{:.3g}".format},
        [
            (
                name(each.candidate),
                "Best" if each is best else "Tied" if each.tied else "Worse",
                *each.auroc,
                None if each is best else each.p_corrected,
                *each.fpr[fpr],
                each.candidate.members,
                each.candidate.seconds_per_image and 1000 * each.candidate.seconds_per_image,
            )
            for each in ranking.standings
        ],
    )


def _held_out(ranking: Ranking, suffix: str) -> None:
    output.titled_table(
        "Would the choice have held on a new OOD set?",
        "Each row picks the best score on the other datasets, and tries it on the one left out.",
        f"held-out{suffix}",
        {"Left out": None, "Best on the others": None, "Best here": None}
        | {"AUROC of the choice": text.percent, "AUROC of the best": text.percent}
        | {"Tied": str},
        [
            (
                each.dataset,
                ranking.title(each.chosen),
                ranking.title(each.best),
                each.auroc,
                each.best_auroc,
                "Yes" if each.held else "No",
            )
            for each in ranking.held_out
        ],
    )
