"""Calibration of a threshold with a false-alarm guarantee, and evaluation of it on other data.

`find_threshold` sets it by the rank rule of `store.stats.guarantee`, and `measure_threshold`
evaluates it. Bundles keep the warnings and notes, so those name no flag or keyword.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from store.analysis.run_results import RunResults
from store.analysis.thresholds import CalibrationSplit, ClassThreshold, StoredScores, Threshold
from store.corruptions import Corruption
from store.db.evaluation import is_constant_range
from store.display import add_data_command
from store.errors import UserError, comma_list
from store.records import CALIBRATION, CLASS, ID, NO_LABEL, Role
from store.stats.decisions import (
    Classes,
    Proportion,
    accuracy_among,
    flagged_by_class,
    flagged_share,
    neighbour_correlation,
    threshold_above_rank,
    threshold_accepting,
)
from store.stats.excess import batch_p_value
from store.stats.groups import Groups, one_per_group
from store.stats.guarantee import FalseAlarmBound
from store.stats.metrics import Sorted, Values, detection_metrics
from store.wording import command, option

Mask = NDArray[np.bool_]


_CONTRADICTION_LEVEL = 0.001
"""Significance level of the tests that compare `id` with the calibration set."""


_MIN_USEFUL_MARGIN = 0.1
"""A useful detector's OOD recall exceeds its false-alarm bound by at least this."""

_MIN_GAIN = 0.05
"""Suggest more calibration images if they would raise OOD recall by at least this."""


_MIN_ERROR_GAP, _LARGE_ERROR_GAP = 0.05, 0.1
"""An error is far worse if it is higher by the second, or by the first and at least double."""

_MIN_SHIFT_AUROC = 0.6
"""Calibration scores are materially higher than those of `id` from this AUROC between them."""


class Mismatch(NamedTuple):
    """Evidence that the calibration images are harder than those of `id`, as sentences."""

    finding: str
    consequence: str


class Rate(NamedTuple):
    """The share of a dataset that a threshold flags."""

    dataset: str
    role: Role
    flagged: Proportion


class AcceptedErrors(NamedTuple):
    """The classification error on a dataset's labelled samples, with and without a threshold."""

    dataset: str
    accepted: Proportion | None
    """The error on the accepted samples. None if none is accepted."""
    overall: Proportion


@dataclass(frozen=True)
class Calibration:
    """A threshold, and its results on data that was not used to set it."""

    threshold: Threshold
    rates: list[Rate]
    warnings: list[str]
    """Weaknesses of the detector. A bundle keeps them."""

    notes: list[str] = field(default_factory=list)
    """The class with the most false alarms, and what more calibration images would gain."""
    by_class: dict[int, Proportion] = field(default_factory=dict)
    """The false alarms of each true class, the most flagged first. Empty without labels."""
    by_class_dataset: str | None = None
    """The dataset behind `by_class`: `id`, or the calibration data if `id` has no labels."""
    class_names: tuple[str, ...] = ()
    errors: list[AcceptedErrors] = field(default_factory=list)
    """One entry for each dataset in `rates` and `corrupted` with labels and predictions."""
    corrupted: dict[Corruption, Rate] = field(default_factory=dict)
    """The rates of the corrupted copies of `id`, which `rates` leaves out."""
    mismatch: Mismatch | None = None
    """If there is one, it is also the first of `warnings`."""


