"""Stored pickles name our own symbols, which must stay loadable.

`pickles-2.tar.xz` was written by release 0.1.0 on Python 3.11, and is never written again. It has a
store of format 2, and a bundle of each of its two runs:

- `new-head`: a new head on a live module that contains DataParallel and TorchScript;
- `custom`: the same, with a custom score given as a live function under `torch.compile`.
"""

import json
import sys
import tarfile
from pathlib import Path

import pytest
import torch

from pipeline import Detector

SYMBOLS = {
    "pipeline.models.structure": ["Serial", "same", "scripted", "_deep_copy", "tensor"],
    "pipeline.models.new_head": ["WithHead"],
    "pipeline.scoring.custom_code": ["Holder"],
}
NEW_IMAGES = "builtin:digits::classes=2-3::sample=8"
HAS_BYTECODE = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="The custom score is stored as Python 3.11's bytecode."
)
RUNS = [("new-head", "avg_energy"), pytest.param("custom", "avg_margin", marks=HAS_BYTECODE)]


@pytest.fixture
def expected(tmp_path):
    """Unpacks the fixture, whose store becomes `db`. Gives each bundle's verdicts."""
    with tarfile.open(Path(__file__).with_name("pickles-2.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return json.loads((tmp_path / "expected.json").read_text())


def test_the_fixture_names_every_symbol(expected, tmp_path):
    pickles = b"".join(path.read_bytes() for path in tmp_path.glob("*.files/**/*.module"))
    for module, names in SYMBOLS.items():
        for name in (module, *names):
            assert bytes([len(name)]) + name.encode() in pickles


@pytest.mark.parametrize(("run", "score"), RUNS)
def test_the_run_gives_the_same_scores(expected, cli, query, run, score):
    thresholds = query("SELECT run, threshold FROM thresholds ORDER BY run")
    cli("score", run, "--ood", f"new={NEW_IMAGES}")
    rows = query(
        "SELECT value FROM scores WHERE dataset = 'new' AND score = ? ORDER BY sample", score
    )
    assert [value for (value,) in rows] == pytest.approx(expected[run]["score"], abs=1e-4)
    assert query("SELECT run, threshold FROM thresholds ORDER BY run") == thresholds != []


@pytest.mark.parametrize(("run", "score"), RUNS)
def test_the_bundle_is_rebuilt_with_the_same_verdicts(expected, tmp_path, monkeypatch, run, score):
    attempts = []

    def refuse(*arguments):
        attempts.append(arguments)
        raise RuntimeError("Another version of torch wrote this program.")

    monkeypatch.setattr(torch.export, "load", refuse)
    found = Detector(tmp_path / run, trust_code=True).detect(NEW_IMAGES)
    assert attempts
    for name, values in expected[run].items():
        assert getattr(found, name).tolist() == pytest.approx(values, abs=1e-4)
