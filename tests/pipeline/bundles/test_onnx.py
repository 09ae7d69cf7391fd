"""When a bundle has an ONNX form, and that `Detector` then runs it."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from pipeline import Detector, UserError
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


def test_it_is_the_default_where_the_extra_is_installed(
    project, own_store, stored, passes, tmp_path, monkeypatch
):
    project[RUN].calibrate("avg_energy")
    returned = project[RUN].export(tmp_path / "b", "avg_energy")
    for detector in (returned, Detector(tmp_path / "b")):
        passes.clear()
        found = detector.detect(own_store / "id.npz")
        assert passes
        assert found.score == pytest.approx(stored("id", "avg_energy"), abs=1e-5)
    monkeypatch.setattr("pipeline.bundles.export.has_onnx", lambda: False)
    project[RUN].export(tmp_path / "b", "avg_energy", overwrite=True)
    assert not (tmp_path / "b/detector.onnx").exists()


def test_a_score_that_onnx_lacks_runs_on_torch(cli, own_store, db, stored, tmp_path):
    code = tmp_path / "mine.py"
    code.write_text("def odd(logits):\n    return logits.abs().sum(-1).digamma()\n")
    cli("rescore", RUN, "--custom-score", f"{code}:odd")
    cli("calibrate", RUN, "--score", "avg_odd")
    export = ["export", RUN, tmp_path / "b", "--score", "avg_odd"]
    assert "has no ONNX form" in cli(*export, "--onnx", code=2).err
    assert not (tmp_path / "b").exists()
    assert "has no ONNX form" in cli(*export).err
    assert not (tmp_path / "b/detector.onnx").exists()
    found = Detector(tmp_path / "b").detect(own_store / "id.npz")
    assert found.score == pytest.approx(stored("id", "avg_odd", path=db), abs=1e-4)


class Standardising(nn.Module):
    def forward(self, x):
        return x / x.std((1, 2, 3), keepdim=True)


def test_a_networks_nan_is_not_hidden(project, tmp_path, monkeypatch):
    torch.manual_seed(0)
    body = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(784, 3)
    network = nn.Sequential(Standardising(), *body).eval()
    run = project.register("r", network, size=16, mean=0, std=1)
    run.score(calibration=samples.make_images(60)[0], device="cpu").calibrate("energy")
    found = run.export(tmp_path / "b", "energy").detect(np.zeros((16, 16, 3), np.uint8))
    assert np.isnan(found.score).all()
    assert found.ood.all()
    # Whether its kernels keep NaN depends on the CPU.
    exact = onnxruntime.InferenceSession.run
    monkeypatch.setattr(
        onnxruntime.InferenceSession, "run", lambda *given: [*map(np.nan_to_num, exact(*given))]
    )
    with pytest.raises(UserError, match="NaN for a blank image"):
        run.export(tmp_path / "c", "energy", onnx=True)
