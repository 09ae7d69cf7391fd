"""The checks of `audit`: leaks, duplicates, changed sources, identical members and image sizes.

Each check yields `CheckResult`s. To add one, write its function, name it in `CHECKS`, and call it
in `audit_run`.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from pipeline.audit.results import EXAMPLES, CheckResult, Status
from pipeline.data.classes import Labels, match_labels
from pipeline.data.formats.generated import GENERATED
from pipeline.data.references import IN_MEMORY
from pipeline.data.source import Source
from pipeline.data.spec import BUILT_IN, parse_source
from pipeline.progress import Progress
from pipeline.scoring import overlap
from pipeline.scoring.datasets import stored_dataset
from pipeline.scoring.outputs import Outputs
from pipeline.scoring.seen_images import ImageSet, seen_sets
from store.analysis.samples import original_sizes
from store.db.files import array_key, is_intact
from store.db.reader import Store
from store.errors import UserError, comma_list, plural
from store.records import ID, NO_LABEL, OUTLIERS, TRAINING, TUNING, Dataset, Metrics, RunRecord
from store.stats.groups import Groups, first_samples
from store.stats.metrics import Sorted, detection_metrics
from store.wording import SOURCE, command

IMPORTED = "Imported results have no images."
WAS_IN_MEMORY = "Its images were given in memory, and have no source to open."
TRANSFORMED = (
    "It came from a torch dataset that names no image files, so what its images were before any "
    "resizing or other transform is unknown."
)
NOT_OPENED = "The sources were not opened."
SHARED, DUPLICATES, CONFLICTS = "shared images", "duplicates", "conflicting labels"
SKIPPED, UNREADABLE, CHANGED = "skipped files", "unreadable now", "changed source"
IDENTICAL = "identical members"
_Pair = tuple[int, int]
SIZES = "original size"
_MIN_SIZE_AUROC = 0.8
_MIN_SIZE_RATIO = 1.1
"""Smaller size ratios are not reported: 33 px against 32 has an AUROC of 1, but looks the same."""

CHECKS = (
    *(SHARED, DUPLICATES, CONFLICTS),
    *(SKIPPED, UNREADABLE, CHANGED),
    *(IDENTICAL, SIZES),
)


def audit_run(store: Store, name: str, open_sources: bool, progress: Progress) -> list[CheckResult]:
    """Run all checks, read-only. Findings come first, then checks that could not run."""
    run = store.run(name)
    # Corrupted datasets are skipped, since they are derived from `id`.
    datasets = [each for each in store.datasets(name) if not each.corruption]
    reopened = _Sources(run, open_sources, progress)
    stored = [_dataset_set(store, run, dataset) for dataset in datasets]
    seen = list(_seen_sets(store, run, reopened))
    results = list(_shared_images([*stored, *seen]))
    for images in [*stored, *seen]:
        results += _duplicates(images, run.class_names)
        if images.is_stored or images.source:
            results += _source_changes(images, reopened)
    for images in stored:
        skipped = [f"{origin} {why}" for origin, why in store.skipped(name, images.title)]
        unknown = CheckResult(SKIPPED, Status.UNCHECKED, images.title, IMPORTED)
        results.append(_skipped_files(images.title, skipped) if images.source else unknown)
    if run.findings.fingerprints:
        results.append(_skipped_files("training", run.findings.skipped))
    if not seen:
        detail = "The run doesn't know what it was trained on."
        if run.has_networks:
            line = command("score", name, id=None if datasets else SOURCE, fit=SOURCE)
            detail += f" Give it with `{line}`."
        results.append(CheckResult(SHARED, Status.UNCHECKED, "training data", detail))
    if not datasets:
        results += [
            CheckResult(check, Status.UNCHECKED, "datasets", "The run has scored nothing yet.")
            for check in (SHARED, DUPLICATES, SKIPPED, UNREADABLE, CHANGED)
        ]
    results += _identical_members(store, run, datasets)
    results += _size_gaps(store, name, datasets)
    return sorted(
        results, key=lambda each: (list(Status).index(each.status), CHECKS.index(each.check))
    )


# The sets of images


@dataclass(frozen=True)
class _AuditedSet(ImageSet):
    """An `ImageSet` with what an audit needs. Its `source` is None unless that is checked."""

    why_unknown: str = ""
    """The reason why its image hashes are unavailable, if they are."""

    groups: Groups | None = None
    """The groups that scoring found. None if the source gave its own."""

    is_stored: bool = False
    """Whether it is one of the run's datasets, whose sample names and labels are stored."""


