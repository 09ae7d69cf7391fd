"""What a calibration is asked for: its share of `id`, and the command that asks."""

from typing import TYPE_CHECKING, Any, NamedTuple

from store.analysis.detection_score import DetectionScore
from store.analysis.next_steps import adding
from store.analysis.run_results import RunResults
from store.records import CALIBRATION, ID
from store.stats.promise import Promise
from store.wording import command

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class CalibrationSplit(NamedTuple):
    """How many samples of `id` to calibrate on, and the seed that picks them."""

    samples: int
    seed: int = 0

    def mask(self, total: int) -> "NDArray[np.bool_]":
        """True for the picked samples."""
        import numpy as np

        # A bit generator's raw stream, unlike `permutation`, is the same in every NumPy release.
        order = np.random.PCG64(self.seed).random_raw(total).argsort(kind="stable")
        picked = np.zeros(total, np.bool_)
        picked[order[: self.samples]] = True
        return picked


def default_split(run: RunResults) -> CalibrationSplit | None:
    """Half of `id`, for a run that has no calibration dataset."""
    if CALIBRATION in run.datasets or ID not in run.datasets:
        return None
    return CalibrationSplit(run.counts[ID].counted // 2)


def calibrate_command(
    run: RunResults, detection: DetectionScore, promise: Promise | None = None
) -> str:
    """The command that saves a threshold, or that first adds the images which it takes."""
    split, needed = default_split(run), (promise or Promise()).samples_needed
    counts = run.counts.get(ID if split else CALIBRATION)
    if counts is None or counts.groups // (2 if split else 1) < needed:
        return adding(run.record, CALIBRATION, overwrite=CALIBRATION in run.datasets)
    options: dict[str, Any] = vars(detection) | (vars(promise) if promise else {})
    if split:
        options |= {"split": split.samples, "seed": split.seed}
    return command("calibrate", run.name, **options)
