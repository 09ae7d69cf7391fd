"""Reading, copying and editing stores, through the public API or as any DuckDB client would."""

import shutil
import tarfile
from pathlib import Path

import duckdb
import numpy as np

from pipeline import Project

FORMATS = Path(__file__).with_name("formats")


def values(run, dataset, score, member=None):
    """One score of every sample of a dataset, in sample order."""
    rows = run.scores(dataset=dataset, score=score, **({"member": member} if member else {}))
    return rows.sort_values("sample")["value"].to_numpy()


def copy_store(source, database):
    """Copy a database and the folder beside it."""
    shutil.copy(source, database)
    shutil.copytree(f"{source}.files", f"{database}.files")


def unpack(fixture, folder):
    """Unpack a stored format's fixture, such as "format-1". Its store is `ood.duckdb`."""
    with tarfile.open(FORMATS / f"{fixture}.tar.xz") as archive:
        archive.extractall(folder, filter="data")


def edit(database, sql):
    with duckdb.connect(database) as connection:
        connection.execute(sql)


def write_nothing(database):
    """Add a run and remove it, which creates the store or migrates it to the current format."""
    Project(database, quiet=True).import_logits("passing", id=3 * np.eye(2)[None] - 1).remove()


def add_unscored_member(database):
    """Give each run one more member, which has scored nothing."""
    edit(
        database,
        "INSERT INTO _store.members_data (run_id, member, network) "
        "SELECT run_id, max(member) + 1, any_value(network) FROM _store.members_data GROUP BY 1",
    )
