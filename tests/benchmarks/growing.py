"""Costs that should follow the new work, and not the size of the run or of the store."""

import warnings
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from pipeline import Project
from store.db.publish import publish
from store.db.reader import Store
from tests.benchmarks.measure import in_turns, measure, seconds_of
from tests.synthetic import DATASETS, SCORE_INFO, add_run, dataset_of, make_logits

WIDTH, RUNS, SAMPLES = 2048, 100, 5000


def _images(count, seed):
    return np.random.default_rng(seed).integers(0, 256, (count, 32, 32, 3), np.uint8)


def _wide_run(folder, classes):
    """A network that costs next to nothing but for its head."""
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 2, 2), nn.ReLU(), nn.Flatten(), nn.Linear(WIDTH, classes)]
    project = Project(folder / "db", quiet=True)
    return project.register("run", nn.Sequential(*layers), size=32, mean=0.5, std=0.25)


def _fitted(run, count, classes):
    run.score(id=_images(10, 0), fit=(_images(count, 1), np.arange(count) % classes))
    assert {"mahalanobis", "vim", "fdbd", "fused"} <= set(run.scores().score)


def adding(folder):
    classes, count = 1000, 25_000
    run = _wide_run(folder, classes)
    first = seconds_of(_fitted, run, count, classes)
    seeds = iter(range(2, 7))

    def add():
        seed = next(seeds)
        return seconds_of(run.score, ood={f"new {seed}": _images(10, seed)})

    [later] = in_turns(add)
    print(f"  {WIDTH:,} features, {classes:,} classes, {count:,} fit images")
    print(f"  the first fit: {first:.1f} s\n  adding 10 images: {later:.2f} s")
    print(f"  => {later / first:.0%} of the first fit (target under 20%)")


def _many_classes(clock, folder, count, present):
    run = _wide_run(folder, 21_000)
    with clock.running():
        _fitted(run, count, present)


def classes(folder):
    print(f"  21,000 classes by {WIDTH:,} features, every default score (target at most 4,000 MB)")
    # Scarce fit data takes folds, and ample data a Gaussian for every class.
    for count, present in ((2000, 1000), (25_000, 21_000)):
        (folder / str(count)).mkdir()
        measured = measure(_many_classes, folder / str(count), count, present)
        print(f"  => fitted on {count:,} images of {present:,} classes: {measured}", flush=True)


def removing(folder):
    database = folder / "db"
    add_run(database, "0", members=5, samples=SAMPLES)
    with Store.open(database) as store:
        first = store.run("0")
    sets = [
        dataset_of(database, "0", name, role, make_logits(5, SAMPLES, 5, margin, 0)[0])
        for name, (role, margin, _) in DATASETS.items()
    ]
    with publish(database) as writer:
        for name in map(str, range(1, RUNS)):
            writer.put_run(replace(first, run=name))
            writer.put_score_info(name, SCORE_INFO)
            for record, rows in sets:
                writer.put_dataset(name, record, rows)
    project, size = Project(database, quiet=True), database.stat().st_size
    names, victims = iter("abcde"), iter(map(str, range(10, RUNS, 20)))
    published, removed = in_turns(
        lambda: seconds_of(add_run, database, next(names)),
        lambda: seconds_of(project[next(victims)].remove),
    )
    print(f"  {RUNS} runs of 5 members and {3 * SAMPLES:,} samples, {size / 2**20:,.0f} MB")
    print(f"  publishing a small run: {published:.2f} s\n  removing a whole one: {removed:.2f} s")
    print(f"  => {removed / published:.2f} times as long (target at most 2)")
