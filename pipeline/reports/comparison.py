"""A comparison for people and for programs."""

from dataclasses import replace
from typing import Any

from pipeline.reports.grid import Grid, Number, Section, percent
from store.analysis.comparison import Candidate, Comparison, Interval, Ranking
from store.errors import listed

Record = dict[str, Any]


def _who(candidate: Candidate) -> Record:
    return {"run": candidate.run, **candidate.series._asdict()}


def _ends(name: str, estimate: Interval) -> Record:
    return {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}


def standing_records(ranking: Ranking) -> list[Record]:
    """One record a candidate, best first, with rates as fractions."""
    return [
        {
            "rank": rank,
            **_who(each.candidate),
            **_ends("auroc", each.auroc),
            **_ends("difference", each.difference),
            "p_value": each.p_value,
            "p_corrected": each.p_corrected,
            "tied": each.tied,
            **_ends("fpr95_id_pos", each.fpr["fpr95_id_pos"]),
            **_ends("fpr95_ood_pos", each.fpr["fpr95_ood_pos"]),
            "members": each.candidate.members,
            "seconds_per_image": each.candidate.seconds_per_image,
        }
        for rank, each in enumerate(ranking.standings, 1)
    ]


def record(found: Comparison) -> Record:
    """The whole comparison as one object."""
    rankings = [
        {
            "runs": ranking.runs,
            "datasets": ranking.datasets,
            "scores": standing_records(ranking),
            "held_out": [
                vars(each) | {"chosen": _who(each.chosen), "best": _who(each.best)}
                for each in ranking.held_out
            ],
        }
        for ranking in found.rankings
    ]
    return {"rankings": rankings, "notes": found.notes}


def sections(found: Comparison) -> list[Section]:
    """A section for each group of paired runs."""
    *first, last = map(_section, found.rankings)
    return [*first, replace(last, notes=[*last.notes, *found.notes])]


def _range(estimate: Interval) -> Number:
    value, low, high = (f"{100 * each:.2f}" for each in estimate)
    return Number(f"{value} [{low}, {high}]")


def _section(ranking: Ranking) -> Section:
    def name(candidate: Candidate) -> str:
        score, member = candidate.series
        title = f"{score}, member {member}" if member else score
        return f"{candidate.run}: {title}" if len(ranking.runs) > 1 else title

    best, tied = ranking.standings[0], ranking.tied
    rows: list[list[str | Number | None]] = [
        [
            name(each.candidate),
            "best" if each is best else "tied" if each.tied else "worse",
            _range(each.auroc),
            None if each is best else _range(each.difference),
            None if each is best else Number(_p(each.p_corrected)),
            *map(_range, each.fpr.values()),
            Number(str(each.candidate.members)),
            _milliseconds(each.candidate.seconds_per_image),
        ]
        for each in ranking.standings
    ]
    header = ["Score", "Verdict", "AUROC", "Less the best", "Corrected p", *best.fpr]
    grids = [
        Grid(
            f"Means over {listed(ranking.datasets, 12)}, %, with 95% intervals",
            [*header, "Members", "ms an image"],
            rows,
            "Paired DeLong tests; only the p-values have Holm's correction. FPRs: bootstrap.",
        )
    ]
    if ranking.held_out:
        rows = [
            [
                each.dataset,
                name(each.chosen),
                percent(each.auroc),
                name(each.best),
                percent(each.best_auroc),
                "yes" if each.held else "no",
            ]
            for each in ranking.held_out
        ]
        header = ["Left out", "Best on the others", "Its AUROC", "Best here", "Its AUROC", "Tied"]
        grids.append(Grid("Would the choice have held on a new OOD set?", header, rows))
    notes = [f"Best: {name(best.candidate)}."]
    if len(tied) > 1:
        names = "; ".join(name(each.candidate) for each in tied[1:])
        notes.append(f"Not shown to be worse: {names}.")
    elif len(ranking.standings) > 1:
        notes.append("Every other score is worse, at the 5% level.")
    if ranking.cheapest is not best:
        notes.append(f"The cheapest of these: {name(ranking.cheapest.candidate)}.")
    return Section(f"Comparison: {', '.join(ranking.runs)}", grids, notes)


def _milliseconds(seconds: float | None) -> Number | None:
    return Number(f"{1000 * seconds:.3g}") if seconds else None


def _p(value: float) -> str:
    return "<0.001" if value < 0.001 else f"{value:.3f}"
