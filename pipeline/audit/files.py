"""Files that could not be read, then or now, and sources that have changed or gone."""

from collections.abc import Iterator, Sequence

import numpy as np

from pipeline.audit.outcomes import EXAMPLES, Outcome, Status
from pipeline.audit.splits import IMPORTED, NOT_OPENED, Sources, Split
from pipeline.data.source import Source
from store.errors import counted
from store.records import NO_LABEL

SKIPPED, UNREADABLE, CHANGED = "skipped files", "unreadable now", "changed source"


def skipped_files(subject: str, skipped: Sequence[str]) -> Outcome:
    """The files that were left out as unreadable when the run met them."""
    if not skipped:
        return Outcome(SKIPPED, Status.CLEAN, subject, "No file was left out.", 0)
    detail = f"{counted(len(skipped), 'unreadable file')} left out."
    return Outcome(SKIPPED, Status.FINDING, subject, detail, len(skipped), None, skipped[:EXAMPLES])


def source_now(split: Split, sources: Sources) -> Iterator[Outcome]:
    """Whether every file of a split's source decodes today, and whether they are the same files."""
    if split.source is None or not sources.enabled:
        why = IMPORTED if split.source is None else NOT_OPENED
        yield from (
            Outcome(each, Status.UNCHECKED, split.title, why) for each in (UNREADABLE, CHANGED)
        )
        return
    source = sources.open(split.source)
    if isinstance(source, str):
        yield Outcome(UNREADABLE, Status.UNCHECKED, split.title, "Its source cannot be opened.")
        yield Outcome(CHANGED, Status.FINDING, split.title, f"It cannot be opened now. {source}")
        return
    if count := len(source.skipped):
        examples = [f"{origin} {why}" for origin, why in source.skipped[:EXAMPLES]]
        detail = f"{counted(count, 'file')} cannot be read."
        yield Outcome(UNREADABLE, Status.FINDING, split.title, detail, count, None, examples)
    else:
        yield Outcome(UNREADABLE, Status.CLEAN, split.title, "Every image can be read.", 0)
    yield _change(split, source, sources)


def _change(split: Split, source: Source, sources: Sources) -> Outcome:
    def finding(detail: str, examples: Sequence[str] = ()) -> Outcome:
        remedy = " `ood-pipeline score RUN` brings it up to date." * split.is_stored
        examples = examples[:EXAMPLES]
        return Outcome(CHANGED, Status.FINDING, split.title, detail + remedy, examples=examples)

    if split.is_stored and split.digests is not None:
        then = set(map(split.name, range(len(split.digests))))
        now = set(map(source.origin, range(len(source))))
        if then != now:
            gone, new = sorted(then - now), sorted(now - then)
            examples = [f"{name} is gone" for name in gone[: EXAMPLES - bool(new)]]
            examples += [f"{name} is new" for name in new[:EXAMPLES]]
            return finding(f"{counted(len(gone), 'sample')} gone, and {len(new):,} new.", examples)
    if source.fingerprint != split.fingerprint:
        return finding(f"The images of {split.source} have changed.")
    if split.is_stored and split.labels is not None:
        labels = sources.labels(source)
        differs = np.flatnonzero(split.labels != (NO_LABEL if labels is None else labels))
        if len(differs):
            examples = [split.name(sample) for sample in differs[:EXAMPLES]]
            return finding(f"{counted(len(differs), 'label')} changed.", examples)
    return Outcome(CHANGED, Status.CLEAN, split.title, "It has the same images.")
