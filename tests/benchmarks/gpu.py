"""How busy a GPU is kept, on made-up JPEGs, so that it needs no data."""

import statistics
import subprocess
import warnings

import numpy as np
import torch
from PIL import Image
from torchvision import datasets, transforms

from pipeline import Project
from pipeline.runtime.prefetching import cores
from tests import real
from tests.benchmarks.measure import device, seconds_of
from tests.benchmarks.scoring import random_resnet50

DISTINCT, MEMBERS = 64, 3


def _write_photos(folder, count):
    """Smooth pictures with some grain, of ImageNet's usual size and about its bytes."""
    rng = np.random.default_rng(0)
    for index in range(count):
        path = folder / f"{index % 2}/{index:05d}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        if index >= DISTINCT:
            path.hardlink_to(path.with_name(f"{index % DISTINCT:05d}.jpg"))
            continue
        smooth = Image.fromarray(rng.integers(0, 200, (12, 16, 3), np.uint8)).resize((500, 375))
        Image.fromarray(smooth + rng.integers(0, 50, (375, 500, 1), np.uint8)).save(
            path, quality=90
        )


def _watched(work):
    """Its seconds, and the mean of nvidia-smi's readings of the GPU's utilisation meanwhile."""
    if device().type != "cuda":
        return seconds_of(work), "no GPU"
    which = f"--id=GPU-{torch.cuda.get_device_properties().uuid}"
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=200"]
    with subprocess.Popen(["nvidia-smi", which, *query], stdout=subprocess.PIPE, text=True) as smi:
        try:
            seconds = seconds_of(work)
        finally:
            smi.terminate()
        readings = [int(word) for word in smi.stdout.read().split() if word.isdecimal()]
    return seconds, f"GPU {statistics.mean(readings):.0f}% busy" if readings else "no readings"


def _loader(folder, steps):
    steps = [*steps, transforms.ToTensor(), transforms.Normalize(real.MEAN, real.STD)]
    images = datasets.ImageFolder(folder, transforms.Compose(steps))
    return torch.utils.data.DataLoader(images, 128, num_workers=cores(), pin_memory=True)


def _plain_scoring(folder):
    networks = [random_resnet50(seed).to(device()) for seed in range(MEMBERS)]
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for batch, _ in _loader(folder, [transforms.Resize(256), transforms.CenterCrop(224)]):
            images = batch.to(device(), non_blocking=True)
            torch.stack([network(images) for network in networks]).cpu()


def _plain_training(folder):
    network = random_resnet50(0).train().to(device())
    optimiser = torch.optim.SGD(network.parameters(), 0.001, 0.9)
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    for images, labels in _loader(folder, steps):
        with torch.autocast(device().type, torch.bfloat16, enabled=device().type == "cuda"):
            logits = network(images.to(device(), non_blocking=True))
        loss = torch.nn.functional.cross_entropy(logits.float(), labels.to(device()))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    loss.item()


def gpu(folder):
    warnings.simplefilter("ignore")
    count, photos = 20_000 if device().type == "cuda" else 16, folder / "photos"
    _write_photos(photos, count)
    project = Project(folder / "db", quiet=True)
    networks = [random_resnet50(seed) for seed in range(MEMBERS)]
    run = project.register("run", networks, size=224, resize=256, mean=real.MEAN, std=real.STD)
    training = {"arch": "resnet50", "members": 1, "epochs": 1, "learning_rate": 0.001}
    jobs = {
        f"`score`, {MEMBERS} ResNet-50s": (
            lambda: run.score(id=photos, ignore_labels=True),
            lambda: _plain_scoring(photos),
        ),
        "`train`, an epoch of ResNet-50": (
            lambda: project.train("new", data=photos, **training),
            lambda: _plain_training(photos),
        ),
    }
    for name, sides in jobs.items():
        (ours, our_use), (plain, their_use) = map(_watched, sides)
        print(f"  {name}, on {count:,} JPEGs\n    ours: {ours:.1f} s, {our_use}")
        print(f"    a DataLoader and an eager loop: {plain:.1f} s, {their_use}")
        print(f"    => {plain / ours:.2f} times as fast", flush=True)
