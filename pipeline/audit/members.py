"""Members that are one network, and so add nothing to the ensemble."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from pipeline.audit.results import CheckResult, Status
from store.db.files import array_key
from store.db.reader import Store
from store.errors import listed
from store.records import Dataset, RunRecord

IDENTICAL = "identical members"

Pair = tuple[int, int]


def identical_members(
    store: Store, run: RunRecord, datasets: Sequence[Dataset]
) -> Iterator[CheckResult]:
    """Members with one digest, and others whose every score agrees on some dataset."""
    if len(run.members) == 1:
        yield CheckResult(IDENTICAL, Status.INAPPLICABLE, "members", "The run has one member.")
        return
    by_digest: dict[str, list[int]] = {}
    for member in run.members:
        by_digest.setdefault(member.digest or str(member.member), []).append(member.member)
    findings = [
        _finding(twins, "They have the same weights, architecture and preprocessing.")
        for twins in by_digest.values()
        if len(twins) > 1
    ]
    distinct = [twins[0] for twins in by_digest.values()]
    unknown = set() if run.has_networks else set(combinations(distinct, 2))
    where: dict[tuple[int, ...], list[str]] = {}
    for dataset in datasets:
        compared, equal = _compare(store, run.run, dataset.dataset, distinct)
        unknown -= compared
        for twins in _groups(equal):
            where.setdefault(twins, []).append(dataset.dataset)
    findings += [
        _finding(twins, f"Their scores are equal on {listed(names, 10)}.")
        for twins, names in where.items()
    ]
    yield from findings
    if unknown:
        pairs = [f"{one} and {other}" for one, other in sorted(unknown)]
        detail = "They share no score on any dataset."
        yield CheckResult(IDENTICAL, Status.UNCHECKED, f"members {listed(pairs)}", detail)
    elif not findings:
        yield CheckResult(IDENTICAL, Status.CLEAN, "members", f"All {len(run.members)} differ.", 0)


def _finding(twins: Sequence[int], detail: str) -> CheckResult:
    subject = f"members {', '.join(map(str, twins))}"
    return CheckResult(IDENTICAL, Status.FINDING, subject, detail, len(twins))


def _compare(
    store: Store, run: str, dataset: str, members: Sequence[int]
) -> tuple[set[Pair], set[Pair]]:
    """The pairs that share a score, and those of them that agree in all that they share."""
    owners: dict[str, list[int]] = {}
    for score, member in store.series(run, dataset):
        if member is not None and member in members:
            owners.setdefault(score, []).append(member)
    compared, different = set[Pair](), set[Pair]()
    for score, having in owners.items():
        # Most pairs differ in the first score, and the others are then never read.
        pairs = set(combinations(sorted(having), 2)) - different
        needed = {member for pair in pairs for member in pair}
        keys = {member: array_key(store.scores(run, dataset, score, member)) for member in needed}
        compared |= pairs
        different |= {(one, other) for one, other in pairs if keys[one] != keys[other]}
    return compared, compared - different


def _groups(equal: set[Pair]) -> list[tuple[int, ...]]:
    groups: dict[int, list[int]] = {}
    placed: set[int] = set()
    for one, other in sorted(equal):
        if one not in placed:
            groups.setdefault(one, [one]).append(other)
            placed.add(other)
    return [tuple(group) for group in groups.values()]
