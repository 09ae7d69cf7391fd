import pytest

from tests.optional_scores import write_shifted, write_store
from tests.stored import copy_store


@pytest.fixture(scope="session")
def every_score(tmp_path_factory):
    """The folder of a store with all opt-in scores, and its networks. Tests leave it as it is."""
    folder = tmp_path_factory.mktemp("every-score")
    write_shifted(outliers := folder / "outliers.npy", 6)
    return folder, write_store(folder, "--with", "all", "--outliers", outliers)


@pytest.fixture
def full_run(every_score, db, project):
    """A copy of that store's run, for a test to change."""
    copy_store(every_score[0] / "ood.duckdb", db)
    return project["run"]
