"""The figures of docs/auto.md: `python -m tests.studies.auto FOLDER [ten] [folders] [choice]`.

It reads $OOD_TEST_DATA, and keeps its stores in FOLDER. The backbone is frozen, so the features
that `ten` stores of the test sets also serve the others. Set OMP_NUM_THREADS=1 for the times.
"""

import os
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
from PIL import Image
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from pipeline import Project
from pipeline.auto import job
from pipeline.auto.choice import LabelledFeatures, choose_score
from pipeline.progress import Progress
from pipeline.scores.declaration import InapplicableError
from pipeline.scores.fit import Head
from pipeline.scores.scorer import EnsembleScorer, FeatureScorer
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.member_scores import MemberScorer, ensemble_scores, fit_outputs
from pipeline.training.frozen import choose_penalty, fit_head
from store.db.files import Files
from store.db.reader import find_run
from tests.samples import write_folder

DATA = Path(os.environ.get("OOD_TEST_DATA", "."))
BACKBONE = "facebook/dinov2-small"
TRAIN, TEST, STRANGERS = (
    "cifar10-train-15k",
    "cifar10-test",
    ["cifar100-2k", "textures", "mnist-2k"],
)
ROWS = {TRAIN: 2000}


def load(name):
    with np.load(DATA / f"{name}.npz") as arrays:
        return arrays["images"], arrays["labels"], arrays["classes"]


def source_of(name):
    """A set, or its first rows. The files are shuffled."""
    return f"{DATA / name}.npz" + (f"::rows=0-{ROWS[name]}" if name in ROWS else "")


def stored(work, name):
    """The features that `ten` stored of a set, and their labels."""
    if name == TRAIN:
        files = Files(work / "ten.duckdb")
        run = find_run(files.database, "ten")
        outputs = fit_outputs(files, ScoreSettings.model_validate(run.scoring).fit, "float32")
        features = np.concatenate([outputs.read(run.members[0], n, "features") for n in (0, 1)])
    else:
        features = Project(work / "ten.duckdb")["ten"].features("id" if name == TEST else name)
    return features, load(name)[1][: len(features)].astype(np.int64)


def draw(seed, count):
    return np.sort(np.random.default_rng(seed).choice(10, count, replace=False))


def first_of_each(labels, classes, count):
    return np.concatenate([np.flatnonzero(labels == each)[:count] for each in classes])


def show(rows):
    table = pd.DataFrame(rows)
    print(table.round(2).to_string(), table.mean(numeric_only=True).round(2).to_string(), sep="\n")


def ten(work):
    """Heads on 2,000 images of all ten classes, against three other sets."""
    run = Project(work / "ten.duckdb").train(
        "ten", data=source_of(TRAIN), arch=f"hf:{BACKBONE}", frozen=True
    )
    run.score(id=source_of(TEST), ood=list(map(source_of, STRANGERS)))
    table = 100 * run.metrics(member=None).pivot(index="score", columns="dataset", values="auroc")
    print(table.assign(mean=table.mean(axis=1)).sort_values("mean").round(2).to_string())
    print(run.classification(member=None))


def plain_pass(paths):
    """The CPU seconds that transformers alone takes over some files, once it is loaded."""
    from transformers import AutoImageProcessor, AutoModel

    processor = AutoImageProcessor.from_pretrained(BACKBONE, backend="pil")
    model = AutoModel.from_pretrained(BACKBONE, use_kernels=False).eval()
    started = time.process_time()
    with torch.inference_mode():
        for start in range(0, len(paths), 10):
            images = [Image.open(path).convert("RGB") for path in paths[start : start + 10]]
            model(**processor(images, return_tensors="pt"))
    return time.process_time() - started


def timed_auto(project, name, folder, bundle):
    """The result, and its CPU seconds without the export's."""
    export, exporting = job.export_run, []

    def timed_export(*arguments):
        started = time.process_time()
        export(*arguments)
        exporting.append(time.process_time() - started)

    started = time.process_time()
    with mock.patch.object(job, "export_run", timed_export):
        result = project.auto(name, data=folder, export=bundle)
    return result, time.process_time() - started - sum(exporting)


def judged(project, result, features):
    """A run's predictions and chosen score of some features."""
    files, inputs = Files(project.db), torch.from_numpy(features).double()
    run, name = find_run(project.db, result.run.name), result.score.removeprefix("avg_")
    scorers = [MemberScorer(files, run, member, only=name) for member in run.members]
    probabilities = sum(each.head(inputs).softmax(1) for each in scorers)
    values = sum(each.batch(each.head(inputs), inputs)(each.scores[name]) for each in scorers)
    return probabilities.argmax(1).numpy(), values.numpy() / len(scorers)


