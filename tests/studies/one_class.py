"""The figures of docs/one-class.md: `python -m tests.studies.one_class FOLDER [DATASET]...`.

It reads $OOD_TEST_DATA. Each draw is an ordinary `auto` run with the default backbone, whose
outputs are computed once. FOLDER gets the store, and the splits for `patchcore.py`.
"""

import json
import os
import sys
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from PIL import Image
from scipy.ndimage import binary_dilation
from sklearn.metrics import roc_auc_score

from pipeline import Project
from pipeline.models.patch_cache import PatchCache
from pipeline.scoring import forward
from store.db.outputs import backbone_key, patch_output, read_rows
from store.db.reader import Store
from tests.stored import values

FIELD = Path(os.environ.get("OOD_TEST_DATA", ".")).resolve() / "field"
DRAWS, SCORES = 5, ("patch_fused", "patch_knn", "mahalanobis_norm")


def table_of(name):
    """Each image's path, whether it is normal, and its group."""
    if name == "tiles":
        table = pd.read_csv(FIELD / "tiles" / "tiles.csv")
        paths = [FIELD / "tiles" / each for each in table["path"]]
        return table.assign(path=paths, normal=table["kind"] == "good", group=table["tile"])
    paths = sorted((FIELD / name).glob("*/*.jpg"))
    normal = [each.parent.name == "good" for each in paths]
    return pd.DataFrame({"path": paths, "normal": normal, "group": range(len(paths))})


def manifest(path, rows, grouped=False):
    rows[["path", "group"] if grouped else ["path"]].to_csv(path, index=False)
    return f"{path}::together=group" if grouped else str(path)


def peaks_on_defects(database, run, masks):
    """Whether each defective image's highest patch is in or next to a patch of its mask."""
    with Store.open(database) as store:
        record, dataset = store.run(run), store.dataset(run, "defective")
        folder = store.files.root / dataset.folder / backbone_key(record.members[0], "float32")
    rows = np.arange(dataset.samples)
    maps = read_rows(folder, patch_output(record), dataset.samples, rows, (None, None))
    for distances, path in zip(maps, masks, strict=True):
        mask = np.asarray(Image.open(FIELD / "tiles" / path).convert("L")) > 127
        touched = np.zeros(distances.shape, bool)
        y, x = np.nonzero(mask)
        touched[y * len(touched) // len(mask), x * touched.shape[1] // mask.shape[1]] = True
        yield binary_dilation(touched, np.ones((3, 3))).flat[distances.argmax()]


def draw(work, name, seed, precision="float32"):
    """`auto` on 250 normal images, or on all good tiles. All others are the test."""
    table, project = table_of(name), Project(work / "ood.duckdb", quiet=True)
    normal, defective = table[table["normal"]], table[~table["normal"]]
    given = normal if name == "tiles" else normal.sample(250, random_state=seed).sort_index()
    title, others = f"{name}-{seed}", normal.drop(given.index)
    data = manifest(work / f"{title}.csv", given, name == "tiles")
    project.auto(title, data=data, seed=seed, precision=precision)
    run, sets = project[title], ["id", "calibration"]
    more = {"ood": {"defective": manifest(work / f"{name}-defective.csv", defective)}}
    if len(others):
        more["unlabelled"] = {"others": manifest(work / f"{title}-others.csv", others)}
        sets.append("others")
    run.score(**more)

    def paths(where):
        return list(
            project.sql(f"SELECT source FROM images WHERE run = '{title}' AND {where}").source
        )

    found = {}
    for score in SCORES:
        good = np.concatenate([values(run, each, f"avg_{score}") for each in sets])
        bad = values(run, "defective", f"avg_{score}")
        truth = np.r_[np.zeros(len(good)), np.ones(len(bad))]
        found[f"AUROC, {score}"] = roc_auc_score(truth, np.r_[good, bad])
    [threshold] = project.sql(f"SELECT threshold FROM thresholds WHERE run = '{title}'").threshold
    new = np.concatenate([values(run, e, "avg_patch_fused") for e in sets if e != "calibration"])
    found["caught"] = np.mean(values(run, "defective", "avg_patch_fused") >= threshold)
    found["false alarms"] = np.mean(new >= threshold)
    if name == "tiles":
        found["peak"] = np.mean(
            list(peaks_on_defects(work / "ood.duckdb", title, defective["mask"]))
        )
    fit = paths("role = 'training'")
    split = {"fit": fit, "normal": sorted(set(map(str, normal["path"])) - set(fit))}
    split["defective"] = list(map(str, defective["path"]))
    (work / f"{title}.json").write_text(json.dumps(split))
    return found


@contextmanager
def one_backbone(work):
    """Let the draws in this block share one network and its outputs."""
    work.mkdir(parents=True, exist_ok=True)
    load = forward.load_predictor
    with closing(PatchCache(work)) as cache:

        def once(*arguments):
            return cache.predictor("backbone", partial(load, *arguments))

        with mock.patch.object(forward, "load_predictor", once):
            yield


def main(work, names):
    with one_backbone(work):
        for name in names:
            draws = 100 * pd.DataFrame([draw(work, name, seed) for seed in range(DRAWS)])
            summary = pd.concat([draws, draws.agg(["mean", "std"])])
            print(f"{name}\n{summary.round(1).to_string()}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:] or ["cells", "tiles"])