def find_threshold(
    stored: StoredScores,
    alarm_bound: FalseAlarmBound,
    split: CalibrationSplit | None = None,
    per_class: bool = False,
) -> Threshold:
    """Calibrate a threshold on the `calibration` dataset, or on a split of `id`.

    A group of related images counts as one sample. Raises `UserError` if the data cannot support
    the guarantee.
    """
    run, dataset = stored.run, ID if split else CALIBRATION
    if dataset not in run.datasets:
        raise UserError(
            f"The run {run.name!r} has no {dataset} dataset. "
            f"{_missing_dataset_remedy(run, dataset)}"
        )
    values, groups = stored.scores(dataset), run.groups(dataset)
    used = _split_mask(run, split) if split else np.ones(len(values), np.bool_)
    ranked = used & one_per_group(groups)
    samples = int(ranked.sum())

    def threshold_among(among: Mask | bool) -> tuple[float, int] | None:
        rank = alarm_bound.rank(int((ranked & among).sum()))
        if rank is None:
            return None
        value = threshold_above_rank(values[ranked & among], rank)
        if samples < used.sum():
            # One image stands for each group, so this keeps large groups from raising the rate.
            value = max(
                value,
                threshold_accepting(values[used & among], 100 - 100 * alarm_bound.false_alarm),
            )
        return value, rank

    overall = threshold_among(True)
    if overall is None:
        raise _too_few_samples_error(
            alarm_bound, "the split" if split else dataset, samples, int(used.sum())
        )
    classes = []
    if per_class:
        predictions = stored.predictions(dataset)
        for index in range(len(run.record.class_names)):
            among = predictions == index
            value, rank = threshold_among(among) or (overall[0], None)
            classes.append(ClassThreshold(value, rank, int((ranked & among).sum())))
    seed = split.seed if split else None
    threshold = Threshold(
        stored.detection, alarm_bound, dataset, *overall, samples, seed, per_class=tuple(classes)
    )
    _check_guarantee(stored, threshold)
    return threshold


def alarm_p_value(stored: StoredScores, threshold: Threshold, dataset: str) -> float:
    """Return the p-value of a dataset's alarms, if all of it were ID. A group counts once."""
    rows = one_per_group(stored.run.groups(dataset))
    return batch_p_value(
        threshold.alarm_bound.false_alarm,
        stored.scores(dataset)[rows],
        (threshold.value, threshold.rank, threshold.samples),
        stored.predictions(dataset)[rows] if threshold.per_class else None,
        threshold.per_class,
    )


def is_split(run: RunResults, threshold: Threshold, dataset: str) -> bool:
    """Whether a threshold was set on a part of this dataset, or of the one that it corrupts."""
    return threshold.split_seed is not None and (dataset == ID or dataset in run.corrupted)


def calibration_mask(stored: StoredScores, threshold: Threshold) -> Mask:
    """Return a mask of the samples that a threshold was calibrated on, within its dataset."""
    groups = stored.run.groups(threshold.dataset)
    if threshold.split_seed is None:
        return np.ones(len(groups), np.bool_)
    split = CalibrationSplit(threshold.samples, threshold.split_seed)
    return split.mask(stored.run.counts[threshold.dataset].groups)[groups]


def ranked_mask(stored: StoredScores, threshold: Threshold) -> Mask:
    """Return a mask of a threshold's calibration samples that has one of each group."""
    return calibration_mask(stored, threshold) & one_per_group(stored.run.groups(threshold.dataset))