class _Sources:
    """Opens a run's sources in their current state, each once, and never downloads them."""

    def __init__(self, run: RunRecord, enabled: bool, progress: Progress) -> None:
        self.run, self._progress, self.enabled = run, progress, enabled
        self._opened: dict[str, Source | str] = {}

    def open(self, text: str) -> Source | str:
        """Return the source without its unreadable files, or a message if it cannot be opened."""
        if text.startswith(IN_MEMORY):
            return WAS_IN_MEMORY
        if not self.enabled:
            return NOT_OPENED
        if text not in self._opened:
            self._progress.note(f"Reading {text}")
            try:
                spec = parse_source(text)
                spec = replace(spec, options=replace(spec.options, download=False))
                self._opened[text] = spec.open(skip_unreadable=True)
            except (UserError, OSError) as error:
                self._opened[text] = str(error)
        return self._opened[text]

    def labels(self, source: Source) -> Labels | None:
        """Return the labels as indices into the run's classes, or None if they don't match."""
        try:
            return match_labels(source, self.run.class_names, "")
        except UserError:
            return None


def _dataset_set(store: Store, run: RunRecord, dataset: Dataset) -> _AuditedSet:
    """Describe one of the run's datasets."""
    name, planned = dataset.dataset, stored_dataset(store, run.run, dataset)
    digests = store.digests(run.run, name)
    return _AuditedSet(
        name,
        dataset.role,
        dataset.fingerprint,
        digests if len(digests) else None,
        list(store.sources(run.run, name)),
        planned.sampling.names or (),
        outputs=_if_intact(planned.outputs(store.files, run)) if run.has_networks else None,
        source=dataset.source if run.has_networks else None,
        hides_originals=dataset.hides_originals,
        why_unknown=IMPORTED,
        labels=planned.labels,
        groups=None if dataset.groups_stated else planned.sampling.groups,
        is_stored=True,
    )


def _if_intact(outputs: Outputs | None) -> Outputs | None:
    intact = outputs and all(is_intact(outputs.read_thumbnails, each) for each in outputs.shards)
    return outputs if intact else None


def _seen_sets(store: Store, run: RunRecord, sources: _Sources) -> Iterator[_AuditedSet]:
    """Yield the training data, fit data and outliers of the run and of its ancestors."""
    for each in seen_sets(store, run) if run.has_networks else ():
        # Tuning sets are skipped, since each is part of a dataset that is audited already.
        if each.role == TUNING:
            continue
        outputs = _if_intact(each.outputs)
        images = _AuditedSet(
            each.title.replace("the outliers", "training outliers").removeprefix("the "),
            each.role,
            each.fingerprint,
            outputs.digests() if each.digests is None and outputs else each.digests,
            each.names,
            each.group_names,
            each.source if each.used_for != "parent" or each.outputs else None,
            hides_originals=each.hides_originals,
            outputs=outputs,
            why_unknown=f"Its digests are not stored. `{command('score', run.run)}` computes them.",
        )
        source = sources.open(images.source) if images.source else None
        if isinstance(source, Source) and source.fingerprint == each.fingerprint:
            labels = sources.labels(source) if each.role == TRAINING else None
            images = replace(images, names=each.with_names(source).names, labels=labels)
        yield images


# Leaks and duplicates


