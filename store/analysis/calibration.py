"""Setting a threshold that keeps a promise, and measuring what it does to the other datasets.

The rule for the threshold's rank is in `store.stats.promise`.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from store.analysis import calibration_warnings as warn
from store.analysis.calibration_request import CalibrationSplit
from store.analysis.next_steps import adding
from store.analysis.run_results import RunResults
from store.analysis.stored_scores import StoredScores
from store.analysis.thresholds import ClassThreshold, Threshold
from store.corruptions import Corruption
from store.errors import UserError, listed
from store.records import CALIBRATION, ID, NO_LABEL, Role
from store.stats.decisions import Classes, Share, accepting, flagged, flagged_by_class, right_among
from store.stats.guarantee import just_above
from store.stats.metrics import Values
from store.stats.promise import Promise
from store.wording import option

Mask = NDArray[np.bool_]

# With this share of training images, false alarms can already be a ninth above the promise.
_MOST_IN_TRAINING = 0.1


class Rate(NamedTuple):
    """How much of a dataset a threshold flags."""

    dataset: str
    role: Role
    flagged: Share


class AcceptedErrors(NamedTuple):
    """The wrong predictions among a dataset's labelled samples."""

    dataset: str
    accepted: Share | None
    """Among those that a threshold accepts. None if it accepts none."""
    overall: Share


@dataclass(frozen=True)
class Calibration:
    """A threshold, and what it does to samples that had no part in it. Its texts name no option."""

    threshold: Threshold
    rates: list[Rate]
    warnings: list[str]
    notes: list[str] = field(default_factory=list)
    """The class with the most false alarms, and what more calibration images would gain."""
    by_class: dict[int, Share] = field(default_factory=dict)
    """The false alarms of each true class, the most flagged first. Empty without labels."""
    by_class_dataset: str | None = None
    """Where those were counted: `id`, or for want of its labels the calibration samples."""
    class_names: tuple[str, ...] = ()
    errors: list[AcceptedErrors] = field(default_factory=list)
    """Of those datasets in `rates` and `corrupted` that have labels and predictions."""
    corrupted: dict[Corruption, Rate] = field(default_factory=dict)
    """The rates of the corrupted copies of `id`, which `rates` leaves out."""


def find_threshold(
    stored: StoredScores,
    promise: Promise,
    split: CalibrationSplit | None = None,
    per_class: bool = False,
) -> Threshold:
    """The threshold from the `calibration` dataset or from a split of `id`.

    A video counts as one sample. With too few videos, the threshold's promise is the weaker one
    that they can keep.
    """
    run, dataset = stored.run, ID if split else CALIBRATION
    if dataset not in run.datasets:
        raise UserError(f"The run {run.name!r} has no {dataset} dataset. {_remedy(run, dataset)}")
    values, draws = stored.scores(dataset), stored.draws(dataset)
    if (trained := warn.in_training(run, dataset)) > _MOST_IN_TRAINING * len(values):
        raise UserError(
            f"{trained:,} of the {len(values):,} samples of {dataset} are training images, so a "
            "threshold set on them would flag far more of new ones than it promises. Give "
            f"held-out images to `{adding(run.record, CALIBRATION)}`."
        )
    used = np.ones(len(values), np.bool_)
    if split:
        used = _in_draws(run, split, len(values), len(draws)).mask(len(draws))[draws.of_sample]
    ranked = used & draws.one_of_each() if draws.dependent else used
    samples = int(ranked.sum())
    if draws.dependent:
        promise = promise.kept_by(samples)

    def of(among: Mask | bool) -> tuple[float, int] | None:
        rank = promise.rank(int((ranked & among).sum()))
        if rank is None:
            return None
        value = just_above(values[ranked & among], rank)
        if draws.dependent:
            # One frame stands for each video, so this keeps long videos from raising the rate.
            value = max(value, accepting(values[used & among], 100 - 100 * promise.false_alarm))
        return value, rank

    overall = of(True)
    if overall is None:
        raise UserError(
            f"It takes at least {promise.samples_needed} calibration samples to promise {promise}, "
            f"and {'the split' if split else 'the calibration dataset'} has {samples}. Give more "
            f"samples, a higher {option('false_alarm')} or a lower {option('confidence')}."
        )
    classes = []
    if per_class:
        predictions = stored.predictions(dataset)
        for index in range(len(run.record.class_names)):
            among = predictions == index
            value, rank = of(among) or (overall[0], None)
            classes.append(ClassThreshold(value, rank, int((ranked & among).sum())))
    seed = split.seed if split else None
    return Threshold(
        stored.detection, promise, dataset, *overall, samples, seed, per_class=tuple(classes)
    )


