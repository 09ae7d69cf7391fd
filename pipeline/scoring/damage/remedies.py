"""What to tell a user whose stored outputs are missing or damaged."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.data.references import IN_MEMORY
from store.db.checksums import DamagedFileError
from store.records import CALIBRATION, ID, Dataset, RunRecord
from store.tuning import given_as
from store.wording import FILE, SOURCE, command


def giving_again(run: RunRecord, dataset: Dataset) -> str:
    """The remedy for outputs that the store cannot rebuild by itself."""
    imported = not run.has_networks
    where: str = SOURCE
    if imported:
        where = dataset.source if Path(dataset.source).is_file() else FILE
    role = given_as(run, dataset)
    given = {role: where if role in (ID, CALIBRATION) else {dataset.dataset: where}}
    if dataset.corruption:
        given = {"id": SOURCE}
    if imported:
        probabilities = run.scoring.get("from_probabilities") or None
        line = command("import_logits", run.run, **given, probabilities=probabilities)
        first = f"Import them again with `{line}`"
    else:
        first = f"Give its images again with `{command('score', run.run, **given, overwrite=True)}`"
    return f"{first}, or drop it with `{command('remove', run.run, dataset=dataset.dataset)}`."


@contextmanager
def naming_the_remedy(run: RunRecord, dataset: Dataset | None = None) -> Iterator[None]:
    """Have an error for one of a run's files say which command repairs it."""
    try:
        yield
    except DamagedFileError as error:
        if dataset and not run.has_networks:
            remedy = f"Imported outputs cannot be rebuilt. {giving_again(run, dataset)}"
            raise DamagedFileError(error.path, remedy) from error
        if not run.has_networks and run.scoring.get("fit"):
            line = command("import_logits", run.run, fit=FILE)
            raise DamagedFileError(
                error.path, f"Import the fit data again with `{line}`."
            ) from error
        if again := _of_memory(run, dataset, error.path):
            raise DamagedFileError(error.path, f"Its images were in memory. {again}") from error
        raise error.of_run(run.run) from error


def _of_memory(run: RunRecord, dataset: Dataset | None, path: Path) -> str | None:
    """The remedy for a file that only images can give again, if the store cannot open those."""
    if not path.name.endswith(".features.npy") and not path.name.startswith("labels-"):
        return None
    if dataset:
        return giving_again(run, dataset) if dataset.source.startswith(IN_MEMORY) else None
    if (fit := run.scoring.get("fit")) and fit["source"].startswith(IN_MEMORY):
        return f"Give them again with `{command('score', run.run, fit=SOURCE)}`."
    return None
