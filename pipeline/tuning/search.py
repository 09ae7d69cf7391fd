"""Measuring trials: the mean AUROC of the members' averaged score on the validation sets."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.device import Compute
from pipeline.progress import Progress, Task
from pipeline.scores.declaration import InapplicableError, Perturbation, Score, Step
from pipeline.scores.fit import Fit, Head
from pipeline.scores.scorer import OutputScorer
from pipeline.scores.settings import ScoreSettings, Value
from pipeline.scoring.custom import candidates_of, defaults_of, load_custom
from pipeline.scoring.custom_code import KeptFunction
from pipeline.scoring.member_scores import FIT_IMAGES, MemberScorer, read_perturbed, seeded_rows
from pipeline.scoring.outputs import FEATURES, LOGITS, by_backbone
from pipeline.scoring.perturbation import Perturber
from pipeline.tuning.validation import Validation, ValidationSet
from store.db.files import Files
from store.errors import UserError
from store.records import Member, RunRecord
from store.stats.metrics import Sorted, detection_metrics

MOST_TRIALS = 1000
"""For one score."""


@dataclass(frozen=True, eq=False)
class Trial:
    """One score at some values of its settings."""

    score: Score
    values: dict[str, Value | None]
    """None where the score chooses by itself."""
    settings: ScoreSettings


def plan_trials(settings: ScoreSettings, run_folder: Path) -> dict[str, list[Trial]]:
    """For each score that has candidates, every combination. The first is what the run has.

    A setting that several scores have is tuned for the first, and the others follow.
    """
    trials = {}
    taken: set[str] = set()
    for name, score in settings.built_in.items():
        own = {
            each.name: [each.kind(value) for value in each.candidates]
            for step in score.steps
            for each in step.settings
            if each.candidates and each.name not in taken
        }
        if own and score.level == "member" and name not in settings.custom:
            taken |= own.keys()
            now = {setting: getattr(settings, setting) for setting in own}
            trials[name] = [
                Trial(score, values, settings.model_copy(update=values))
                for values in _combinations(name, now, own)
            ]
    for name, custom in settings.custom.items():
        code = KeptFunction(name, custom, run_folder).function
        if candidates := candidates_of(name, code):
            now = {
                setting: (defaults_of(code) | custom.settings)[setting] for setting in candidates
            }
            trials[name] = []
            for values in _combinations(name, now, candidates):
                changed = custom.model_copy(update={"settings": custom.settings | values})
                trials[name].append(Trial(load_custom(name, changed, run_folder), values, settings))
    return trials


def _combinations(
    score: str, now: dict[str, Any], candidates: dict[str, list[Any]]
) -> list[dict[str, Any]]:
    if (count := math.prod(map(len, candidates.values()))) > MOST_TRIALS:
        raise UserError(
            f"The candidates of {score!r} make {count:,} combinations, and tuning tries at most "
            f"{MOST_TRIALS:,}. List fewer."
        )
    grid = [dict(zip(candidates, values, strict=True)) for values in product(*candidates.values())]
    return [now, *(values for values in grid if values != now)]


_ROWS = 256


def needs_images(trial: Trial) -> bool:
    """Whether its settings change a perturbation, so that stored values do not serve."""
    return any(step.settings for step in trial.score.perturbations)


def measure(
    files: Files,
    run: RunRecord,
    trials: Sequence[Trial],
    data: Validation,
    compute: Compute,
    progress: Progress,
) -> dict[Trial, float]:
    """The AUROC of each trial that is defined for every member, with the OOD sets' mean."""
    totals = {trial: [np.zeros(len(each.rows)) for each in data.sets] for trial in trials}
    images = _Images(files, run.run, data, compute)
    with progress.task("Trying settings", len(trials) * len(run.members)) as task:
        for group in by_backbone(run.members):
            fit = _fit_without(files, run, group[0], data.inliers)
            for member in group:
                outputs = _MemberOutputs(MemberScorer(files, run, member, only=""), data, images)
                for trial in trials:
                    task.status(trial.score.name)
                    if trial in totals:
                        try:
                            for total, values in zip(
                                totals[trial], outputs.scored(trial, fit), strict=True
                            ):
                                total += values.numpy()
                        except InapplicableError:
                            del totals[trial]
                    task.advance()
    return {
        trial: fmean(detection_metrics(Sorted(inliers), Sorted(each)).auroc for each in outliers)
        for trial, (inliers, *outliers) in totals.items()
        if all(np.isfinite(each).all() for each in totals[trial])
    }


