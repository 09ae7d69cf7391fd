"""Counts of what `score`, `Detector` and `train` ask of a GPU. test_counts.py runs them."""

import threading
import time

import numpy as np
import pytest
import torch
from PIL import Image

from pipeline import Detector, Project
from pipeline.models.network import Normalise
from pipeline.models.predictors import Backbone
from store.db import thumbnails
from tests.gpu import simulated
from tests.gpu.counting import counting
from tests.samples import as_input, make_images, tiny_network

DEVICE = simulated.NAME
PREPROCESS = {"size": 16, "mean": 0.5, "std": 0.25}
QUICK = {"device": DEVICE, "batch_size": 8}

pytestmark = pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")


@pytest.fixture(scope="module", autouse=True)
def device():
    return simulated.install()


def register(project, members, name="run", **settings):
    networks = [tiny_network(seed) for seed in range(members)]
    return project.register(name, networks, **PREPROCESS, **settings)


def logits_of(members, images):
    return np.stack([tiny_network(seed)(as_input(images)).numpy() for seed in range(members)])


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """The counts of one job at two batch sizes, and its run."""
    project, counted = Project(tmp_path_factory.mktemp("jobs") / "ood.duckdb", quiet=True), {}
    for size in (32, 8):
        run = register(project, 2, f"run{size}")
        with counting() as counted[size]:
            sets = {"id": make_images(19)[0], "fit": make_images(13, seed=1)}
            run.score(**sets, with_=["odin", "patch_knn"], device=DEVICE, batch_size=size)
    return counted, run


def test_one_thread_and_one_shape_serve_every_pass_and_job(jobs):
    counted, run = jobs
    [(thread, shape)] = counted[8].convolutions
    assert shape == (8, 3, 16, 16)
    assert counted[32].convolutions == {(thread, (32, 3, 16, 16))}
    np.testing.assert_allclose(run.logits("id"), logits_of(2, make_images(19)[0]), atol=1e-5)


def test_a_batch_is_waited_for_once_and_not_by_the_thread_that_queues(jobs):
    counted, _ = jobs
    # Two more of id and one of the fit data for both members, and two for each member's ODIN.
    more_batches = 2 + 1 + 2 * 2
    assert len(counted[8].waits) - len(counted[32].waits) == more_batches
    assert not dict(counted[8].waits).keys() & dict(counted[8].convolutions).keys()


def test_choosing_some_outputs_adds_no_copy_or_wait(project):
    counts = []
    for name, outputs in {"all": None, "some": [2, 0, 1]}.items():
        run = register(project, 1, name, outputs=outputs)
        with counting() as counted:
            run.score(id=make_images(16)[0], **QUICK)
        counts.append((len(counted.uploads), len(counted.waits)))
    assert counts[0] == counts[1]
    expected = logits_of(1, make_images(16)[0])[..., [2, 0, 1]]
    np.testing.assert_allclose(run.logits("id"), expected, atol=1e-5)


def test_the_next_batch_is_queued_during_a_wait(project, monkeypatch):
    event, queued, overlapped = torch.get_device_module(DEVICE).Event, threading.Semaphore(0), []
    forward, wait, lock = Backbone.forward, event.synchronize, threading.Lock()

    def slow_wait(self):
        with lock:
            if not overlapped:
                overlapped.append(all(queued.acquire(timeout=20) for _ in range(2)))
        wait(self)

    monkeypatch.setattr(Backbone, "forward", lambda *given: queued.release() or forward(*given))
    monkeypatch.setattr(event, "synchronize", slow_wait)
    register(project, 1).score(id=make_images(16)[0], **QUICK)
    assert overlapped == [True]


def test_a_member_is_charged_its_own_time_without_the_padding(project, monkeypatch):
    clock, seconds, forward = [0.0], iter([8.0, 24.0] * 2), Backbone.forward

    def slow(*given):
        clock[0] += next(seconds)
        return forward(*given)

    run = register(project, 2)
    monkeypatch.setattr(Backbone, "forward", slow)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    run.score(id=make_images(10)[0], **QUICK)
    stored = project.sql("SELECT seconds_per_image FROM members ORDER BY member")
    assert stored.seconds_per_image.tolist() == pytest.approx([1, 3])


