"""Streams in docs/serving.md: `OOD_TEST_DATA=FOLDER python -m tests.studies.drift_stream STORE`.

It scores CIFAR-10 with ResNet-20 once, and then draws calibration sets and streams from the stored
scores, without replacement.
"""

import os
import sys
from pathlib import Path

import numpy as np
from scipy.stats import binom

from pipeline import Project
from pipeline.runtime.bundle import pixel_digest
from pipeline.runtime.drift import DriftReference, batch_drift, frame_distance, observe
from pipeline.runtime.drift_stream import DriftStream
from tests import real

SCORE, CALIBRATION = "avg_fused", 300
STREAMS, DAYS, DAILY = 500, 30, 100
CHANGED_STREAMS, LONGEST, STEP = 100, 600, 10


def stored_observations(store, data):
    images, labels = real.load(data, "cifar10-test")
    sets = {
        "clean": images,
        "half as bright": images[:2000] // 2,
        "a quarter as bright": images[:2000] // 4,
        "textures": real.load(data, "textures")[0],
        "CIFAR-100": real.load(data, "cifar100-2k", 1200)[0],
    }
    project = Project(store)
    if "stream" not in project:
        networks = list(real.networks(data, ["resnet20"]))
        run = project.register("stream", networks, size=32, mean=real.MEAN, std=real.STD)
        run.score(fit=real.load(data, "cifar10-train-15k", 3000), unlabelled=sets)
    run, found = project["stream"], {}
    for name, pixels in sets.items():
        scores = run.scores(dataset=name, score=SCORE)["value"]
        predictions = run.predictions(dataset=name, member=1)["prediction"]
        rows = zip(pixels, map(pixel_digest, pixels), scores, predictions, strict=True)
        found[name] = np.concatenate([observe(*each) for each in rows])
    return found, labels


def reference_of(chosen):
    scores, predictions = chosen["score"].copy(), chosen["prediction"].copy()
    distance = frame_distance(chosen["thumbnail"])
    return DriftReference(scores, predictions, list("0123456789"), distance)


def clean_streams(clean, labels, rng):
    alarms = daily = counted = 0
    for number in range(STREAMS):
        rows = rng.permutation(len(clean))[: CALIBRATION + DAYS * DAILY]
        reference = reference_of(clean[rows[:CALIBRATION]])
        # Each day is a folder, listed class by class.
        days = [clean[day[labels[day].argsort()]] for day in np.split(rows[CALIBRATION:], DAYS)]
        stream = DriftStream(reference)
        for day in days:
            stream.update(day)
        alarms, counted = alarms + stream.status().drifted, counted + stream.status().images
        daily += batch_drift(reference, days[number % DAYS]).drifted
    print(
        f"{alarms} of {STREAMS} clean streams of {DAYS} days of {DAILY} images alarmed "
        f"(1% explains up to {binom.ppf(0.95, STREAMS, 0.01):.0f}), and {daily} single days. "
        f"{counted / (STREAMS * DAYS * DAILY):.2%} of the images counted."
    )


def images_to_alarm(sets, labels, change, before, rng):
    """After the change, feed `STEP` images at a time, and read the test after each."""
    clean = sets["clean"]
    used, rest = np.split(rng.permutation(len(clean)), [CALIBRATION + before])
    if change == "one class":
        new = clean[rest[labels[rest] == rng.integers(10)]]
    elif change.endswith("bright"):
        new = sets[change][rest[rest < len(sets[change])]]
    else:
        outliers = rng.permutation(sets[change.removeprefix("a fifth ")])[:LONGEST]
        new = np.where(rng.random(LONGEST) < 0.2, outliers, clean[rest[:LONGEST]])
    stream = DriftStream(reference_of(clean[used[:CALIBRATION]]))
    for day in used[CALIBRATION:].reshape(-1, DAILY):
        stream.update(clean[day])
    for count in range(STEP, LONGEST + 1, STEP):
        stream.update(new[count - STEP : count])
        if stream.status().drifted:
            return count
    return np.inf


def main(store):
    sets, labels = stored_observations(store, Path(os.environ["OOD_TEST_DATA"]))
    rng = np.random.default_rng(0)
    clean_streams(sets["clean"], labels, rng)
    changes = ["half as bright", "a quarter as bright", "one class"]
    for change in [*changes, "a fifth textures", "a fifth CIFAR-100"]:
        for before in (0, 1000):
            delays = [
                images_to_alarm(sets, labels, change, before, rng) for _ in range(CHANGED_STREAMS)
            ]
            print(
                f"{change}, after {before} clean images: median {np.median(delays):.0f} images, "
                f"{np.isfinite(delays).sum()} of {CHANGED_STREAMS} within {LONGEST}",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1])
