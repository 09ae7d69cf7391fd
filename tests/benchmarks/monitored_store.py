"""A made-up store of 100,000 samples, for the pages of unlabelled data, slices and the map."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from store.db.array_files import Neighbours, neighbours_path, save_array, write_neighbours
from store.db.files import SHARD, Files
from store.db.outputs import backbone_key, shard_path
from store.db.publish import publish
from store.records import Member, RunRecord
from store.run_config import FitData
from tests import synthetic

MEMBERS, CLASSES, MAPPED, WIDTH = 5, 200, 5000, 128
SETS = {
    "id": ("id", 12, 30_000),
    "calibration": ("calibration", 12, 5_000),
    "near": ("ood", 4, 10_000),
    "far": ("ood", 2, 10_000),
    "monday": ("unlabelled", 11, 15_000),
    "tuesday": ("unlabelled", 9, 30_000),
}
PAGES = {
    "Slices, by class": ("slices", {}),
    "Slices, by a key": ("slices", {"key": "camera"}),
    "Unlabelled": ("unlabelled", {}),
    "Map, by score": ("map", {"colour": "score"}),
    "Map, by class, with a box": ("map", {"colour": "key:class", "area": list("0101")}),
}


def build(database, run="run 0"):
    rng, made = np.random.default_rng(0), []
    for seed, (name, (role, margin, count)) in enumerate(SETS.items()):
        logits, labels = synthetic.make_logits(MEMBERS, count, CLASSES, margin, seed)
        labels = labels if role in ("id", "calibration") else None
        dataset, rows = synthetic.dataset_of(database, run, name, role, logits, labels, None, True)
        cameras = [f"camera {each}" for each in rng.integers(50, size=count)]
        made.append((dataset, replace(rows, metadata={"camera": cameras})))
    # The pictures of id stand in for those of the training images.
    fit = FitData("train", "f", SETS["id"][2], "l", made[0][0].folder)
    members = [Member(m + 1, network={"head": "fc"}) for m in range(MEMBERS)]
    classes = [f"class {each}" for each in range(CLASSES)]
    record = RunRecord(run, "ensemble", classes, members).with_fit(fit)
    described = {row: (f"train/{row}.png", row % CLASSES) for row in range(fit.samples)}
    with publish(database) as writer:
        writer.put_run(record)
        writer.put_score_info(run, synthetic.SCORE_INFO)
        for dataset, rows in made:
            writer.put_dataset(run, dataset, rows)
            folder = Files(Path(database)).root / dataset.folder
            own = folder / backbone_key(members[0], record.scoring.precision)
            for shard, start in enumerate(range(0, dataset.samples, SHARD)):
                shape = min(SHARD, dataset.samples - start), WIDTH
                save_array(shard_path(own, shard, "features"), rng.random(shape, np.float32))
            path = neighbours_path(folder, record)
            nearest = rng.integers(fit.samples, size=(dataset.samples, 3))
            write_neighbours(path, Neighbours(nearest, described))
        count = MAPPED // len(SETS)
        places = {
            name: {"sample": np.arange(count)}
            | dict(zip("xy", rng.normal(size=(2, count)), strict=True))
            for name in SETS
        }
        writer.put_map(run, places)
