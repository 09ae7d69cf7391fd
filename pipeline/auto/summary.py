"""The summary that `auto` ends with: what was made, how far to trust it, and what to do next."""

from typing import NamedTuple

from pipeline.auto.evaluation import Change
from pipeline.auto.job import AutoJob, Outcome
from pipeline.auto.split import LEFT_OUT, PARTS
from store.errors import plural
from store.records import ID, NO_LABEL
from store.stats.decisions import Proportion
from store.wording import SOURCE, Placeholder, command, option

NEXT = "Next"


class Line(NamedTuple):
    """One line of the summary. The text of a `NEXT` line is a command."""

    topic: str
    text: str


def summarise(job: AutoJob, outcome: Outcome) -> list[Line]:
    """Return the lines of the summary."""
    threshold = outcome.calibration.threshold
    score = threshold.detection.score
    alarms = next(each.flagged for each in outcome.calibration.rates if each.dataset == ID)
    if job.export:
        steps = [command("detect", job.export, SOURCE)]
    else:
        steps = [command("export", job.run, Placeholder("FOLDER"), score=score)]
    if not (outcome.outliers or any(each.role == "ood" for each in outcome.calibration.rates)):
        steps.insert(0, command("score", job.run, ood=SOURCE))
    return [
        Line("Images", _describe_images(outcome)),
        _describe_network(outcome, job.precision),
        Line("Score", f"{score}. {describe_score(outcome)}"),
        Line("Threshold", f"{threshold.value!r}, set on the calibration images alone."),
        Line(
            "Guarantee",
            f"{str(threshold.alarm_bound).capitalize()}, on images drawn like these. It flags "
            f"{_with_interval(alarms)}.",
        ),
        Line("Catches", _describe_detection(outcome)),
        *_describe_comparison(job, outcome),
        *(Line("Warning", each) for each in outcome.warnings),
        *(Line(NEXT, each) for each in steps),
    ]


def describe_score(outcome: Outcome) -> str:
    """Say why the detector has its score."""
    if outcome.outliers:
        return f"It has learned from {plural(outcome.outliers, 'confirmed outlier')}."
    return "It is the default, and has seen no OOD image."


def _describe_images(outcome: Outcome) -> str:
    split, labelled = outcome.split, outcome.labels != NO_LABEL
    training, calibration, test = (len(split.rows(part)) for part in PARTS)
    classes = len(outcome.calibration.class_names)
    kind, verb = (f"in {classes} classes", "train") if classes else ("normal images", "fit")
    text = (
        f"{labelled.sum():,} {kind}: {training:,} to {verb} on, {calibration:,} to calibrate on "
        f"and {test:,} to test on."
    )
    if (groups := split.group_count()) < training + calibration + test:
        text += f" Related images stay in one part and count once: there are {groups:,} groups."
    if repeats := int((split.parts[labelled] == LEFT_OUT).sum()):
        text += f" Calibration and test leave out {plural(repeats, 'repeat')}."
    if outcome.inliers:
        stage = "Training" if classes else "Fitting"
        text += f" {stage} adds {plural(outcome.inliers, 'reviewed inlier')}."
    return text


def _describe_network(outcome: Outcome, precision: str) -> Line:
    network = outcome.arch if precision == "float32" else f"{outcome.arch} in {precision}"
    if outcome.accuracy is None:
        return Line("Network", f"{network}, with no classifier, since there are no classes.")
    return Line("Accuracy", f"{_with_interval(outcome.accuracy)}, with {network}.")


def _with_interval(share: Proportion, of: str = "the test images") -> str:
    low, high = share.interval
    return f"{share.rate:.1%} of {of} (95% interval {low:.1%} to {high:.1%})"


def _describe_detection(outcome: Outcome) -> str:
    rates = [each for each in outcome.calibration.rates if each.role == "ood"]
    sentences = [f"{_with_interval(each.flagged, each.dataset)}." for each in rates]
    if outcome.caught:
        sentences.append(
            f"{_with_interval(outcome.caught, 'the outliers')}, each when it is held out from "
            "fitting. Expect less on other kinds, and if a detector picked these."
        )
    elif outcome.outliers and not rates:
        sentences.append("Unknown: an estimate takes at least two unrelated outliers.")
    elif not rates and outcome.accuracy is None:
        sentences.append(
            "Unknown. To measure it, score images with anomalies and repeat this command. A few "
            f"{option('outliers')} can raise it, and for small defects so can a larger "
            f"{option('size')}, such as 448."
        )
    elif not rates:
        sentences.append(
            "Unknown, and maybe little: on photos of rubbish and of flowers, such detectors caught "
            f"under a third of similar new classes. A few {option('outliers')} raise that a lot. "
            "To measure it, score OOD images and repeat this command."
        )
    return " ".join(sentences)


def _describe_comparison(job: AutoJob, outcome: Outcome) -> list[Line]:
    if outcome.comparison is None:
        return []
    last, theirs, changes = outcome.comparison
    if not changes:
        return [Line("Compared", f"No test image is new to both {last} and {job.run}.")]
    detector = theirs.detection.score
    if theirs.alarm_bound != job.alarm_bound:
        detector += f", {theirs.alarm_bound}"
    title = f"{last} ({detector}) → {job.run}, on images that neither was fitted on:"
    return [Line("Compared", title), *(Line("", _describe_change(each, last)) for each in changes)]


def _describe_change(change: Change, last: str) -> str:
    metric, images, before, after = change
    text = f"{metric.replace('_', ' ').capitalize()} {before.rate:.1%} → {after.rate:.1%}"
    if images == ID:
        return f"{text} of {plural(after.whole, 'test image')}."
    if images is None:
        outliers = plural(after.whole, "new outlier")
        return f"{text} of {outliers}. That favours {last}, if it picked them."
    return f"{text} of {plural(after.whole, 'image')} of {images}."
