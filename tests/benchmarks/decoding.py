"""Decoding JPEGs for a network that costs nothing, against a DataLoader."""

import shutil
import statistics
import time
import warnings

import torch
from torchvision import datasets, transforms

from pipeline.data.batches import in_batches
from pipeline.data.preprocess import Preprocess
from pipeline.data.references import data_ref
from pipeline.device import Compute, choose_device, own_torch_settings
from pipeline.models.predictors import Output
from pipeline.progress import Progress
from pipeline.runtime.prefetching import cores
from pipeline.scoring.inference import (
    BatchedPredictor,
    BatchRequest,
    PredictorCall,
    decode_ahead,
    infer,
    load_size,
)
from tests import real
from tests.benchmarks.measure import in_turns, real_data, seconds_of

PHOTOS_A_CORE, BATCH = 640, 32


class Idle:
    preprocess = Preprocess(size=224, resize=256, mean=real.MEAN, std=real.STD)
    thread_safe, batch_size = True, 8

    def __call__(self, images):
        return {Output("logits", 0): images[:, :, 0, 0].clone()}


def _ours(folder, device):
    """All that `score` does with the files: checking, hashing, decoding and thumbnails."""
    source, preprocesses = data_ref(folder).open(), [Idle.preprocess]
    size = load_size(preprocesses, Compute(device, Idle.batch_size))
    batches = in_batches(0, len(source), size)
    requests = [BatchRequest(source, each, preprocesses, thumbnails=True) for each in batches]
    with decode_ahead(requests, device) as decoded:
        predictor = BatchedPredictor(Idle(), device, size)
        results = infer(
            ((each, [PredictorCall(predictor)]) for each in decoded), [predictor], device
        )
        assert sum(len(each.decoded.jpegs) for each in results) == len(source)


def _loader(folder, device, workers):
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    steps.append(transforms.Normalize(real.MEAN, real.STD))
    images = datasets.ImageFolder(folder, transforms.Compose(steps))
    pinned = device.type == "cuda"
    for batch, _ in torch.utils.data.DataLoader(
        images, BATCH, num_workers=workers, pin_memory=pinned
    ):
        Idle()(batch.to(device)).popitem()[1].cpu()


def decoding(folder):
    warnings.filterwarnings("ignore", "This DataLoader will create")
    photos, count = sorted((real_data() / "photos").iterdir()), PHOTOS_A_CORE * cores()
    (folder / "0").mkdir()
    for index in range(count):
        shutil.copy(photos[index % len(photos)], folder / f"0/{index:05d}.jpg")
    shares = []

    def ours():
        started = time.process_time()
        seconds = seconds_of(_ours, folder, device)
        shares.append((time.process_time() - started) / seconds)
        return seconds

    with own_torch_settings():
        device = choose_device("auto", Progress())
        counts = {max(1, cores() - 1), cores(), cores() + 1, 2 * cores()}
        workers = min(counts, key=lambda each: seconds_of(_loader, folder, device, each))
        mine, theirs = in_turns(ours, lambda: seconds_of(_loader, folder, device, workers))
    print(f"  {count:,} JPEGs to 224 px, the median of five turns")
    print(f"  ours: {count / mine:,.0f} a second")
    print(f"  a DataLoader with {workers} workers: {count / theirs:,.0f} a second")
    print(f"  => {theirs / mine:.2f} times as fast (target 0.95)")
    busy = statistics.median(shares)
    print(f"  => the main process is busy {busy:.0%} of the time (target under 15%)")
