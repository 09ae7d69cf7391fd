"""Training against a plain loop, a first epoch against a later one, and samplers against SGD."""

import itertools
import multiprocessing
import os
import shutil
import statistics
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from pipeline.progress import Progress, Task
from store.db.reader import Store
from tests.benchmarks.measure import command, compare, device, measure, real_data

ARCH, EPOCHS, BATCH, TEST_IMAGES = "wrn-10-1", 4, 128, 5000
PHOTOS_A_CORE = 5000


class Pictures:
    """As torchvision's CIFAR10 class serves them."""

    def __init__(self, images, labels, transform):
        self.images, self.labels, self.transform = images, labels, transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        from PIL import Image

        return self.transform(Image.fromarray(self.images[index])), int(self.labels[index])


def _plain_training(clock, workers, steps=None):
    import torch
    from torchvision import transforms

    from pipeline.models.architectures import find_architecture
    from tests import real

    torch.multiprocessing.set_start_method("fork", force=True)
    torch.manual_seed(1)
    augment = [transforms.RandomHorizontalFlip(), transforms.RandomCrop(32, 4)]
    augment += [transforms.ToTensor(), transforms.Normalize(real.MEAN, real.STD)]
    data = Pictures(*real.load(real_data(), "cifar10-train-15k"), transforms.Compose(augment))
    options = {"num_workers": workers, "persistent_workers": workers > 0, "drop_last": True}
    loader = torch.utils.data.DataLoader(data, BATCH, shuffle=True, **options)
    network = find_architecture(ARCH).build(10).to(device())
    sgd = torch.optim.SGD(network.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(sgd, EPOCHS * len(loader))
    with clock.running():
        for x, y in itertools.islice((batch for _ in range(EPOCHS) for batch in loader), steps):
            sgd.zero_grad()
            loss = torch.nn.functional.cross_entropy(network(x.to(device())), y.to(device()))
            loss.backward()
            sgd.step()
            schedule.step()
        loss.item()
    if steps:
        return None
    images, labels = real.load(real_data(), "cifar10-test", TEST_IMAGES)
    with torch.no_grad():
        parts = [network.eval()(x.to(device())).cpu() for x in real.normalised(images).split(BATCH)]
    return float((torch.cat(parts).argmax(-1).numpy() == labels).mean())


def training(folder):
    from pipeline.runtime.prefetching import cores
    from tests import real

    print(f"  {ARCH}, {EPOCHS} epochs of 15,000 CIFAR-10 images, batch {BATCH}")
    counts = [count for count in (0, 1, 2, 4, 8, 16) if count <= cores()]
    workers = min(counts, key=lambda count: measure(_plain_training, count, 40).seconds)
    plain = measure(_plain_training, workers)
    images, labels = real.load(real_data(), "cifar10-test", TEST_IMAGES)
    np.savez(folder / "test.npz", images=images, labels=labels)
    flags = ["--data", real_data() / "cifar10-train-15k.npz", "--arch", ARCH, "--members", 1]
    flags += ["--epochs", EPOCHS, *real.NORMALISATION, "--db", folder / "db"]
    ours = measure(command, "train", "run", *flags)
    measure(command, "score", "run", "--id", folder / "test.npz", "--no-fit", "--db", folder / "db")
    with Store.open(folder / "db") as store:
        accuracy = 1 - store.classification("run", "id")[0].error
    print(f"  test accuracy: ours {accuracy:.1%}, the baseline's {plain.result:.1%}")
    compare(ours, plain, f"a DataLoader with {workers} workers and an eager loop", 1.5)


def _now():
    """The wall time, and the CPU seconds of this process and of all its children so far."""
    ticks = sum(
        int(field)
        for child in multiprocessing.active_children()
        for field in Path(f"/proc/{child.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    )
    return np.array([time.perf_counter(), sum(os.times()[:4]) + ticks / os.sysconf("SC_CLK_TCK")])


class _Epochs(Progress, Task):
    """Notes the times in a training of two epochs.

    The second one's last steps are not timed, since their images were decoded ahead and no others
    follow.
    """

    def __init__(self):
        self._steps = self._done = 0

    @contextmanager
    def task(self, description, total, done=0):
        self._steps = total // 2
        yield self

    def status(self, text):
        if text.startswith("epoch 1/"):
            self.first_ended = _now()

    def advance(self, steps=1):
        self._done += steps
        if (timed := self._done - self._steps) == self._steps * 9 // 10:
            self.second = (_now() - self.first_ended) * self._steps / timed
        elif timed == self._steps:
            self.last_step = _now()


def _pooled_linear(num_classes):
    from torch import nn

    return nn.Sequential(nn.AvgPool2d(1, 16), nn.Flatten(), nn.Linear(3 * 14 * 14, num_classes))


def _first_and_later_epoch(_, folder):
    """The first includes all that precedes it but the imports, and all after the last step."""
    import pandas  # noqa: F401
    import torch._dynamo  # noqa: F401

    import pipeline.training.job  # noqa: F401
    from pipeline import Project

    warnings.simplefilter("ignore")
    project, times = Project(folder / f"{os.getpid()}.duckdb"), _Epochs()
    project._progress, started = times, _now()
    settings = {"arch": _pooled_linear, "size": 224, "batch_size": 32, "learning_rate": 0.001}
    project.train("run", data=folder / "photos", members=1, epochs=2, **settings)
    return times.first_ended - started + _now() - times.last_step, times.second


def epochs(folder, count=None):
    from pipeline.runtime.prefetching import cores

    photos, count = sorted((real_data() / "photos").iterdir()), count or PHOTOS_A_CORE * cores()
    paths = [folder / f"photos/{index % 2}/{index:05d}.jpg" for index in range(count)]
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if index < len(photos):
            shutil.copy(photos[index], path)
        else:
            path.hardlink_to(paths[index % len(photos)])
    print(f"  {count:,} JPEGs, resized crops of 224 px, and a linear network")
    ratios = []
    for _ in range(3):
        first, later = measure(_first_and_later_epoch, folder).result
        ratios.append(first / later)
        print(f"  the first epoch and all else: {first[0]:.1f} s; a later one: {later[0]:.1f} s")
    wall, cpu = np.median(ratios, 0)
    print(f"  => {wall:.2f} times the time, {cpu:.2f} times the CPU time (target at most 1.3)")


def _steps(_):
    import torch

    from pipeline.data.preprocess import Preprocess
    from pipeline.device import choose_device
    from pipeline.models.architectures import find_architecture
    from pipeline.progress import Progress
    from pipeline.training.loop import NetworkWithLoss, uses_bfloat16
    from pipeline.training.optimisers import make_optimiser
    from pipeline.training.settings import TrainSettings

    where, steps = choose_device("auto", Progress()), {}
    pixels = torch.randint(256, (64, 32, 32, 3), dtype=torch.uint8, device=where)
    labels = torch.randint(10, (64,), device=where)
    for method in ("ensemble", "bnn", "bayes-oe"):
        settings = TrainSettings.resolve({"data": "", "outliers": "", "method": method})
        body = find_architecture("wrn-40-2").build(10).to(memory_format=torch.channels_last)
        preprocess = Preprocess(size=32, resize=32, mean=0.5, std=0.25)
        model = NetworkWithLoss(body, preprocess, settings, uses_bfloat16(settings, where)).to(
            where
        )
        optimiser = make_optimiser(body, model.objective, settings, 50_000, torch.Generator(where))
        for group in optimiser.param_groups:
            group.update(lr=0.01, temperature=0.1)
        steps[method] = model, optimiser, labels[:32] if method == "bayes-oe" else labels, []
    for _ in range(11):
        for model, optimiser, known, seconds in steps.values():
            started = time.perf_counter()
            optimiser.zero_grad()
            model(known, pixels)[0].backward()
            optimiser.step()
            next(model.parameters()).flatten()[0].item()
            seconds.append(time.perf_counter() - started)
    return {method: statistics.median(step[-1][2:]) for method, step in steps.items()}


def sampler(_):
    measured = measure(_steps)
    sgd = measured.result.pop("ensemble")
    print(f"  WRN-40-2, 64 images, noise on; SGD: {sgd:.3f} s a step, {measured.megabytes:,.0f} MB")
    for method, seconds in measured.result.items():
        print(f"  => {method}: {seconds / sgd:.2f} times the time (target at most 1.1)")
