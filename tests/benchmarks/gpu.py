"""`score` and `train` on a GPU, against a plain loop and a tuned one, with a profile.

The images are made up, so it needs no data. OOD_CASES=score-224,train-32 selects cases. Without
CUDA it runs at a tiny size, which only shows that it works.
"""

import os
import shutil
import sys
import traceback
import warnings
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from pipeline import Project
from pipeline.models.architectures import find_architecture
from pipeline.runtime.prefetching import cores, prefetch
from tests import real
from tests.benchmarks.gpu_baselines import CLASSES, LEARNING_RATE, SGD, Loop, tuned_loop
from tests.benchmarks.measure import device, measure
from tests.benchmarks.profiling import Timeline, profile

MEMBERS, PROFILED_BATCHES = 3, 32


@dataclass(frozen=True)
class Job:
    """The work that every side of a case does."""

    kind: str
    """Either "JPEGs" of 500×375, or "arrays" that already have the network's `size`."""
    size: int
    arch: str
    images: int
    batch: int
    """In scoring, that of the tuned loop. On a GPU, ours chooses its own."""
    epochs: int = 0
    """0 for scoring."""
    folder: Path = Path()

    @property
    def trains(self):
        return self.epochs > 0

    @property
    def resize(self):
        return self.size * 8 // 7 if self.kind == "JPEGs" else self.size

    @property
    def data(self):
        return self.folder / f"{self.images}{'' if self.kind == 'JPEGs' else '.npz'}"

    @property
    def checkpoints(self):
        return [self.folder / f"{member}.pt" for member in range(MEMBERS)]

    @property
    def images_seen(self):
        return self.images // self.batch * self.batch * self.epochs if self.trains else self.images

    def __str__(self):
        images = f"{self.images:,} {self.kind} at {self.size} px"
        if self.trains:
            return f"{self.arch} for {self.epochs} epochs of {images}, batch {self.batch}"
        return f"{MEMBERS} × {self.arch} on {images}"


CASES = {
    "score-224": Job("JPEGs", 224, "resnet50", 20_000, 128),
    "score-32": Job("arrays", 32, "wrn-40-2", 50_000, 1024),
    "train-224": Job("JPEGs", 224, "resnet50", 10_000, 128, epochs=2),
    "train-32": Job("arrays", 32, "wrn-40-2", 25_000, 128, epochs=2),
}
TARGETS = {
    "score-224": {"plain": 3, "tuned": 1.3},
    "score-32": {"plain": 3, "tuned": 1.3},
    "train-224": {"tuned": 1},
    "train-32": {"tuned": 2},
}
"""How many times as fast as each baseline ours is meant to be."""
TINY = {"size": 28, "arch": "cnn", "images": 128, "batch": 8}
"""What replaces each job's size on the CPU, where bfloat16 may be emulated."""


# Made-up images, all distinct. The class is a tint, so that a short training learns it.