def _fit_without(
    files: Files, run: RunRecord, member: Member, held_out: ValidationSet
) -> Callable[[], Fit]:
    """A backbone's fit, at its first use. Fit images that stand for new ones have no part in it."""

    @cache
    def fit() -> Fit:
        stored = MemberScorer(files, run, member, only="")
        return stored.fit_without(held_out.rows) if held_out.of_fit else stored.fit

    return fit


class _Images:
    """The validation images, opened at their first use, and one member's network at a time."""

    def __init__(self, files: Files, run: str, data: Validation, compute: Compute) -> None:
        self._files, self._run, self._data, self._compute = files, run, data, compute
        self._source = cache(lambda place: data.sets[place].images())
        self._perturbers: dict[int, Perturber] = {}

    def perturbed(self, member: Member, step: Perturbation, trial: Trial, place: int) -> Tensor:
        if member.member not in self._perturbers:
            self._perturbers.clear()
            perturber = Perturber(self._files, self._run, member, self._compute)
            self._perturbers[member.member] = perturber
        source, rows = self._source(place), self._data.sets[place].rows
        perturber = self._perturbers[member.member]
        return torch.from_numpy(perturber.values(step, trial.settings, source, rows, Task()))


class _TrialScorer(OutputScorer):
    """A stored member's scores at a trial's settings. It keeps nothing."""

    def __init__(self, trial: Trial, stored: MemberScorer, fit: Callable[[], Fit]) -> None:
        super().__init__(trial.settings, stored.member)
        self._stored, self._fit = stored, fit

    @property
    def fit(self) -> Fit:
        return self._fit()

    @property
    def head(self) -> Head:
        return self._stored.head

    def on_fit_images(self, step: Perturbation) -> Tensor:
        return self._stored.on_fit_images(step)


class _MemberOutputs:
    """One member's outputs on the validation sets."""

    def __init__(self, stored: MemberScorer, data: Validation, images: _Images) -> None:
        self._stored, self._sets, self._images = stored, data.sets, images

    @cached_property
    def _logits(self) -> list[Tensor]:
        return [each.read(self._stored.member, LOGITS) for each in self._sets]

    @cached_property
    def _features(self) -> list[Tensor]:
        return [each.read(self._stored.member, FEATURES) for each in self._sets]

    def scored(self, trial: Trial, fit: Callable[[], Fit]) -> list[Tensor]:
        """A trial's values on each set."""
        scorer, score = _TrialScorer(trial, self._stored, fit), trial.score
        # A candidate that fitting replaces, such as a k above the bank's size, was not tried.
        if None not in trial.values.values() and scorer.detail(score):
            raise InapplicableError
        found = []
        for place, logits in enumerate(self._logits):
            features = self._features[place] if "features" in score.needs else None
            perturbed = {step: self._perturbed(step, trial, place) for step in score.perturbations}
            parts = []
            for rows in torch.arange(len(logits)).split(_ROWS):
                known: dict[Step, Tensor] = {step: v[rows] for step, v in perturbed.items()}
                own = None if features is None else features[rows]
                parts.append(scorer.batch(logits[rows], own, known)(score))
            found.append(torch.cat(parts))
        return found

    def _perturbed(self, step: Perturbation, trial: Trial, place: int) -> Tensor:
        member, data = self._stored.member, self._sets[place]
        if needs_images(trial):
            return self._images.perturbed(member, step, trial, place)
        values = read_perturbed(data.outputs, member, step, trial.settings, data.of_fit)
        rows = data.rows
        if data.of_fit:
            rows = seeded_rows(data.outputs.samples, FIT_IMAGES).searchsorted(rows)
        return torch.from_numpy(values[rows])
