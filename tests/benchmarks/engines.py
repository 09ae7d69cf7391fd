"""`score` and `Detector` against onnxruntime, on five networks. The engines are for the CPU."""

import os
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
import onnxruntime
import timm
import torch
from PIL import Image

from pipeline import Detector, Project
from pipeline.device import CPU, Compute, has_bfloat16
from pipeline.models.engines.graphs import export_program
from pipeline.models.engines.int8 import int8_engine
from pipeline.models.engines.onnx import to_onnx
from pipeline.models.engines.pytorch import fastest_torch_engine
from pipeline.models.engines.selection import seconds_per_image
from pipeline.models.members import load_network
from pipeline.models.network import probe_images
from pipeline.progress import Progress
from pipeline.runtime.prefetching import MANY_IMAGES
from pipeline.scoring import forward
from store.db.files import Files
from store.db.reader import find_run
from tests import real
from tests.benchmarks.measure import in_turns, real_data, seconds_of
from tests.benchmarks.scoring import random_resnet50

IMAGENET = {"size": 224, "resize": 256, "mean": real.MEAN, "std": real.STD}
CALIBRATION = 64


def _cifar(project):
    networks = list(real.networks(real_data()))
    return project.register("run", networks, size=32, mean=real.MEAN, std=real.STD)


def _of_timm(name, project):
    torch.manual_seed(0)
    return project.register("run", timm.create_model(name), **IMAGENET)


def _dinov2(project):
    data = real.load(real_data(), "cifar10-train-15k", 40)
    backbone = {"arch": "hf:facebook/dinov2-small", "frozen": True, "members": 1}
    return project.train("run", data=(data[0], data[1] % 2), device="cpu", **backbone)


# Each network, as many images as take a few seconds, and those of a small job. Both jobs decode
# alike, in processes or on threads.
NETWORKS = {
    "cifar": (_cifar, 1024, MANY_IMAGES),
    "resnet50": (lambda project: project.register("run", random_resnet50(0), **IMAGENET), 64, 16),
    "vit-s": (partial(_of_timm, "vit_small_patch16_224"), 64, 16),
    "convnext-t": (partial(_of_timm, "convnext_tiny"), 64, 16),
    "dinov2-s": (_dinov2, 64, 16),
}


