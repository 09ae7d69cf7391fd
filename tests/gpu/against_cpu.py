"""Each job on the device that OOD_TEST_DEVICE names, against the same job on the CPU.

`make test-gpu` runs this on CUDA, and test_placement.py on a simulated device. With `cpu` as
the device, it shows only that the checks themselves run.
"""

import os
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

from pipeline import Detector, Project
from pipeline.data.preprocess import Preprocess
from pipeline.data.resize import can_resize, resize_and_crop
from pipeline.models.predictors import Backbone
from pipeline.training.batches import TrainingBatches
from pipeline.training.optimisers import SGHMC
from tests.gpu import simulated
from tests.samples import as_input, make_images, tiny_network, write_npz

DEVICE = os.environ["OOD_TEST_DEVICE"]
SIDES = {"expected": "cpu", "found": DEVICE}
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
only_on_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs CUDA")


@pytest.fixture(scope="module", autouse=True)
def device():
    if DEVICE == simulated.NAME:
        yield simulated.install()
    else:
        assert DEVICE == "cpu" or torch.cuda.is_available(), "torch finds no GPU"
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_npz(tmp_path_factory.mktemp("data") / "train.npz", 96)


@pytest.fixture(scope="module")
def twins(data):
    """The same two networks, with every score: from the CPU, and from the device."""
    runs = []
    for side, device in SIDES.items():
        project = Project(data.with_name(f"{side}.duckdb"), quiet=True)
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


def register(project, name, members=2, **preprocess):
    networks = [tiny_network(seed) for seed in range(members)]
    return project.register(name, networks, **{"size": 16, "mean": 0.5, "std": 0.25} | preprocess)


def fall_behind():
    """Queue about 10 ms of work, so that the host runs ahead of the GPU and any race shows."""
    if DEVICE == "cuda":
        torch.cuda._sleep(20_000_000)


@pytest.mark.skipif(DEVICE == "cpu", reason="the device is the CPU")
def test_the_device_is_not_the_cpu():
    with pytest.raises(RuntimeError, match="two devices"):
        torch.ones(2, device=DEVICE) + torch.ones(2)


@pytest.mark.parametrize("method", METHODS)
def test_training(project, data, method):
    settings = {"data": data, "validation": IMAGES, "method": method} | TRAINING | METHODS[method]
    runs = [project.train(side, device=device, **settings) for side, device in SIDES.items()]
    expected, found = (run.score(id=IMAGES, no_fit=True, device="cpu") for run in runs)
    # cuDNN trains with TF32, which keeps 10 bits.
    assert_close(found.logits("id"), expected.logits("id"), 0.05)


@pytest.mark.parametrize("augment", ["flip-crop", "resized-crop"])
def test_every_training_step_gets_the_batch_that_it_gets_on_the_cpu(project, monkeypatch, augment):
    """`flip-crop` runs on the device, for several steps at once. Workers do `resized-crop`."""
    epoch, steps = TrainingBatches.epoch, []

    def recorded(*arguments):
        for step in epoch(*arguments):
            fall_behind()
            steps.append([each.clone() for each in (step.labels, *step.pixels)])
            yield step

    monkeypatch.setattr(TrainingBatches, "epoch", recorded)
    monkeypatch.setattr("pipeline.training.batches._CHUNK_PIXELS", 3 * 96 * 16 * 16)
    settings = TRAINING | METHODS["oe"] | {"arch": tiny_network(0).requires_grad_(), "size": 16}
    settings |= {"data": make_images(330), "mean": 0.5, "std": 0.25}
    for side, device in SIDES.items():
        project.train(side, method="oe", augment=augment, device=device, **settings)
    assert len(steps) == 2 * 20
    for expected, found in zip(steps[:20], steps[20:], strict=True):
        # Jitter, which only the outliers get, may round otherwise.
        for theirs, ours, slack in zip(expected, found, (0, 0, 1), strict=True):
            np.testing.assert_allclose(ours.cpu().int(), theirs.int(), 0, slack)


@only_on_cuda
@pytest.mark.parametrize("method", METHODS)
def test_no_training_step_after_the_first_waits_for_the_gpu(project, data, monkeypatch, method):
    epoch = TrainingBatches.epoch

    def strict(*arguments):
        for step in epoch(*arguments):
            yield step
            torch.cuda.set_sync_debug_mode("error")
        torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(TrainingBatches, "epoch", strict)
    settings = TRAINING | METHODS[method] | {"precision": "auto"}
    try:
        run = project.train("run", data=data, method=method, **settings)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert np.isfinite(run.training().loss).all()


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


def test_many_batches_in_flight_keep_their_rows(project, monkeypatch):
    """Three shards, the last of which ends in a padded batch."""
    images, forward = make_images(2100, seed=3)[0], Backbone.forward
    monkeypatch.setattr(Backbone, "forward", lambda *given: fall_behind() or forward(*given))
    run, started = register(project, "run"), time.perf_counter()
    run.score(id=images, fit=IMAGES, batch_size=64, device=DEVICE)
    seconds = time.perf_counter() - started
    for seed in range(2):
        network = tiny_network(seed)
        assert_close(run.logits("id")[seed], network(as_input(images)).numpy(), 1e-4)
        assert_close(run.features("id", seed + 1), network.features(as_input(images)).numpy(), 1e-4)
    # CUDA events time the members, in other units.
    each = project.sql("SELECT seconds_per_image FROM members").seconds_per_image
    assert each.min() > (1e-3 / 64 if DEVICE == "cuda" else 0)
    assert each.sum() * len(images) < seconds


