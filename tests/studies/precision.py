"""The figures of docs/precision.md: `python -m tests.studies.precision FOLDER [STUDY]...`.

It reads $OOD_TEST_DATA, and keeps stores and features in FOLDER. `bfloat16` takes minutes on a CPU
without such instructions. The int8 studies repeat the draws of `auto.py` and `one_class.py`.
"""

import os
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
import pandas as pd
from PIL import Image

from pipeline import Project
from pipeline.auto.split import Split
from store.db.auto_settings import split_folder
from store.db.files import Files
from tests import real
from tests.stored import values
from tests.studies import auto, one_class

PAIR = ("float32", "int8")
SCORES = ("avg_energy", "avg_knn", "avg_fused")


def scored(project, data, precision):
    folder, test = data / "cifar10-resnets", data / "cifar10-test.npz"
    model = f"{folder}/nets.py:resnet20={folder}/resnet20.th"
    run = project.register(precision, model, size=32, mean=real.MEAN, std=real.STD)
    return run.score(
        id=f"{test}::rows=0-1500",
        calibration=f"{test}::rows=1500-2500",
        ood={name: f"{data / name}.npz::rows=0-400" for name in ("cifar100-2k", "textures")},
        fit=f"{data}/cifar10-train-15k.npz::rows=0-1000",
        precision=precision,
    )


def row(runs, score):
    aurocs = [run.metrics(score=score, member=None).auroc.mean() for run in runs]
    flagged = [
        run.scores(dataset="id", score=score).sort_values("sample").value.to_numpy()
        >= run.calibrate(score).threshold
        for run in runs
    ]
    return [
        f"`{score}`",
        " → ".join(f"{100 * each:.2f}" for each in aurocs),
        " → ".join(f"{100 * each.mean():.2f}" for each in flagged),
        f"{(flagged[0] != flagged[1]).sum()} of {len(flagged[0]):,}",
    ]


def bfloat16(work):
    data = Path(os.environ["OOD_TEST_DATA"]).resolve()
    project = Project(work / "bfloat16.duckdb")
    runs = [scored(project, data, precision) for precision in ("float32", "bfloat16")]
    header = ["Score", "Mean AUROC, %", "False alarms, %", "ID verdicts that differ"]
    for cells in [header, ["---"] * len(header), *(row(runs, score) for score in SCORES)]:
        print(f"| {' | '.join(cells)} |")
    exact, reduced = (run.metrics(member=None).set_index(["dataset", "score"]) for run in runs)
    change = 100 * (exact.auroc - reduced.auroc).abs()
    print(f"The largest change of an AUROC: {change.max():.2f} points, for {change.idxmax()}")


def show_pairs(title, exact, reduced):
    """Print each figure's mean in both precisions, and its mean change with the standard error."""
    exact, reduced = (100 * pd.DataFrame(each) for each in (exact, reduced))
    change = reduced - exact
    columns = exact.mean(), reduced.mean(), change.mean(), change.sem()
    table = pd.concat(columns, axis=1, keys=[*PAIR, "change", "standard error"])
    print(f"{title}, {len(change)} draws\n{table.round(2).to_string()}", flush=True)


def with_classes(work, name, seed, precision):
    """One draw's results on the held-out classes, with no outliers and with 16."""
    (work / precision).mkdir(exist_ok=True)
    own, found = auto.draw(work / precision, name, seed, precision=precision), {}
    ood = np.concatenate([each[32:] for each in own.held_out])
    for count in (0, 16):
        scores = own.scores(np.concatenate([each[: count // 2] for each in own.held_out]))
        flagged = own.flagged(scores)
        found[f"AUROC, {count} outliers"] = own.auroc(scores, ood)
        found[f"caught, {count} outliers"] = flagged[ood].mean()
        found[f"false alarms, {count} outliers"] = flagged[own.normal].mean()
    return found


def photos(work, draws=20):
    for name in ("trash", "flowers"):
        results = ([with_classes(work, name, s, each) for s in range(draws)] for each in PAIR)
        show_pairs(name, *results)
        exact, reduced = (auto.features_of(work / each, name, each)[0] for each in PAIR)
        norms = np.linalg.norm(exact, axis=1) * np.linalg.norm(reduced, axis=1)
        cosines = (exact * reduced).sum(1) / norms
        print(f"The features' cosine: {cosines.mean():.4f}, and at least {cosines.min():.4f}")


def splits_of(folder):
    """Let `auto` take the splits of another store, since other features give other groups."""

    def stored_split(asked, pool, *_):
        saved = split_folder(Files(folder / "ood.duckdb"), asked.run)
        return Split(pool.inputs.saved_parts(saved, asked.seed), pool.found_groups[: pool.size])

    return mock.patch("pipeline.auto.job._choose_split", stored_split)


def cells(work):
    results, seeds = [], range(one_class.DRAWS)
    for precision, splits in zip(PAIR, (nullcontext(), splits_of(work / "float32")), strict=True):
        with one_class.one_backbone(work / precision), splits:
            results.append([one_class.draw(work / precision, "cells", s, precision) for s in seeds])
    for seed in seeds:
        splits = {(work / each / f"cells-{seed}.json").read_text() for each in PAIR}
        assert len(splits) == 1, "the two precisions must have the same split"
    show_pairs("cells", *results)


def rounding(work):
    """How far an int8 bundle's scores lie from the stored ones, as it is run in several ways."""
    photos, bundle = work / "rounding" / "photos", work / "rounding" / "bundle"
    for name in auto.TRASH:
        (photos / name).mkdir(parents=True, exist_ok=True)
        for path in sorted((auto.DATA / "field/trash" / name).iterdir())[:40]:
            shutil.copy(path, photos / name)
    project = Project(photos.with_name("ood.duckdb"))
    run = project.auto("r", data=photos, precision="int8", export=bundle).run
    stored = values(run, "calibration", "avg_fused")
    names = run.samples(dataset="calibration").sort_values("sample").source
    preprocess = onnxruntime.InferenceSession(bundle / "preprocess.onnx")
    pictures = (np.asarray(Image.open(photos / each).convert("RGB")) for each in names)
    inputs = np.concatenate([preprocess.run(None, {"image": each})[0] for each in pictures])
    for threads, level in ((1, "ALL"), (3, "ALL"), (1, "BASIC")):
        options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
        options.intra_op_num_threads = threads
        options.graph_optimization_level = getattr(levels, f"ORT_ENABLE_{level}")
        session = onnxruntime.InferenceSession(bundle / "detector.onnx", options)
        [found] = session.run(["score"], {"images": inputs})
        change = (found - stored) / np.subtract(*np.quantile(stored, [0.99, 0.01]))
        figures = f"mean {change.mean():.2g}, sd {change.std():.2g}, largest {max(abs(change)):.2g}"
        print(f"{threads} threads, {level.lower()} optimisations, {len(change)} images: {figures}")


if __name__ == "__main__":
    folder, *names = sys.argv[1:]
    studies = {each.__name__: each for each in (bfloat16, photos, cells, rounding)}
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in names or studies:
        studies[name](Path(folder).resolve())
