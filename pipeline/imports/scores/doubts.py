"""Signs that imported scores do not mean what the user thinks."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import combinations

from pipeline.imports.scores.sets import ScoreSet, describe
from store.errors import listed
from store.records import ID, Metrics, Series


def about_sets(sets: Sequence[ScoreSet], members: int) -> Iterator[str]:
    """Gaps that leave metrics out, and datasets that are one and the same."""
    inliers = next((each for each in sets if each.role == ID), None)
    if inliers is None:
        yield "The run has no ID set yet, and so no metrics. Import one with --id."
    short: dict[str, list[str]] = {}
    for each in sets:
        for score, present in each.members().items():
            if len(present) < members:
                short.setdefault(score, []).append(each.name)
        if inliers and each.role == "ood":
            lone = sorted(map(describe, each.scores.keys() ^ inliers.scores.keys()))
            if lone:
                yield f"{each.name!r} has no metrics for {listed(lone)}: it or 'id' lacks them."
    for score, names in short.items():
        yield f"{score!r} has no average on {listed(names)} until all {members} members have it."
    for one, other in combinations(sets, 2):
        shared = one.scores.keys() & other.scores.keys()
        if shared and one.samples == other.samples and len(one.clashes(other)) < len(shared):
            yield f"{one.name!r} and {other.name!r} have the very same values of a score."


def about_metrics(metrics: Mapping[tuple[str, Series], Metrics], of: Collection[str]) -> list[str]:
    """Scores that do worse than chance on every OOD set."""
    best: dict[str, float] = {}
    for (_, series), found in metrics.items():
        best[series.score] = max(best.get(series.score, 0.0), found.auroc)
    backwards = [repr(score) for score, auroc in best.items() if auroc < 0.5 and score in of]
    if not backwards:
        return []
    return [
        f"The AUROC of {listed(backwards)} is under 50% on every OOD set. If --higher or --id was "
        "wrong, import again with --overwrite."
    ]