def _in_draws(run: RunResults, split: CalibrationSplit, total: int, draws: int) -> CalibrationSplit:
    """The same share of the independent draws, so that a video stays on one side."""
    if not 0 < split.samples < total:
        raise UserError(
            f"{option('split')} takes {split.samples:,} of the {total:,} samples of id, and must "
            f"take some and leave some. Try {option('split', '50%')}."
        )
    if draws == 1:
        raise UserError(
            "All of id is one video, whose frames are not independent, so no part of it can test "
            f"another. Give other videos to `{adding(run.record, CALIBRATION)}`. "
            "If these images are independent, score them with ::together=none."
        )
    return CalibrationSplit(min(max(1, split.samples * draws // total), draws - 1), split.seed)


def _remedy(run: RunResults, dataset: str) -> str:
    remedy = f"Add held-out ID samples with `{adding(run.record, dataset)}`"
    if ID in run.datasets:
        remedy += (
            f", or add `{option('split', '50%')}` to calibrate on a seeded half of id and test on "
            "the rest"
        )
    return remedy + "."


def used_for(stored: StoredScores, threshold: Threshold) -> Mask:
    """True for the samples of its dataset that a threshold was set on."""
    draws = stored.draws(threshold.dataset)
    if threshold.split_seed is None:
        return np.ones(len(draws.of_sample), np.bool_)
    split = CalibrationSplit(threshold.samples, threshold.split_seed)
    return split.mask(len(draws))[draws.of_sample]


def ranked_values(stored: StoredScores, threshold: Threshold) -> Values:
    """The independent scores that a threshold's rank is among, in ascending order."""
    ranked = used_for(stored, threshold) & stored.draws(threshold.dataset).one_of_each()
    return np.sort(stored.scores(threshold.dataset)[ranked])


def counts_frames_singly(stored: StoredScores, saved: Threshold) -> bool:
    """Whether a saved threshold was set on dependent samples as if they were independent."""
    draws = stored.draws(saved.dataset)
    if not draws.dependent:
        return False
    split = None
    if saved.split_seed is not None:
        if saved.samples >= len(draws):
            return True
        frames = -(-saved.samples * len(draws.of_sample) // len(draws))
        split = CalibrationSplit(frames, saved.split_seed)
    again = find_threshold(stored, saved.promise, split)
    return again.samples != saved.samples or again.value > saved.value


def measure_threshold(
    stored: StoredScores, threshold: Threshold, with_corrupted: bool = False
) -> Calibration:
    """What a threshold does to the ID test samples, and to each OOD and shift dataset."""
    run, used = stored.run, used_for(stored, threshold)
    names = run.named("id", "ood", "shift")
    having = run.named("id", "ood", "shift", having=[threshold.detection.series])

    def tested(dataset: str, column: NDArray[Any]) -> NDArray[Any]:
        of_id = dataset == ID or dataset in run.corrupted
        return column[~used] if threshold.split_seed is not None and of_id else column

    def judged(dataset: str) -> tuple[Values, Values]:
        return tested(dataset, stored.scores(dataset)), tested(
            dataset, limits_of(stored, threshold, dataset)
        )

    rates = [Rate(name, run.datasets[name].role, flagged(*judged(name))) for name in having]
    caught = {name: share for name, role, share in rates if role == "ood"}
    warnings = []
    if lacking := [name for name in names if name not in having]:
        warnings.append(f"Not measured, for want of this score: {listed(lacking)}.")
    warnings += warn.of_calibration_data(stored, threshold)
    if ID in having:
        # The guarantee that this tests is the overall threshold's.
        alarms = flagged(tested(ID, stored.scores(ID)), threshold.value)
        warnings += warn.of_test_data(stored, threshold, alarms)
    warnings += warn.of_use(threshold, caught)
    ood = [stored.scores(name) for name in caught]
    notes = warn.gain_from_more_images(threshold, stored.scores(threshold.dataset)[used], ood)

    by_class: dict[int, Share] = {}
    of_id = [ID, threshold.dataset] if ID in having else [threshold.dataset]
    labelled = next((name for name in of_id if run.classes(name) is not None), None)
    if labelled and (labels := run.classes(labelled)) is not None:
        values, limits = judged(labelled)
        by_class = flagged_by_class(values, tested(labelled, labels), limits)
        by_class.pop(NO_LABEL, None)
        warnings += warn.of_classes(run, threshold, by_class)
        notes[:0] = warn.worst_class(run, labelled, by_class)
    corrupted = {
        corruption: Rate(name, "shift", flagged(*judged(name)))
        for name, corruption in run.corrupted.items()
        if with_corrupted
    }
    errors = []
    for name, role, _ in [*rates, *corrupted.values()]:
        if role == "ood" or (known := run.classes(name)) is None:
            continue
        try:
            predictions = stored.known_predictions(name)
        except UserError:  # a subset's predictions need files that its threshold may not
            notes.append(
                "The error on accepted images is left out: these members' outputs are lost."
            )
            break
        if predictions is not None:
            accepted = np.less(*judged(name))
            errors += _errors(name, tested(name, known), tested(name, predictions), accepted)
    classes = tuple(run.record.class_names)
    return Calibration(
        threshold, rates, warnings, notes, by_class, labelled, classes, errors, corrupted
    )


def _errors(
    dataset: str, labels: Classes, predictions: Classes, accepted: Mask
) -> list[AcceptedErrors]:
    """One row, or none where a split has left no labelled sample."""

    def wrong(among: Mask) -> Share | None:
        right = right_among(labels, predictions, among)
        return Share(right.whole - right.part, right.whole) if right else None

    overall = wrong(np.ones_like(accepted))
    return [AcceptedErrors(dataset, wrong(accepted), overall)] if overall else []


def limits_of(stored: StoredScores, threshold: Threshold, dataset: str) -> Values:
    """The score from which each of a dataset's samples is flagged."""
    if not threshold.per_class:
        return np.full(stored.run.datasets[dataset].samples, threshold.value)
    return np.array([each.value for each in threshold.per_class])[stored.predictions(dataset)]
