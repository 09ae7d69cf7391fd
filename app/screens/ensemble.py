"""Ensemble page: metrics by ensemble size, and the overlap of the members' errors."""

import streamlit as st

from app.components import output, pickers, selection, text
from store.analysis import ensembles
from store.analysis.ensembles import MemberErrors, Size, comparable_member_scores
from store.analysis.requirements import require_detection, require_ensemble
from store.analysis.run_results import RunResults
from store.analysis.summary import Column, ood_columns
from store.analysis.thresholds import thresholds_of
from store.db.reader import Store
from store.errors import comma_list
from store.figures.ensembles import (
    SIZE_HEADER,
    ErrorKind,
    Sizes,
    default_size_scores,
    error_counts,
    gain_bars,
    measured_sizes,
    member_gain,
    pair_overlap,
    size_curves,
    size_rows,
)
from store.records import ID


def show(store: Store) -> None:
    """Draw the page."""
    bar = pickers.toolbar()
    view = selection.tabs("ensemble", {"size": "How many members?", "why": "Why it helps"})
    with bar:
        run = pickers.pick_run(store)
    require_detection(run)
    pickers.note_gaps(run)
    require_ensemble(run)
    if view == "size":
        with bar:
            metric = pickers.pick_metric()
            column = _pick_column(run)
        _sizes(run, column, metric)
    else:
        with bar:
            score, dataset = _pick_members_score(run)
        _why(MemberErrors(run, score, dataset))


def _pick_column(run: RunResults) -> Column:
    """Let the user pick a dataset or a mean. It starts as the datasets chosen on other pages."""
    columns = ood_columns(list(run.datasets.values()))
    by_key = {("mean:" if each.is_mean else "dataset:") + each.name: each for each in columns}
    carried = list(dict.fromkeys(selection.get("dataset")))
    fitting = [key for key, column in by_key.items() if set(column.datasets) == set(carried)]
    options = {key: column.name for key, column in by_key.items()}
    column = by_key[selection.one("OOD data", "over", options, fitting[-1] if fitting else None)]
    if carried and not fitting and not selection.get("over"):
        asked = carried[0] if len(carried) == 1 else f"mean of {comma_list(carried)}"
        selection.note_replaced("OOD data", [asked], column.name)
    return column


def _carried_scores(run: RunResults) -> list[str]:
    """Return the scores chosen on other pages, or else the saved detector's."""
    return selection.get("score") or [each.detection.score for each in thresholds_of(run)[-1:]]


def _pick_sizes(run: RunResults, sizes: Sizes) -> Sizes:
    """Let the user pick ensemble scores. A member score from another page gives its average."""
    carried = {score: run.average_of(score) or score for score in _carried_scores(run)}
    default = list(dict.fromkeys([*carried.values(), *default_size_scores(sizes)]))
    options = {score: run.labels[score] for score in sizes}
    chosen = selection.several("Scores", "lines", options, default)
    gone = [score for score in selection.get("score") if carried[score] not in sizes]
    if gone and not selection.get("lines"):
        selection.note_replaced("Scores", gone, comma_list(map(options.__getitem__, chosen)))
    return {score: sizes[score] for score in chosen}


def _sizes(run: RunResults, column: Column, metric: str) -> None:
    sizes = measured_sizes(run, column, metric)
    shown = _pick_sizes(run, sizes)
    left, right = st.columns([3, 2], gap="large")
    with left:
        output.chart(size_curves(run, shown, metric, column), "sizes")
    with right:
        output.chart(gain_bars(run, shown, metric, column), "gains")

    def cell(size: Size) -> str:
        gain = member_gain(size, metric)
        return f"{100 * size.mean:.2f}" + ("" if gain is None else f" ({gain:+.2f})")

    output.section(
        "Every ensemble score",
        "The mean in percent by number of members, with the last member's gain.",
        "all-sizes",
        SIZE_HEADER,
        lambda: size_rows(sizes, metric),
    )
    counts = range(1, max(found[-1].size for found in sizes.values()) + 1)
    output.table(
        "all-sizes",
        {"Score": None} | dict.fromkeys(map(str, counts), cell),
        [
            (run.labels[score], *map({each.size: each for each in found}.get, counts))
            for score, found in sizes.items()
        ],
    )


def _pick_members_score(run: RunResults) -> tuple[str, str]:
    """Let the user pick a member score and an OOD dataset that at least two members have."""
    usable = comparable_member_scores(run)
    options = {score: run.labels[score] for score in usable}
    fitting = [each for each in map(run.member_score, _carried_scores(run)) if each in options]
    default = fitting[0] if fitting else "entropy"
    score = selection.one("Member score", "member_score", options, default, width=250)
    if selection.get("score") and not fitting and not selection.get("member_score"):
        selection.note_replaced("Member score", selection.get("score"), options[score])
    dataset = selection.one("OOD dataset", "dataset", {name: name for name in usable[score]})
    return score, dataset


def _why(errors: MemberErrors) -> None:
    alarms, misses, dataset = errors.false_alarms, errors.misses, errors.dataset
    on_id, on_ood = ensembles.jensen(errors.on_id, errors.on_ood)
    balanced = ensembles.Jensen(*((a + b) / 2 for a, b in zip(on_id, on_ood, strict=True)))
    st.markdown(
        "Each member is a detector of its own, here set to accept 95% of ID. Averaging them helps "
        "as far as they err on different images (Xia & Bouganis, section 4.1)."
    )
    unanimous = "of those that any member makes"
    output.tiles(
        ("OOD missed by one member", text.percent(misses.member_rate), "mean over the members"),
        ("OOD missed by their average", text.percent(misses.average_rate), "at 95% ID acceptance"),
        ("Misses shared by all", text.percent(misses.unanimous), unanimous),
        ("False alarms shared by all", text.percent(alarms.unanimous), unanimous),
        ("Jensen gap", f"{balanced.gap:.4g}", "nats, with ID and OOD weighted equally"),
    )
    _overlap(errors, "misses", "misses")
    _overlap(errors, "false_alarms", "alarms")
    output.titled_table(
        "The Jensen gap",
        "Eq. 6: the averaged detector's negative log-likelihood is never above the members' mean. "
        f"Scores become probabilities by one linear map onto {ensembles.MARGIN} to "
        f"{1 - ensembles.MARGIN}, so the gap's size depends on the score's range.",
        "jensen",
        {"Images": None}
        | dict.fromkeys(
            ("Members' mean NLL", "NLL of the average", "Gap (nats)"), "{:#.4g}".format
        ),
        [
            (name, *sides, sides.gap)
            for name, sides in ((ID, on_id), (dataset, on_ood), ("Both, equally", balanced))
        ],
    )


def _overlap(errors: MemberErrors, kind: ErrorKind, name: str) -> None:
    left, right = st.columns([3, 2], gap="large")
    with left:
        output.chart(error_counts(errors, kind), name)
    with right:
        output.chart(pair_overlap(errors, kind), f"{name}-pairs")
