"""Choosing a score without OOD data: the default, unless held-out classes show another better."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from pipeline.auto.split import shuffled_by_class
from pipeline.data.classes import Labels
from pipeline.progress import Progress
from pipeline.scores.declaration import InapplicableError
from pipeline.scores.fit import Head
from pipeline.scores.scorer import FeatureScorer
from pipeline.scores.settings import ScoreSettings
from pipeline.training.frozen import fit_head
from store.stats.groups import Groups
from store.stats.metrics import Values
from store.stats.significance import LEVEL, Aurocs, Ranked, holm, paired_aurocs

Mask = NDArray[np.bool_]

LEAST_CLASSES = 3
LEAST_GROUPS = 5
"""A class with fewer independent images takes no part."""

_ROUNDS, _MOST_CLASSES, _MOST_IMAGES = 5, 50, 3000
"""These bound the work, whatever the data."""


@dataclass(frozen=True, eq=False)
class Pool:
    """The images of a trial. Those of a group are all fitted on, or none."""

    features: NDArray[np.float32]
    labels: Labels
    groups: Groups


@dataclass(frozen=True)
class Round:
    """Each score's values, as (scores, images): of known classes, and of each held-out class."""

    known: Values
    unseen: dict[int, Values]

    def of(self, scores: Mask) -> "Round":
        return Round(self.known[scores], {c: v[scores] for c, v in self.unseen.items()})


@dataclass(frozen=True)
class Trial:
    """What holding the classes out in turn showed of some member scores."""

    scores: Sequence[str]
    rounds: Sequence[Round]

    @property
    def classes(self) -> list[int]:
        """The held-out classes, in the order of the results."""
        return [label for each in self.rounds for label in each.unseen]

    def aurocs(self) -> tuple[Aurocs, Values]:
        """The mean over the held-out classes, and the AUROCs on each: (classes, scores)."""
        covariance, by_class = np.zeros((len(self.scores),) * 2), []
        for each in self.rounds:
            unseen = (list(map(Ranked, values)) for values in each.unseen.values())
            mean, singly = paired_aurocs(list(map(Ranked, each.known)), unseen)
            covariance += mean.covariance * (len(singly) / len(self.classes)) ** 2
            by_class += [found.values for found in singly]
        return Aurocs(np.mean(by_class, 0), covariance), np.array(by_class)

    def caught(self, score: str, false_alarm: float) -> Values:
        """The share of each held-out class that is flagged, at that rate of false alarms.

        One round has too few known images to place so high a threshold. So all are standardised,
        and share one.
        """
        row = self.scores.index(score)
        known, unseen = [], []
        for each in self.rounds:
            mean, deviation = each.known[row].mean(), each.known[row].std() or 1
            known.append((each.known[row] - mean) / deviation)
            unseen += [(values[row] - mean) / deviation for values in each.unseen.values()]
        threshold = np.quantile(np.concatenate(known), 1 - false_alarm, method="weibull")
        return np.array([(values > threshold).mean() for values in unseen])


def hold_classes_out(
    pool: Pool,
    scores: Sequence[str],
    penalty: float,
    settings: ScoreSettings,
    seed: int,
    progress: Progress,
) -> Trial | None:
    """Try those of the member scores that apply. None if too few classes have enough images."""
    rng = np.random.default_rng(seed)
    present, counts = np.unique(
        np.unique([pool.labels, pool.groups], axis=1)[0], return_counts=True
    )
    classes = rng.permutation(present[counts >= LEAST_GROUPS])[:_MOST_CLASSES]
    if len(classes) < LEAST_CLASSES:
        return None
    shuffled = [rng.permutation(np.flatnonzero(pool.labels == label)) for label in classes]
    rows = np.concatenate([each[: _MOST_IMAGES // len(classes)] for each in shuffled])
    features, labels, groups = pool.features[rows], pool.labels[rows], pool.groups[rows]
    # One image stands for each group, since the tests take their images to be independent.
    counted = np.zeros(len(rows), np.bool_)
    counted[np.unique([labels, groups], axis=1, return_index=True)[1]] = True
    order, of_group = shuffled_by_class(groups, labels, seed)
    order = order[of_group.argsort(kind="stable")]

    held_out, rounds = np.array_split(classes, min(_ROUNDS, len(classes))), []
    with progress.task("Holding classes out", len(held_out)) as task:
        for number, unseen in enumerate(held_out):
            known, quarter = ~np.isin(labels, unseen), np.isin(groups, order[number % 4 :: 4])
            fitted, tested = known & ~quarter, counted & (quarter | ~known)
            sizes = [(tested & each).sum() for each in (known, *(labels == c for c in unseen))]
            if min(sizes) < 2 or len(np.unique(labels[fitted])) < 2:
                return None
            scorer = _fitted(features[fitted], labels[fitted], penalty, settings)
            values = _values(scorer, scores, features[tested])
            of_class = {int(c): values[:, labels[tested] == c] for c in unseen}
            rounds.append(Round(values[:, known[tested]], of_class))
            task.advance()
    usable = np.all([np.isfinite(each.known).all(1) for each in rounds], axis=0)
    names = [name for name, kept in zip(scores, usable, strict=True) if kept]
    return Trial(names, [each.of(usable) for each in rounds])


def _fitted(
    features: NDArray[np.float32], labels: Labels, penalty: float, settings: ScoreSettings
) -> FeatureScorer:
    numbers = np.unique(labels, return_inverse=True)[1]
    head = Head(*map(torch.from_numpy, fit_head(features, numbers, penalty)))
    return FeatureScorer(torch.from_numpy(features), torch.from_numpy(numbers), head, settings)


def _values(scorer: FeatureScorer, scores: Sequence[str], features: NDArray[np.float32]) -> Values:
    """As (scores, images); NaN where a score doesn't apply."""
    inputs = torch.from_numpy(features).double()
    batch = scorer.batch(scorer.head(inputs), inputs)
    values = np.empty((len(scores), len(features)))
    for row, name in enumerate(scores):
        try:
            values[row] = batch(scorer.scores[name]).numpy()
        except InapplicableError:
            values[row] = np.nan
    return values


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
