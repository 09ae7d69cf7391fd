"""`import-logits`: creating or extending a run from logits and features computed elsewhere."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from pipeline.data.classes import numbered
from pipeline.distributed import ProcessGroup
from pipeline.imports.arrays import check_head
from pipeline.imports.inputs import Input
from pipeline.imports.logit_files import OutputFile, read_outputs
from pipeline.progress import Progress
from pipeline.runs import check_name, describe_contents, replace_damaged_store
from pipeline.scores.fit import Head
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.datasets import (
    PlannedDataset,
    as_validation_if_tuned_on,
    check_replacement,
    stored_dataset,
)
from pipeline.scoring.member_scores import (
    fit_labels_path,
    fit_outputs,
    head_array,
    imported_head_path,
    stored_head,
)
from pipeline.scoring.outputs import FEATURES, LOGITS, Array, Outputs
from pipeline.scoring.overlap import check_overlap, imported_sampling
from pipeline.scoring.plan import report_unlabelled
from pipeline.scoring.publish import update_results
from pipeline.scoring.repair import Repair, with_repair
from pipeline.scoring.seen_images import Digests, ImageSet, scoring_sets
from pipeline.versions import versions
from store.db.array_files import save_array
from store.db.files import SHARD, DamagedFileError, Files, array_key, is_intact, key
from store.db.reader import Store, find_run
from store.errors import TrainingWarning, UserError, comma_list
from store.records import CALIBRATION, ID, NO_LABEL, TRAINING, Dataset, Member, RunRecord
from store.run_config import FitData, RunFindings
from store.wording import FILE, NAME, command, option

METHOD = "imported-logits"

_MIN_DISTINCT_WORDS = 4
"""Rows with fewer distinct non-zero 16-bit words may be equal by chance, so never match."""


@dataclass(frozen=True)
class LogitImport:
    """A request to import outputs. Each of the `inputs` has its role."""

    run: str
    inputs: Sequence[Input]
    fit: Input | None = None
    classes: Sequence[str] | None = None
    probabilities: bool = False
    overwrite: bool = False


@dataclass(frozen=True)
class _InputFiles:
    """The validated contents of a request's inputs."""

    datasets: dict[str, OutputFile]
    fit: OutputFile | None

    @property
    def files(self) -> list[OutputFile]:
        return [*self.datasets.values(), *([self.fit] if self.fit else [])]

    @property
    def heads(self) -> list[Head] | None:
        return next((file.heads for file in self.files if file.heads), None)


def import_logits(job: LogitImport, files: Files, progress: Progress) -> list[str]:
    """Add datasets or fit data to an imported run, or make one. Returns the changed datasets."""
    name, ranks = job.run, ProcessGroup()
    check_name("run", name)
    _check_names(job.inputs)
    replace_damaged_store(files, job.overwrite, progress)
    existing, stored = _stored_run(files, name)
    if not job.inputs and not (job.fit and existing):
        raise UserError(f"There is nothing to import. Give {option('id')} and {option('ood')}.")
    given = _read_inputs(job, existing, stored, progress)
    wanted = _new_run(job, given, existing)
    new = {
        each.dataset: _planned_dataset(each, given.datasets[each.dataset]) for each in job.inputs
    }
    check_overlap(name, list(new.values()), [], imported=True)
    _warn_of_identical_members(given.files[0], progress)

    with ranks.lock_run(files, name, progress):
        existing, stored = _stored_run(files, name)
        run = _run_to_update(job, files, existing, stored, wanted)
        if fresh := run is wanted:
            stored = []
        run = _with_fit(job, files, _with_head(run, given.heads), given.fit, progress)
        datasets = _datasets(job, files, run, stored, new, progress)
        _check_heads(files, run, given, datasets)
        check_overlap(name, datasets, scoring_sets(files, run), imported=True)
        # Probabilities saturate, so different images can have equal rows.
        if _feature_width(run) or not run.scoring.from_probabilities:
            datasets = _with_sampling(files, run, given, datasets)
        _write_all(files, run, given, new, stored, progress)

        def update() -> list[str]:
            return update_results(files, run, datasets, ranks, progress, fresh)

        if fresh:
            return update()
        repair = Repair(files, run, datasets, progress)
        repair.outputs([each.dataset for each in stored if each.dataset in new])
        repair.warn_of_lost()
        return with_repair(files, name, progress, update, repair=repair)


def _stored_run(files: Files, name: str) -> tuple[RunRecord | None, list[Dataset]]:
    if (run := find_run(files.database, name)) is None:
        return None, []
    with Store.open(files.database) as store:
        return run, store.datasets(name)


def _feature_width(run: RunRecord) -> int | None:
    """The width of an imported run's features, or None if it has none."""
    width: int | None = run.members[0].network.get("width") if run.members else None
    return width


