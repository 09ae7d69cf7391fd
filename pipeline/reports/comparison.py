"""A comparison for people and for programs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pipeline.reports.brief import ROWS
from pipeline.reports.grid import Grid, Number, Section, p_value, percent, with_interval
from pipeline.reports.verdicts import name_of, rest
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


def sections(found: Comparison, verdicts: Sequence[Sequence[str]], whole: bool) -> list[Section]:
    """A section for each group of paired runs: the best few scores, or with `whole` all tables."""
    *first, last = (
        replace(_whole(ranking) if whole else _brief(ranking), verdict=verdict)
        for ranking, verdict in zip(found.rankings, verdicts, strict=True)
    )
    return [*first, replace(last, notes=[*last.notes, *found.notes])]


def _standings(ranking: Ranking, whole: bool) -> Grid:
    best = ranking.standings[0]
    rows: list[list[str | Number | None]] = [
        [
            name_of(ranking, each.candidate),
            "best" if each is best else "tied" if each.tied else "worse",
            with_interval(*each.auroc),
            None if each is best else with_interval(*each.difference),
            None if each is best else p_value(each.p_corrected),
            *(with_interval(*fpr) for fpr in each.fpr.values() if whole),
            Number(str(each.candidate.members)),
            _milliseconds(each.candidate.seconds_per_image),
        ]
        for each in ranking.standings[: None if whole else ROWS]
    ]
    header = ["Score", "Verdict", "AUROC", "Less the best", "Corrected p"]
    caption = "Paired DeLong tests; only the p-values have Holm's correction."
    return Grid(
        f"Means over {listed(ranking.datasets, 12)}, %, with 95% intervals",
        [*header, *(best.fpr if whole else ()), "Members", "ms an image"],
        rows,
        f"{caption} FPRs: bootstrap." if whole else caption,
    )


def _brief(ranking: Ranking) -> Section:
    grid = _standings(ranking, whole=False)
    return Section(_title(ranking), [grid], [rest(len(grid.rows), len(ranking.standings), "score")])


def _whole(ranking: Ranking) -> Section:
    grids = [_standings(ranking, whole=True)]
    if ranking.held_out:
        rows: list[list[str | Number | None]] = [
            [
                each.dataset,
                name_of(ranking, each.chosen),
                percent(each.auroc),
                name_of(ranking, each.best),
                percent(each.best_auroc),
                "yes" if each.held else "no",
            ]
            for each in ranking.held_out
        ]
        header = ["Left out", "Best on the others", "Its AUROC", "Best here", "Its AUROC", "Tied"]
        grids.append(Grid("Would the choice have held on a new OOD set?", header, rows))
    return Section(_title(ranking), grids)


def _title(ranking: Ranking) -> str:
    return f"Comparison: {', '.join(ranking.runs)}"


def _milliseconds(seconds: float | None) -> Number | None:
    return Number(f"{1000 * seconds:.3g}") if seconds else None
