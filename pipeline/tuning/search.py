"""Grid search over a score's settings, by the mean AUROC of its average over the members."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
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
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.custom import candidates_of, defaults_of, load_custom
from pipeline.scoring.custom_code import KeptFunction
from pipeline.scoring.inference import decode_ahead
from pipeline.scoring.member_scores import FIT_IMAGES, MemberScorer, read_perturbed, seeded_rows
from pipeline.scoring.outputs import FEATURES, LOGITS, by_backbone
from pipeline.scoring.perturbation import Perturber, perturbation_requests
from pipeline.tuning.validation import ValidationSet, ValidationSets
from store.db.files import Files
from store.errors import UserError
from store.records import Member, RunRecord
from store.run_config import Value
from store.stats.metrics import Sorted, detection_metrics

MAX_TRIALS = 1000
"""The limit on the size of one score's grid."""
_BATCH_SIZE = 256


@dataclass(frozen=True, eq=False)
class Trial:
    """One point of a score's grid of settings."""

    score: Score
    values: dict[str, Value | None]
    """By setting. None leaves the choice to the score."""
    settings: ScoreSettings


def plan_trials(settings: ScoreSettings, run_folder: Path) -> dict[str, list[Trial]]:
    """Return the grid of each score that has candidate settings, starting with the current ones.

    A setting that several scores share is tuned for the first of them.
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
            current = {setting: getattr(settings, setting) for setting in own}
            trials[name] = [
                Trial(score, values, settings.model_copy(update=values))
                for values in _combinations(name, current, own)
            ]
    for name, custom in settings.custom.items():
        code = KeptFunction(name, custom, run_folder).function
        if candidates := candidates_of(name, code):
            current = {
                setting: (defaults_of(code) | custom.settings)[setting] for setting in candidates
            }
            trials[name] = []
            for values in _combinations(name, current, candidates):
                changed = replace(custom, settings=custom.settings | values)
                trials[name].append(Trial(load_custom(name, changed, run_folder), values, settings))
    return trials


def _combinations(
    score: str, current: dict[str, Any], candidates: dict[str, list[Any]]
) -> list[dict[str, Any]]:
    if (count := math.prod(map(len, candidates.values()))) > MAX_TRIALS:
        raise UserError(
            f"The candidates of {score!r} make {count:,} combinations, and tuning tries at most "
            f"{MAX_TRIALS:,}. List fewer."
        )
    grid = [dict(zip(candidates, values, strict=True)) for values in product(*candidates.values())]
    return [current, *(values for values in grid if values != current)]


def needs_images(trial: Trial) -> bool:
    """Whether a trial changes how images are perturbed, so that stored outputs are not enough."""
    return any(step.settings for step in trial.score.perturbations)


def evaluate_trials(
    files: Files,
    run: RunRecord,
    trials: Sequence[Trial],
    data: ValidationSets,
    compute: Compute,
    progress: Progress,
) -> dict[Trial, float]:
    """Return each trial's AUROC, averaged over the OOD sets, if it is defined for every member."""
    totals = {trial: [np.zeros(len(each.rows)) for each in data.sets] for trial in trials}
    images = _PerturbedImages(files, run.run, data, compute)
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
                                totals[trial], outputs.scores(trial, fit), strict=True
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
    """Return a lazy fit of the member's backbone, without fit images held out for validation."""

    @cache
    def fit() -> Fit:
        stored = MemberScorer(files, run, member, only="")
        return stored.fit_without(held_out.rows) if held_out.is_fit_data else stored.fit

    return fit


class _PerturbedImages:
    """Runs perturbed validation images through the network, loading one member at a time."""

    def __init__(self, files: Files, run: str, data: ValidationSets, compute: Compute) -> None:
        self._files, self._run, self._data, self._compute = files, run, data, compute
        self._source = cache(lambda set_index: data.sets[set_index].images())
        self._perturbers: dict[int, Perturber] = {}

    def perturbed(self, member: Member, step: Perturbation, trial: Trial, set_index: int) -> Tensor:
        if member.member not in self._perturbers:
            self._perturbers.clear()
            perturber = Perturber(self._files, self._run, member, self._compute)
            self._perturbers[member.member] = perturber
        source, rows = self._source(set_index), self._data.sets[set_index].rows
        perturber = self._perturbers[member.member]
        requests = perturbation_requests(member, source, rows, self._compute)
        with decode_ahead(requests, self._compute.device) as batches:
            return torch.from_numpy(perturber.values(step, trial.settings, batches, Task()))


class _TrialScorer(OutputScorer):
    """Computes a stored member's scores with a trial's settings, and saves nothing."""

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

    def __init__(
        self, stored: MemberScorer, data: ValidationSets, images: _PerturbedImages
    ) -> None:
        self._stored, self._sets, self._images = stored, data.sets, images

    @cached_property
    def _logits(self) -> list[Tensor]:
        return [each.read(self._stored.member, LOGITS) for each in self._sets]

    @cached_property
    def _features(self) -> list[Tensor]:
        return [each.read(self._stored.member, FEATURES) for each in self._sets]

    def scores(self, trial: Trial, fit: Callable[[], Fit]) -> list[Tensor]:
        """Return the trial's scores on each validation set."""
        scorer, score = _TrialScorer(trial, self._stored, fit), trial.score
        # Skip a value that fitting overrides, such as a k above the number of fit images.
        if None not in trial.values.values() and scorer.detail(score):
            raise InapplicableError
        found = []
        for set_index, logits in enumerate(self._logits):
            features = self._features[set_index] if "features" in score.needs else None
            perturbed = {
                step: self._perturbed(step, trial, set_index) for step in score.perturbations
            }
            parts = []
            for rows in torch.arange(len(logits)).split(_BATCH_SIZE):
                known: dict[Step, Tensor] = {step: v[rows] for step, v in perturbed.items()}
                own = None if features is None else features[rows]
                parts.append(scorer.batch(logits[rows], own, known)(score))
            found.append(torch.cat(parts))
        return found

    def _perturbed(self, step: Perturbation, trial: Trial, set_index: int) -> Tensor:
        member, data = self._stored.member, self._sets[set_index]
        if needs_images(trial):
            return self._images.perturbed(member, step, trial, set_index)
        values = read_perturbed(data.outputs, member, step, trial.settings, data.is_fit_data)
        rows = data.rows
        if data.is_fit_data:
            rows = seeded_rows(data.outputs.samples, FIT_IMAGES).searchsorted(rows)
        return torch.from_numpy(values[rows])
