"""The summary that `auto` ends with."""

from typing import NamedTuple

from pipeline.auto.job import AutoJob, Outcome
from pipeline.auto.split import LEFT_OUT, PARTS
from store.errors import counted, listed
from store.records import ID, NO_LABEL
from store.stats.decisions import Share
from store.wording import SOURCE, Placeholder, command

WARNING, NEXT = "Warning", "Next"


class Line(NamedTuple):
    """One topic of the screen. The text of `NEXT` is a command."""

    topic: str
    text: str


def screen(job: AutoJob, outcome: Outcome) -> list[Line]:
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
        *(Line(WARNING, each) for each in outcome.warnings),
        *(Line(NEXT, each) for each in steps),
    ]


def _images(outcome: Outcome) -> str:
    split, labelled = outcome.split, outcome.labels != NO_LABEL
    training, calibration, test = (len(split.rows(part)) for part in PARTS)
    text = (
        f"{labelled.sum():,} in {len(outcome.calibration.class_names)} classes: {training:,} to "
        f"train on, {calibration:,} to calibrate on and {test:,} to test on."
    )
    if (groups := split.group_count()) < training + calibration + test:
        text += f" Related images stay in one part and count once: there are {groups:,} groups."
    if repeats := int((split.parts[labelled] == LEFT_OUT).sum()):
        text += f" Calibration and test leave out {counted(repeats, 'repeat')}."
    return text


def _share(share: Share) -> str:
    low, high = share.interval
    return f"{share.rate:.1%} of the test images (95% interval {low:.1%} to {high:.1%})"


def _catches(outcome: Outcome) -> str:
    trial, shares = outcome.choice.trial, outcome.caught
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
