"""What limits a detector that keeps its guarantee. Bundles keep these texts: they name no flag."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from store.analysis.run_results import RunResults
from store.analysis.thresholds import Threshold
from store.errors import listed
from store.stats.decisions import Share, accepting
from store.stats.metrics import Values
from store.stats.promise import Promise

_LEAST_USE = 0.1
"""A useful detector flags this much more of an OOD set than it may of ID."""

_LEAST_GAIN = 0.05
"""More calibration images are worth a word if they would catch this much more of the OOD sets."""


def little_caught(threshold: Threshold, caught: Mapping[str, Share]) -> Iterator[str]:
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
        fmean((values >= limit).mean() for values in ood) for limit in (threshold.value, ideal)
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


def burdened_classes(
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

    def p_value(share: Share) -> float:
        size = share.effective_size or share.whole
        return float(betainc(share.rate * size, (1 - share.rate) * size + 1, promise.false_alarm))

    level = 0.05 / max(1, len(by_class))
    return [index for index, share in by_class.items() if share.part and p_value(share) < level]


def _alarms_of(run: RunResults, index: int, share: Share) -> str:
    return f"{run.class_name(index)} ({share.part:,} of {share.whole:,}, {share.rate:.1%})"