class Onnxruntime:
    """A run's networks as `torch.onnx.export` gives them, with all of its optimisations."""

    def __init__(self, database):
        files = Files(database)
        networks = [load_network(files, "run", m) for m in find_run(database, "run").members]
        self.preprocess = networks[0].spec.preprocess
        programs = [export_program(each, (probe_images(self.preprocess),)) for each in networks]
        models = [to_onnx(each, ["images"], ["logits", "features"]) for each in programs]
        self.bytes = sum(map(len, models))
        self.cores = torch.get_num_threads()
        self._sessions = {n: [self._session(m, n) for m in models] for n in {1, self.cores}}

    @staticmethod
    def _session(model, threads):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Else one network's idle threads spin, and hold up the next one's.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return onnxruntime.InferenceSession(model, options)

    def inputs(self, pixels):
        mean, std = (np.float32(each) for each in (self.preprocess.mean, self.preprocess.std))
        return np.ascontiguousarray(((pixels / np.float32(255) - mean) / std).transpose(0, 3, 1, 2))

    def logits(self, inputs, threads):
        return np.stack([each.run(None, {"images": inputs})[0] for each in self._sessions[threads]])

    def of_many(self, inputs, threads, batch_size):
        batches = np.array_split(inputs, len(inputs) // batch_size)
        with ThreadPoolExecutor(self.cores // threads) as pool:
            return np.concatenate(list(pool.map(partial(self.logits, threads=threads), batches)), 1)

    def of_file(self, path, threads=1):
        with Image.open(path) as picture:
            pixels = self.preprocess.crop(picture.convert("RGB"))
        return self.logits(self.inputs(pixels[None]), threads)

    def best_way(self, inputs):
        """The fastest of several batch sizes, with a batch on each core or all cores on one."""
        sizes = (1, 4) if inputs.shape[-1] > 64 else (8, 32, 64)
        ways = [(threads, size) for threads in self._sessions for size in sizes]
        some = inputs[: 2 * self.cores * sizes[-1]]
        return min(ways, key=lambda w: min(seconds_of(self.of_many, some, *w) for _ in range(2)))


def _images(count, shape, seed):
    """Crops of the photos, no two alike."""
    photos = [
        Image.open(each).convert("RGB") for each in sorted((real_data() / "photos").iterdir())
    ]
    corners = np.random.default_rng(seed).uniform(0, 40, (count, 2))
    boxes = [(*corner, *photos[n % len(photos)].size) for n, corner in enumerate(corners)]
    return np.stack([photos[n % len(photos)].resize(shape, box=box) for n, box in enumerate(boxes)])


def _scoring(run, peer, count, few):
    """Marginal time: that of a larger job less that of a small one, with the engines set up."""
    load, loaded = forward.load_predictor, {}

    def once(files, name, members, *arguments):
        if members[0].digest not in loaded:
            loaded[members[0].digest] = load(files, name, members, *arguments)
        return loaded[members[0].digest]

    side = peer.preprocess.resize
    pixels = _images(count + few, (side, side), seed=1)
    inputs = peer.inputs(np.stack([peer.preprocess.crop(Image.fromarray(each)) for each in pixels]))
    score = partial(run.score, no_fit=True, engine="fastest", device="cpu")

    def job(images):
        seconds = seconds_of(score, shift={"more": images})
        np.save(run._files.root / "logits.npy", run.logits("more"))
        run.remove(dataset="more")
        return seconds

    with mock.patch.object(forward, "load_predictor", once):
        score(id=pixels[:4, ::-1])
        way = peer.best_way(inputs)
        ours, theirs = in_turns(
            lambda: -job(pixels[:few]) + job(pixels),
            lambda: seconds_of(peer.of_many, inputs[few:], *way),
        )
    found, expected = np.load(run._files.root / "logits.npy"), peer.logits(inputs[:4], peer.cores)
    np.testing.assert_allclose(found[:, :4], expected, 0, 1e-4 * np.abs(expected).max())
    form = next(iter(loaded.values())).engine.form
    _row(f"`score`, on {form}", ours / count, theirs / count, f"{way[0]} threads, batch {way[1]}")


def _detecting(run, peer, folder):
    photo = sorted((real_data() / "photos").iterdir())[0]
    side = peer.preprocess.resize
    run.score(calibration=_images(CALIBRATION, (side, side), seed=0), no_fit=True, device="cpu")
    run.calibrate("avg_energy")
    run.export(folder / "bundle", "avg_energy")
    detectors = {"as exported": Detector(folder / "bundle")}
    (folder / "bundle/detector.onnx").unlink()
    detectors["without ONNX"] = Detector(folder / "bundle")

    calls = 7 if side > 64 else 41

    def each_call(work):
        # Idle threads of either library spin for a while, and would slow the other.
        time.sleep(0.3)
        return float(np.median([seconds_of(work, photo) for _ in range(calls)]))

    threads = min({1, peer.cores}, key=lambda n: each_call(partial(peer.of_file, threads=n)))
    sides = [*(each.detect for each in detectors.values()), partial(peer.of_file, threads=threads)]
    *ours, theirs = in_turns(*(partial(each_call, work) for work in sides))
    energy = -torch.tensor(peer.of_file(photo)).double().logsumexp(-1).mean(0)
    for (name, detector), seconds in zip(detectors.items(), ours, strict=True):
        np.testing.assert_allclose(detector.detect(photo).score, energy, 1e-4)
        _row(f"`Detector` on one JPEG, {name}", seconds, theirs, f"{threads} threads")


def _row(what, ours, theirs, how):
    times = f"{1e3 * ours:.1f} ms an image, onnxruntime ({how}) {1e3 * theirs:.1f}"
    print(f"    {what}: {times} => {theirs / ours:.2f} times as fast", flush=True)


def _runs(folder, names=NETWORKS):
    """Each network's name, with its run and its store. OOD_NETWORKS narrows them."""
    warnings.simplefilter("ignore")
    for name in os.environ.get("OOD_NETWORKS", " ".join(names)).split():
        print(f"  {name}", flush=True)
        database = folder / name / "ood.duckdb"
        database.parent.mkdir()
        run = NETWORKS[name][0](Project(database, quiet=True))
        yield name, run, database


def engines(folder):
    print("  the median of five turns (target 0.95, and then 1.15)")
    for name, run, database in _runs(folder):
        _scoring(run, Onnxruntime(database), *NETWORKS[name][1:])


def detector(folder):
    print("  the median of five turns (target 0.95)")
    for name, run, database in _runs(folder):
        _detecting(run, Onnxruntime(database), folder / name)


def bfloat16(folder):
    if not has_bfloat16(CPU):
        print("  skipped, since this CPU lacks bfloat16 instructions")
        return
    print("  forward passes of the last member, the median of five turns")
    for _, _, database in _runs(folder):
        network = load_network(Files(database), "run", find_run(database, "run").members[-1])
        sides = [fastest_torch_engine(network, Compute(CPU), reduced) for reduced in (False, True)]
        batches = [probe_images(network.spec.preprocess, each.batch_size) for each in sides]
        pairs = zip(sides, batches, strict=True)
        exact, reduced = in_turns(*(partial(seconds_per_image, *each) for each in pairs))
        times = f"{1e3 * reduced:.2f} ms an image, in float32 {1e3 * exact:.2f}"
        print(f"    {times} => {exact / reduced:.2f} times as fast", flush=True)


def int8(folder):
    print("  forward passes, the median of five turns (targets 1.4 times, and a third of the size)")
    for name, run, database in _runs(folder, ("dinov2-s", "vit-s")):
        _quantised(run, Onnxruntime(database), Files(database), folder / name / "bundle")


def _quantised(run, peer, files, bundle):
    """The peer's file has the network alone, and the bundle's also has the score."""
    pixels = _images(CALIBRATION, peer.preprocess.shape, seed=0)
    run.score(calibration=pixels, no_fit=True, precision="int8").calibrate("avg_energy")
    run.export(bundle, "avg_energy")
    [member] = find_run(files.database, "run").members
    network = load_network(files, "run", member)
    engine = int8_engine(files, "run", member, network, Compute(CPU), Progress())
    inputs = peer.inputs(pixels[: 8 * peer.cores])
    way, batch = peer.best_way(inputs), torch.from_numpy(inputs[:8])
    ours, theirs = in_turns(
        partial(seconds_per_image, engine, batch),
        lambda: seconds_of(peer.of_many, inputs, *way) / len(inputs),
    )
    found, expected = engine(batch)[0].numpy(), peer.logits(inputs[:8], peer.cores)[0]
    assert np.linalg.norm(found - expected) < 0.3 * np.linalg.norm(expected)
    _row("int8", ours, theirs, f"float32, {way[0]} threads, batch {way[1]}")
    size = (bundle / "detector.onnx").stat().st_size
    sizes = f"{size / 1e6:.1f} MB, in float32 {peer.bytes / 1e6:.1f}"
    print(f"    detector.onnx: {sizes} => {size / peer.bytes:.2f} of the size", flush=True)