@pytest.mark.parametrize("count", [1, 7, 9])
def test_padding_changes_no_image_s_logits(project, count):
    images = IMAGES[0][:count]
    run = register(project, "run", 1).score(id=images, batch_size=8, device=DEVICE)
    assert_close(run.logits("id")[0], tiny_network(0)(as_input(images)).numpy(), 1e-4)


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize(("shape", "resize"), [((32, 32), 224), ((96, 70), 256), ((256, 256), 232)])
def test_the_resize_equals_pillow_s(interpolation, shape, resize):
    preprocess = Preprocess(size=224, resize=resize, interpolation=interpolation, mean=0, std=1)
    images = np.random.default_rng(0).integers(0, 256, (2, *shape, 3), np.uint8)
    images[1] = 255 * (images[1] > 127)  # makes bicubic and Lanczos filters overshoot
    assert can_resize(preprocess, shape)
    found = resize_and_crop(torch.from_numpy(images).to(DEVICE), preprocess).cpu()
    np.testing.assert_array_equal(found, [preprocess.crop(Image.fromarray(x)) for x in images])


def test_patch_scores_of_images_that_the_device_resizes(project):
    sets = {"id": make_images(21, 4, size=12), "fit": make_images(30, 5, size=12)}
    expected, found = (
        register(project, side, resize=18, interpolation="bicubic").score(
            **sets, with_="patch_knn", batch_size=8, device=device
        )
        for side, device in SIDES.items()
    )
    assert_close(found.logits("id"), expected.logits("id"), 1e-4)
    assert "patch_knn" in set(found.scores().score)
    assert_same_scores(found, expected)


@only_on_cuda
def test_more_batches_add_no_hidden_wait(project):
    counts = []
    for size in (32, 8):
        run = register(project, f"run{size}")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                torch.ones(1, device=DEVICE).item()  # shows that waits are counted
                run.score(id=HELD, batch_size=size)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        counts.append(sum("synchronizing CUDA operation" in str(each.message) for each in caught))
    assert 0 < counts[1] <= counts[0]


@only_on_cuda
def test_a_batch_that_does_not_fit_is_halved(project):
    """One layer's output for the padded batch takes 2.5 GB."""
    expected = register(project, "expected", 1, size=224).score(id=IMAGES, device="cpu")
    torch.cuda.empty_cache()
    failures, limit = torch.cuda.memory_stats().get("num_ooms", 0), torch.cuda.memory_reserved()
    torch.cuda.set_per_process_memory_fraction((limit + 1.5e9) / torch.cuda.mem_get_info()[1])
    try:
        found = register(project, "found", 1, size=224).score(id=IMAGES, batch_size=1024)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failures
    assert_close(found.logits("id"), expected.logits("id"), 1e-4)


def test_a_threshold_outlasts_scoring_again_on_the_cpu(twins):
    run = twins[1].rescore(as_="again", drop_score=["odin", "adascale"], device=DEVICE)
    run.calibrate("avg_mahalanobis")
    run.rescore(knn_k=2, device="cpu")
    assert len(Project(run._files.database).sql("FROM thresholds WHERE run = 'again'")) == 1


@pytest.mark.parametrize("by", ["dropout", "laplace", "views"])
def test_members_from_one_network(project, data, by):
    one = project.train("one", data=data, members=1, dropout=0.2, device="cpu", **TRAINING)
    expected, found = (
        one.expand(side, by=by, members=2, device=device).score(
            id=IMAGES, no_fit=True, device=device
        )
        for side, device in SIDES.items()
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


def test_threads_share_a_detector(twins, tmp_path, monkeypatch):
    """Each call has several batches, of which the last is short."""
    twins[0].calibrate("avg_energy")
    reference = twins[0].export(tmp_path / "bundle", "avg_energy", onnx=False)
    detector, parts = Detector(tmp_path / "bundle", device=DEVICE), np.split(HELD[0], 4) * 2
    monkeypatch.setattr(type(detector._bundle), "batch_size", 8)
    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(lambda part: fall_behind() or detector.detect(part).score, parts))
    assert_close(np.concatenate(found), np.tile(reference.detect(HELD[0]).score, 2), 1e-4)


def test_a_custom_score_may_use_numpy(twins):
    def spread(features):
        return features.numpy().std(-1)

    dropped = ["odin", "adascale"]
    run = twins[1].rescore(as_="mine", custom_score=spread, drop_score=dropped, device=DEVICE)
    found = run.scores(dataset="id", score="spread", member=1).value
    assert_close(found, run.features("id").std(-1), 1e-6)


@only_on_cuda
def test_a_bundle_in_bfloat16(project, data, tmp_path):
    run = project.train("run", data=data, members=1, **TRAINING)
    run = run.score(calibration=HELD, id=IMAGES, no_fit=True, precision="bfloat16")
    run.calibrate("energy", member=1)
    run.export(tmp_path / "bundle", "energy", member=1)
    found = Detector(tmp_path / "bundle", device=DEVICE).detect(IMAGES[0])
    assert_close(found.score, run.scores(dataset="id", score="energy").value, 0.02)
