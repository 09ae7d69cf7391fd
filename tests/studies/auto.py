"""The figures of docs/auto.md: `python -m tests.studies.auto FOLDER [STUDY]...`.

It reads $OOD_TEST_DATA. The default backbone's features are computed once and kept in FOLDER. Each
draw then repeats on them what `auto` does: its split, five heads, the score and the threshold.
"""

import os
import shutil
import sys
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.stats import betabinom, binom, binomtest
from sklearn.metrics import roc_auc_score

from pipeline import Project
from pipeline.auto.split import split_images
from pipeline.scores.fit import Fit, Head
from pipeline.scores.fused import distance_scale
from pipeline.scores.registry import ALL_SCORES
from pipeline.scores.scorer import Outliers, OutputScorer
from pipeline.scores.settings import ScoreSettings
from pipeline.training.frozen import choose_penalty, fit_head
from store.records import Member
from store.stats.guarantee import FalseAlarmBound

DATA = Path(os.environ.get("OOD_TEST_DATA", "."))
TRASH = ["cardboard", "glass", "metal", "paper"]
PHOTOS, PROMISE = 320, FalseAlarmBound()
GAUSSIANS = distance_scale.uses["classes"]


@cache
def features_of(work, name, precision="float32"):
    """The features and class names of `trash`, `flowers`, or 130 images a class of `cifar`."""
    if name == "cifar":
        with np.load(DATA / "cifar10-train-15k.npz") as arrays:
            rows = np.concatenate([np.flatnonzero(arrays["labels"] == c)[:130] for c in range(10)])
            images, classes = arrays["images"][rows], arrays["classes"][arrays["labels"][rows]]
    else:
        images = sorted((DATA / "field" / name).glob("*/*.*"))
        classes = np.array([each.parent.name for each in images])
    if not (path := work / f"{name}.npy").exists():
        run = Project(work / "features.duckdb").train(
            "backbone", data=f"{DATA}/field/flowers::sample=30", arch="hf:facebook/dinov2-small",
            frozen=True, squash=True, members=1, precision=precision,
        )  # fmt: skip
        np.save(path, run.score(unlabelled={name: images}).features(name))
    return np.load(path), classes


class Draw(NamedTuple):
    """320 photos of some classes, split as `auto` splits them, with its heads."""

    features: np.ndarray
    scorers: list
    calibration: np.ndarray
    normal: np.ndarray
    """The test part, and the photos of these classes that were not drawn."""
    held_out: list
    """The shuffled rows of each other class."""

    def scores(self, outliers=()):
        """The detector's score of every image, given the rows of its outliers."""
        h, scorers, name = torch.tensor(self.features), self.scorers, "fused"
        if len(outliers):
            scorers = [each.with_outliers(Outliers(h[outliers].double())) for each in scorers]
            name = "few_shot"
        return np.mean([each.batch(None, h)(ALL_SCORES[name]).numpy() for each in scorers], 0)

    def flagged(self, scores):
        return scores > np.sort(scores[self.calibration])[PROMISE.rank(len(self.calibration)) - 1]

    def auroc(self, scores, ood):
        truth = np.r_[np.zeros(len(self.normal)), np.ones(len(ood))]
        return roc_auc_score(truth, scores[np.r_[self.normal, ood]])


