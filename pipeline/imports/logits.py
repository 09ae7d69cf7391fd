"""Making a run of logits that were computed elsewhere."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipeline.data.classes import numbered
from pipeline.imports.inputs import Input
from pipeline.imports.logit_files import LogitFile, read_logits
from pipeline.progress import Progress
from pipeline.ranks import World
from pipeline.runs import already_exists, check_name, replace_damaged_store
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.damage.repair import Repair
from pipeline.scoring.damage.retry import with_repair
from pipeline.scoring.datasets import (
    PlannedDataset,
    as_validation_if_tuned_on,
    check_replacement,
    stored_dataset,
)
from pipeline.scoring.outputs import LOGITS, Array, Outputs
from pipeline.scoring.overlap import check_overlap, learned_images
from pipeline.scoring.publish import update_results
from pipeline.versions import versions
from store.db.checksums import is_intact
from store.db.files import Files
from store.db.reader import Store, find_run
from store.errors import UserError
from store.records import CALIBRATION, ID, Dataset, Member, RunRecord
from store.wording import FILE, NAME, command, option

METHOD = "imported-logits"


@dataclass(frozen=True)
class LogitImport:
    """Logits to import. Each input has its role."""

    run: str
    inputs: Sequence[Input]
    classes: Sequence[str] | None = None
    probabilities: bool = False
    overwrite: bool = False


def import_logits(job: LogitImport, files: Files, progress: Progress) -> list[str]:
    """Add datasets to an imported run, or make one. Returns the datasets that changed."""
    name, overwrite = job.run, job.overwrite
    check_name("run", name)
    _check_names(job.inputs)
    replace_damaged_store(files, overwrite, progress)
    find_run(files.database, name)
    read = {each.dataset: read_logits(each, progress) for each in job.inputs}
    wanted = _new_run(name, list(read.values()), job.classes, job.probabilities)
    given = {each.dataset: _entry(each, read[each.dataset]) for each in job.inputs}
    check_overlap(name, list(given.values()), [])
    for file in read.values():
        for later, own in enumerate(file.values[1:], start=2):
            if twin := next((m for m in range(1, later) if _same(own, file.values[m - 1])), None):
                progress.warn(f"Members {twin} and {later} of {file.where} are identical.")

    world = World()
    with world.owning(files, name, progress):
        existing = find_run(files.database, name)
        difference = existing and _difference(existing, wanted)
        if existing and difference:
            _check_replacing(existing, difference, overwrite, ID in given)
        run, stored, entries = wanted, list[Dataset](), {}
        if existing and not difference:
            unnamed = list(existing.class_names) == numbered(len(existing.class_names))
            run = replace(existing, class_names=wanted.class_names) if unnamed else existing
            with Store.open(files.database) as store:
                stored = store.datasets(name)
                entries = {each.dataset: stored_dataset(store, name, each) for each in stored}
        for old in stored:
            if old.dataset in given and not overwrite:
                # The store may hold the only copy of imported logits, so even their own file
                # does not replace them unasked.
                check_replacement(run, old, given[old.dataset], follows_source=False)
        entries |= {n: as_validation_if_tuned_on(run, each, progress) for n, each in given.items()}
        check_overlap(name, list(entries.values()), learned_images(files, run))
        published = {each.fingerprint for each in stored}
        for dataset, file in read.items():
            if (
                _write(file, given[dataset].outputs(files, run), run)
                and file.fingerprint in published
            ):
                progress.note(f"Rebuilt missing or damaged files: the logits of {dataset!r}.")
        fresh, datasets = not existing or bool(difference), list(entries.values())

        def update() -> list[str]:
            return update_results(files, run, datasets, world, progress, fresh)

        if fresh:
            return update()
        repair = Repair(files, run, datasets, progress)
        repair.outputs([each.dataset for each in stored if each.dataset in given])
        repair.warn_of_lost()
        return with_repair(files, name, progress, update, repair=repair)


def _write(file: LogitFile, outputs: Outputs, run: RunRecord) -> bool:
    """Store those shards that are not there and whole, and return whether there were any."""
    lacking = [
        (member, shard)
        for member in run.members
        for shard in outputs.shards
        if not is_intact(outputs.read, member, shard, LOGITS)
    ]
    for member, shard in lacking:
        outputs.paths(member, shard)[LOGITS].unlink(missing_ok=True)
        outputs.write(member, shard, file.logits(member.member, *outputs.span(shard)), None)
    return bool(lacking)


def _check_names(inputs: Sequence[Input]) -> None:
    if not inputs:
        raise UserError(f"There is nothing to import. Give {option('id')} and {option('ood')}.")
    names = [each.dataset for each in inputs]
    for name, each in zip(names, inputs, strict=True):
        check_name("dataset", name)
        if each.role not in (ID, CALIBRATION) and [*names, ID, CALIBRATION].count(name) > 1:
            raise UserError(
                f"The name {name!r} belongs to another dataset. Give {each} its own: "
                f"{option(str(each.role), {NAME: FILE})}."
            )


def _check_replacing(run: RunRecord, difference: str, overwrite: bool, has_id: bool) -> None:
    """Overwriting also replaces single datasets, so a wrong file must not cost the whole run."""
    if run.method != METHOD or not has_id:
        raise UserError(
            f"These logits don't fit the run {run.run!r}, which exists {difference}. Check the "
            f"file, choose another name, or first delete it with `{command('remove', run.run)}`."
        )
    if not overwrite:
        raise already_exists(run, difference)


def _same(one: Array, other: Array) -> bool:
    return bool((one[0] == other[0]).all()) and all(map(np.array_equal, one, other))


def _entry(given: Input, file: LogitFile) -> PlannedDataset:
    classes = file.values.shape[2]
    if file.labels is not None and file.labels.max() >= classes:
        raise UserError(
            f"{file.where} has the label {file.labels.max()}, and {classes} classes. Labels count "
            "from 0, and a negative one means unknown."
        )
    assert given.role is not None
    name = given.path.name if given.path else file.where
    return PlannedDataset(
        given.dataset, given.role, file.values.shape[1], file.where, file.fingerprint,
        file.labels, origin=lambda sample: f"{name}#{sample}",
    )  # fmt: skip


def _new_run(
    name: str, read: list[LogitFile], class_names: Sequence[str] | None, probabilities: bool
) -> RunRecord:
    members, _, classes = read[0].values.shape
    names = class_names or next((file.classes for file in read if file.classes), None)
    if names is not None and len(names) != classes:
        raise UserError(f"There are {len(names)} class names, and {classes} logits a sample.")
    for file in read:
        if file.values.shape[::2] != (members, classes):
            raise UserError(
                f"{file.where} is shaped {file.values.shape} and {read[0].where} "
                f"{read[0].values.shape}. They must agree in members and classes, on the axes "
                "(members, samples, classes)."
            )
        if file.classes and list(file.classes) != list(names or ()):
            raise UserError(f"{file.where} has other class names than the run, or another order.")
        if file.kind and not probabilities:
            raise UserError(
                f"The rows of {file.where} are {file.kind}, not logits, so energy would be "
                f"meaningless. Give logits, or add {option('probabilities', True)} to do without."
            )
        if probabilities and not file.kind:
            raise UserError(
                f"The rows of {file.where} don't sum to 1. Leave out {option('probabilities')}."
            )
    return RunRecord(
        name,
        METHOD,
        list(names or numbered(classes)),
        [Member(number) for number in range(1, members + 1)],
        {"versions": versions()},
        ScoreSettings.newest(from_probabilities=probabilities).model_dump(mode="json"),
    )


def _difference(old: RunRecord, new: RunRecord) -> str | None:
    """Why the new logits cannot join the existing run."""
    classes = len(old.class_names)
    if old.method != METHOD:
        return f"with the method {old.method}"
    if (len(old.members), classes) != (len(new.members), len(new.class_names)):
        return f"with {len(old.members)} members and {classes} classes"
    if old.scoring["from_probabilities"] != new.scoring["from_probabilities"]:
        return f"made of {'probabilities' if old.scoring['from_probabilities'] else 'logits'}"
    names = {tuple(old.class_names), tuple(new.class_names)} - {tuple(numbered(classes))}
    return "with other class names" if len(names) > 1 else None