def _shared_images(image_sets: Sequence[_AuditedSet]) -> Iterator[CheckResult]:
    """Report each pair of sets that shares images, and which sets could not be compared."""
    compared: dict[str, None] = {}
    found = False
    for one, other in combinations(image_sets, 2):
        # Overlap is expected between fit and training data, and with a parent's.
        if one.role == other.role and one.role in (TRAINING, OUTLIERS):
            continue
        both = f"{one.title} and {other.title}"
        if one.digests is None or other.digests is None:
            if one.fingerprint == other.fingerprint:
                yield CheckResult(SHARED, Status.FINDING, both, "They are the same samples.")
            continue
        if not (one.hides_originals or other.hides_originals):
            compared |= dict.fromkeys((one.title, other.title))
        matches, reasons = overlap.shared_images(one, other)
        if reasons:
            found, here = True, np.flatnonzero(matches >= 0)
            count = len(np.unique(one.digests[here]))
            kinds = ", ".join(f"{n:,} {why}" for why, n in Counter(reasons.values()).items())
            yield CheckResult(
                SHARED,
                Status.FINDING,
                both,
                f"They share {plural(count, 'image')}. In {one.title}: {kinds}.",
                count,
                examples=[f"{one.name(at)} = {other.name(matches[at])}" for at in here[:EXAMPLES]],
            )
    if compared:
        detail = f"No {'other pair' if found else 'pair'} of these shares an image."
        yield CheckResult(SHARED, Status.CLEAN, ", ".join(compared), detail, 0)
    for images in image_sets:
        if images.digests is None:
            yield CheckResult(SHARED, Status.UNCHECKED, images.title, images.why_unknown)
        elif images.hides_originals:
            yield CheckResult(SHARED, Status.UNCHECKED, images.title, TRANSFORMED)
        elif images.title not in compared:
            yield CheckResult(
                SHARED, Status.UNCHECKED, images.title, "There is nothing to compare with."
            )


def _duplicates(images: _AuditedSet, classes: Sequence[str]) -> Iterator[CheckResult]:
    """Report duplicates within a set, and those whose labels disagree."""
    if images.digests is None:
        yield CheckResult(DUPLICATES, Status.UNCHECKED, images.title, images.why_unknown)
        return
    originals = first_samples(images.digests if images.groups is None else images.groups)
    repeats = np.flatnonzero(originals != np.arange(len(originals)))
    if not len(repeats):
        yield CheckResult(DUPLICATES, Status.CLEAN, images.title, "No image occurs twice.", 0)
        return
    yield CheckResult(
        DUPLICATES,
        Status.FINDING,
        images.title,
        f"{plural(len(repeats), 'repeat')} of an earlier image or scene, among {len(originals):,} "
        "samples.",
        len(repeats),
        examples=[f"{images.name(originals[at])} = {images.name(at)}" for at in repeats[:EXAMPLES]],
    )
    if images.labels is not None:
        yield _label_conflicts(images, classes)
    elif images.role == TRAINING:
        detail = "Its labels are known only from its source, unchanged."
        yield CheckResult(CONFLICTS, Status.UNCHECKED, images.title, detail)


def _label_conflicts(images: _AuditedSet, classes: Sequence[str]) -> CheckResult:
    digests, labels = images.digests, images.labels
    assert digests is not None
    assert labels is not None
    order = np.lexsort((labels, digests))
    order = order[labels[order] != NO_LABEL]
    before, after = order[:-1], order[1:]
    clashes = (digests[before] == digests[after]) & (labels[before] != labels[after])
    if not clashes.any():
        return CheckResult(
            CONFLICTS, Status.CLEAN, images.title, "Repeats agree in their labels.", 0
        )
    count = len(np.unique(digests[after[clashes]]))
    pairs = sorted(zip(before[clashes].tolist(), after[clashes].tolist(), strict=True))
    return CheckResult(
        CONFLICTS,
        Status.FINDING,
        images.title,
        f"{plural(count, 'image')} with more than one label.",
        count,
        examples=[
            " = ".join(f"{images.name(at)} ({classes[labels[at]]})" for at in pair)
            for pair in pairs[:EXAMPLES]
        ],
    )


# Sources


def _skipped_files(subject: str, skipped: Sequence[str]) -> CheckResult:
    """Report the files that were skipped as unreadable during scoring or training."""
    if not skipped:
        return CheckResult(SKIPPED, Status.CLEAN, subject, "No file was left out.", 0)
    detail = f"{plural(len(skipped), 'unreadable file')} left out."
    return CheckResult(
        SKIPPED, Status.FINDING, subject, detail, len(skipped), None, skipped[:EXAMPLES]
    )