def _class_names(run: RunRecord | None) -> list[str] | None:
    names = list(run.class_names) if run else []
    return None if names == numbered(len(names)) else names


# Reading the files


def _check_names(inputs: Sequence[Input]) -> None:
    names = [each.dataset for each in inputs]
    for name, each in zip(names, inputs, strict=True):
        check_name("dataset", name)
        if each.role not in (ID, CALIBRATION) and [*names, ID, CALIBRATION].count(name) > 1:
            raise UserError(
                f"The name {name!r} belongs to another dataset. Give {each} its own: "
                f"{option(str(each.role), {NAME: FILE})}."
            )


def _read_inputs(
    job: LogitImport, existing: RunRecord | None, stored: list[Dataset], progress: Progress
) -> _InputFiles:
    names = job.classes or (None if job.overwrite else _class_names(existing))
    read = {}
    for each in job.inputs:
        read[each.dataset] = file = read_outputs(each, LOGITS, names, progress)
        names = names or file.classes
    names = names or _class_names(existing)
    fit = read_outputs(job.fit, FEATURES, names, progress) if job.fit else None
    replaces_all = job.overwrite and all(each.dataset in read for each in stored)
    is_joining = existing and existing.method == METHOD and not (replaces_all or fit)
    if (
        existing
        and is_joining
        and not _feature_width(existing)
        and any(e.features for e in read.values())
    ):
        progress.note(
            f"The run {job.run!r} has no features, so these are not used. To use them, import all "
            f"of its datasets with features in one command, with {option('overwrite', True)}."
        )
        read = {name: replace(file, features=None, heads=None) for name, file in read.items()}
    return _InputFiles(read, fit)


def _planned_dataset(given: Input, file: OutputFile) -> PlannedDataset:
    assert given.role is not None
    name = given.path.name if given.path else file.where
    return PlannedDataset(
        given.dataset, given.role, file.samples, file.where, file.fingerprint, file.labels,
        origin=lambda sample: f"{name}#{sample}",
    )  # fmt: skip


def _warn_of_identical_members(file: OutputFile, progress: Progress) -> None:
    if file.logits is None:
        return
    values = file.logits.values
    identical = [
        f"{one + 1} and {other + 1}"
        for one, other in combinations(range(len(values)), 2)
        if (values[one][0] == values[other][0]).all() and np.array_equal(values[one], values[other])
    ]
    if identical:
        progress.warn(
            f"Members {comma_list(identical)} of {file.where} are identical.", TrainingWarning
        )


# Creating the run, or extending a stored one


def _new_run(job: LogitImport, given: _InputFiles, existing: RunRecord | None) -> RunRecord:
    """Build the run record for these files. With fit data alone, `existing` supplies the rest."""
    first = given.files[0]
    if given.datasets:
        assert first.logits
        classes, probabilities = first.logits.values.shape[2], job.probabilities
    else:
        assert existing
        classes = len(existing.class_names)
        probabilities = existing.scoring.from_probabilities
    names = job.classes or next((file.classes for file in given.files if file.classes), None)
    if names is not None and len(names) != classes:
        raise UserError(f"There are {len(names)} class names, and {classes} logits a sample.")
    for file in given.files:
        _check_matches(file, first, classes, names)
    for file in given.datasets.values():
        _check_kind(file, probabilities)
    network = {}
    if first.features:
        width = first.features.values.shape[2]
        network = {"imported": True, "head": "imported", "width": width, "head_gives_logits": False}
    return RunRecord(
        job.run,
        METHOD,
        list(names or numbered(classes)),
        [Member(number, network=network) for number in range(1, first.members + 1)],
        findings=RunFindings(versions=versions()),
        scoring=ScoreSettings.newest(from_probabilities=probabilities).stored(),
    )


def _check_matches(
    file: OutputFile, first: OutputFile, classes: int, names: Sequence[str] | None
) -> None:
    if file.members != first.members or (file.logits and file.logits.values.shape[2] != classes):
        raise UserError(
            f"{file.where} is shaped {file.arrays[0].values.shape}, for {first.members} members "
            f"and {classes} classes. All files must agree in these, on the axes (members, "
            "samples, classes)."
        )
    widths = [each.features and each.features.values.shape[2] for each in (file, first)]
    if widths[0] != widths[1]:
        own, other = (f"features of width {each}" if each else "no features" for each in widths)
        raise UserError(
            f"{file.where} has {own}, and {first.where} has {other}. Give every file an array "
            "named `features` from the same layer, or give none of them one."
        )
    if file.classes and list(file.classes) != list(names or ()):
        raise UserError(f"{file.where} has other class names than the run, or another order.")
    if file.labels is not None and file.labels.max() >= classes:
        raise UserError(
            f"{file.where} has the label {file.labels.max()}, and {classes} classes. Labels count "
            "from 0."
        )


