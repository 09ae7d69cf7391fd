"""How many members are worth their cost, and why an ensemble helps at all."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import streamlit as st

from app.components import output, pickers, selection, text
from store.analysis import ensembles
from store.analysis.ensembles import Overlap, Size
from store.analysis.run_results import RunResults
from store.analysis.summary import ood_columns
from store.db.reader import Store
from store.display import METRICS
from store.errors import UserError
from store.figures import ensemble as figures
from store.figures.colours import colours_of
from store.records import ID, Series

_AT_FIRST = ("ens_entropy", "avg_entropy", "mutual_information", "avg_energy")


def show(store: Store) -> None:
    """Draw the page."""
    bar = pickers.toolbar()
    view = selection.tabs("ensemble", {"size": "How many members?", "why": "Why it helps"})
    with bar:
        run = pickers.pick_run(store)
    pickers.require_detection(run)
    pickers.note_gaps(run)
    if len(run.record.members) < 2:
        raise UserError(
            f"The run {run.name} has no second member to compare with. Next: `ood-pipeline train "
            "RUN --members 5`, or `register` or `import-logits` with several members."
        )
    if view == "size":
        with bar:
            metric = pickers.pick_metric()
            datasets = _pick_column(run)
        _sizes(run, ensembles.by_size(run, datasets, metric), metric)
    else:
        with bar:
            score, dataset, members = _pick_members_score(run)
        _why(run, score, dataset, members)


def _pick_column(run: RunResults) -> Sequence[str]:
    columns = ood_columns(list(run.datasets.values()))
    by_key = {("mean:" if each.is_mean else "dataset:") + each.name: each for each in columns}
    carried = [f"dataset:{name}" for name in selection.get("dataset")]
    options = {key: column.name for key, column in by_key.items()}
    default = carried[0] if len(carried) == 1 else None
    return by_key[selection.one("OOD data", "over", options, default)].datasets


def _sizes(run: RunResults, sizes: Mapping[str, Sequence[Size]], metric: str) -> None:
    sizes = {score: found for score, found in sizes.items() if len(found) > 1}
    if not sizes:
        raise UserError(
            f"The run {run.name} has no scores for subsets of its members. They come from "
            "`ood-pipeline score` or `import-logits`, with two or more members."
        )
    default = list(dict.fromkeys([*selection.get("score"), next(iter(sizes)), *_AT_FIRST]))
    options = {score: run.labels[score] for score in sizes}
    shown = {each: sizes[each] for each in selection.several("Scores", "lines", options, default)}
    members = max(found[-1].size for found in sizes.values())
    complete = all(s.subsets == math.comb(members, s.size) for f in shown.values() for s in f)

    def rows(of: Mapping[str, Sequence[Size]]) -> list[Sequence[object]]:
        return [
            (score, metric, *each[:5], figures.gain(each, metric))
            for score, found in of.items()
            for each in found
        ]

    header = ("score", "metric", "members", "subsets", "mean", "lowest", "highest", "gain_points")
    name, higher, _ = METRICS[metric]
    colours = colours_of(run.store)
    left, right = st.columns([3, 2], gap="large")
    with left:
        title = text.plain(f"{name}: {'higher' if higher else 'lower'} is better")
        subsets = "all subsets" if complete else "a seeded sample of the subsets"
        reading = f"Lines are the mean, and bands the range, over {subsets} of each size."
        output.section(title, reading, "sizes", header, lambda: rows(shown))
        output.chart(figures.size_curves(shown, run.labels, metric, colours), "sizes")
    with right:
        reading = "Above zero, the added member helped."
        output.section("Each member's gain", reading, "gains", header, lambda: rows(shown))
        output.chart(figures.gain_bars(shown, run.labels, metric, colours), "gains")

    def cell(size: Size) -> str:
        gain = figures.gain(size, metric)
        return f"{100 * size.mean:.2f}" + ("" if gain is None else f" ({gain:+.2f})")

    reading = "The mean in percent by number of members, with the last member's gain."
    output.section("Every ensemble score", reading, "all-sizes", header, lambda: rows(sizes))
    counts = range(1, members + 1)
    output.table(
        "all-sizes",
        {"Score": None} | dict.fromkeys(map(str, counts), cell),
        [
            (run.labels[score], *map({each.size: each for each in found}.get, counts))
            for score, found in sizes.items()
        ],
    )


def _pick_members_score(run: RunResults) -> tuple[str, str, list[int]]:
    """A member score and an OOD dataset, and the members that have it there and on ID."""

    def members(score: str, dataset: str) -> list[int]:
        own = (Series(score, member) for member in run.members(score))
        return [s.member for s in own if s.member and run.has(ID, s) and run.has(dataset, s)]

    usable = {
        score: [name for name in run.named("ood") if len(members(score, name)) > 1]
        for score in run.labels
    }
    options = {score: run.labels[score] for score, names in usable.items() if names}
    if not options:
        lack = "has no score from two or more members on both ID and OOD data"
        raise UserError(pickers.next_step(run, "", lack))
    carried = [run.member_score(score) for score in selection.get("score")]
    default = next((score for score in carried if score in options), "entropy")
    score = selection.one("Member score", "member_score", options, default, width=250)
    dataset = selection.one("OOD dataset", "dataset", {name: name for name in usable[score]})
    return score, dataset, members(score, dataset)


def _why(run: RunResults, score: str, dataset: str, members: list[int]) -> None:
    values = run.member_values(score, [ID, dataset])
    inliers, outliers = (np.array([values[name][m] for m in members]) for name in (ID, dataset))
    alarms, misses = ensembles.error_overlap(inliers, outliers)
    on_id, on_ood = ensembles.jensen(inliers, outliers)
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
    colours = colours_of(run.store)
    _overlap(
        f"Misses on {text.plain(dataset)}", "misses", misses, members, colours.dataset(dataset)
    )
    _overlap("False alarms on id", "alarms", alarms, members, colours.dataset(ID))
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


def _overlap(title: str, name: str, overlap: Overlap, members: list[int], colour: str) -> None:
    left, right = st.columns([3, 2], gap="large")
    with left:
        output.section(
            title,
            "Errors to the left are the ones that averaging can outvote.",
            name,
            ("members_wrong", "samples", "if_independent"),
            lambda: [
                (wrong, int(count), float(overlap.if_independent[wrong]))
                for wrong, count in enumerate(overlap.by_count)
            ],
        )
        output.chart(figures.error_counts(overlap, colour), name)
    with right:
        output.section(
            "In common, pair by pair",
            "Errors of both, over errors of either.",
            f"{name}-pairs",
            ("member", "other_member", "jaccard"),
            lambda: [
                (members[a], members[b], None if np.isnan(share) else float(share))
                for (a, b), share in np.ndenumerate(overlap.jaccard)
            ],
        )
        output.chart(figures.pair_overlap(overlap, members, colour), f"{name}-pairs")
