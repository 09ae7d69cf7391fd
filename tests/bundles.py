"""A small scored store, and a small bundle from it."""

import contextlib
import io

import pytest

from pipeline.cli import cli
from tests import samples

RUN = "tiny"


def command(database, *arguments):
    """Run a command on a store, outside any test's own fixtures. A mistake raises."""
    with contextlib.redirect_stdout(io.StringIO()):
        cli([*map(str, arguments), "--db", str(database)], standalone_mode=False)


def write_small_store(folder):
    """Two tiny members, scored and fitted on images that stay in the folder. Returns the store."""
    folder.mkdir(parents=True, exist_ok=True)
    database = folder / "ood.duckdb"
    command(database, "register", RUN, *samples.write_models(folder)[1])
    command(
        database, "score", RUN, "--knn-k", 3,
        "--id", samples.write_npz(folder / "id.npz", 90, seed=1),
        "--calibration", samples.write_npz(folder / "held.npz", 200, seed=2),
        "--fit", samples.write_npz(folder / "fit.npz", 240, seed=3),
        "--ood", samples.write_noise(folder / "static.npy"),
        "--ood", "gaussian::count=10",
    )  # fmt: skip
    return database


def write_small_bundle(database, folder, score="avg_knn", *choice, run=RUN, onnx=False):
    """Calibrate a score and export it. From the small store, that is under 200 KB."""
    command(database, "calibrate", run, "--score", score, *choice)
    form = "--onnx" if onnx else "--no-onnx"
    command(database, "export", run, folder, "--score", score, *choice, form)
    return folder


def assert_same_rows(found, expected, tolerance=1e-4):
    """Compare the JSON rows of two detectors. Their numbers may differ by rounding."""
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        numbers = {name: value for name, value in theirs.items() if isinstance(value, float)}
        assert ours == theirs | {n: pytest.approx(v, tolerance, 1e-5) for n, v in numbers.items()}