def _check_kind(file: OutputFile, probabilities: bool) -> None:
    assert file.logits
    if file.logits.kind and not probabilities:
        raise UserError(
            f"The rows of {file.where} are {file.logits.kind}, not logits, so energy would be "
            f"meaningless. Give logits, or add {option('probabilities', True)} to leave out the "
            "scores that need them."
        )
    if probabilities and not file.logits.kind:
        raise UserError(
            f"The rows of {file.where} don't sum to 1. Leave out {option('probabilities')}."
        )


def _run_to_update(
    job: LogitImport, files: Files, old: RunRecord | None, stored: list[Dataset], new: RunRecord
) -> RunRecord:
    """The existing run if the files are compatible with it, or `new` if it may be overwritten."""
    if old is None:
        return new
    difference = _difference(old, new)
    if difference is None and _feature_width(old) == _feature_width(new):
        return old if _class_names(old) else replace(old, class_names=new.class_names)
    names = [each.dataset for each in job.inputs]
    others = [each.dataset for each in stored if each.dataset not in names]
    # `overwrite` is also used for single datasets, so limit when it may replace the whole run.
    may_replace = old.method == METHOD and (ID in names if difference else names and not others)
    if may_replace and job.overwrite:
        return new
    width = (
        f"with features of width {_feature_width(old)}"
        if _feature_width(old)
        else "without features"
    )
    remedy = f"first delete it with `{command('remove', old.run)}`"
    if may_replace:
        remedy = f"add {option('overwrite', True)} to replace it"
    raise UserError(
        f"These outputs don't fit the run {old.run!r}, which already exists {difference or width}. "
        f"Check the files, choose another name, or {remedy}, with "
        f"{describe_contents(files, old.run)}."
    )


def _difference(old: RunRecord, new: RunRecord) -> str | None:
    """Why the new logits are incompatible with the existing run, or None."""
    classes = len(old.class_names)
    if old.method != METHOD:
        return f"with the method {old.method}"
    if (len(old.members), classes) != (len(new.members), len(new.class_names)):
        return f"with {len(old.members)} members and {classes} classes"
    if old.scoring.from_probabilities != new.scoring.from_probabilities:
        return f"made of {'probabilities' if old.scoring.from_probabilities else 'logits'}"
    names = [_class_names(old), _class_names(new)]
    return "with other class names" if all(names) and names[0] != names[1] else None


def _datasets(
    job: LogitImport,
    files: Files,
    run: RunRecord,
    stored: list[Dataset],
    new: Mapping[str, PlannedDataset],
    progress: Progress,
) -> list[PlannedDataset]:
    """The stored datasets and the new ones."""
    planned = {}
    for old in stored:
        if old.dataset in new and not job.overwrite:
            # The store may hold the only copy of imported outputs, so replacing them needs
            # `overwrite`, even if the new outputs come from the same path.
            check_replacement(run, old, new[old.dataset], follows_source=False)
        with Store.open(files.database) as store:
            planned[old.dataset] = stored_dataset(store, run.run, old)
    planned |= {name: as_validation_if_tuned_on(run, each, progress) for name, each in new.items()}
    return list(planned.values())


def _with_head(run: RunRecord, heads: list[Head] | None) -> RunRecord:
    if heads is None:
        return run
    members = [replace(m, network={**m.network, "head_gives_logits": True}) for m in run.members]
    digest = key([array_key(head_array(each)) for each in heads])
    return replace(run, members=members, fitting=replace(run.fitting, imported_heads=digest))


def _with_fit(
    job: LogitImport, files: Files, run: RunRecord, file: OutputFile | None, progress: Progress
) -> RunRecord:
    if file is None:
        return run
    fit = FitData(
        source=file.where,
        fingerprint=file.fingerprint,
        samples=file.samples,
        labels=None if file.labels is None else array_key(file.labels),
        folder=files.relative(files.run_folder(run.run) / "fit" / key(file.fingerprint)),
    )
    old = run.fitting.fit
    if old and (old.fingerprint, old.labels) != (fit.fingerprint, fit.labels) and not job.overwrite:
        raise UserError(
            f"The run already has other fit data, from {old.source}. Add "
            f"{option('overwrite', True)} to replace it, which changes its feature scores."
        )
    if file.labels is not None and (file.labels == NO_LABEL).any():
        report_unlabelled(file.labels, "row {}".format, run, progress)
    return run.with_fit(fit)


