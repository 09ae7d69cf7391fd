import pytest
from safetensors.torch import load_file

from tests.samples import write_noise, write_npz


@pytest.fixture
def train(cli, tmp_path):
    data, outliers = write_npz(tmp_path / "train.npz"), write_noise(tmp_path / "outliers.npy")

    def run(name, *flags, method="ensemble", code=0):
        given = ["--data", data, "--method", method, "--batch-size", 20, "--epochs", 4]
        given += ["--outliers", outliers] if "oe" in method else []
        return cli("train", name, *given, *flags, code=code)

    return run


@pytest.fixture
def weights(db, query):
    def of(run):
        paths = query("SELECT weights FROM members WHERE run = ? ORDER BY member", run)
        return [load_file(db.with_name("ood.duckdb.files") / path) for (path,) in paths]

    return of
