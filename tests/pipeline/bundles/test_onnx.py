"""When a bundle has an ONNX form, and that `Detector` then runs it."""

import os
import re
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from pipeline import Detector, UserError
from pipeline.models.engines.graphs import export_program
from pipeline.models.engines.onnx import TensorSession, to_onnx
from tests import samples
from tests.bundles import RUN

pytestmark = pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")


@pytest.fixture
def passes(monkeypatch):
    """A list that grows whenever onnxruntime runs a model."""
    run, calls = onnxruntime.InferenceSession.run, []

    def counted(*arguments):
        calls.append(1)
        return run(*arguments)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", counted)
    return calls


def test_it_is_the_default_where_the_extra_is_installed_whatever_its_size(
    project, own_store, stored, passes, tmp_path, monkeypatch
):
    project[RUN].calibrate("avg_energy")
    monkeypatch.setattr("pipeline.bundles.onnx_model.MOST_INLINE_BYTES", 1000)
    returned = project[RUN].export(tmp_path / "b", "avg_energy")
    assert (tmp_path / "b/detector.onnx.data").stat().st_size > 1000
    images = samples.as_input(np.load(own_store / "id.npz")["images"]).contiguous().numpy()
    alone = onnxruntime.InferenceSession(tmp_path / "b/detector.onnx").run(None, {"images": images})
    assert alone[1] == pytest.approx(stored("id", "avg_energy"), abs=1e-5)
    for detector in (returned, Detector(tmp_path / "b")):
        passes.clear()
        found = detector.detect(own_store / "id.npz")
        assert passes
        assert found.score == pytest.approx(stored("id", "avg_energy"), abs=1e-5)
    monkeypatch.setattr("pipeline.bundles.export.has_onnx", lambda: False)
    project[RUN].export(tmp_path / "b", "avg_energy", overwrite=True)
    assert not list(tmp_path.glob("b/*onnx*"))


@pytest.mark.slow
def test_a_score_that_onnx_lacks_runs_on_torch(cli, own_store, db, stored, tmp_path):
    code = tmp_path / "mine.py"
    code.write_text("def odd(logits):\n    return logits.abs().sum(-1).digamma()\n")
    cli("rescore", RUN, "--custom-score", f"{code}:odd")
    cli("calibrate", RUN, "--score", "avg_odd")
    export = ["export", RUN, tmp_path / "b", "--score", "avg_odd"]
    assert re.search("has no ONNX form.* --no-onnx", cli(*export, "--onnx", code=2).err)
    assert not (tmp_path / "b").exists()
    assert "has no ONNX form" in cli(*export).err
    assert not (tmp_path / "b/detector.onnx").exists()
    found = Detector(tmp_path / "b").detect(own_store / "id.npz")
    assert found.score == pytest.approx(stored("id", "avg_odd", path=db), abs=1e-4)


class ByBrightest(nn.Module):
    def forward(self, x):
        return (x + 1) / (x + 1).amax((1, 2, 3), keepdim=True)


def test_a_networks_nan_is_not_hidden(project, tmp_path, monkeypatch):
    torch.manual_seed(0)
    body = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(784, 3)
    network = nn.Sequential(ByBrightest(), *body).eval()
    run = project.register("r", network, size=16, mean=0.5, std=0.5)
    run.score(calibration=samples.make_images(60)[0], device="cpu").calibrate("energy")
    for onnx in (None, False):
        detector = run.export(tmp_path / "b", "energy", onnx=onnx, overwrite=True)
        found = detector.detect(np.zeros((16, 16, 3), np.uint8))
        assert np.isnan(found.score).all()
        assert found.ood.all()
    # Whether its kernels keep NaN depends on the CPU.
    exact = onnxruntime.InferenceSession.run
    monkeypatch.setattr(
        onnxruntime.InferenceSession, "run", lambda *given: [*map(np.nan_to_num, exact(*given))]
    )
    with pytest.raises(UserError, match="NaN for a blank image"):
        run.export(tmp_path / "c", "energy", onnx=True)


class LogSumExps(nn.Module):
    def forward(self, x):
        rows = x[:, 0, 0].double()
        return rows.logsumexp(-1), x[:, 0].logsumexp((1, 2), keepdim=True)


def test_logsumexp_holds_at_the_extremes():
    inf = torch.inf
    rows = [[-inf, -800, -900], [-inf, -740, -900], [-inf] * 3, [inf, 0, 1], [900, 899, 0]]
    images = torch.tensor(rows)[:, None, None]
    session = TensorSession(to_onnx(export_program(LogSumExps(), (images,)), ["x"], ["a", "b"]))
    torch.testing.assert_close(session(images), LogSumExps()(images))


FORKING = """
import os, signal, sys, numpy as np, torch
from pipeline import Detector

torch.set_num_threads(2)
detector, image = Detector(sys.argv[1]), np.zeros((16, 16, 3), np.uint8)
with torch.device("meta"):
    before = detector.detect(image).score
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
if os.fork() == 0:
    signal.alarm(60)
    sys.exit(0 if detector.detect(image).score == before else 1)
sys.exit(os.wait()[1] != 0)
"""


@pytest.mark.slow
def test_a_detector_works_under_any_default_device_and_after_a_fork(bundle):
    environment = {name: value for name, value in os.environ.items() if "ORT_" not in name}
    command = [sys.executable, "-c", FORKING, bundle]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