def saved_split(run: RunResults, saved: Threshold) -> CalibrationSplit | None:
    """Reconstruct a saved threshold's split. Falls back to half if the dataset is now too small."""
    if saved.split_seed is None:
        return None
    counted, groups, _ = run.counts[saved.dataset]
    samples = -(-saved.samples * counted // groups) if saved.samples < groups else counted // 2
    return CalibrationSplit(samples, saved.split_seed)


def recalibrate_command(run: RunResults, saved: Threshold) -> str:
    """Return the command that calibrates a saved threshold again, with the same settings."""
    options = vars(saved.detection) | vars(saved.alarm_bound)
    if split := saved_split(run, saved):
        options |= {"split": split.samples, "seed": split.seed}
    return command("calibrate", run.name, **options, per_class=bool(saved.per_class) or None)


def replacement_note(old: Threshold, new: Threshold) -> str | None:
    """Say which threshold saving `new` replaces, unless both flag the same samples."""
    if (old.value, old.per_class) == (new.value, new.per_class):
        return None
    kind = "the thresholds per class and " if old.per_class else ""
    return f"This replaces {kind}the threshold {old.value!r}, for {old.alarm_bound}."


def check_saved(stored: StoredScores, saved: Threshold) -> None:
    """Raise `UserError` if a saved threshold's guarantee does not hold on the current data."""
    again = find_threshold(stored, saved.alarm_bound, saved_split(stored.run, saved))
    if again.samples != saved.samples or again.value > saved.value:
        raise UserError(
            f"This threshold counted related images of {saved.dataset!r} as independent, so its "
            f"guarantee does not hold. Set it again: {recalibrate_command(stored.run, saved)}"
        )


def measure_threshold(
    stored: StoredScores, threshold: Threshold, with_corrupted: bool = False
) -> Calibration:
    """Evaluate a threshold on the ID test samples, and on each OOD and shift dataset."""
    run, used = stored.run, calibration_mask(stored, threshold)
    names = run.named("id", "ood", "shift")
    having = run.named("id", "ood", "shift", having=[threshold.detection.series])

    def held_out(dataset: str, column: NDArray[Any]) -> NDArray[Any]:
        return column[~used] if is_split(run, threshold, dataset) else column

    def held_out_columns(dataset: str) -> tuple[Values, Values, Groups]:
        found = verdicts(stored, threshold, dataset)
        columns = found.scores, found.thresholds, run.groups(dataset)
        values, limits, groups = (held_out(dataset, each) for each in columns)
        return values, limits, groups

    rates = [
        Rate(name, run.datasets[name].role, flagged_share(*held_out_columns(name)))
        for name in having
    ]
    caught = {name: share for name, role, share in rates if role == "ood"}
    warnings = [*threshold.limits, *_low_detection_warnings(threshold, caught)]
    mismatch = None
    if threshold.dataset == CALIBRATION and ID in having:
        mismatch = _worse_classification(stored) or _higher_scores(stored)
        warnings[:0] = [" ".join(mismatch)] if mismatch else []
    ood = [stored.scores(name) for name in caught]
    notes = _more_calibration_notes(threshold, stored.scores(threshold.dataset)[used], ood)
    if threshold.samples < used.sum():
        notes.append(
            f"Its {used.sum():,} images count as {threshold.samples:,}, since some are related. "
            "The bound is over new groups, such as videos, and not within each one."
        )
    if lacking := [name for name in names if name not in having]:
        notes.append(f"Not measured, since they lack this score: {comma_list(lacking)}.")
    by_class: dict[int, Proportion] = {}
    of_id = [ID, threshold.dataset] if ID in having else [threshold.dataset]
    labelled = next((name for name in of_id if run.classes(name) is not None), None)
    if labelled and (labels := run.classes(labelled)) is not None:
        values, limits, groups = held_out_columns(labelled)
        by_class = flagged_by_class(values, held_out(labelled, labels), limits, groups)
        by_class.pop(NO_LABEL, None)
        warnings += _class_false_alarm_warnings(run, threshold, by_class)
        notes[:0] = _worst_class_notes(run, labelled, by_class)
    corrupted = {
        corruption: Rate(name, "shift", flagged_share(*held_out_columns(name)))
        for name, corruption in run.corrupted.items()
        if with_corrupted
    }
    errors = []
    for name, role, _ in [*rates, *corrupted.values()]:
        if role == "ood" or (known := run.classes(name)) is None:
            continue
        try:
            predictions = stored.known_predictions(name)
        except UserError:
            # Predictions of a member subset need output files that its scores may not need.
            notes.append(
                "The error on accepted images is left out: these members' outputs are lost."
            )
            break
        if predictions is not None:
            values, limits, groups = held_out_columns(name)
            known, predictions = held_out(name, known), held_out(name, predictions)
            errors += _errors(name, known, predictions, values < limits, groups)
    classes = tuple(run.record.class_names)
    return Calibration(
        threshold, rates, warnings, notes, by_class, labelled, classes, errors, corrupted, mismatch
    )


def sample_thresholds(stored: StoredScores, threshold: Threshold, dataset: str) -> Values:
    """Return the threshold for each sample of a dataset. They differ if it is per class."""
    if not threshold.per_class:
        return np.full(stored.run.counts[dataset].counted, threshold.value)
    return np.array([each.value for each in threshold.per_class])[stored.predictions(dataset)]


class Verdicts(NamedTuple):
    """A detector's verdicts on the counted samples of a dataset, as its bundle would give them."""

    samples: NDArray[np.int64]
    scores: Values
    thresholds: Values
    """For each sample, the threshold that applies to it."""

    @property
    def flagged(self) -> Mask:
        return self.scores >= self.thresholds

    def flags(self, sample: int) -> bool:
        """Whether the sample with this number is flagged."""
        return bool(self.flagged[self.samples.searchsorted(sample)])


def verdicts(stored: StoredScores, threshold: Threshold, dataset: str) -> Verdicts:
    """Apply a threshold to a dataset. If it is per class, each prediction has its own."""
    limits = sample_thresholds(stored, threshold, dataset)
    return Verdicts(stored.run.samples(dataset), stored.scores(dataset), limits)


def classes_above_bound(
    alarm_bound: FalseAlarmBound, by_class: Mapping[int, Proportion]
) -> list[int]:
    """Return the classes whose false-alarm rate is significantly above the guaranteed rate.

    Uses one-sided binomial tests at the 5% level, with Bonferroni's correction.
    """
    from scipy.special import betainc

    def p_value(share: Proportion) -> float:
        size = share.effective_size or share.whole
        return float(
            betainc(share.rate * size, (1 - share.rate) * size + 1, alarm_bound.false_alarm)
        )

    level = 0.05 / max(1, len(by_class))
    return [index for index, share in by_class.items() if share.part and p_value(share) < level]


def _split_mask(run: RunResults, split: CalibrationSplit) -> Mask:
    """Return a mask of the calibration samples of `id`. No group is split across both sides."""
    total, groups, _ = run.counts[ID]
    if not 0 < split.samples < total:
        raise UserError(
            f"{option('split')} takes {split.samples:,} of the {total:,} samples of id, and must "
            f"take some and leave some. Try {option('split', '50%')}."
        )
    if groups == 1:
        raise UserError(
            "All of id is one video or group of related images, so it cannot be split into "
            "independent calibration and test parts. Give other images to "
            f"`{add_data_command(run.record, CALIBRATION)}`. If these images are independent, "
            "score them with ::together=none."
        )
    taken = min(max(1, split.samples * groups // total), groups - 1)
    return CalibrationSplit(taken, split.seed).mask(groups)[run.groups(ID)]


def _too_few_samples_error(
    alarm_bound: FalseAlarmBound, title: str, groups: int, images: int
) -> UserError:
    has = f"{groups:,}"
    if groups < images:
        has += f": its {images:,} images are copies, frames or groups of related images"
    lower = option("confidence", alarm_bound.kept_by(groups).confidence)
    return UserError(
        f"It takes at least {alarm_bound.samples_needed:,} independent calibration samples to "
        f"promise {alarm_bound}, and {title} has {has}. Give more, or add `{lower}`, which these "
        "samples are enough for."
    )


def _check_guarantee(stored: StoredScores, threshold: Threshold) -> None:
    """Refuse a threshold if the data shows that its guarantee is void."""
    run, dataset = stored.run, threshold.dataset
    record, values = run.datasets[dataset], stored.scores(dataset)
    if not record.overlap_checked:
        raise UserError(
            f"{dataset} shares images with another set of the run, such as the training data, and "
            f"no threshold may count them. Leave them out first: {add_data_command(run.record)}"
        )
    if _is_constant(stored, dataset):
        raise UserError(
            f"{threshold.detection.score} is the same for all images, to rounding, so no "
            "threshold can separate them. Choose another score."
        )
    if not (record.groups_stated or record.independent):
        _check_order(stored, dataset, values)
    if dataset == CALIBRATION and run.has(ID, threshold.detection.series):
        overall = replace(threshold, per_class=())
        if alarm_p_value(stored, overall, ID) < _CONTRADICTION_LEVEL:
            rate = verdicts(stored, overall, ID).flagged.mean()
            raise UserError(
                f"This threshold flags {rate:.1%} of id, which disproves {threshold.alarm_bound}. "
                "The calibration images are unlike id, or the networks were trained on them. Give "
                f"held-out ones like id, or add `{option('split', '50%')}` to calibrate on half "
                "of id."
            )


def _is_constant(stored: StoredScores, dataset: str) -> bool:
    run, series = stored.run, stored.detection.series
    values = stored.scores(dataset)
    if not is_constant_range(float(values.min()), float(values.max()), 0):
        return run.is_constant(series)
    every = np.concatenate([values, *map(stored.scores, run.named("ood", having=[series]))])
    return len(every) > 1 and is_constant_range(float(every.min()), float(every.max()), 0)


def _check_order(stored: StoredScores, dataset: str, values: Values) -> None:
    """Raise if scores are autocorrelated in sample order, as those of video frames are."""
    run = stored.run
    # Classes differ in their scores, and files are often sorted by class.
    classes = run.classes(dataset)
    if classes is None:
        classes = run.predictions(stored.detection.member, dataset)
    if classes is None and (names := run.store.metadata(run.name, dataset).get(CLASS)):
        classes = run.counted(dataset, np.unique(names, return_inverse=True)[1])
    rows = one_per_group(run.groups(dataset))
    correlation = neighbour_correlation(values[rows], None if classes is None else classes[rows])
    # For independent samples, the autocorrelation has a standard deviation of 1/√n.
    if correlation > max(0.3, 5 / rows.sum() ** 0.5):
        remedy = "Import one sample of each scene, or shuffle them if they are merely sorted."
        if run.record.has_networks:
            remedy = (
                "Score them again and say which belong together, as ::together=folder does, or "
                "with ::together=none if they are merely sorted."
            )
        raise UserError(
            f"Neighbouring samples of {dataset} have similar scores (correlation "
            f"{correlation:.2f}), as frames or bursts of one scene do, and the guarantee needs "
            f"independent ones. {remedy}"
        )


def _missing_dataset_remedy(run: RunResults, dataset: str) -> str:
    remedy = f"Add held-out ID samples with `{add_data_command(run.record, dataset)}`"
    if ID in run.datasets:
        remedy += (
            f", or add `{option('split', '50%')}` to calibrate on a seeded half of id and test on "
            "the rest"
        )
    return remedy + "."


def _errors(
    dataset: str, labels: Classes, predictions: Classes, accepted: Mask, groups: Groups
) -> list[AcceptedErrors]:
    """Return the error with and without the threshold, or nothing if no sample has a label."""

    def wrong(among: Mask) -> Proportion | None:
        right = accuracy_among(labels, predictions, among, groups)
        return right._replace(part=right.whole - right.part) if right else None

    overall = wrong(np.ones_like(accepted))
    return [AcceptedErrors(dataset, wrong(accepted), overall)] if overall else []


def _worse_classification(stored: StoredScores) -> Mismatch | None:
    """Test whether the error on the calibration set is far above that on `id` (Fisher's test)."""
    run, rates, table = stored.run, [], []
    for name in (CALIBRATION, ID):
        # Not a subset's own predictions, which only the members' logits would give.
        labels, predictions = run.classes(name), run.predictions(stored.detection.member, name)
        if labels is None or predictions is None:
            return None
        labelled = labels != NO_LABEL
        wrong = (labels != predictions)[labelled]
        independent = wrong[one_per_group(run.groups(name)[labelled])]
        rates.append(float(wrong.mean()))
        table.append([int(independent.sum()), int((~independent).sum())])
    here, there = rates
    if here - there < min(max(there, _MIN_ERROR_GAP), _LARGE_ERROR_GAP):
        return None
    from scipy.stats import fisher_exact

    if fisher_exact(table, alternative="greater").pvalue >= _CONTRADICTION_LEVEL:
        return None
    return Mismatch(
        f"The classifier gets {here:.0%} of the calibration images wrong, against {there:.0%} of "
        "the test images.",
        "This threshold accepts images like them, so their mistakes will raise no alarm. If they "
        "come from a new site or camera, train on such images rather than recalibrating.",
    )


def _higher_scores(stored: StoredScores) -> Mismatch | None:
    """Test whether the calibration set scores higher than `id` (Mann-Whitney), without labels."""
    run = stored.run
    here, there = (stored.scores(n)[one_per_group(run.groups(n))] for n in (CALIBRATION, ID))
    auroc = detection_metrics(Sorted(there), Sorted(here)).auroc
    if auroc < _MIN_SHIFT_AUROC:
        return None
    from scipy.stats import mannwhitneyu

    if mannwhitneyu(here, there, alternative="greater").pvalue >= _CONTRADICTION_LEVEL:
        return None
    consequence = "This threshold accepts images like them, and so catches less."
    if run.classes(CALIBRATION) is None and run.record.class_names:
        consequence += (
            " They have no labels, so the classifier may be getting many of them wrong unnoticed. "
            "Label some to find out."
        )
    return Mismatch(
        f"The calibration images look more OOD than the test images (AUROC {auroc:.0%}, where "
        "alike sets give 50%).",
        consequence,
    )


def _low_detection_warnings(
    threshold: Threshold, caught: Mapping[str, Proportion]
) -> Iterator[str]:
    """Warn about OOD datasets on which the detector is barely better than chance."""
    alpha = threshold.alarm_bound.false_alarm
    missed = {
        name: each
        for name, each in caught.items()
        if each.rate < min(1, alpha + _MIN_USEFUL_MARGIN)
    }
    shares = comma_list(f"{each.rate:.1%} of {name}" for name, each in missed.items())
    if missed and len(missed) == len(caught):
        yield (
            f"This detector is of no use on the OOD data at hand: it catches only {shares}, where "
            f"chance alone would catch {100 * alpha:.10g}%. Try another score or network."
        )
    elif missed:
        yield f"This detector is of no use on some OOD data: it catches only {shares}."


def _more_calibration_notes(
    threshold: Threshold, calibration: Values, ood: Sequence[Values]
) -> list[str]:
    """Return a note if more calibration images would catch noticeably more OOD."""
    alpha, count = threshold.alarm_bound.false_alarm, threshold.samples
    expected = (count - threshold.rank + 1) / (count + 1)
    cause = (
        f"More calibration images would help: with {count:,}, the threshold must aim at about "
        f"{expected:.1%} false alarms to be sure of {100 * alpha:.10g}%."
    )
    if expected >= alpha:
        return []
    if not ood:
        return [cause] if expected < alpha / 2 else []
    ideal = threshold_accepting(calibration, 100 - 100 * alpha)
    now, then = (
        fmean((values >= limit).mean() for values in ood) for limit in (threshold.value, ideal)
    )
    if then - now < _MIN_GAIN:
        return []
    return [f"{cause} With many, it would catch about {then:.0%} of the OOD sets, not {now:.0%}."]


def _worst_class_notes(
    run: RunResults, dataset: str, by_class: Mapping[int, Proportion]
) -> list[str]:
    """Return a note on the class with the most false alarms, which is first in `by_class`."""
    return [
        f"The class with the most false alarms in {dataset} is {_alarms_of(run, index, share)}."
        for index, share in list(by_class.items())[:1]
        if share.part
    ]


def _class_false_alarm_warnings(
    run: RunResults, threshold: Threshold, by_class: Mapping[int, Proportion]
) -> Iterator[str]:
    """Warn about true classes whose false alarms significantly exceed the bound."""
    alpha = threshold.alarm_bound.false_alarm
    if burdened := classes_above_bound(threshold.alarm_bound, by_class):
        scope = "each predicted class" if threshold.per_class else "all classes together"
        yield (
            f"The bound of {100 * alpha:.10g}% is for {scope}, and some true classes have more "
            "false alarms: "
            f"{comma_list(_alarms_of(run, each, by_class[each]) for each in burdened)}."
        )


def _alarms_of(run: RunResults, index: int, share: Proportion) -> str:
    return f"{run.class_name(index)} ({share.part:,} of {share.whole:,}, {share.rate:.1%})"
