"""Auditing a run: every check, on every set of images that it has met."""

from pipeline.audit import duplicates, members, sizes, sources
from pipeline.audit.image_sets import IMPORTED, Reopened, dataset_images, training_images
from pipeline.audit.results import CheckResult, Status
from pipeline.progress import Progress
from store.db.reader import Store
from store.wording import SOURCE, command

CHECKS = (
    *(duplicates.SHARED, duplicates.DUPLICATES, duplicates.CONFLICTS),
    *(sources.SKIPPED, sources.UNREADABLE, sources.CHANGED),
    *(members.IDENTICAL, sizes.SIZES),
)


def audit_run(store: Store, name: str, open_sources: bool, progress: Progress) -> list[CheckResult]:
    """Every result: the findings first, then what could not be checked. Nothing is changed."""
    run = store.run(name)
    datasets = [each for each in store.datasets(name) if not each.corruption]  # copies of id
    reopened = Reopened(run, open_sources, progress)
    stored = [dataset_images(store, run, dataset) for dataset in datasets]
    learned = list(training_images(store, run, reopened))
    results = list(duplicates.shared_images([*stored, *learned]))
    for images in [*stored, *learned]:
        results += duplicates.duplicates(images, run.class_names)
        if images.is_stored or images.source:
            results += sources.source_now(images, reopened)
    for images in stored:
        skipped = [f"{origin} {why}" for origin, why in store.skipped(name, images.title)]
        unknown = CheckResult(sources.SKIPPED, Status.UNCHECKED, images.title, IMPORTED)
        results.append(sources.skipped_files(images.title, skipped) if images.source else unknown)
    if "skipped" in run.config:
        results.append(sources.skipped_files("training", run.config["skipped"]))
    if not learned:
        detail = "The run doesn't know what it was trained on."
        if run.has_networks:
            line = command("score", name, id=None if datasets else SOURCE, fit=SOURCE)
            detail += f" Give it with `{line}`."
        results.append(CheckResult(duplicates.SHARED, Status.UNCHECKED, "training data", detail))
    if not datasets:
        of_datasets = (
            duplicates.SHARED,
            duplicates.DUPLICATES,
            sources.SKIPPED,
            sources.UNREADABLE,
        )
        results += [
            CheckResult(check, Status.UNCHECKED, "datasets", "The run has scored nothing yet.")
            for check in (*of_datasets, sources.CHANGED)
        ]
    results += members.identical_members(store, run, datasets)
    results += sizes.size_gaps(store, name, datasets)
    return sorted(
        results, key=lambda each: (list(Status).index(each.status), CHECKS.index(each.check))
    )
