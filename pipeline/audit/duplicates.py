"""Images that occur twice, or are related: in two sets, or within one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from pipeline.audit.image_sets import TRANSFORMED, ImageSet
from pipeline.audit.results import EXAMPLES, CheckResult, Status
from pipeline.scoring import overlap
from pipeline.scoring.overlap import OUTLIERS, TRAINING
from store.errors import counted
from store.records import NO_LABEL
from store.stats.sampling import first_samples

SHARED, DUPLICATES, CONFLICTS = "shared images", "duplicates", "conflicting labels"


def shared_images(image_sets: Sequence[ImageSet]) -> Iterator[CheckResult]:
    """Each pair of sets that shares images, and which sets could be compared at all."""
    compared: dict[str, None] = {}
    found = False
    for one, other in combinations(image_sets, 2):
        # The fit data is meant to be training data, and a changed source mostly its old self.
        if one.role == other.role and one.role in (TRAINING, OUTLIERS):
            continue
        both = f"{one.title} and {other.title}"
        if one.digests is None or other.digests is None:
            if one.fingerprint == other.fingerprint:
                yield CheckResult(SHARED, Status.FINDING, both, "They are the same samples.")
            continue
        if not (one.is_transformed or other.is_transformed):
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
                f"They share {counted(count, 'image')}. In {one.title}: {kinds}.",
                count,
                examples=[f"{one.name(at)} = {other.name(matches[at])}" for at in here[:EXAMPLES]],
            )
    if compared:
        detail = f"No {'other pair' if found else 'pair'} of these shares an image."
        yield CheckResult(SHARED, Status.CLEAN, ", ".join(compared), detail, 0)
    for images in image_sets:
        if images.digests is None:
            yield CheckResult(SHARED, Status.UNCHECKED, images.title, images.why_unknown)
        elif images.is_transformed:
            yield CheckResult(SHARED, Status.UNCHECKED, images.title, TRANSFORMED)
        elif images.title not in compared:
            yield CheckResult(
                SHARED, Status.UNCHECKED, images.title, "There is nothing to compare with."
            )


def duplicates(images: ImageSet, classes: Sequence[str]) -> Iterator[CheckResult]:
    """The repeats within a set, and those of them whose labels disagree."""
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
        f"{counted(len(repeats), 'repeat')} of an earlier image or scene, among {len(originals):,} "
        "samples.",
        len(repeats),
        examples=[f"{images.name(originals[at])} = {images.name(at)}" for at in repeats[:EXAMPLES]],
    )
    if images.labels is not None:
        yield _conflicts(images, classes)
    elif images.role == TRAINING:
        detail = "Its labels are known only from its source, unchanged."
        yield CheckResult(CONFLICTS, Status.UNCHECKED, images.title, detail)


def _conflicts(images: ImageSet, classes: Sequence[str]) -> CheckResult:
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
        f"{counted(count, 'image')} with more than one label.",
        count,
        examples=[
            " = ".join(f"{images.name(at)} ({classes[labels[at]]})" for at in pair)
            for pair in pairs[:EXAMPLES]
        ],
    )
