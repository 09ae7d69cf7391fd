"""The output of `compare`, and the verdicts that open a report.

A verdict is a few sentences: the best score, whether its lead is significant, caveats, and the next
command to run.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pipeline.reports.tables import (
    BRIEF_ROWS,
    Cells,
    Number,
    ReportTable,
    Section,
    more_rows_note,
    p_value,
    percent,
    with_interval,
)
from store.analysis.comparison import (
    FEW_SAMPLES,
    Candidate,
    Comparison,
    Interval,
    Ranking,
    compare,
    is_quick,
)
from store.analysis.experiments import PARTS, Arm, Estimate, Experiment
from store.analysis.run_results import RunResults
from store.analysis.summary import only_noise_notes
from store.analysis.thresholds import DetectionScore, calibrate_command, saved_thresholds
from store.errors import UserError, comma_list
from store.records import ID
from store.wording import command

Record = dict[str, Any]


_WEAK_SET, _HIGH_ERROR = 0.05, 0.3


def record(found: Comparison) -> Record:
    """Return the whole comparison as one JSON object."""
    rankings = [
        {
            "runs": ranking.runs,
            "datasets": ranking.datasets,
            "scores": _standing_records(ranking),
            "held_out": [
                vars(each)
                | {"chosen": _candidate_record(each.chosen), "best": _candidate_record(each.best)}
                for each in ranking.held_out
            ],
        }
        for ranking in found.rankings
    ]
    return {"rankings": rankings, "notes": found.notes}


def sections(found: Comparison, verdicts: Sequence[Sequence[str]], whole: bool) -> list[Section]:
    """A section for each group of paired runs: the best few scores, or with `whole` all tables."""
    *first, last = (
        replace(_full_section(ranking) if whole else _brief_section(ranking), verdict=verdict)
        for ranking, verdict in zip(found.rankings, verdicts, strict=True)
    )
    return [*first, replace(last, notes=[*last.notes, *found.notes])]


def runs_verdict(runs: Sequence[RunResults], scores: Sequence[str]) -> list[str]:
    """Return the verdict on some runs, limited to `scores` if any are given."""
    names = [run.name for run in runs]
    if not is_quick(runs, scores):
        return _untested_verdict(
            runs, scores, f"`{command('compare', *names[:8])}` tests its lead."
        )
    try:
        known = [score for score in scores if any(score in run.labels for run in runs)]
        rankings = compare(runs, scores=known, with_fprs=False).rankings
    except UserError as error:
        return _untested_verdict(runs, scores, f"Its lead cannot be tested. {error}")
    if len(rankings) > 1:
        cause = "These runs were scored on different images, so their means cannot be compared."
        return _untested_verdict(runs, scores, f"{cause} Next: `{command('report', names[0])}`.")
    return ranking_verdict(rankings[0], runs)


def ranking_verdict(ranking: Ranking, runs: Sequence[RunResults]) -> list[str]:
    """Return the verdict on a ranking of runs that scored the same samples."""
    best, tied = ranking.standings[0], ranking.tied[1:]
    run = next(each for each in runs if each.name == best.candidate.run)
    lead = "Its lead is significant: every other score is worse on these images, at the 5% level."
    if len(ranking.standings) == 1:
        lead = "No other score was compared with it."
    elif tied:
        names = [_candidate_name(ranking, each.candidate) for each in tied]
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        lead = f"Its lead may be chance. Tied with it: {'; '.join(names[:3])}{more}."
        if ranking.cheapest is not best:
            lead += (
                f" The cheapest of these is {_candidate_name(ranking, ranking.cheapest.candidate)}."
            )
    sets = ranking.datasets
    where = f"on {sets[0]}" if len(sets) == 1 else f"over {len(sets)} OOD sets"
    return [
        f"Best: {_candidate_name(ranking, best.candidate)}, with a mean AUROC of "
        f"{best.auroc.value:.2%} "
        f"{where}.",
        lead,
        f"Beware: {'; '.join(_caveats(ranking, run))}.",
        f"Next: {_next_command(run, DetectionScore(*best.candidate.series))}",
    ]


def experiment_verdict(experiment: Experiment, score: str) -> list[str]:
    """Return the verdict on an experiment's methods, by one score's mean AUROC."""
    from store.stats.significance import LEVEL

    arms = ranked_arms(experiment, score)
    if not arms:
        return []
    (best, estimate), others = arms[0], arms[1:]
    lines = [
        f"Best: {best.name}, with a mean AUROC of {estimate.mean:.1%} for "
        f"{PARTS.get(score, score).lower()}."
    ]
    if others:
        second, behind = others[0]
        lead = f"Its lead of {100 * (estimate.mean - behind.mean):.1f} points over {second.name}"
        p_value = _welch_p_value(estimate, len(best.runs), behind, len(second.runs))
        if p_value is None:
            lines.append(f"{lead} rests on one seed, so it may be chance. Add more seeds.")
        else:
            real = "is beyond" if p_value < LEVEL else "is within"
            lines.append(f"{lead} {real} the seeds' spread (Welch's p = {p_value:.2g}).")
    accurate = [(arm.accuracy.mean, arm.name) for arm, _ in arms if arm.accuracy]
    if best.accuracy and max(accurate)[0] > best.accuracy.mean + 0.01:
        gap = 100 * (max(accurate)[0] - best.accuracy.mean)
        lines.append(f"Beware: it is {gap:.1f} points less accurate than {max(accurate)[1]}.")
    return [*lines, f"Next: {command('report', best.runs[0])}"]


def ranked_arms(experiment: Experiment, score: str) -> list[tuple[Arm, Estimate]]:
    """Rank the arms (methods) by mean AUROC, omitting any that lack the score on an OOD set."""
    found = [
        (arm, arm.metrics[score, mean, "auroc"])
        for mean in experiment.columns[:1]
        for arm in experiment.arms
        if (score, mean, "auroc") in arm.metrics
    ]
    return sorted(found, key=lambda each: -each[1].mean)


def _candidate_record(candidate: Candidate) -> Record:
    return {"run": candidate.run, **candidate.series._asdict()}


def _interval_record(name: str, estimate: Interval) -> Record:
    return {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}


def _standing_records(ranking: Ranking) -> list[Record]:
    """Return one record per candidate, best first, with rates as fractions."""
    return [
        {
            "rank": rank,
            **_candidate_record(each.candidate),
            **_interval_record("auroc", each.auroc),
            **_interval_record("difference", each.difference),
            "p_value": each.p_value,
            "p_corrected": each.p_corrected,
            "tied": each.tied,
            **_interval_record("fpr95_id_pos", each.fpr["fpr95_id_pos"]),
            **_interval_record("fpr95_ood_pos", each.fpr["fpr95_ood_pos"]),
            "members": each.candidate.members,
            "seconds_per_image": each.candidate.seconds_per_image,
        }
        for rank, each in enumerate(ranking.standings, 1)
    ]


def _standings_table(ranking: Ranking, whole: bool) -> ReportTable:
    best = ranking.standings[0]
    rows: list[Cells] = [
        [
            _candidate_name(ranking, each.candidate),
            "best" if each is best else "tied" if each.tied else "worse",
            with_interval(*each.auroc),
            None if each is best else with_interval(*each.difference),
            None if each is best else p_value(each.p_corrected),
            *(with_interval(*fpr) for fpr in each.fpr.values() if whole),
            Number(str(each.candidate.members)),
            _milliseconds(each.candidate.seconds_per_image),
        ]
        for each in ranking.standings[: None if whole else BRIEF_ROWS]
    ]
    header = ["Score", "Verdict", "AUROC", "Gap to best", "Corrected p"]
    caption = "Paired DeLong tests; only the p-values have Holm's correction."
    return ReportTable(
        f"Means over {comma_list(ranking.datasets, 12)}, %, with 95% intervals",
        [*header, *(best.fpr if whole else ()), "Members", "ms per image"],
        rows,
        f"{caption} FPRs: bootstrap." if whole else caption,
    )


def _brief_section(ranking: Ranking) -> Section:
    table = _standings_table(ranking, whole=False)
    return Section(
        _title(ranking), [table], [more_rows_note(len(table.rows), len(ranking.standings), "score")]
    )


def _full_section(ranking: Ranking) -> Section:
    tables = [_standings_table(ranking, whole=True)]
    if ranking.held_out:
        rows: list[Cells] = [
            [
                each.dataset,
                _candidate_name(ranking, each.chosen),
                percent(each.auroc),
                _candidate_name(ranking, each.best),
                percent(each.best_auroc),
                "yes" if each.held else "no",
            ]
            for each in ranking.held_out
        ]
        header = ["Left out", "Best on the others", "Its AUROC", "Best here", "Its AUROC", "Tied"]
        tables.append(
            ReportTable("Does the best score generalise to a held-out OOD set?", header, rows)
        )
    return Section(_title(ranking), tables)


def _title(ranking: Ranking) -> str:
    return f"Comparison: {', '.join(ranking.runs)}"


def _milliseconds(seconds: float | None) -> Number | None:
    return Number(f"{1000 * seconds:.3g}") if seconds else None


def _untested_verdict(runs: Sequence[RunResults], scores: Sequence[str], why: str) -> list[str]:
    """Return a verdict without significance tests: the highest mean AUROC, followed by `why`."""
    means = [
        (row.cells[run.summary.columns[0]]["auroc"].value, row.score, run.name)
        for run in runs
        for row in (run.summary.of_scores(scores) if scores else run.summary.without_repeats()).rows
        if run.summary.columns[0] in row.cells
    ]
    if not means:
        return []
    auroc, score, name = max(means, key=lambda each: each[0])
    return [f"The highest mean AUROC is {auroc:.1%}, of {score} in {name}.", why]


def _candidate_name(ranking: Ranking, candidate: Candidate) -> str:
    """Return a candidate's name in a table: its score, with its member and run if needed."""
    score, member = candidate.series
    title = f"{score}, member {member}" if member and not candidate.is_alone else score
    return f"{candidate.run}: {title}" if len(ranking.runs) > 1 else title


