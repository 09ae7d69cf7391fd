"""Choosing a score without OOD data, by holding out some classes and using them as OOD data.

This uses the stored features of a frozen backbone, so no network runs. Each round refits a head and
the scores without the held-out classes, and tests on images that neither has seen.
"""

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

DEFAULT_SCORES = ("fused", "knn", "energy")
"""The default is the first of these that the run has."""
MIN_CLASSES = 3
MIN_GROUPS = 5
"""Classes with fewer independent images are left out of the comparison."""

_ROUNDS, _MAX_CLASSES, _MAX_IMAGES = 5, 50, 3000
"""Limits that bound the time that the comparison takes."""


@dataclass(frozen=True, eq=False)
class LabelledFeatures:
    """The training images' features, labels, and groups of related images."""

    features: NDArray[np.float32]
    labels: Labels
    groups: Groups


@dataclass(frozen=True)
class Round:
    """Score values of shape (scores, images), for the known classes and each held-out class."""

    known: Values
    unseen: dict[int, Values]

    def select(self, scores: Mask) -> "Round":
        return Round(self.known[scores], {c: v[scores] for c, v in self.unseen.items()})


@dataclass(frozen=True)
class HoldOutResult:
    """The values of some member scores, over all rounds of holding classes out."""

    scores: Sequence[str]
    rounds: Sequence[Round]

    @property
    def classes(self) -> list[int]:
        """The held-out classes, in the order of the results."""
        return [label for each in self.rounds for label in each.unseen]

    def aurocs(self) -> tuple[Aurocs, Values]:
        """Return the mean AUROCs over the held-out classes, and the (classes, scores) AUROCs."""
        covariance, by_class = np.zeros((len(self.scores),) * 2), []
        for each in self.rounds:
            unseen = (list(map(Ranked, values)) for values in each.unseen.values())
            mean, singly = paired_aurocs(list(map(Ranked, each.known)), unseen)
            covariance += mean.covariance * (len(singly) / len(self.classes)) ** 2
            by_class += [found.values for found in singly]
        return Aurocs(np.mean(by_class, 0), covariance), np.array(by_class)

    def caught(self, score: str, false_alarm: float) -> Values:
        """Return the fraction of each held-out class that is flagged at a false-alarm rate.

        One round has too few known images to estimate so high a quantile, so the rounds are
        standardised and share one threshold.
        """
        row = self.scores.index(score)
        known, unseen = [], []
        for each in self.rounds:
            mean, deviation = each.known[row].mean(), each.known[row].std() or 1
            known.append((each.known[row] - mean) / deviation)
            unseen += [(values[row] - mean) / deviation for values in each.unseen.values()]
        threshold = np.quantile(np.concatenate(known), 1 - false_alarm, method="weibull")
        return np.array([(values > threshold).mean() for values in unseen])


@dataclass(frozen=True)
class Choice:
    """The chosen member score, whose average the detector uses, and the reason for it."""

    score: str
    reason: str
    trial: HoldOutResult | None = None


def choose_score(
    data: LabelledFeatures,
    scores: Sequence[str],
    penalty: float,
    settings: ScoreSettings,
    seed: int,
    progress: Progress,
) -> Choice:
    """Choose among member scores, from the training images alone.

    Args:
        data: The training images' features.
        scores: The member scores that apply to them.
        penalty: The L2 penalty of the heads.
        settings: The scores' settings.
        seed: Decides which classes and images are held out together.
        progress: Receives progress updates.
    """
    default = next((name for name in DEFAULT_SCORES if name in scores), scores[0])
    if len(np.unique(data.labels)) < MIN_CLASSES:
        return Choice(default, "It is the default, untested: of two classes, none can be held out.")
    trial = hold_classes_out(data, scores, penalty, settings, seed, progress)
    if trial is None or default not in trial.scores:
        return Choice(
            default,
            f"It is the default, untested: holding classes out takes {MIN_CLASSES} classes with "
            f"{MIN_GROUPS} or more independent training images each.",
        )
    return _compare_with_default(trial, default)


def _compare_with_default(trial: HoldOutResult, default: str) -> Choice:
    """Keep the default unless another score wins significantly, and on most held-out classes."""
    (mean, by_class), usual = trial.aurocs(), trial.scores.index(default)
    others = np.flatnonzero(np.arange(len(trial.scores)) != usual)
    significant = holm(mean.p_values[usual, others]) < LEVEL
    on_most_classes = (by_class[:, others] > by_class[:, [usual]]).mean(0) > 0.5
    better = others[significant & on_most_classes & (mean.values[others] > mean.values[usual])]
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


def hold_classes_out(
    data: LabelledFeatures,
    scores: Sequence[str],
    penalty: float,
    settings: ScoreSettings,
    seed: int,
    progress: Progress,
) -> HoldOutResult | None:
    """Evaluate the scores on held-out classes. Return None if too few classes are large enough."""
    rng = np.random.default_rng(seed)
    present, counts = np.unique(
        np.unique([data.labels, data.groups], axis=1)[0], return_counts=True
    )
    classes = rng.permutation(present[counts >= MIN_GROUPS])[:_MAX_CLASSES]
    if len(classes) < MIN_CLASSES:
        return None
    shuffled = [rng.permutation(np.flatnonzero(data.labels == label)) for label in classes]
    rows = np.concatenate([each[: _MAX_IMAGES // len(classes)] for each in shuffled])
    features, labels, groups = data.features[rows], data.labels[rows], data.groups[rows]
    # Test on one image of each group, since DeLong's test assumes independent samples.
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
            scorer = _fit_scorer(features[fitted], labels[fitted], penalty, settings)
            values = _score_values(scorer, scores, features[tested])
            of_class = {int(c): values[:, labels[tested] == c] for c in unseen}
            rounds.append(Round(values[:, known[tested]], of_class))
            task.advance()
    usable = np.all([np.isfinite(each.known).all(1) for each in rounds], axis=0)
    names = [name for name, kept in zip(scores, usable, strict=True) if kept]
    return HoldOutResult(names, [each.select(usable) for each in rounds])


def _fit_scorer(
    features: NDArray[np.float32], labels: Labels, penalty: float, settings: ScoreSettings
) -> FeatureScorer:
    numbers = np.unique(labels, return_inverse=True)[1]
    head = Head(*map(torch.from_numpy, fit_head(features, numbers, penalty)))
    return FeatureScorer(torch.from_numpy(features), torch.from_numpy(numbers), head, settings)


def _score_values(
    scorer: FeatureScorer, scores: Sequence[str], features: NDArray[np.float32]
) -> Values:
    """Return the values as (scores, images), with NaN where a score doesn't apply."""
    inputs = torch.from_numpy(features).double()
    batch = scorer.batch(scorer.head(inputs), inputs)
    values = np.empty((len(scores), len(features)))
    for row, name in enumerate(scores):
        try:
            values[row] = batch(scorer.scores[name]).numpy()
        except InapplicableError:
            values[row] = np.nan
    return values