def test_out_of_memory_halves_the_one_shape(project):
    def limit(module, inputs):
        if isinstance(module, Normalise) and len(inputs[0]) > 5:
            raise torch.OutOfMemoryError

    run, images = register(project, 1), make_images(11)[0]
    with torch.nn.modules.module.register_module_forward_pre_hook(limit), counting() as counts:
        run.score(id=images, **QUICK)
    assert [shape[0] for _, shape in counts.convolutions] == [4]
    np.testing.assert_allclose(run.logits("id"), logits_of(1, images), atol=1e-5)


def test_small_images_go_to_the_device_whole_and_give_what_the_cpu_stores(tmp_path):
    # The second batch has two sizes, and the third has large images.
    sides = [10] * 8 + [10, 10, 12] + [10] * 5 + [40] * 3
    images = [Image.fromarray(make_images(1, n, side)[0][0]) for n, side in enumerate(sides)]
    stored = []
    for device in ("cpu", DEVICE):
        project = Project(tmp_path / f"{device}.duckdb", quiet=True)
        run = register(project, 1, resize=19, interpolation="bicubic")
        with counting() as counts:
            run.score(
                id=images, fit=make_images(12, 1), with_="patch_knn", **QUICK | {"device": device}
            )
        [folder] = run._files.root.glob("runs/*/data/*")
        distances = run.scores(dataset="id", score="avg_patch_knn").value
        stored.append((run.logits("id"), distances, thumbnails.read_shard(folder, 0, len(images))))
    assert [shape for _, shape in counts.uploads].count((8, 10, 10, 3)) == 1
    expected, found = stored
    np.testing.assert_allclose(found[0], expected[0], atol=1e-5)
    np.testing.assert_allclose(found[1], expected[1], atol=1e-5)
    assert found[2].equals(expected[2]), "digests, sizes, thumbnails and signatures"


def test_a_detector_keeps_one_thread_and_waits_once_a_batch(project, tmp_path, monkeypatch):
    run, images = register(project, 1), make_images(20)[0]
    run.score(calibration=make_images(80, seed=2), id=images, device="cpu").calibrate("avg_energy")
    expected = run.export(tmp_path / "bundle", "avg_energy", onnx=False).detect(images)
    detector = Detector(tmp_path / "bundle", device=DEVICE)
    monkeypatch.setattr(type(detector._bundle), "batch_size", 8)
    with counting() as counts:
        found = [detector.detect(each).score for each in (images, images, images[:1])]
    assert len(dict(counts.convolutions)) == 1
    assert len(counts.waits) == 3 + 3 + 1
    np.testing.assert_allclose(np.concatenate(found), np.resize(expected.score, 41), atol=1e-5)


OUTLIERS = {"outliers": make_images(9, seed=2)[0], "outlier_jitter": 0.5}
TRAININGS = {
    "oe": OUTLIERS | {"augment": "resized-crop", "optimiser": "adamw"},
    "bnn": {},
    "bayes-oe": OUTLIERS | {"temperature": 1e-20},  # the device draws other noise
}


def train(project, name, method, steps, device=DEVICE):
    """An epoch of 4 images a step, and about as many batches of validation."""
    sets = {"data": make_images(4 * steps + 1), "validation": make_images(5 * steps, seed=1)}
    settings = {"members": 1, "epochs": 1, "batch_size": 4, "learning_rate": 0.001}
    settings |= sets | PREPROCESS | TRAININGS[method]
    return project.train(name, method=method, arch=tiny_network(0), device=device, **settings)


@pytest.mark.parametrize("method", TRAININGS)
def test_a_training_step_neither_waits_nor_copies_and_has_one_shape(project, method):
    found = []
    for steps in (1, 5):
        with counting() as counts:
            train(project, f"run{steps}", method, steps)
        [(trainer, _)] = counts.convolutions
        found.append((len(counts.waits), sum(thread is trainer for thread, _ in counts.uploads)))
    assert found[0] == found[1]


def test_small_images_are_augmented_for_several_steps_at_once_as_on_the_cpu(project, monkeypatch):
    monkeypatch.setattr("pipeline.training.batches._CHUNK_PIXELS", 3 * 8 * 16 * 16)
    with counting() as counts:
        runs = [train(project, each, "bayes-oe", 5, each) for each in ("cpu", DEVICE)]
    corners = [shape for _, shape in counts.uploads if shape[1:] == (2,)]
    assert corners == [(12, 2), (12, 2), (8, 2), (8, 2)]
    expected, found = (run.training()[["loss", "accuracy", "validation_accuracy"]] for run in runs)
    np.testing.assert_allclose(found, expected, rtol=1e-5)