def _caveats(ranking: Ranking, run: RunResults) -> list[str]:
    best, metrics = ranking.standings[0], run.store.metrics(run.name)
    # Paired runs may have the same images under other names.
    own = [name for name in ranking.datasets if (name, best.candidate.series) in metrics]
    aurocs = {name: metrics[name, best.candidate.series].auroc for name in own}
    doubts = []
    if only_noise_notes(run.datasets[name] for name in own):
        doubts.append("only generated noise was tried")
    if aurocs and min(aurocs.values()) < best.auroc.value - _WEAK_SET:
        weakest = min(aurocs, key=aurocs.__getitem__)
        doubts.append(f"it falls to {aurocs[weakest]:.1%} on {weakest}")
    if failed := [each.dataset for each in ranking.held_out if not each.held]:
        doubts.append(
            f"the score that won on the other OOD sets was beaten on {comma_list(failed, 3)}"
        )
    if small := [name for name in (ID, *own) if run.counts[name].groups < FEW_SAMPLES]:
        doubts.append(f"there are under {FEW_SAMPLES} images of {comma_list(small, 3)}")
    errors = run.store.classification(run.name, ID)
    if errors and errors[-1].error > _HIGH_ERROR:
        doubts.append(f"the classifier's error on id is {errors[-1].error:.0%}")
    return doubts or ["other kinds of OOD images may rank the scores otherwise"]


def _next_command(run: RunResults, detection: DetectionScore) -> str:
    saved = [each.detection for each in saved_thresholds(run.store, run.name)]
    if detection in saved and run.record.has_networks:
        return command("export", run.name, "detector", **vars(detection))
    if detection in saved:
        return command("app")
    return calibrate_command(run, detection)


def _welch_p_value(one: Estimate, runs: int, other: Estimate, other_runs: int) -> float | None:
    from scipy.special import stdtr

    if one.error is None or other.error is None:
        return None
    a, b = one.error**2, other.error**2
    if not a + b:
        return float(one.mean == other.mean)
    freedom = (a + b) ** 2 / (a**2 / (runs - 1) + b**2 / (other_runs - 1))
    return float(2 * stdtr(freedom, -abs(one.mean - other.mean) / (a + b) ** 0.5))