def one_folder(work, source, test, seed, count):
    """`auto` on PNG files of four classes, measured on other images of all ten."""
    images, labels, names = load(source)
    classes, name = draw(seed, 4), f"{source}-{seed}"
    rows = first_of_each(labels, classes, count)
    paths = [f"{names[labels[row]]}/{row}.png" for row in rows]
    folder = write_folder(work / name, images[rows].squeeze(), paths)
    project = Project(work / "folders.duckdb")
    is_new = name not in project
    plain = 4 * plain_pass([folder / path for path in paths[::4]]) if is_new else np.nan
    result, seconds = timed_auto(project, name, folder, work / f"{name}-detector")
    print(result, flush=True)

    features, truth = stored(work, test)
    predictions, values = judged(project, result, features)
    found = result.detector.detect(list(map(Image.fromarray, load(test)[0][:24].squeeze())))
    np.testing.assert_allclose(found.score, values[:24], rtol=1e-3, atol=1e-3)
    predicted = np.array(result.run.classes)[predictions]
    assert list(found.class_name) == predicted[:24].tolist()

    strange = ~np.isin(truth, classes)
    known = ~strange
    if test == source:
        known[rows] = False
    flagged, tested = values >= result.detector.threshold, known | strange
    interval = binomtest(int(flagged[known].sum()), int(known.sum())).proportion_ci(method="wilson")
    shares = {
        "accuracy": (predicted == names[truth])[known].mean(),
        "auroc": roc_auc_score(strange[tested], values[tested]),
        "false alarms": flagged[known].mean(),
        "from": interval.low,
        "to": interval.high,
        "caught": flagged[strange].mean(),
        "foretold": result.caught,
    }
    row = {"run": name, "score": result.score} | {k: 100 * v for k, v in shares.items()}
    return row | {"seconds": seconds, "plain pass": plain, "ratio": seconds / plain}


def folders(work):
    """CIFAR-10 with 100 images a class, and textures and digits with 75."""
    show([one_folder(work, TRAIN, TEST, seed, 100) for seed in range(3)])
    show([one_folder(work, name, name, 0, 75) for name in ("textures", "mnist-2k")])


def in_hindsight(pool, penalty, features, strange):
    """The AUROC of every ensemble score of five heads, fitted as `train` fits them."""
    inputs, settings = torch.from_numpy(features).double(), ScoreSettings.newest()
    of_members, logits = {}, []
    for seed in (None, 2, 3, 4, 5):
        head = Head(*map(torch.from_numpy, fit_head(pool.features, pool.labels, penalty, seed)))
        scorer = FeatureScorer(torch.from_numpy(pool.features), torch.from_numpy(pool.labels), head)
        logits.append(scorer.head(inputs))
        batch = scorer.batch(logits[-1], inputs)
        for name, score in scorer.scores.items():
            try:
                values = batch(score)
            except InapplicableError:
                continue
            of_members.setdefault(name, []).append(values)
    stacked = {name: torch.stack(each) for name, each in of_members.items() if len(each) == 5}
    p = torch.stack(logits).softmax(-1)
    given = {"logits": torch.stack(logits), "probabilities": p, "mean_probabilities": p.mean(0)}
    ensemble = EnsembleScorer(settings, given, stacked)
    values = {f"avg_{name}": each.mean(0) for name, each in stacked.items()}
    values |= {score.name: ensemble(score) for score in ensemble_scores(settings, 5)}
    return {name: 100 * roc_auc_score(strange, each) for name, each in values.items()}


def one_choice(work, source, test, seed, count):
    """The choice from 60 images of each of some classes, beside the best against the others."""
    features, labels = stored(work, source)
    classes = draw(seed, count)
    rows = first_of_each(labels, classes, 60)
    pool = LabelledFeatures(
        features[rows], classes.searchsorted(labels[rows]), np.arange(len(rows))
    )
    features, labels = stored(work, test)
    if test == source:
        features, labels = np.delete(features, rows, 0), np.delete(labels, rows)
    penalty = choose_penalty(pool.features, pool.labels)
    aurocs = in_hindsight(pool, penalty, features, ~np.isin(labels, classes))
    scores = [name.removeprefix("avg_") for name in aurocs if name.startswith("avg_")]
    choice = choose_score(pool, scores, penalty, ScoreSettings.newest(), 0, Progress())
    chosen, best = f"avg_{choice.score}", max(aurocs, key=aurocs.get)
    row = {"data": source, "classes": str(classes), "chosen": chosen, "auroc": aurocs[chosen]}
    row |= {"best": best, "behind": aurocs[best] - aurocs[chosen]}
    return row | {"default behind": aurocs[best] - aurocs["avg_fused"]}


def choice(work):
    """Six draws of 3 to 8 classes from each of three sets."""
    for source, test in ((TRAIN, TEST), ("textures", "textures"), ("mnist-2k", "mnist-2k")):
        show([one_choice(work, source, test, seed, 3 + seed) for seed in range(6)])


if __name__ == "__main__":
    work, *studies = sys.argv[1:]
    for study in studies or ("ten", "folders", "choice"):
        {"ten": ten, "folders": folders, "choice": choice}[study](Path(work).resolve())