_TINTS = np.array([[n % 2 * 2, n // 2 % 2 * 2, n // 4] for n in range(CLASSES)], np.uint8) * 45


def _picture(number, width, height):
    """A smooth picture with grain. At 500×375, its JPEG has about the bytes of one of ImageNet."""
    rng = np.random.default_rng(number)
    cells = rng.integers(0, 120, (12, 16, 3), np.uint8) + _TINTS[number % CLASSES]
    smooth = Image.fromarray(cells).resize((width, height), Image.Resampling.BILINEAR)
    return smooth + rng.integers(0, 45, (height, width, 1), np.uint8)


def _write_images(job):
    if job.kind == "arrays":
        images = np.stack([_picture(number, job.size, job.size) for number in range(job.images)])
        np.savez(job.data, images=images, labels=np.arange(job.images) % CLASSES)
        return

    def write(number):
        # All cases share these files.
        if not (path := job.folder.parent / f"photos/{number}.jpg").exists():
            Image.fromarray(_picture(number, 500, 375)).save(path, quality=90)
        (job.data / f"{number % CLASSES}/{number:05d}.jpg").hardlink_to(path)

    for folder in [job.folder.parent / "photos", *(job.data / str(n) for n in range(CLASSES))]:
        folder.mkdir(parents=True, exist_ok=True)
    list(prefetch(write, range(job.images)))


def _register_networks(job):
    """Save random networks as checkpoints, and register them in a store that each side copies."""
    inputs = real.normalised(np.stack([_picture(n, job.size, job.size) for n in range(CLASSES)]))
    for seed, path in enumerate(job.checkpoints):
        torch.manual_seed(seed)
        network = find_architecture(job.arch).build(CLASSES)
        for name, layer in network.named_modules():
            # Real BatchNorm statistics keep the activations in their usual range.
            if hasattr(layer, "running_mean"):
                layer.momentum = None
            # Small residual branches keep a random ResNet from amplifying its rounding errors.
            if name.endswith(".bn3"):
                torch.nn.init.constant_(layer.weight, 0.1)
        with torch.no_grad():
            network(inputs)
        torch.save(network.state_dict(), path)
    models = [f"{job.arch}={path}" for path in job.checkpoints]
    project = Project(job.folder / "store/ood.duckdb", quiet=True)
    project.register("run", models, size=job.size, resize=job.resize, mean=real.MEAN, std=real.STD)


# The sides


@dataclass(frozen=True)
class Ours:
    """The whole command. `score` also computes every default score, and publishes it."""

    precision: str = "auto"

    def run(self, job, timeline):
        """Do the job. Returns the logits, or the last accuracy."""
        store = shutil.copytree(job.folder / "store", job.folder / f"{self.precision}-{job.images}")
        project = Project(store / "ood.duckdb")
        project._progress = timeline
        if not job.trains:
            batch = None if device().type == "cuda" else job.batch
            with timeline.running():
                run = project["run"].score(id=job.data, precision=self.precision, batch_size=batch)
            return run.logits("id")
        settings = {"arch": job.arch, "size": job.size, "members": 1, "epochs": job.epochs}
        settings |= {"batch_size": job.batch, "learning_rate": LEARNING_RATE, **SGD}
        settings["augment"] = "resized-crop" if job.kind == "JPEGs" else "flip-crop"
        with timeline.running():
            run = project.train("run", data=job.data, **settings)
        return run.training().sort_values("epoch").accuracy.iloc[-1]


def _time_and_profile(_, name, side, job, short_job):
    """In a new process: time the job, and then profile a short one, if there is one."""
    # No side's time includes imports, or starting CUDA.
    import torch._dynamo

    import pipeline.scoring.job
    import pipeline.training.job  # noqa: F401

    torch.zeros(1, device=device()).item()
    warnings.simplefilter("ignore")
    timeline = Timeline()
    result = side.run(job, timeline)
    print(f"    {name}: {timeline.seconds:.1f} s. {timeline.describe_tasks()}", flush=True)
    if short_job:
        try:
            lines = profile(partial(side.run, short_job, Timeline()))
        except Exception:  # the timing is worth keeping without it
            lines = ["The profile failed:", traceback.format_exc()]
        print(*(f"      {line}" for line in lines), sep="\n", flush=True)
    return timeline, result


def _run_case(job):
    """Return each side's timeline and result, by name."""
    short = replace(job, images=min(PROFILED_BATCHES * job.batch, job.images - job.batch))
    short = replace(short, epochs=min(job.epochs, 1))
    (job.folder / "store").mkdir(parents=True)
    _write_images(job)
    _write_images(short)
    if not job.trains:
        _register_networks(job)
    tuned = tuned_loop(job)
    torch.cuda.empty_cache()
    print(f"    The tuned loop is fastest with {tuned.workers} workers.", flush=True)
    sides = {"plain": Loop(min(cores(), 32)), "tuned": tuned}
    if job.trains:
        sides["ours"] = Ours()
    else:
        sides |= {f"ours, {each}": Ours(each) for each in ("float32", "bfloat16")}
    return {
        name: measure(_time_and_profile, name, side, job, None if name == "plain" else short).result
        for name, side in sides.items()
    }


# The report


def compare_logits(found, expected, half_precision):
    """Return whether the logits agree, and their error as a share of the spread between images.

    Logits of other images, or in another order, are off by about 140%.
    """
    if found.shape != expected.shape:
        return False, f"logits of shape {found.shape}"
    spread = np.linalg.norm(expected - expected.mean(1, keepdims=True))
    error = np.linalg.norm(found - expected) / spread
    return error < (0.5 if half_precision else 1e-3), f"logits off by {error:.2%}"


def _compare(job, name, sides):
    """Return whether a side did the plain loop's work, and a description of its result."""
    (timeline, found), (plain, expected) = sides[name], sides["plain"]
    if not job.trains:
        return compare_logits(found, expected, name == "tuned" or name.endswith("bfloat16"))
    steps = len(timeline.batches)
    # Each side draws its own weights, batches and crops, so only a failure to learn shows.
    close = abs(found - expected) < 0.25
    return close and steps == len(plain.batches), f"{steps} steps to {found:.0%} accuracy"


_ROW = "  {:<15}{:>7}{:>7}{:>7}{:>10}{:>6}{:>6}  {:<14}{:<14}{}"
_LEGEND = """\
  Seconds in all, to the end of the first batch, and after the last. Images a second between those
  batches. How busy the GPU is in all, and between them (target 90%). Times as fast as
  each baseline, by the seconds in all, with the target in brackets."""
_HEADER = _ROW.format(
    "", "all", "first", "after", "images/s", "busy", "busy", "plain", "tuned", "result"
)


def _report(case, job, sides):
    """Return the case's rows of the table, and whether all sides agree."""
    rows, all_agree = [], True
    for name, (timeline, _) in sides.items():
        ratios = []
        for baseline in ("plain", "tuned"):
            target = TARGETS[case].get(baseline) if name.startswith("ours") else None
            ratio = sides[baseline][0].seconds / timeline.seconds
            ratios.append(f"{ratio:.2f}" + (f" ({target})" if target else ""))
        agrees, result = _compare(job, name, sides)
        all_agree &= agrees
        seconds = timeline.seconds, timeline.to_first_batch, timeline.after_last_batch
        cells = [f"{each:.1f}" for each in seconds] + [f"{timeline.rate(job.images_seen):,.0f}"]
        cells += [*timeline.busy(), *ratios, result if agrees else f"{result}: DIFFERS"]
        rows.append(_ROW.format(name, *cells))
    return rows, all_agree


def gpu(folder):
    chosen = os.environ.get("OOD_CASES", "").replace(",", " ").split() or list(CASES)
    if unknown := set(chosen) - set(CASES):
        sys.exit(f"Unknown in OOD_CASES: {', '.join(unknown)}. Choose from: {', '.join(CASES)}.")
    warnings.simplefilter("ignore")
    table, failed = [], []
    for case in dict.fromkeys(chosen):
        job = replace(CASES[case], folder=folder / case)
        job = job if device().type == "cuda" else replace(job, **TINY)
        print(f"  {case}: {job}", flush=True)
        try:
            rows, agree = _report(case, job, _run_case(job))
        except Exception:  # the other cases may still work
            traceback.print_exc()
            rows, agree = ["  failed"], False
        print(_HEADER, *rows, "", sep="\n", flush=True)
        table += [f"  {case}: {job}", *rows]
        failed += [] if agree else [case]
    print(_LEGEND, _HEADER, *table, sep="\n", flush=True)
    if failed:
        sys.exit(f"These cases failed, or their sides' results differ: {', '.join(failed)}.")
