"""Images that occur twice: in two splits, or within one. Only equal pixels count as equal."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from pipeline.audit.outcomes import EXAMPLES, Outcome, Status
from pipeline.audit.splits import Split
from pipeline.scoring.overlap import OUTLIERS, TRAINING
from store.errors import counted
from store.records import NO_LABEL

SHARED, DUPLICATES, CONFLICTS = "shared images", "duplicates", "conflicting labels"


def shared_images(splits: Sequence[Split]) -> Iterator[Outcome]:
    """Each pair of splits that shares images, and which splits could be compared at all."""
    compared: dict[str, None] = {}
    found = False
    for one, other in combinations(splits, 2):
        # The fit data is meant to be training data, and a changed source mostly its old self.
        if one.role == other.role and one.role in (TRAINING, OUTLIERS):
            continue
        both = f"{one.title} and {other.title}"
        if one.digests is None or other.digests is None:
            if one.fingerprint == other.fingerprint:
                yield Outcome(SHARED, Status.FINDING, both, "They are the same samples.")
            continue
        compared |= dict.fromkeys((one.title, other.title))
        common, here, there = np.intersect1d(one.digests, other.digests, return_indices=True)
        if len(common):
            found = True
            shares = (
                f"{int(np.isin(digests, common).sum()):,} of {len(digests):,} in {title}"
                for title, digests in ((one.title, one.digests), (other.title, other.digests))
            )
            first = here.argsort()[:EXAMPLES]
            yield Outcome(
                SHARED,
                Status.FINDING,
                both,
                f"They share {counted(len(common), 'image')}: {', '.join(shares)}.",
                len(common),
                examples=[f"{one.name(here[at])} = {other.name(there[at])}" for at in first],
            )
    if compared:
        detail = f"No {'other ' * found}pair of these shares an image."
        yield Outcome(SHARED, Status.CLEAN, ", ".join(compared), detail, 0)
    for split in splits:
        if split.digests is None:
            yield Outcome(SHARED, Status.UNCHECKED, split.title, split.gap)
        elif split.title not in compared:
            yield Outcome(
                SHARED, Status.UNCHECKED, split.title, "There is nothing to compare with."
            )


def duplicates(split: Split, classes: Sequence[str]) -> Iterator[Outcome]:
    """The repeats within a split, and those of them whose labels disagree."""
    if split.digests is None:
        yield Outcome(DUPLICATES, Status.UNCHECKED, split.title, split.gap)
        return
    _, first, places = np.unique(split.digests, return_index=True, return_inverse=True)
    originals = first[places]
    repeats = np.flatnonzero(originals != np.arange(len(places)))
    if not len(repeats):
        yield Outcome(DUPLICATES, Status.CLEAN, split.title, "No image occurs twice.", 0)
        return
    yield Outcome(
        DUPLICATES,
        Status.FINDING,
        split.title,
        f"{counted(len(repeats), 'repeat')} of an earlier image, among {len(places):,} samples.",
        len(repeats),
        examples=[f"{split.name(originals[at])} = {split.name(at)}" for at in repeats[:EXAMPLES]],
    )
    if split.labels is not None:
        yield _conflicts(split, classes)
    elif split.role == TRAINING:
        detail = "Its labels are known only from its source, unchanged."
        yield Outcome(CONFLICTS, Status.UNCHECKED, split.title, detail)


def _conflicts(split: Split, classes: Sequence[str]) -> Outcome:
    digests, labels = split.digests, split.labels
    assert digests is not None
    assert labels is not None
    order = np.lexsort((labels, digests))
    order = order[labels[order] != NO_LABEL]
    before, after = order[:-1], order[1:]
    clashes = (digests[before] == digests[after]) & (labels[before] != labels[after])
    if not clashes.any():
        return Outcome(CONFLICTS, Status.CLEAN, split.title, "Repeats agree in their labels.", 0)
    count = len(np.unique(digests[after[clashes]]))
    pairs = sorted(zip(before[clashes].tolist(), after[clashes].tolist(), strict=True))
    return Outcome(
        CONFLICTS,
        Status.FINDING,
        split.title,
        f"{counted(count, 'image')} with more than one label.",
        count,
        examples=[
            " = ".join(f"{split.name(at)} ({classes[labels[at]]})" for at in pair)
            for pair in pairs[:EXAMPLES]
        ],
    )
