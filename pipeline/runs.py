"""Shared steps of the commands that change a run: naming, locking, publishing and removal."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from pipeline.progress import Progress
from store.analysis.calibration import recalibrate_command
from store.analysis.comparison import cache_paired_tests
from store.analysis.run_results import RunResults
from store.analysis.thresholds import Threshold, saved_thresholds
from store.db.files import DamagedFileError, Files, delete, key, read_json, write_json
from store.db.publish import publish
from store.db.reader import Store, find_run, set_aside_if_damaged
from store.db.writer import Writer
from store.errors import StoreWarning, UserError, comma_list, plural
from store.records import RunRecord
from store.wording import option

MAX_NAME = 200
MAX_MEMBERS = 999
_OBSOLETE = "obsolete.json"


def check_name(kind: str, name: str) -> None:
    """Raise unless `name` is non-blank, printable and at most `MAX_NAME` characters long."""
    if not name.strip() or len(name) > MAX_NAME or not name.isprintable():
        raise UserError(f"A {kind}'s name is 1 to {MAX_NAME} printable characters, not {name!r}.")


def describe_contents(files: Files, run: str) -> str:
    """Describe what replacing a run would delete, for a message."""
    with Store.open(files.database) as store:
        datasets = [repr(each.dataset) for each in store.datasets(run)]
        thresholds = saved_thresholds(store, run)
    parts = ["its members"]
    if datasets:
        parts.append(f"its datasets {', '.join(datasets)}")
    if thresholds:
        parts.append(f"its {plural(len(thresholds), 'threshold')}")
    return " and ".join(parts)


def already_exists(files: Files, run: RunRecord, difference: str) -> UserError:
    """Return the error for a command that would replace a run without `overwrite`."""
    return UserError(
        f"The run {run.run!r} already exists, {difference}. Choose another name, or add "
        f"{option('overwrite', True)} to replace it, which deletes "
        f"{describe_contents(files, run.run)}."
    )


def member_hashes(run: RunRecord) -> list[str]:
    """Return the hash of all of a run's members, then of each shorter prefix of them."""
    digests = [member.digest for member in run.members]
    return [key(digests[:count]) for count in range(len(digests), 0, -1)]


def stored_parent(files: Files, run: RunRecord) -> RunRecord | None:
    """Return the run that this one was initialised from, unless that was removed or replaced."""
    name = run.settings.init
    parent = find_run(files.database, name) if name and name != run.run else None
    if parent and run.findings.inputs and run.findings.inputs.init in member_hashes(parent):
        return parent
    return None


# Locking and publishing


def replace_damaged_store(files: Files, overwrite: bool, progress: Progress) -> None:
    """With `overwrite`, move a damaged database aside so that a new one is created."""
    if overwrite and (aside := set_aside_if_damaged(files)):
        progress.warn(
            f"{files.database} was damaged, and is set aside as {aside.name}. A new store starts "
            "without its runs.",
            StoreWarning,
        )


@contextmanager
def lock_run(files: Files, run: str, progress: Progress) -> Iterator[None]:
    """Lock a run for writing, and first finish the clean-up of any killed command."""
    waiting = f"Waiting for another command that is changing the run {run!r}."
    with files.lock_run(run, lambda: progress.note(waiting)):
        if (files.run_folder(run) / _OBSOLETE).exists():
            _delete_obsolete(files, run, _published_files(files, run))
        yield


def lock_run_to_read(files: Files, run: str, progress: Progress) -> AbstractContextManager[None]:
    """Lock a run while its files are read. A write-protected store needs no lock."""
    return nullcontext() if files.protected else lock_run(files, run, progress)


@contextmanager
def publishing(files: Files, run: str) -> Iterator[Writer]:
    """Open a writer for a locked run. After the commit, delete the files that became obsolete.

    Files that the database never referenced are kept: a killed command can resume from them.
    """
    with publish(files.database) as writer:
        if before := _in_use(writer, run):
            write_json(files.run_folder(run) / _OBSOLETE, sorted(before))
        yield writer
        writer.finish()
        cache_paired_tests(writer, run)
        after = _in_use(writer, run)
    _delete_obsolete(files, run, after)


def warn_of_lost_thresholds(
    files: Files, run: str, before: Sequence[Threshold], progress: Progress
) -> None:
    """Warn of thresholds in `before` that publishing dropped, and say how to set them again."""
    if not before:
        return
    with Store.open(files.database) as store:
        kept = {each.detection for each in saved_thresholds(store, run)}
        lost = [each for each in before if each.detection not in kept]
        possible = [e for e in lost if e.detection.series in store.series(run, e.dataset)]
        results = RunResults(store, run)
        lines = [f"  {recalibrate_command(results, each)}" for each in possible]
    if lines:
        them = "it" if len(lines) == 1 else "them"
        cause = f"The scores behind {plural(len(lines), 'threshold')} changed. Set {them} again:"
        progress.warn("\n".join([cause, *lines]), StoreWarning)
    if gone := dict.fromkeys(each.detection.score for each in lost if each not in possible):
        progress.warn(
            f"The run no longer has {comma_list(gone)}, so their thresholds are dropped too.",
            StoreWarning,
        )


def _in_use(store: Store, run: str) -> set[str]:
    """Return the files and folders that a run references."""
    if run not in store.run_names():
        return set()
    record, datasets = store.run(run), store.datasets(run)
    paths = [member.weights for member in record.members]
    paths += [member.network.get("shared") for member in record.members]
    paths += [each.folder for each in datasets] + [each.data.folder for each in record.fit_sets]
    paths += [Path(each.subsets).parent.as_posix() for each in datasets if each.subsets]
    return {path for path in paths if path}


def _published_files(files: Files, run: str) -> set[str]:
    if not files.database.exists():
        return set()
    with Store.open(files.database) as store:
        return _in_use(store, run)


def _delete_obsolete(files: Files, run: str, in_use: set[str]) -> None:
    """Delete the files that were in use before the last publishing, and no longer are."""
    folder = files.run_folder(run)
    if not (folder / _OBSOLETE).exists():
        return
    before: set[str] = set()
    with suppress(DamagedFileError):  # at worst, some unused files remain
        before = set(read_json(folder / _OBSOLETE))
    for path in [files.root / each for each in before - in_use]:
        if folder.resolve() in path.resolve().parents:
            delete(path)
    delete(folder / _OBSOLETE)


# Removal


def remove_run(files: Files, run: str, progress: Progress) -> None:
    """Remove a run's rows and files. It may have only files, left by a killed command."""
    if find_run(files.database, run) is None and not files.run_folder(run).exists():
        with Store.open(files.database) as store:
            store.run_id(run)
    with lock_run(files, run, progress):
        # The rows go first, so that the store never points at files that are gone.
        if find_run(files.database, run) is not None:
            with publish(files.database) as writer:
                writer.remove_run(run)
        delete(files.run_folder(run))


def remove_datasets(files: Files, run: str, datasets: Sequence[str], progress: Progress) -> None:
    """Remove some datasets of a run."""
    with Store.open(files.database) as store:
        store.run_id(run)
    with lock_run(files, run, progress), publishing(files, run) as writer:
        for dataset in dict.fromkeys(datasets):
            writer.remove_dataset(run, dataset)
