"""Thresholds, bundles and gates."""

import operator
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.api.base import PathLike, ProjectBase, RunBase
from pipeline.api.keywords import Names, member_numbers, names
from store.errors import UserError
from store.wording import option

if TYPE_CHECKING:
    from pipeline.api.calibration_result import CalibrationResult
    from pipeline.api.gate_result import GateResult
    from pipeline.bundles.detections import Detections
    from pipeline.bundles.detector import Detector
    from pipeline.bundles.judging import Verdicts

Bounds = Mapping[str, float] | str | Iterable[str] | None
Members = Iterable[int] | str | None


class Detecting(ProjectBase):
    """Running an exported bundle."""

    def detect(
        self,
        folder: PathLike,
        sources: Any,
        *,
        fail_on_excess: bool = False,
        skip_unreadable: bool = False,
        batch_size: int | None = None,
        device: str = "auto",
    ) -> "Detections":
        """Classify new images with a bundle, and flag those that are out of distribution.

        It needs no store. To judge several batches, load the bundle once with `Detector`.

        Args:
            folder: A bundle that `Run.export` wrote.
            sources: The images, in any form that `Detector.detect` takes.
            fail_on_excess: Raise `UserError` if the guarantee cannot explain the alarms.
            skip_unreadable: Leave out unreadable images, with a warning.
            batch_size: Images in each pass. Default: to suit the device.
            device: `auto`, `cpu` or `cuda`.

        Returns:
            Each image's predicted class, score and verdict.

        Example:
            ```python
            project.detect("detector", "new-photos").to_frame()
            ```
        """
        with self._verdicts(folder, sources, skip_unreadable, batch_size, device) as verdicts:
            found = verdicts.collect()
        if found.excess and fail_on_excess:
            raise UserError(found._summary())
        return found

    @contextmanager
    def _verdicts(
        self,
        folder: PathLike,
        sources: Any,
        skip_unreadable: bool,
        batch_size: int | None,
        device: str,
    ) -> Iterator["Verdicts"]:
        """What `detect` finds, one image at a time, so that the command can stream it."""
        from pipeline.bundles.judging import Verdicts
        from pipeline.bundles.loading import open_bundle, scoring_device
        from pipeline.device import own_torch_settings

        if batch_size is not None and _whole_number("batch_size", batch_size) < 1:
            raise UserError(f"{option('batch_size')} is at least 1; not {batch_size}.")
        progress = self._progress
        with own_torch_settings():
            bundle = open_bundle(Path(folder).expanduser(), scoring_device(device), progress)
            yield Verdicts(
                bundle, sources, progress, skip_unreadable=skip_unreadable, batch_size=batch_size
            )


