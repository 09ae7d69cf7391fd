"""The two PyTorch loops that the GPU benchmark compares with: a plain one, and a tuned one."""

import math
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torchvision import datasets, transforms

from pipeline.models.architectures import find_architecture
from pipeline.runtime.prefetching import cores
from tests.benchmarks.measure import device
from tests.benchmarks.profiling import Timeline
from tests.benchmarks.training import Pictures
from tests.real import MEAN, STD

CLASSES, PLAIN_BATCH = 10, 128
SGD = {"momentum": 0.9, "weight_decay": 5e-4, "nesterov": True}
LEARNING_RATE = 0.01


@dataclass(frozen=True)
class Loop:
    """A DataLoader with pinned memory, and an eager loop.

    The plain loop scores in strict float32, in batches of 128. The tuned one scores in bfloat16, in
    batches that fill a GPU, and waits for the GPU only at the end. It also has channels-last,
    cudnn.benchmark and persistent workers. Both train in bfloat16 on a GPU, as ours does.
    """

    workers: int
    tuned: bool = False

    def run(self, job, timeline, limit=None):
        """Do the job, or its first `limit` batches. Returns the logits, or the last accuracy."""
        torch.backends.cudnn.benchmark = self.tuned
        with timeline.running():
            return (self._train if job.trains else self._score)(job, timeline, limit)

    @torch.no_grad()
    def _score(self, job, timeline, limit):
        networks = []
        for path in job.checkpoints:
            networks.append(self._network(job).eval())
            networks[-1].load_state_dict(torch.load(path))
        steps = [transforms.Resize(job.resize), transforms.CenterCrop(job.size)]
        steps = steps if job.kind == "JPEGs" else []
        loader = self._loader(job, steps, job.batch if self.tuned else min(job.batch, PLAIN_BATCH))
        torch.backends.cudnn.conv.fp32_precision, logits = "ieee", []
        with torch.autocast(device().type, torch.bfloat16, enabled=self.tuned):
            for images, _ in islice(loader, limit):
                images = self._on_device(images)
                found = torch.stack([network(images) for network in networks])
                logits.append(found if self.tuned else found.cpu())
                timeline.advance()
        return torch.cat(logits, 1).float().cpu().numpy()

    def _train(self, job, timeline, limit):
        torch.manual_seed(0)
        torch.backends.cudnn.conv.fp32_precision = "tf32"
        crop = transforms.RandomCrop(job.size, job.size // 8)
        if job.kind == "JPEGs":
            crop = transforms.RandomResizedCrop(job.size)
        steps = [crop, transforms.RandomHorizontalFlip()]
        network, loader = self._network(job), self._loader(job, steps, job.batch)
        optimiser = torch.optim.SGD(network.parameters(), LEARNING_RATE, **SGD)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, job.epochs * len(loader))
        for _ in range(1 if limit else job.epochs):
            correct = torch.zeros((), device=device())
            for images, labels in islice(loader, limit):
                labels = labels.to(device(), non_blocking=self.tuned)
                with torch.autocast(device().type, torch.bfloat16, enabled=device().type == "cuda"):
                    logits = network(self._on_device(images))
                optimiser.zero_grad()
                torch.nn.functional.cross_entropy(logits.float(), labels).backward()
                optimiser.step()
                schedule.step()
                correct += (logits.argmax(-1) == labels).sum()
                timeline.advance()
        return correct.item() / (len(loader) * job.batch)

    @property
    def _layout(self):
        return torch.channels_last if self.tuned else torch.contiguous_format

    def _network(self, job):
        return find_architecture(job.arch).build(CLASSES).to(device(), memory_format=self._layout)

    def _on_device(self, images):
        return images.to(device(), non_blocking=True).contiguous(memory_format=self._layout)

    def _loader(self, job, steps, batch):
        transform = transforms.Compose(
            [*steps, transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
        )
        if job.kind == "JPEGs":
            images = datasets.ImageFolder(job.data, transform)
        else:
            with np.load(job.data) as arrays:
                images = Pictures(arrays["images"], arrays["labels"], transform)
        return torch.utils.data.DataLoader(
            images,
            batch,
            shuffle=job.trains,
            drop_last=job.trains,
            num_workers=self.workers,
            pin_memory=device().type == "cuda",
            persistent_workers=self.tuned,
            # Linux's default, which a spawned process does not have.
            multiprocessing_context="fork",
        )


def tuned_loop(job):
    """The tuned loop with its best number of workers, by a short trial of each."""

    def seconds_a_batch(workers):
        timeline = Timeline()
        # The workers' first batches arrive together, so whole rounds after those are timed.
        Loop(workers, tuned=True).run(job, timeline, workers * (1 + math.ceil(24 / workers)))
        timed = timeline.batches[min(workers, len(timeline.batches) // 2) - 1 :]
        return (timed[-1] - timed[0]) / (len(timed) - 1)

    counts = sorted({max(1, min(cores(), 32) * quarters // 4) for quarters in (1, 2, 3, 4)})
    seconds_a_batch(counts[0])  # cuDNN's search, during which the workers would get ahead
    return Loop(min(counts, key=seconds_a_batch), tuned=True)
