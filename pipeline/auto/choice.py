"""Choosing a score without OOD data: the default, unless held-out classes show another better."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.auto.holdout import LEAST_CLASSES, LEAST_GROUPS, Pool, Trial, hold_classes_out
from pipeline.progress import Progress
from pipeline.scores.settings import ScoreSettings
from store.stats.delong import LEVEL, holm

DEFAULTS = ("fused", "knn", "energy")
"""The default is the first of these that the run has."""


@dataclass(frozen=True)
class Choice:
    """A member score, whose average is to be the detector's, and why."""

    score: str
    reason: str
    trial: Trial | None = None


def choose_score(
    pool: Pool,
    scores: Sequence[str],
    penalty: float,
    settings: ScoreSettings,
    seed: int,
    progress: Progress,
) -> Choice:
    """Choose among member scores, from the training images alone.

    Args:
        pool: The training images' features.
        scores: The member scores that apply to them.
        penalty: That of the heads.
        settings: Those of the scores.
        seed: Decides which classes and images are held out together.
        progress: Where news of the work goes.
    """
    default = next((name for name in DEFAULTS if name in scores), scores[0])
    if len(np.unique(pool.labels)) < LEAST_CLASSES:
        return Choice(default, "It is the default, untested: of two classes, none can be held out.")
    trial = hold_classes_out(pool, scores, penalty, settings, seed, progress)
    if trial is None or default not in trial.scores:
        return Choice(
            default,
            f"It is the default, untested: holding classes out takes {LEAST_CLASSES} classes with "
            f"{LEAST_GROUPS} or more independent training images each.",
        )
    return _judged(trial, default)


def _judged(trial: Trial, default: str) -> Choice:
    """Another score must win by more than chance, and on most of the held-out classes."""
    (mean, by_class), usual = trial.aurocs(), trial.scores.index(default)
    others = np.flatnonzero(np.arange(len(trial.scores)) != usual)
    sure = holm(mean.p_values[usual, others]) < LEVEL
    widely = (by_class[:, others] > by_class[:, [usual]]).mean(0) > 0.5
    better = others[sure & widely & (mean.values[others] > mean.values[usual])]
    setting = f"With {len(trial.classes)} classes held out in turn as OOD data"
    if len(better):
        best = int(better[mean.values[better].argmax()])
        reason = (
            f"{setting}, its AUROC is {mean.values[best]:.1%}, clearly above the "
            f"{mean.values[usual]:.1%} of the default, {default}."
        )
        return Choice(trial.scores[best], reason, trial)
    reason = f"It is the default. {setting}, its AUROC is {mean.values[usual]:.1%}"
    if mean.values[mean.best] <= mean.values[usual]:
        return Choice(default, f"{reason}, and no score does better.", trial)
    rival = f"{trial.scores[mean.best]} has {mean.values[mean.best]:.1%}"
    return Choice(default, f"{reason}; {rival}, on too little evidence to prefer it.", trial)
