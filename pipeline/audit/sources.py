"""Files that could not be read, then or now, and sources that have changed or gone."""

from collections.abc import Iterator, Sequence

import numpy as np

from pipeline.audit.image_sets import IMPORTED, NOT_OPENED, WAS_IN_MEMORY, ImageSet, Reopened
from pipeline.audit.results import EXAMPLES, CheckResult, Status
from pipeline.data.references import IN_MEMORY
from pipeline.data.source import Source
from store.errors import counted
from store.records import NO_LABEL
from store.wording import command

SKIPPED, UNREADABLE, CHANGED = "skipped files", "unreadable now", "changed source"


def skipped_files(subject: str, skipped: Sequence[str]) -> CheckResult:
    """The files that were left out as unreadable when the run met them."""
    if not skipped:
        return CheckResult(SKIPPED, Status.CLEAN, subject, "No file was left out.", 0)
    detail = f"{counted(len(skipped), 'unreadable file')} left out."
    return CheckResult(
        SKIPPED, Status.FINDING, subject, detail, len(skipped), None, skipped[:EXAMPLES]
    )


def source_now(images: ImageSet, sources: Reopened) -> Iterator[CheckResult]:
    """Whether every file of a set's source decodes today, and whether they are the same files."""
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
        detail = f"{counted(count, 'file')} cannot be read."
        yield CheckResult(UNREADABLE, Status.FINDING, images.title, detail, count, None, examples)
    else:
        yield CheckResult(UNREADABLE, Status.CLEAN, images.title, "Every image can be read.", 0)
    yield _change(images, source, sources)


def _change(images: ImageSet, source: Source, sources: Reopened) -> CheckResult:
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
            return finding(f"{counted(len(gone), 'sample')} gone, and {len(new):,} new.", examples)
    if source.fingerprint != images.fingerprint:
        return finding(f"The images of {images.source} have changed.")
    if images.is_stored and images.labels is not None:
        labels = sources.labels(source)
        differs = np.flatnonzero(images.labels != (NO_LABEL if labels is None else labels))
        if len(differs):
            examples = [images.name(sample) for sample in differs[:EXAMPLES]]
            return finding(f"{counted(len(differs), 'label')} changed.", examples)
    return CheckResult(CHANGED, Status.CLEAN, images.title, "It has the same images.")