def draw(work, name, seed, members=5, precision="float32"):
    """`work` keeps the features of one precision."""
    features, classes = features_of(work, name, precision)
    rng = np.random.default_rng([seed, 1])
    order = list(rng.permutation(np.unique(classes)))
    known = TRASH if name == "trash" else order[: 3 if name == "flowers" else 4]
    rows = {each: rng.permutation(np.flatnonzero(classes == each)) for each in order}
    drawn = np.concatenate([rows[each][: -(-PHOTOS // len(known))] for each in known])
    labels = np.unique(classes[drawn], return_inverse=True)[1]
    split = split_images(labels, None, np.arange(len(drawn)), seed, PROMISE)
    training, calibration = split.rows("training"), drawn[split.rows("calibration")]
    x, y = features[drawn[training]], labels[training]
    penalty = choose_penalty(x, y)
    heads = [fit_head(x, y, penalty, n if n > 1 else None) for n in range(1, members + 1)]
    settings, x = ScoreSettings.newest(versions=["few_shot"]), torch.tensor(x)
    fit, scorers = Fit.of(x, torch.tensor(y), len(known), settings.bank_size), []
    for head in heads:
        head = Head(*(torch.tensor(each).double() for each in head))
        scorers.append(OutputScorer(settings, Member(1), fit=fit, head=head))
        # The heads share their Gaussians, which take most of the time.
        for same in (GAUSSIANS, distance_scale):
            scorers[-1]._states[same] = scorers[0].state(same)
    normal = np.setdiff1d(np.flatnonzero(np.isin(classes, known)), [*drawn[training], *calibration])
    return Draw(features, scorers, calibration, normal, [rows[c] for c in order if c not in known])


def show(rows, by):
    table = 100 * pd.DataFrame(rows).groupby(by).agg(["mean", "std"])
    print(table.round(1).to_string(), flush=True)


def trash(work, draws=20):
    """Plastic and trash against the other four kinds, with outliers of both."""
    rows = []
    for seed in range(draws):
        own = draw(work, "trash", seed)
        ood = np.concatenate([each[32:] for each in own.held_out])
        for count in (0, 16, 64):
            scores = own.scores(np.concatenate([each[: count // 2] for each in own.held_out]))
            flagged = own.flagged(scores)
            rates = {"caught": flagged[ood].mean(), "false alarms": flagged[own.normal].mean()}
            rows.append({"outliers": count, "auroc": own.auroc(scores, ood)} | rates)
    show(rows, "outliers")


def kinds(work, draws=20):
    """Outliers of one held-out class: the share caught of that class, and of the others."""
    rows = []
    for name in ("trash", "flowers", "cifar"):
        for seed in range(draws):
            own = draw(work, name, seed)
            shown, *others = own.held_out
            for count in (0, 1, 5, 15):
                flagged = own.flagged(own.scores(shown[:count]))
                rates = {"shown": flagged[shown[15:]].mean()}
                rates["others"] = flagged[np.concatenate(others)].mean()
                rows.append({"data": name, "outliers": count} | rates)
    show(rows, ["data", "outliers"])


def guarantee(work, draws=200):
    """How often the false alarms on new normal photos exceed 5%, with 16 outliers.

    The rate is measured on few photos, so it also exceeds 5% by chance. `allowed` is how often that
    happens under the theorem, by which the true rate follows a beta distribution.
    """
    rates = []
    for seed in range(draws):
        own = draw(work, "trash", seed, members=1)
        scores = own.scores(np.concatenate([each[:8] for each in own.held_out]))
        rates.append(own.flagged(scores)[own.normal].mean())
    tested, size = len(own.normal), len(own.calibration)
    rank, above = PROMISE.rank(size), int((np.array(rates) > 0.05).sum())
    allowed = betabinom.sf(int(0.05 * tested), tested, size + 1 - rank, rank)
    p = binomtest(above, draws, allowed, alternative="greater").pvalue
    print(f"Above 5% of {tested} in {above} of {draws} draws; allowed {allowed:.1%}, p = {p:.2f}.")
    print(f"Mean {np.mean(rates):.2%}; by the theorem {1 - rank / (size + 1):.2%}.")
    print(
        f"The true rate is above 5% in {binom.cdf(size - rank, size, 0.05):.1%} of draws at most."
    )


def update(work):
    """The time of `auto` on 320 photos, and on 10% more under a new name. Run it alone."""
    shutil.rmtree(work / "update", ignore_errors=True)
    photos, project = work / "update" / "photos", Project(work / "update" / "ood.duckdb")
    seconds = []
    for name, count in (("first", 80), ("second", 88)):
        for each in TRASH:
            (photos / each).mkdir(parents=True, exist_ok=True)
            for path in sorted((DATA / "field/trash" / each).iterdir())[:count]:
                shutil.copyfile(path, photos / each / path.name)
        started = time.perf_counter()
        print(project.auto(name, data=photos))
        seconds.append(time.perf_counter() - started)
    print(f"{seconds[0]:.1f} s, then {seconds[1]:.1f} s: {seconds[1] / seconds[0]:.0%}")


if __name__ == "__main__":
    folder, *names = sys.argv[1:]
    studies = {each.__name__: each for each in (trash, kinds, guarantee, update)}
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in names or studies:
        studies[name](Path(folder).resolve())
