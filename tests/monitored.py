"""A run with a manifest's columns, two unlabelled batches, a threshold and a map."""

import csv
import warnings

import numpy as np

from tests.samples import make_images, tiny_network, write_folder

ID, LABELS = make_images(120, seed=1)
FIT, FIT_LABELS = make_images(90, seed=2)
CAMERAS = np.array(["roof", "gate", "=café, east", "gate"] * 30)
NOISE = np.random.default_rng(3).integers(0, 256, (70, 16, 16, 3), dtype=np.uint8)
BATCHES = {
    "tuesday": make_images(60, seed=4)[0],
    "friday": np.r_[make_images(30, seed=5)[0], NOISE[40:]],
}
"""In the order of scoring, which is not that of the alphabet."""
SCORE = "avg_knn"


def write_monitored(folder):
    from pipeline import Project

    names = [f"id/{row:03}.png" for row in range(len(ID))]
    write_folder(folder, ID, names)
    with (folder / "id.csv").open("w", newline="", encoding="utf-8") as file:
        rows = zip(names, LABELS, CAMERAS, range(len(ID)), strict=True)
        csv.writer(file).writerows([("path", "label", "camera", "hour"), *rows])
    for name, images in BATCHES.items():
        write_folder(folder / name, images, [f"{row // 30}0h/{row:02}.png" for row in range(60)])
    write_folder(folder / "fit", FIT, [f"{y}/{row:02}.png" for row, y in enumerate(FIT_LABELS)])
    with warnings.catch_warnings(action="ignore"):
        run = Project(folder / "ood.duckdb", quiet=True).register(
            "run", [tiny_network(0), tiny_network(1)], size=16, mean=[0.5] * 3, std=[0.25] * 3
        )
        run.score(
            id=folder / "id.csv",
            ood={"noise": NOISE[:40]},
            fit=folder / "fit",
            calibration=make_images(150, seed=6)[0],
            unlabelled={name: folder / name for name in BATCHES},
        )
        run.calibrate(SCORE)
        run.map()
    return folder / "ood.duckdb"
