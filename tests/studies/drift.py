"""Drift in docs/results.md: `OOD_TEST_DATA=FOLDER python -m tests.studies.drift STORE`."""

import os
import sys
from pathlib import Path

import numpy as np

from pipeline import Project
from store.analysis.drift import Observed, compare_sets
from tests import real

CALIBRATION, BATCH, DRAWS = 1000, 300, 200


def main(store):
    data = Path(os.environ["OOD_TEST_DATA"])
    images, labels = real.load(data, "cifar10-test")
    cars = images[3000:][labels[3000:] == 1][:BATCH]
    clean, textures = images[3000 : 3000 + BATCH], real.load(data, "textures", BATCH // 5)[0]
    batches = {"clean": clean, "cars": cars, "half as bright": clean // 2}
    batches["a fifth textures"] = np.r_[clean[len(textures) :], textures]
    run = Project(store).register(
        "drift", list(real.networks(data)), size=32, mean=real.MEAN, std=real.STD
    )
    run.score(
        calibration=images[:CALIBRATION],
        id=images[CALIBRATION:3000],
        fit=real.load(data, "cifar10-train-15k", 2000),
        unlabelled=batches,
    )
    print(run.drift())

    def columns(name):
        scores = run.scores(dataset=name, score="avg_fused")["value"].to_numpy()
        predictions = run.predictions(dataset=name, member=None)["prediction"].to_numpy()
        return scores, predictions.astype(np.int64), run.features(name, member=1)

    pool = list(map(np.concatenate, zip(columns("calibration"), columns("id"), strict=True)))
    rng, flagged = np.random.default_rng(0), 0
    for _ in range(DRAWS):
        rows = np.split(rng.permutation(3000)[: CALIBRATION + BATCH], [CALIBRATION])
        old, new = (Observed(*(column[each] for column in pool)) for each in rows)
        flagged += bool(compare_sets("clean", old, new, run.classes).moved)
    print(f"Flagged {flagged} of {DRAWS} clean draws.")


if __name__ == "__main__":
    main(sys.argv[1])
