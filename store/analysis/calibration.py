"""Setting a threshold that keeps a promise, and measuring what it does to the other datasets."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from store.analysis.detection_score import DetectionScore
from store.analysis.run_results import RunResults, Values
from store.analysis.thresholds import Threshold
from store.errors import UserError, counted, listed
from store.records import CALIBRATION, ID, Role
from store.stats.decisions import Share, flagged
from store.stats.guarantee import EXCESS_LEVEL, Promise, excess_p_value, just_above

Read = Callable[[str], Values]
"""Gives the chosen score of a dataset's samples."""

# With this share of training images, false alarms can already be a ninth above the promise.
_MOST_IN_TRAINING = 0.1


class Split(NamedTuple):
    """How many samples of `id` to calibrate on, and the seed that picks them."""

    samples: int
    seed: int = 0

    def mask(self, total: int) -> NDArray[np.bool_]:
        """True for the picked samples."""
        # A bit generator's raw stream, unlike `permutation`, is the same in every NumPy release.
        order = np.random.PCG64(self.seed).random_raw(total).argsort(kind="stable")
        picked = np.zeros(total, np.bool_)
        picked[order[: self.samples]] = True
        return picked


class Rate(NamedTuple):
    """How much of a dataset a threshold flags."""

    dataset: str
    role: Role
    flagged: Share


@dataclass(frozen=True)
class Calibration:
    """A threshold, what it does to samples that had no part in it, and reasons for doubt."""

    threshold: Threshold
    rates: list[Rate]
    warnings: list[str]


def set_threshold(
    run: RunResults,
    choice: DetectionScore,
    promise: Promise,
    read: Read,
    split: Split | None = None,
) -> Threshold:
    """The threshold from the `calibration` dataset, or from a split of `id`."""
    dataset = ID if split else CALIBRATION
    if dataset not in run.datasets:
        raise UserError(f"The run {run.name!r} has no {dataset} dataset. {_remedy(run, dataset)}")
    values = read(dataset)
    if (trained := _in_training(run, dataset)) > _MOST_IN_TRAINING * len(values):
        raise UserError(
            f"{trained:,} of the {len(values):,} samples of {dataset} are training images, so a "
            "threshold set on them would flag far more of new ones than it promises. Give "
            "held-out images to `ood-pipeline score RUN --calibration SOURCE`."
        )
    if split:
        if not 0 < split.samples < len(values):
            raise UserError(
                f"--split takes {split.samples:,} of the {len(values):,} samples of id, and must "
                "take some and leave some. Try --split 50%."
            )
        values = values[split.mask(len(values))]
    rank = promise.rank(len(values))
    if rank is None:
        raise UserError(
            f"It takes at least {promise.samples_needed} calibration samples to promise {promise}, "
            f"and {'the split' if split else 'the calibration dataset'} has {len(values)}. "
            "Give more samples, a higher --false-alarm or a lower --confidence."
        )
    seed = split.seed if split else None
    return Threshold(choice, promise, dataset, just_above(values, rank), rank, len(values), seed)


def _in_training(run: RunResults, dataset: str) -> int:
    return int(run.record.scoring.get("in_training", {}).get(dataset, 0))


def _remedy(run: RunResults, dataset: str) -> str:
    command = {
        "imported-scores": "import-scores RUN FILE",
        "imported-logits": f"import-logits RUN --{dataset} FILE",
    }.get(run.record.method, f"score RUN --{dataset} SOURCE")
    remedy = f"Add held-out ID samples with `ood-pipeline {command}`"
    if ID in run.datasets:
        remedy += ", or add `--split 50%` to calibrate on a seeded half of id and test on the rest"
    return remedy + "."


def used_for(threshold: Threshold, total: int) -> NDArray[np.bool_]:
    """True for the samples of its dataset that a threshold was set on."""
    if threshold.split_seed is None:
        return np.ones(total, np.bool_)
    return Split(threshold.samples, threshold.split_seed).mask(total)


def measure(run: RunResults, threshold: Threshold, read: Read) -> Calibration:
    """What a threshold does to the ID test samples, and to each OOD and shift dataset."""
    rates, warnings = [], []
    names = run.named("id", "ood", "shift")
    having = run.named("id", "ood", "shift", having=[threshold.choice.series])
    for name in having:
        values = read(name)
        if name == threshold.dataset:
            values = values[~used_for(threshold, len(values))]
        rates.append(Rate(name, run.datasets[name].role, flagged(values, threshold.value)))
    if lacking := [name for name in names if name not in having]:
        warnings.append(f"Not measured, for want of this score: {listed(lacking)}.")
    if trained := _in_training(run, threshold.dataset):
        warnings.append(
            f"{threshold.dataset} holds {counted(trained, 'training image')}, which can make "
            "the threshold a little too low."
        )
    if ID in having:
        warnings += _doubts(run, threshold, rates[0].flagged)
    return Calibration(threshold, rates, warnings)


def _doubts(run: RunResults, threshold: Threshold, alarms: Share) -> list[str]:
    doubts = []
    alpha = threshold.promise.false_alarm
    if excess_p_value(*alarms, alpha, threshold.rank, threshold.samples) < EXCESS_LEVEL:
        doubts.append(
            f"{alarms.rate:.2%} of id is flagged, more than the guarantee explains. The "
            "calibration samples are probably unlike id, or the networks were trained on them."
        )
    if threshold.dataset == CALIBRATION:
        digests = [run.store.digests(run.name, name) for name in (ID, CALIBRATION)]
        same = run.datasets[ID].fingerprint == run.datasets[CALIBRATION].fingerprint
        if shared := alarms.whole if same else int(np.isin(digests[0], digests[1]).sum()):
            doubts.append(
                f"{shared:,} of the {alarms.whole:,} samples of id are also calibration samples, "
                "so its rate is not an independent test."
            )
    return doubts


def calibrate_command(
    run: str,
    choice: DetectionScore,
    promise: Promise | None = None,
    split: Split | None = None,
    database: Path | None = None,
) -> str:
    """The shell command that saves a threshold."""
    flags = choice.flags
    if promise:
        flags += ["--false-alarm", repr(promise.false_alarm)]
        flags += ["--confidence", repr(promise.confidence)]
    if split:
        flags += ["--split", str(split.samples), "--seed", str(split.seed)]
    if database:
        flags += ["--db", str(database)]
    # A name that starts with a dash would be read as an option.
    words = [*flags, "--", run] if run.startswith("-") else [run, *flags]
    return shlex.join(["ood-pipeline", "calibrate", *words])
