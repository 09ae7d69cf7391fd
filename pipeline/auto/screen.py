"""The one screen that the job ends with, in the words of the front end that is speaking."""

import math
from typing import NamedTuple

import numpy as np

from pipeline.auto.job import AutoJob, Outcome
from pipeline.auto.split import LEFT_OUT, PARTS, units_needed
from store.errors import counted, listed
from store.records import ID, NO_LABEL
from store.stats.decisions import Share
from store.stats.metrics import Values
from store.stats.promise import Promise
from store.wording import SOURCE, Placeholder, command, option

WARNING, NEXT = "Warning", "Next"

_WEAK = 0.5
"""A detector that should catch less than this share of strangers is worth a warning."""


class Line(NamedTuple):
    """One topic of the screen. The text of `NEXT` is a command."""

    topic: str
    text: str


def caught(outcome: Outcome) -> Values | None:
    """The share of each held-out class that is flagged at the threshold's mean false alarms."""
    trial, threshold = outcome.choice.trial, outcome.calibration.threshold
    if trial is None:
        return None
    return trial.caught(outcome.choice.score, 1 - threshold.rank / (threshold.samples + 1))


def final_warnings(job: AutoJob, outcome: Outcome) -> list[str]:
    """The warnings that only the finished detector can show."""
    warnings = []
    if outcome.calibration.threshold.promise != job.promise:
        warnings.append(_too_few(job.promise, outcome))
    if (shares := caught(outcome)) is not None and shares.mean() < _WEAK:
        warnings.append(
            "Most images of classes as near as these are to one another will pass unflagged. More "
            f"images, a higher {option('false_alarm')} or another {option('arch')} may help."
        )
    return warnings


def _too_few(asked: Promise, outcome: Outcome) -> str:
    threshold, needed = outcome.calibration.threshold, asked.samples_needed
    rate = -math.expm1(math.log1p(-asked.confidence) / threshold.samples)
    looser = Promise(min(math.ceil(1000 * rate) / 1000, 1 - 1e-9), asked.confidence)
    more = units_needed(len(outcome.calibration.class_names), needed) - outcome.split.unit_count()
    remedy = f"Split the images anew with {option('overwrite', True)}."
    if more > 0:
        remedy = (
            f"Add {counted(more, 'more independent image')} (a video counts once), and run this "
            f"again with {option('overwrite', True)}."
        )
    return (
        f"Too few images to promise {asked}: that takes {needed:,} to calibrate on, and there are "
        f"{threshold.samples:,}. They can promise {threshold.promise}, or {looser}. {remedy}"
    )


def screen(job: AutoJob, outcome: Outcome, warnings: list[str]) -> list[Line]:
    """What was made, how far to trust it, and what to do next."""
    threshold = outcome.calibration.threshold
    score = threshold.detection.score
    alarms = next(each.flagged for each in outcome.calibration.rates if each.dataset == ID)
    if job.export:
        steps = [command("detect", job.export, SOURCE)]
    else:
        steps = [command("export", job.run, Placeholder("FOLDER"), score=score)]
    if outcome.choice.trial is None:
        steps.append(command("score", job.run, ood=SOURCE))
    return [
        Line("Images", _images(outcome)),
        Line("Accuracy", f"{_share(outcome.accuracy)}, with {outcome.arch}."),
        Line("Score", f"{score}. {outcome.choice.reason}"),
        Line("Threshold", f"{threshold.value!r}, set on the calibration images alone."),
        Line(
            "Guarantee",
            f"{str(threshold.promise).capitalize()}, on images drawn like these. It flags "
            f"{_share(alarms)}.",
        ),
        Line("Catches", _catches(outcome)),
        *(Line(WARNING, each) for each in warnings),
        *(Line(NEXT, each) for each in steps),
    ]


def _images(outcome: Outcome) -> str:
    split, labelled = outcome.split, outcome.labels != NO_LABEL
    training, calibration, test = (len(split.rows(part)) for part in PARTS)
    text = (
        f"{labelled.sum():,} in {len(outcome.calibration.class_names)} classes: {training:,} to "
        f"train on, {calibration:,} to calibrate on and {test:,} to test on."
    )
    if (units := len(np.unique(split.units[labelled]))) < labelled.sum():
        text += f" Copies and a video's frames stay together, so they count as {units:,}."
    if repeats := int((split.parts[labelled] == LEFT_OUT).sum()):
        text += f" Calibration and test leave out {counted(repeats, 'repeat')}."
    return text


def _share(share: Share) -> str:
    low, high = share.interval
    return f"{share.rate:.1%} of the test images (95% interval {low:.1%} to {high:.1%})"


def _catches(outcome: Outcome) -> str:
    trial, shares = outcome.choice.trial, caught(outcome)
    rates = [each for each in outcome.calibration.rates if each.role == "ood"]
    measured = listed(f"{each.flagged.rate:.0%} of {each.dataset}" for each in rates)
    if trial is None or shares is None:
        unknown = "Unknown. To measure it, score images of other classes and run this again."
        return f"Measured: {measured}." if rates else unknown
    names = [outcome.calibration.class_names[label] for label in trial.classes]
    text = (
        f"About {shares.mean():.0%} of unseen classes like these, judging by the held-out ones: "
        f"from {shares.min():.0%} of {names[shares.argmin()]} to {shares.max():.0%} of "
        f"{names[shares.argmax()]}."
    )
    return f"{text} Measured: {measured}." if rates else text
