"""Each job on the device that OOD_TEST_DEVICE names, against the same job on the CPU.

`make test-gpu` runs this on CUDA, and test_placement.py on a simulated device.
"""

import os

import numpy as np
import pytest
import torch

from pipeline import Detector, Project
from pipeline.training.optimisers import SGHMC
from tests.gpu import simulated
from tests.samples import make_images, write_npz

DEVICE = os.environ["OOD_TEST_DEVICE"]
IMAGES, HELD = make_images(24, seed=1), make_images(80, seed=2)
NOISE = np.random.default_rng(0).integers(0, 256, (16, 16, 16, 3), np.uint8)
TRAINING = {"arch": "cnn", "epochs": 2, "batch_size": 32, "precision": "float32"}
# A GPU draws other random numbers, so the samplers are compared with next to no noise.
COLD = {"members": 2, "cycles": 1, "temperature": 1e-12, "learning_rate": 0.01}
METHODS = {
    "ensemble": {"members": 1, "learning_rate": 0.01},
    "oe": {"outliers": NOISE, "outlier_jitter": 0.5, "learning_rate": 0.01},
    "bnn": COLD,
    "bayes-oe": {"outliers": NOISE, "scaled_output": True, **COLD},
}

pytestmark = pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")


@pytest.fixture(scope="module", autouse=True)
def device():
    if DEVICE == simulated.NAME:
        yield simulated.install()
    else:
        assert torch.cuda.is_available(), "torch finds no GPU"
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_npz(tmp_path_factory.mktemp("data") / "train.npz", 96)


@pytest.fixture(scope="module")
def twins(data):
    """The same two networks, with every score: from the CPU, and from the device."""
    runs = []
    for device in ("cpu", DEVICE):
        project = Project(data.with_name(f"{device}.duckdb"), quiet=True)
        run = project.train("run", data=data, members=2, dropout=0.2, device="cpu", **TRAINING)
        sets = {"id": IMAGES, "calibration": HELD, "ood": {"noise": NOISE}}
        runs.append(run.score(**sets, with_="all", device=device))
    return runs


def assert_close(found, expected, share):
    np.testing.assert_allclose(found, expected, 0, share * float(np.abs(expected).max()))


def assert_same_scores(run, expected):
    ours, theirs = (each.scores().fillna({"member": 0}) for each in (run, expected))
    keys = ["dataset", "score", "member", "sample"]
    both = ours.merge(theirs, on=keys, validate="1:1")
    assert len(both) == len(ours) == len(theirs)
    for name, rows in both.groupby("score"):
        # The sign of a gradient, or a neighbour, can turn on rounding.
        slack = 1e-3 * rows.value_y.abs().max()
        assert ((rows.value_x - rows.value_y).abs() <= slack).mean() > 0.95, name


def test_the_device_is_not_the_cpu():
    with pytest.raises(RuntimeError, match="two devices"):
        torch.ones(2, device=DEVICE) + torch.ones(2)


@pytest.mark.parametrize("method", METHODS)
def test_training(project, data, method):
    settings = {"data": data, "validation": IMAGES, "method": method} | TRAINING | METHODS[method]
    runs = [project.train(device, device=device, **settings) for device in ("cpu", DEVICE)]
    expected, found = (run.score(id=IMAGES, no_fit=True, device="cpu") for run in runs)
    # cuDNN trains with TF32, which keeps 10 bits.
    assert_close(found.logits("id"), expected.logits("id"), 0.05)


def test_the_sampler_finds_a_gaussian():
    point = torch.zeros(4000, device=DEVICE, requires_grad=True)
    noise = torch.Generator(DEVICE).manual_seed(0)
    sampler = SGHMC([point], lr=0.02, data_size=1, friction=0.2, generator=noise)
    for _ in range(150):
        point.grad = (point.detach() - 3) / 4
        sampler.step()
    assert point.mean().item() == pytest.approx(3, abs=0.15)
    assert point.var().item() == pytest.approx(4, rel=0.1)


def test_every_score(twins):
    expected, found = twins
    assert_close(found.logits("id"), expected.logits("id"), 1e-4)
    assert {"mahalanobis", "vim", "odin", "adascale", "dice"} <= set(found.scores().score)
    assert_same_scores(found, expected)
    if DEVICE == simulated.NAME:
        assert {"_linalg_eigh.default", "topk.default"} <= simulated.USED


def test_a_threshold_outlasts_scoring_again_on_the_cpu(twins):
    run = twins[1].rescore(as_="again", drop_score=["odin", "adascale"], device=DEVICE)
    run.calibrate("avg_mahalanobis")
    run.rescore(knn_k=2, device="cpu")
    assert len(Project(run._files.database).sql("FROM thresholds WHERE run = 'again'")) == 1


@pytest.mark.parametrize("by", ["dropout", "laplace", "views"])
def test_members_from_one_network(project, data, by):
    one = project.train("one", data=data, members=1, dropout=0.2, device="cpu", **TRAINING)
    expected, found = (
        one.expand(device, by=by, members=2, device=device).score(
            id=IMAGES, no_fit=True, device=device
        )
        for device in ("cpu", DEVICE)
    )
    assert_close(found.logits("id"), expected.logits("id"), 0.05 if by == "laplace" else 1e-4)


@pytest.mark.parametrize("score", ["mutual_information", "avg_fused", "avg_knn"])
def test_bundles(twins, tmp_path, score):
    run = twins[0]
    run.calibrate(score)
    expected = run.export(tmp_path / "bundle", score, onnx=False).detect(IMAGES[0])
    detector = Detector(tmp_path / "bundle", device=DEVICE)
    assert detector._bundle.thread_safe, "it had to be rebuilt"
    found = detector.detect(IMAGES[0])
    assert_close(found.score, expected.score, 1e-3)
    assert found.prediction.tolist() == expected.prediction.tolist()


def test_a_custom_score_may_use_numpy(twins):
    def spread(features):
        return features.numpy().std(-1)

    dropped = ["odin", "adascale"]
    run = twins[1].rescore(as_="mine", custom_score=spread, drop_score=dropped, device=DEVICE)
    found = run.scores(dataset="id", score="spread", member=1).value
    assert_close(found, run.features("id").std(-1), 1e-6)


if DEVICE == "cuda":

    def test_a_bundle_in_bfloat16(project, data, tmp_path):
        run = project.train("run", data=data, members=1, **TRAINING)
        run = run.score(calibration=HELD, id=IMAGES, no_fit=True, precision="bfloat16")
        run.calibrate("energy", member=1)
        run.export(tmp_path / "bundle", "energy", member=1)
        found = Detector(tmp_path / "bundle", device=DEVICE).detect(IMAGES[0])
        assert_close(found.score, run.scores(dataset="id", score="energy").value, 0.02)
