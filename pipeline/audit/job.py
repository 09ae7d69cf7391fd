"""Auditing a run: every check, on every set of images that it has met."""

from pipeline.audit import copies, files, members, sizes
from pipeline.audit.outcomes import Outcome, Status
from pipeline.audit.splits import IMPORTED, Sources, dataset_split, learning_splits
from pipeline.progress import Progress
from store.db.reader import Store

CHECKS = (
    *(copies.SHARED, copies.DUPLICATES, copies.CONFLICTS),
    *(files.SKIPPED, files.UNREADABLE, files.CHANGED),
    *(members.IDENTICAL, sizes.SIZES),
)


def audit_run(store: Store, name: str, open_sources: bool, progress: Progress) -> list[Outcome]:
    """Every outcome: the findings first, then what could not be checked. Nothing is changed."""
    run, datasets = store.run(name), store.datasets(name)
    sources = Sources(run, open_sources, progress)
    stored = [dataset_split(store, run, dataset) for dataset in datasets]
    learned = list(learning_splits(store, run, sources))
    outcomes = list(copies.shared_images([*stored, *learned]))
    for split in [*stored, *learned]:
        outcomes += copies.duplicates(split, run.class_names)
        if split.is_stored or split.source:
            outcomes += files.source_now(split, sources)
    for split in stored:
        skipped = [f"{origin} {why}" for origin, why in store.skipped(name, split.title)]
        unknown = Outcome(files.SKIPPED, Status.UNCHECKED, split.title, IMPORTED)
        outcomes.append(files.skipped_files(split.title, skipped) if split.source else unknown)
    if "skipped" in run.config:
        outcomes.append(files.skipped_files("training", run.config["skipped"]))
    if not learned:
        remedy = " Give it with `ood-pipeline score RUN --fit SOURCE`." * bool(
            run.members[0].network
        )
        detail = f"The run doesn't know what it was trained on.{remedy}"
        outcomes.append(Outcome(copies.SHARED, Status.UNCHECKED, "training data", detail))
    if not datasets:
        of_datasets = (copies.SHARED, copies.DUPLICATES, files.SKIPPED, files.UNREADABLE)
        outcomes += [
            Outcome(check, Status.UNCHECKED, "datasets", "The run has scored nothing yet.")
            for check in (*of_datasets, files.CHANGED)
        ]
    outcomes += members.identical_members(store, run, datasets)
    outcomes += sizes.size_gaps(store, name, datasets)
    return sorted(
        outcomes, key=lambda each: (list(Status).index(each.status), CHECKS.index(each.check))
    )
