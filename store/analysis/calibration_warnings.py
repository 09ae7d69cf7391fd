"""Why a threshold may do other than it seems to. Bundles keep these texts: they name no flag."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

import numpy as np

from store.analysis.run_results import RunResults
from store.analysis.stored_scores import StoredScores
from store.analysis.thresholds import Threshold
from store.errors import counted, listed
from store.records import CALIBRATION, ID
from store.stats.decisions import Share, accepting, flagged
from store.stats.guarantee import EXCESS_LEVEL, excess_p_value, neighbour_correlation
from store.stats.metrics import Values
from store.stats.promise import Promise

_LEAST_USE = 0.1
"""A useful detector flags this much more of an OOD set than it may of ID."""

_LEAST_GAIN = 0.05
"""More calibration images are worth a word if they would catch this much more of the OOD sets."""


def in_training(run: RunResults, dataset: str) -> int:
    """How many of a dataset's samples are known to be training or fit images."""
    return int(run.record.scoring.get("in_training", {}).get(dataset, 0))


def of_calibration_data(stored: StoredScores, threshold: Threshold) -> Iterator[str]:
    """Signs that the calibration samples are not fresh, independent draws."""
    run, dataset = stored.run, threshold.dataset
    values, draws = stored.scores(dataset), stored.draws(dataset)
    if trained := in_training(run, dataset):
        yield (
            f"{dataset} holds {counted(trained, 'training image')}, which can make the threshold "
            "a little too low."
        )
    if values.min() == values.max() or run.is_constant(threshold.detection.series):
        yield "This score is the same for all images, to rounding, so its threshold is of no use."
    if draws.dependent:
        yield (
            f"The {len(values):,} samples of {dataset} are not independent: as frames of videos or "
            f"as groups, they count as only {len(draws):,}. The promise is {threshold.promise}, "
            "over new videos or groups, and not within each one."
        )
        return
    # Classes differ in their scores, and files are often sorted by class.
    classes = run.classes(dataset)
    if classes is None:
        classes = run.predictions(threshold.detection.member, dataset)
    correlation = neighbour_correlation(values, classes)
    # Among independent samples it has a standard deviation of 1/√n.
    if correlation > max(0.3, 5 / len(values) ** 0.5):
        yield (
            f"Neighbouring samples of {dataset} have similar scores (correlation "
            f"{correlation:.2f}), as frames or bursts of one scene do. Unless the samples were "
            "merely sorted, they are not independent and the guarantee does not hold. Keep one "
            "image of each scene, or say which belong together, as ::together=folder does."
        )


def of_test_data(stored: StoredScores, threshold: Threshold, alarms: Share) -> Iterator[str]:
    """Signs that `id` contradicts the guarantee, or cannot test it."""
    run, alpha, draws = stored.run, threshold.promise.false_alarm, stored.draws(ID)
    if excess_p_value(*alarms, alpha, threshold.rank, threshold.samples) < EXCESS_LEVEL:
        cause = (
            "The calibration samples are probably unlike id, or the networks were trained on them."
        )
        if draws.dependent:
            yield f"{alarms.rate:.2%} of id is flagged. A few of its videos may account for that."
        else:
            yield f"{alarms.rate:.2%} of id is flagged, more than the guarantee explains. {cause}"
    if draws.dependent:
        yield "The interval of id is too narrow, since it counts a video's frames as independent."
    if threshold.dataset != CALIBRATION:
        return
    test, held = run.datasets[ID], run.datasets[CALIBRATION]
    shared = alarms.whole
    if test.fingerprint != held.fingerprint:
        digests = [run.store.digests(run.name, name) for name in (ID, CALIBRATION)]
        shared = int(np.isin(digests[0], digests[1]).sum())
    if shared:
        yield (
            f"{shared:,} of the {alarms.whole:,} samples of id are also calibration samples, so "
            "its rate is not an independent test."
        )
    elif draws.dependent and test.source.partition("::")[0] == held.source.partition("::")[0]:
        names = [name for each in (ID, CALIBRATION) for name in run.store.sources(run.name, each)]
        groups = None if test.source.startswith("memory:") else stored.groups(test.source, names)
        if groups is not None and np.isin(groups[: test.samples], groups[test.samples :]).any():
            yield (
                "id and calibration have frames of the same videos or groups, so the rate of id "
                "is not an independent test."
            )


def of_use(threshold: Threshold, caught: Mapping[str, Share]) -> Iterator[str]:
    """The OOD datasets of which next to nothing is flagged."""
    alpha = threshold.promise.false_alarm
    missed = {name: each for name, each in caught.items() if each.rate < min(1, alpha + _LEAST_USE)}
    shares = listed(f"{each.rate:.1%} of {name}" for name, each in missed.items())
    if missed and len(missed) == len(caught):
        yield (
            f"This detector is of no use on the OOD data at hand: it catches only {shares}, where "
            f"chance alone would catch {100 * alpha:.10g}%. Try another score or network."
        )
    elif missed:
        yield f"This detector is of no use on some OOD data: it catches only {shares}."


def gain_from_more_images(
    threshold: Threshold, calibration: Values, ood: Sequence[Values]
) -> list[str]:
    """What the threshold's margin of safety costs, where that is much."""
    alpha, count = threshold.promise.false_alarm, threshold.samples
    expected = (count - threshold.rank + 1) / (count + 1)
    cause = (
        f"More calibration images would help: with {count:,}, the threshold must aim at about "
        f"{expected:.1%} false alarms to be sure of {100 * alpha:.10g}%."
    )
    if expected >= alpha:
        return []
    if not ood:
        return [cause] if expected < alpha / 2 else []
    ideal = accepting(calibration, 100 - 100 * alpha)
    now, then = (
        fmean(flagged(values, limit).rate for values in ood) for limit in (threshold.value, ideal)
    )
    if then - now < _LEAST_GAIN:
        return []
    return [f"{cause} With many, it would catch about {then:.0%} of the OOD sets, not {now:.0%}."]


def worst_class(run: RunResults, dataset: str, by_class: Mapping[int, Share]) -> list[str]:
    """The true class with the most false alarms, if any has one. `by_class` has it first."""
    return [
        f"The class with the most false alarms in {dataset} is {_alarms_of(run, index, share)}."
        for index, share in list(by_class.items())[:1]
        if share.part
    ]


def of_classes(
    run: RunResults, threshold: Threshold, by_class: Mapping[int, Share]
) -> Iterator[str]:
    """The true classes whose false alarms exceed the bound by more than chance."""
    alpha = threshold.promise.false_alarm
    if burdened := overburdened(threshold.promise, by_class):
        scope = "each predicted class" if threshold.per_class else "all classes together"
        yield (
            f"The bound of {100 * alpha:.10g}% is for {scope}, and some true classes have more "
            f"false alarms: {listed(_alarms_of(run, each, by_class[each]) for each in burdened)}."
        )


def overburdened(promise: Promise, by_class: Mapping[int, Share]) -> list[int]:
    """The classes above the bound, by binomial tests at the 5% level over all of them."""
    from scipy.special import betainc

    return [
        index
        for index, (part, whole) in by_class.items()
        if part and betainc(part, whole - part + 1, promise.false_alarm) < 0.05 / len(by_class)
    ]


def _alarms_of(run: RunResults, index: int, share: Share) -> str:
    return f"{run.class_name(index)} ({share.part:,} of {share.whole:,}, {share.rate:.1%})"