def _source_changes(images: _AuditedSet, sources: _Sources) -> Iterator[CheckResult]:
    """Report files of a source that are unreadable now, and whether the source has changed."""
    if images.source is not None and images.source.startswith(IN_MEMORY):
        for check in (UNREADABLE, CHANGED):
            yield CheckResult(check, Status.INAPPLICABLE, images.title, WAS_IN_MEMORY)
        return
    if images.source is None or not sources.enabled:
        why = IMPORTED if images.source is None else NOT_OPENED
        yield from (
            CheckResult(each, Status.UNCHECKED, images.title, why) for each in (UNREADABLE, CHANGED)
        )
        return
    source = sources.open(images.source)
    if isinstance(source, str):
        yield CheckResult(
            UNREADABLE, Status.UNCHECKED, images.title, "Its source cannot be opened."
        )
        yield CheckResult(
            CHANGED, Status.FINDING, images.title, f"It cannot be opened now. {source}"
        )
        return
    if count := len(source.skipped):
        examples = [f"{origin} {why}" for origin, why in source.skipped[:EXAMPLES]]
        detail = f"{plural(count, 'file')} cannot be read."
        yield CheckResult(UNREADABLE, Status.FINDING, images.title, detail, count, None, examples)
    else:
        yield CheckResult(UNREADABLE, Status.CLEAN, images.title, "Every image can be read.", 0)
    yield _compare_source(images, source, sources)


def _compare_source(images: _AuditedSet, source: Source, sources: _Sources) -> CheckResult:
    def finding(detail: str, examples: Sequence[str] = ()) -> CheckResult:
        if images.is_stored:
            detail += f" `{command('score', sources.run.run)}` brings it up to date."
        examples = examples[:EXAMPLES]
        return CheckResult(CHANGED, Status.FINDING, images.title, detail, examples=examples)

    if images.is_stored and images.digests is not None:
        then = set(map(images.name, range(len(images.digests))))
        now = set(map(source.origin, range(len(source))))
        if then != now:
            gone, new = sorted(then - now), sorted(now - then)
            examples = [f"{name} is gone" for name in gone[: EXAMPLES - bool(new)]]
            examples += [f"{name} is new" for name in new[:EXAMPLES]]
            return finding(f"{plural(len(gone), 'sample')} gone, and {len(new):,} new.", examples)
    if source.fingerprint != images.fingerprint:
        return finding(f"The images of {images.source} have changed.")
    if images.is_stored and images.labels is not None:
        labels = sources.labels(source)
        differs = np.flatnonzero(images.labels != (NO_LABEL if labels is None else labels))
        if len(differs):
            examples = [images.name(sample) for sample in differs[:EXAMPLES]]
            return finding(f"{plural(len(differs), 'label')} changed.", examples)
    return CheckResult(CHANGED, Status.CLEAN, images.title, "It has the same images.")


# Members


def _identical_members(
    store: Store, run: RunRecord, datasets: Sequence[Dataset]
) -> Iterator[CheckResult]:
    """Report members with the same digest, or with equal scores on a whole dataset."""
    if len(run.members) == 1:
        yield CheckResult(IDENTICAL, Status.INAPPLICABLE, "members", "The run has one member.")
        return
    by_digest: dict[str, list[int]] = {}
    for member in run.members:
        by_digest.setdefault(member.digest or str(member.member), []).append(member.member)
    findings = [
        _identical_finding(twins, "They have the same weights, architecture and preprocessing.")
        for twins in by_digest.values()
        if len(twins) > 1
    ]
    distinct = [twins[0] for twins in by_digest.values()]
    unknown = set() if run.has_networks else set(combinations(distinct, 2))
    where: dict[tuple[int, ...], list[str]] = {}
    for dataset in datasets:
        compared, equal = _compare_members(store, run.run, dataset.dataset, distinct)
        unknown -= compared
        for twins in _equal_groups(equal):
            where.setdefault(twins, []).append(dataset.dataset)
    findings += [
        _identical_finding(twins, f"Their scores are equal on {comma_list(names, 10)}.")
        for twins, names in where.items()
    ]
    yield from findings
    if unknown:
        pairs = [f"{one} and {other}" for one, other in sorted(unknown)]
        detail = "They share no score on any dataset."
        yield CheckResult(IDENTICAL, Status.UNCHECKED, f"members {comma_list(pairs)}", detail)
    elif not findings:
        yield CheckResult(IDENTICAL, Status.CLEAN, "members", f"All {len(run.members)} differ.", 0)


def _identical_finding(twins: Sequence[int], detail: str) -> CheckResult:
    subject = f"members {', '.join(map(str, twins))}"
    return CheckResult(IDENTICAL, Status.FINDING, subject, detail, len(twins))


