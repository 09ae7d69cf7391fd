"""Seeded scores, and files of them."""

import csv

import numpy as np
from sklearn.metrics import roc_auc_score

SIZES = {"id": 40, "svhn": 30, "textures": 20}


def make_scores(seed=0):
    """Scores by dataset, where higher means more OOD."""
    rng = np.random.default_rng(seed)
    return {name: rng.normal(float(name != "id"), 1, size) for name, size in SIZES.items()}


def auroc(inliers, outliers):
    truth = np.r_[np.zeros(len(inliers)), np.ones(len(outliers))]
    return roc_auc_score(truth, np.r_[inliers, outliers])


def write_csv(path, header, rows, **style):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **style).writerows([header.split(","), *rows])
    return path


def write_wide(path, scores, heading="energy"):
    rows = [(name, value) for name, values in scores.items() for value in values]
    return write_csv(path, f"dataset,{heading}", rows)


def stored(query, dataset, score, member=None, run="r"):
    rows = query(
        "SELECT value FROM scores WHERE run = ? AND dataset = ? AND score = ? "
        "AND member IS NOT DISTINCT FROM ? ORDER BY sample",
        *(run, dataset, score, member),
    )
    return [value for (value,) in rows]