class Calibrating(RunBase):
    """Setting a run's thresholds, exporting them, and holding its metrics against bounds."""

    def calibrate(
        self,
        score: str,
        *,
        false_alarm: float = 0.05,
        confidence: float = 0.95,
        member: int | None = None,
        members: Members = None,
        split: int | float | str | None = None,
        seed: int | None = None,
        per_class: bool = False,
    ) -> "CalibrationResult":
        """Save a threshold with a guaranteed bound on false alarms, and measure what it flags.

        Args:
            score: The score, such as `avg_energy`.
            false_alarm: The most of ID that may be flagged, as a fraction.
            confidence: The chance that this bound holds.
            member: The member whose own score it is, counted from 1.
            members: Use only these members of the ensemble.
            split: Calibrate on this much of `id`, and test on the rest: a count, a fraction or
                a text such as `"50%"`. Default: use the `calibration` dataset.
            seed: The seed of `split`. Default 0.
            per_class: Also set a threshold for each predicted class that has enough images.

        Returns:
            The `threshold`, its `guarantee`, and the DataFrames `rates` and `by_class`.

        Example:
            ```python
            run.calibrate("avg_knn", false_alarm=0.05).rates
            ```
        """
        from pipeline.api.calibration_result import CalibrationResult
        from pipeline.calibration import CalibrationJob, calibrate_run, split_size
        from store.stats.guarantee import Promise

        if seed is not None and (split is None or not 0 <= _whole_number("seed", seed) < 1 << 63):
            raise UserError(
                f"{option('seed')} is a whole number from 0, and goes with {option('split')}."
            )
        job = CalibrationJob(
            self.name,
            score,
            Promise(false_alarm, confidence),
            _member(member),
            _members(members),
            None if split is None else split_size(split),
            int(seed or 0),
            per_class,
        )
        return CalibrationResult(self.name, calibrate_run(job, self._files, self._progress))

    def export(
        self,
        folder: PathLike,
        score: str,
        *,
        member: int | None = None,
        members: Members = None,
        onnx: bool = False,
        overwrite: bool = False,
    ) -> "Detector":
        """Write a calibrated score and its networks as a bundle that runs without the store.

        Args:
            folder: The bundle's new folder.
            score: A score that `calibrate` has saved a threshold for.
            member: The member whose own score it is, counted from 1.
            members: Use only these members of the ensemble.
            onnx: Also write the program as ONNX.
            overwrite: Replace a bundle in that folder.

        Returns:
            The bundle, loaded on the CPU.

        Example:
            ```python
            run.export("detector", "avg_knn").detect("new-photos")
            ```
        """
        from pipeline.bundles.detector import Detector
        from pipeline.bundles.export import ExportJob, export_run
        from pipeline.device import own_torch_settings

        target = Path(folder).expanduser()
        job = ExportJob(
            self.name, target, score, _member(member), _members(members), onnx, overwrite
        )
        with own_torch_settings():
            return Detector._of(export_run(job, self._files, self._progress))

    def gate(
        self,
        score: str,
        *,
        min: Bounds = None,  # noqa: A002
        max: Bounds = None,  # noqa: A002
        dataset: Names = None,
        mean: bool = False,
        member: int | None = None,
    ) -> "GateResult":
        """Hold a score's metrics against bounds. A check that cannot be made is an error.

        Args:
            score: The score, such as `avg_energy`.
            min: Lower bounds, as `{"auroc": 0.9}` or `"auroc=0.9"`.
            max: Upper bounds, such as `{"fpr95_id_pos": 0.4}`.
            dataset: Check only these OOD datasets. Default: all.
            mean: Bound the datasets' mean instead of each one.
            member: The member whose own score it is, counted from 1.

        Returns:
            The checks, which are falsy if any failed. `to_frame()` lists them.

        Example:
            ```python
            assert run.gate("avg_energy", min={"auroc": 0.9})
            ```
        """
        from pipeline.api.gate_result import GateResult
        from store.analysis.detection_score import resolve_score
        from store.analysis.gate import Bound, check_bounds
        from store.analysis.run_results import RunResults

        bounds = [Bound(*each, is_minimum=True) for each in _bounds(min)]
        bounds += [Bound(*each, is_minimum=False) for each in _bounds(max)]
        with self._open() as store:
            run = RunResults(store, self.name)
            detection = resolve_score(run, score, _member(member))
            return GateResult(tuple(check_bounds(run, detection, bounds, names(dataset), mean)))


def _whole_number(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError as error:
        raise UserError(f"{option(name)} takes a whole number; not {value!r}.") from error


def _member(given: int | None) -> int | None:
    return None if given is None else _whole_number("member", given)


def _members(given: Members) -> tuple[int, ...]:
    if not isinstance(given, str):
        return tuple(member_numbers(given))
    if not re.fullmatch(r" *[0-9]{1,9}( *, *[0-9]{1,9})* *", given):
        raise UserError(
            f"{option('members')} takes numbers with commas between, such as 1,3; not {given!r}."
        )
    return tuple(int(number) for number in given.split(","))


def _bounds(given: Bounds) -> list[tuple[str, float]]:
    if isinstance(given, Mapping):
        given = [f"{metric}={value}" for metric, value in given.items()]
    bounds = []
    for text in [given] if isinstance(given, str) else given or ():
        metric, _, value = str(text).partition("=")
        try:
            bounds.append((metric.strip(), float(value)))
        except ValueError as error:
            raise UserError(f"A bound is METRIC=VALUE, such as auroc=0.9; not {text!r}.") from error
    return bounds