def _compare_members(
    store: Store, run: str, dataset: str, members: Sequence[int]
) -> tuple[set[_Pair], set[_Pair]]:
    """Return the pairs that share a score, and those among them whose shared scores are equal."""
    owners: dict[str, list[int]] = {}
    for score, member in store.series(run, dataset):
        if member is not None and member in members:
            owners.setdefault(score, []).append(member)
    compared, different = set[_Pair](), set[_Pair]()
    for score, having in owners.items():
        # Most pairs differ in the first score, and the others are then never read.
        pairs = set(combinations(sorted(having), 2)) - different
        needed = {member for pair in pairs for member in pair}
        keys = {member: array_key(store.scores(run, dataset, score, member)) for member in needed}
        compared |= pairs
        different |= {(one, other) for one, other in pairs if keys[one] != keys[other]}
    return compared, compared - different


def _equal_groups(equal: set[_Pair]) -> list[tuple[int, ...]]:
    groups: dict[int, list[int]] = {}
    placed: set[int] = set()
    for one, other in sorted(equal):
        if one not in placed:
            groups.setdefault(one, [one]).append(other)
            placed.add(other)
    return [tuple(group) for group in groups.values()]


# Original image sizes


def _size_gaps(store: Store, run: str, datasets: Sequence[Dataset]) -> Iterator[CheckResult]:
    """Report OOD sets that original image size alone separates from the ID set.

    Enlarging blurs and shrinking sharpens, so a detector may react to that instead of the content.
    """
    ood_sets = [each for each in datasets if each.role == "ood"]
    if not ood_sets or datasets[0].role != ID:
        yield CheckResult(SIZES, Status.UNCHECKED, "datasets", "It needs a scored ID and OOD set.")
        return
    id_sizes = original_sizes(store, run, ID)
    for dataset in ood_sets:
        subject, sizes = f"{ID} and {dataset.dataset}", original_sizes(store, run, dataset.dataset)
        if id_sizes is None or sizes is None:
            yield CheckResult(SIZES, Status.UNCHECKED, subject, IMPORTED)
        elif _is_generated(dataset) or _is_generated(datasets[0]):
            detail = "Generated at the network's input size, and never resized."
            yield CheckResult(SIZES, Status.INAPPLICABLE, subject, detail)
        elif dataset.hides_originals or datasets[0].hides_originals:
            yield CheckResult(SIZES, Status.UNCHECKED, subject, TRANSFORMED)
        else:
            yield compare_sizes(subject, id_sizes, sizes)


def _is_generated(dataset: Dataset) -> bool:
    location = dataset.source.split("::")[0]
    if location.removeprefix(BUILT_IN) not in GENERATED.built_ins:
        return False
    return parse_source(location).open().inputs(np.zeros(1, np.int64), (1, 1)) is not None


def compare_sizes(
    subject: str, id_sizes: NDArray[np.int32], ood_sizes: NDArray[np.int32]
) -> CheckResult:
    """Test whether size separates two sets, given as arrays of (width, height)."""
    # The short side determines the resize factor.
    ids, oods = (np.log(sizes.min(axis=1), dtype=np.float64) for sizes in (id_sizes, ood_sizes))
    centre = np.median(ids)
    # Three scores: larger, smaller, and further from the ID median in either direction.
    detectors = [(ids, oods), (-ids, -oods), (abs(ids - centre), abs(oods - centre))]
    found = [detection_metrics(Sorted(one), Sorted(other)) for one, other in detectors]
    best: Metrics = max(found, key=lambda metrics: metrics.auroc)
    medians = ("{:g}×{:g}".format(*np.median(sizes, axis=0)) for sizes in (id_sizes, ood_sizes))
    detail = (
        f"Size alone has an AUROC of {best.auroc:.1%}; the medians are {' and '.join(medians)}."
    )
    status = Status.CLEAN
    if best.auroc >= _MIN_SIZE_AUROC and np.median(abs(oods - centre)) >= np.log(_MIN_SIZE_RATIO):
        status = Status.FINDING
        if best.auroc_low <= 0.5:
            status, detail = Status.UNCHECKED, f"{detail} There are too few samples to tell."
    return CheckResult(SIZES, status, subject, detail, auroc=best.auroc)