def _check_heads(
    files: Files, run: RunRecord, given: _InputFiles, datasets: list[PlannedDataset]
) -> None:
    """Raise if the run's last layers, given now or earlier, don't reproduce the logits."""
    if not run.members[0].network.get("head_gives_logits"):
        return
    heads = given.heads or [stored_head(files, run, member) for member in run.members]
    raw = not run.scoring.from_probabilities
    for member, head in zip(run.members, heads, strict=True):
        number = member.member
        for file in given.files:
            if file.logits and file.features:
                h, z = (each.rows(number, 0, SHARD) for each in (file.features, file.logits))
                check_head(head, h, z, f"The logits of {file.where}", not file.logits.kind)
        for dataset in [each for each in datasets if given.heads and each.origin is None]:
            outputs = dataset.outputs(files, run)
            with suppress(DamagedFileError):  # damage is reported by the repair step
                h, z = (outputs.read(member, 0, name) for name in (FEATURES, LOGITS))
                check_head(head, h, z, f"The stored logits of {dataset.name!r}", raw)


# Duplicate samples


def _with_sampling(
    files: Files, run: RunRecord, given: _InputFiles, datasets: list[PlannedDataset]
) -> list[PlannedDataset]:
    """Group identical samples, and leave out those that also occur in a conflicting role."""
    in_files = {file.fingerprint: file for file in given.files}

    kind = FEATURES if _feature_width(run) else LOGITS

    def described(title: str, role: str, fingerprint: str, outputs: Outputs) -> ImageSet:
        file, digests = in_files.get(fingerprint), None
        array = file and (file.features or file.logits)
        shards = (
            array.rows(1, *outputs.span(n)) if array else outputs.read(run.members[0], n, kind)
            for n in outputs.shards
        )
        with suppress(DamagedFileError):  # damage is reported by the repair step
            digests = _row_digests(shards, fingerprint)
        return ImageSet(title, role, fingerprint, digests, is_new=file is not None, imported=True)

    sets = [described(repr(e.name), e.role, e.fingerprint, e.outputs(files, run)) for e in datasets]
    if fit := run.fitting.fit:
        outputs = fit_outputs(files, fit, "float32")
        sets.append(described("the fit data", TRAINING, fit.fingerprint, outputs))
    checked = []
    for dataset, own in zip(datasets, sets, strict=False):
        is_known = dataset.origin or all(each.digests is not None for each in sets)
        if own.digests is not None and is_known:
            dataset = replace(
                dataset, known_sampling=imported_sampling(run.run, dataset, own, sets)
            )
        checked.append(dataset)
    return checked


def _row_digests(shards: Iterable[Array], fingerprint: str) -> Digests:
    """Hash each sample's outputs. Imported runs have no pixels to hash."""
    hashes: list[bytes] = []
    for shard in shards:
        rows = shard.astype(np.float32)
        words = np.sort(rows.view(np.uint16), kind="stable")
        distinct = np.count_nonzero(np.diff(words, prepend=np.uint16(0)), axis=1)
        for row, count in zip(rows, distinct, strict=True):
            unique = f"{fingerprint} {len(hashes)}".encode()
            hashes.append(
                hashlib.sha256(row.data if count >= _MIN_DISTINCT_WORDS else unique).digest()[:8]
            )
    return np.frombuffer(b"".join(hashes), np.uint64)


# Writing


def _write_all(
    files: Files,
    run: RunRecord,
    given: _InputFiles,
    new: Mapping[str, PlannedDataset],
    stored: list[Dataset],
    progress: Progress,
) -> None:
    published = {each.fingerprint for each in stored}
    for name, file in given.datasets.items():
        if (
            _write_shards(file, new[name].outputs(files, run), run)
            and file.fingerprint in published
        ):
            progress.note(f"Rebuilt missing or damaged files: the outputs of {name!r}.")
    for member, head in zip(run.members, given.heads or (), strict=False):
        save_array(imported_head_path(files, run, member), head_array(head))
    if given.fit and (fit := run.fitting.fit):
        _write_shards(given.fit, fit_outputs(files, fit, "float32"), run)
        if given.fit.labels is not None:
            save_array(fit_labels_path(files, fit), given.fit.labels)


def _write_shards(file: OutputFile, outputs: Outputs, run: RunRecord) -> bool:
    """Store the shards that are missing or damaged, and return whether there were any."""
    missing = [
        (member, shard, name, path)
        for member in run.members
        for shard in outputs.shards
        for name, path in outputs.paths(member, shard).items()
        if not is_intact(outputs.read, member, shard, name)
    ]
    for member, shard, name, path in missing:
        start, stop = outputs.span(shard)
        if name == FEATURES and file.features:
            rows = file.features.rows(member.member, start, stop).astype(np.float32)
        elif file.logits:
            rows = file.logits.rows(member.member, start, stop)
        else:  # fit data without logits: store NaN, since no built-in score reads them
            rows = np.full((stop - start, len(run.class_names)), np.nan, np.float32)
        save_array(path, rows)
    return bool(missing)
