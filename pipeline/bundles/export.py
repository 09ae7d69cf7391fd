"""The `export` job: write a run's calibrated detector as a bundle, and verify it."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram

from pipeline.bundles.card import card
from pipeline.bundles.checks import Reference, clear_of_ties
from pipeline.bundles.folder import check_target, whole_folder
from pipeline.bundles.module import DetectorModule, EngineFactory, load_groups, torch_engines
from pipeline.bundles.onnx_model import (
    NoOnnxFormError,
    require_onnx,
    save_onnx,
    save_preprocess_onnx,
)
from pipeline.bundles.program import (
    code_in,
    load_program,
    on_arrays,
    optimised,
    output_confidence,
    save_program,
    traced,
)
from pipeline.bundles.rebuild import Rebuild, save_parts, without_paths
from pipeline.bundles.standalone import write_standalone
from pipeline.bundles.torch_bundle import TorchBundle
from pipeline.calibration import ComputedScores
from pipeline.data.normalisation import (
    TensorSummary,
    unknown_preprocessing,
    unknown_settings,
)
from pipeline.data.preprocess import Preprocess
from pipeline.data.references import IN_MEMORY, RunRange, stored_range
from pipeline.device import CPU, Compute
from pipeline.models.engines.base import Runnable
from pipeline.models.engines.int8 import int8_engine
from pipeline.models.engines.onnx import has_onnx
from pipeline.models.members import member_spec
from pipeline.progress import Progress
from pipeline.runs import lock_run_to_read
from pipeline.runtime import manifest as names
from pipeline.runtime.bundle import Bundle
from pipeline.runtime.decoding import decode
from pipeline.runtime.drift import DriftReference, frame_distance, thumbnail
from pipeline.runtime.manifest import (
    BundledMember,
    ClassGuarantee,
    ExportCheck,
    Guarantee,
    Manifest,
    MeasuredRate,
)
from pipeline.runtime.onnx_bundle import OnnxBundle, load_bundle
from pipeline.runtime.probe import Probe
from pipeline.scoring.detection import DetectionScorer
from pipeline.versions import versions
from store.analysis.calibration import (
    Rate,
    check_saved,
    measure_threshold,
    ranked_mask,
    sample_thresholds,
)
from store.analysis.heatmaps import map_layers
from store.analysis.run_results import RunResults
from store.analysis.samples import Hit, pictures
from store.analysis.thresholds import (
    StoredScores,
    Threshold,
    calibrate_command,
    resolve_score,
    saved_thresholds,
)
from store.db.files import Files, file_checksum
from store.db.reader import Store
from store.errors import DetectorWarning, UserError, comma_list
from store.records import CALIBRATION, ID, now
from store.wording import SOURCE, command, install_line, option

_COMPARED_IMAGES = 300
"""The most calibration images that are compared, to learn how alike distinct images are."""


@dataclass(frozen=True)
class ExportJob:
    """A request to write a bundle."""

    run: str
    folder: Path
    score: str
    member: int | None = None
    members: Sequence[int] = ()
    onnx: bool | None = None
    """None writes ONNX if the extra is installed and the detector can be converted."""
    overwrite: bool = False


def export_run(job: ExportJob, files: Files, progress: Progress) -> Bundle:
    """Write and check a bundle, and return it loaded on the CPU. The store is not changed."""
    check_target(job.folder, job.overwrite)
    if job.onnx:
        require_onnx()
    with Store.open(files.database) as store:
        store.run_id(job.run)
    with (
        lock_run_to_read(files, job.run, progress),
        Store.open(files.database) as store,
        torch.no_grad(),
    ):
        run = RunResults(store, job.run)
        _check_run(run, job.onnx)
        stored = ComputedScores(run, resolve_score(run, job.score, job.member, job.members))
        bundle = _write(job, stored, _saved_threshold(stored), progress)
    _report(job, run, bundle.manifest, progress)
    return bundle


def _check_run(run: RunResults, onnx: bool | None) -> None:
    if not run.record.has_networks:
        raise UserError(
            f"The run {run.name!r} was imported, and has no networks to export. Register its "
            "checkpoints as another run, then score and calibrate that."
        )
    _check_inputs(run)
    precision, again = run.record.scoring.precision, command("score", run.name, precision="float32")
    if onnx and precision == "bfloat16":
        raise UserError(
            f"The run {run.name!r} was scored in bfloat16, which onnxruntime lacks on the CPU. "
            f"Give {option('onnx', False)}, or run `{again}` and calibrate again."
        )
    if onnx is False and precision == "int8":
        raise UserError(
            f"The run {run.name!r} was scored in int8, which runs on onnxruntime alone. Leave out "
            f"{option('onnx', False)}, or run `{again}` and calibrate again."
        )


def _check_inputs(run: RunResults) -> None:
    """Raise if the bundle would preprocess images differently from the scored data."""
    specs = [member_spec(member) for member in run.record.members]
    preprocesses = [each.preprocess for each in specs]
    if unknown := unknown_settings(preprocesses):
        raise unknown_preprocessing("A bundle needs", unknown, run.name)
    summaries = {each.fingerprint: each for each in specs[0].tensors}
    sets: dict[str, tuple[str, TensorSummary | None]] = {
        name: (each.role, summaries.get(each.fingerprint)) for name, each in run.datasets.items()
    }
    if fit := run.record.active_fit:
        sets["the fit data"] = ("fit", summaries.get(fit.fingerprint))
    for name, (role, summary) in sets.items():
        if summary is None:
            continue
        is_named = role not in (ID, CALIBRATION, "fit")
        given = {"ood" if role == "validation" else role: {name: SOURCE} if is_named else SOURCE}
        again = command("score", run.name, **given, overwrite=True)
        remedy = f"Replace {name} with its files, and calibrate again: `{again}`"
        for each in preprocesses:
            if not summary.fits(each) and not (summary.is_noise and is_named):
                raise UserError(f"{summary.mismatch(name, each)} {remedy}")
        if summary.same_crop is False and name == (CALIBRATION if CALIBRATION in sets else ID):
            raise UserError(
                f"The transform of {name} was not shown to give the pixels that a bundle makes of "
                f"the same files, so the threshold may not hold. The bundle's preprocessing is: "
                f"{preprocesses[0].describe()} {remedy}"
            )


def _saved_threshold(stored: StoredScores) -> Threshold:
    run, detection = stored.run, stored.detection
    saved = {each.detection: each for each in saved_thresholds(run.store, run.name)}
    if detection not in saved:
        others = "; ".join(each.owner for each in saved if each.score == detection.score)
        only = f" (only of {others})" if others else ""
        raise UserError(
            f"The run {run.name!r} has no threshold for {detection.score!r} of {detection.owner}"
            f"{only}. Set one: {calibrate_command(run, detection)}"
        )
    check_saved(stored, saved[detection])
    return saved[detection]


def _write(job: ExportJob, stored: StoredScores, saved: Threshold, progress: Progress) -> Bundle:
    """Trace the detector, write and verify its files, and return it loaded."""
    run, measured = stored.run, measure_threshold(stored, saved)
    score, values = DetectionScorer(run, saved.detection), stored.scores(saved.dataset).copy()
    raised = _clear_of_ties(stored, score, saved)
    groups = load_groups(run.store.files, run.name, score.members)
    manifest = _draft_manifest(stored, saved, raised, score, measured.warnings)
    engines = _engines(run, score, progress)
    module = DetectorModule(
        groups, score.joint, manifest.threshold, manifest.class_thresholds, engines
    )
    limits = sample_thresholds(stored, saved, saved.dataset)
    reference = Reference(run, saved.dataset, score, module, values, limits)
    drift, exported = _drift_reference(stored, saved), traced(module)
    with whole_folder(job.folder, job.overwrite) as folder:
        programs = _Programs(job, folder, module, exported, manifest, reference, progress)
        if manifest.precision == "int8":
            checks, probe = programs.write_onnx_alone()
            rebuild = Rebuild(exported=manifest.as_exported(), probe=probe)
        else:
            checks, probe, loaded = programs.write_torch_and_onnx()
            run_folder = run.store.files.run_folder(run.name)
            rebuild = save_parts(folder, run_folder, groups, score, manifest, probe)
        (folder / names.REBUILD).write_text(rebuild.model_dump_json(), encoding="utf-8")
        np.save(folder / names.CALIBRATION_SCORES, drift.scores)
        drift.save(folder / names.DRIFT)
        files = _checksums(folder)
        manifest = replace(
            manifest, checks=checks, files=files, **_rebuild_fields(rebuild, progress)
        )
        (folder / names.CARD).write_text(card(manifest), encoding="utf-8")
        (folder / names.MANIFEST).write_text(manifest.to_json(), encoding="utf-8")
    if names.ONNX in manifest.files:
        return load_bundle(job.folder, torch.get_num_threads())
    output_confidence(loaded, manifest)
    return TorchBundle(job.folder, manifest, loaded, CPU)


def _checksums(folder: Path) -> dict[str, str]:
    paths = (each for each in sorted(folder.rglob("*")) if each.is_file())
    return {each.relative_to(folder).as_posix(): file_checksum(each) for each in paths}


def _engines(run: RunResults, score: DetectionScorer, progress: Progress) -> EngineFactory:
    """Return the factory of the engines that give the stored outputs."""
    if score.settings.precision != "int8":
        return torch_engines(score.settings.precision)
    files, members = run.store.files, score.members
    return lambda place, network: int8_engine(
        files, run.name, members[place], network, Compute(CPU), progress
    )


def _draft_manifest(
    stored: StoredScores,
    saved: Threshold,
    raised: Threshold,
    score: DetectionScorer,
    warnings: list[str],
) -> Manifest:
    """Return the manifest without the fields that depend on the written files."""
    run, steps = stored.run, [member_spec(each).preprocess for each in score.members]
    inputs, has_patches = list(dict.fromkeys(steps)), "patches" in score.joint.score.needs
    return Manifest(
        created_at=now(),
        run=run.name,
        score=saved.detection.score,
        threshold=raised.value,
        class_thresholds=[each.value for each in raised.per_class] or None,
        classes=list(run.record.class_names),
        inputs=[*inputs],
        pixel_range=_pixel_range(run, saved.dataset),
        members=[
            BundledMember(member=each.member, arch=without_paths(each.arch or ""), input=place)
            for each, place in zip(score.members, map(inputs.index, steps), strict=True)
        ],
        precision=score.settings.precision,
        guarantee=_guarantee(saved),
        heatmaps=map_layers(run, saved.detection.used(run)) if has_patches else [],
        rates=[_rate(each) for each in measure_threshold(stored, raised).rates],
        warnings=warnings,
        checks=[],
        versions=versions() | _onnxruntime_version(),
        files={},
    )


def _drift_reference(stored: StoredScores, saved: Threshold) -> DriftReference:
    """Summarise the calibration images, one of each group, with their scores in ascending order."""
    run, dataset, ranked = stored.run, saved.dataset, ranked_mask(stored, saved)
    scores, classes = stored.scores(dataset)[ranked], run.record.class_names
    predictions = stored.predictions(dataset)[ranked] if classes else np.empty(0, np.int32)
    some = run.samples(dataset)[ranked][:: -(-len(scores) // _COMPARED_IMAGES)]
    jpegs = filter(None, pictures(run, [Hit(dataset, each, 0.0) for each in some.tolist()]))
    thumbnails = [thumbnail(np.asarray(decode(io.BytesIO(each)))) for each in jpegs]
    return DriftReference(np.sort(scores), predictions, classes, frame_distance(thumbnails))


def _onnxruntime_version() -> dict[str, str]:
    """Read from the module, since builds such as onnxruntime-gpu install under other names."""
    return {"onnxruntime": import_module("onnxruntime").__version__} if has_onnx() else {}


@dataclass(frozen=True)
class _Programs:
    """Writes a traced detector's programs, and checks them as users will get them: from disk."""

    job: ExportJob
    folder: Path
    module: DetectorModule
    exported: ExportedProgram
    manifest: Manifest
    reference: Reference
    progress: Progress

    def write_torch_and_onnx(self) -> tuple[list[ExportCheck], Probe, fx.GraphModule]:
        """Return the checks, the results to keep, and the loaded torch program."""
        path, manifest = self.folder / names.PROGRAM, self.manifest
        save_program(self.exported, path)
        if found := next(code_in(path), None):
            raise UserError(
                f"This detector cannot be saved without pickled objects or code: {found[:80]}. "
                "Export networks whose weights are plain tensors."
            )
        loaded = optimised(load_program(path, CPU), manifest, CPU)
        checks = [self.reference.check(names.PROGRAM, loaded, manifest.thresholds)]
        probe = Probe.of(on_arrays(loaded), manifest, self.reference.spread)
        if self._wants_onnx():
            try:
                checks += self._write_onnx_beside(probe)
            except NoOnnxFormError as error:
                for name in (names.ONNX, names.ONNX_WEIGHTS):
                    (self.folder / name).unlink(missing_ok=True)
                self._report_no_onnx(error)
        return checks, probe, loaded

    def write_onnx_alone(self) -> tuple[list[ExportCheck], Probe]:
        """Write a detector in int8, which torch cannot run. Returns the checks and kept results."""
        manifest = self.manifest
        try:
            session = save_onnx(self.exported, self.module, manifest, self.folder / names.ONNX)
        except NoOnnxFormError as error:
            raise UserError(
                f"This detector has no ONNX form, which int8 needs: {error} Export another score, "
                f"or run `{command('score', manifest.run, precision='float32')}` and calibrate "
                "again."
            ) from error
        checks = [self.reference.check(names.ONNX, session, manifest.thresholds)]
        written = replace(manifest, files=_checksums(self.folder))
        bundle = OnnxBundle(self.folder, written, torch.get_num_threads())
        probe = Probe.of(bundle.forward, manifest, self.reference.spread)
        assert probe.int8 is not None
        limits = probe.int8.max_distance, probe.int8.max_score_difference
        if not np.isfinite([*probe.scores, *limits]).all():
            raise UserError(
                "This score is not finite for the test images with which an int8 bundle checks "
                "each CPU. Export another score."
            )
        return checks + self._write_standalone(session), probe

    def _wants_onnx(self) -> bool:
        if self.job.onnx is not None or self.manifest.precision == "bfloat16":
            return bool(self.job.onnx)
        if not has_onnx():
            self.progress.note(
                "This bundle will need torch and ood-pipeline. For one that runs by itself, run "
                f"`{install_line('onnx')}` and export it again with {option('overwrite', True)}."
            )
        return has_onnx()

    def _write_onnx_beside(self, probe: Probe) -> list[ExportCheck]:
        """Write and check the files that run without torch, or raise `NoOnnxFormError`."""
        session = save_onnx(self.exported, self.module, self.manifest, self.folder / names.ONNX)
        try:
            checks = [self.reference.check(names.ONNX, session, self.manifest.thresholds)]
            if np.isfinite(probe.scores).all():
                probe.check(on_arrays(session))
        except (UserError, ValueError) as error:
            cause = f"onnxruntime and {names.PROGRAM} give different results."
            raise NoOnnxFormError(cause) from error
        return checks + self._write_standalone(session)

    def _write_standalone(self, session: Runnable) -> list[ExportCheck]:
        """Write `detect.py` with its runtime, and `preprocess.onnx` if it passes its check."""
        write_standalone(self.folder)
        path, inputs = self.folder / names.PREPROCESS_ONNX, self.manifest.inputs
        preprocess = save_preprocess_onnx(list(map(Preprocess.of, inputs)), path)
        try:
            return [self.reference.check_preprocessing(preprocess, session)]
        except UserError:
            path.unlink()
            self.progress.note(
                f"The bundle has no {names.PREPROCESS_ONNX}, which would not resize the "
                "calibration images as this version of Pillow does."
            )
            return []

    def _report_no_onnx(self, cause: NoOnnxFormError) -> None:
        problem = f"This detector has no ONNX form: {cause}"
        if self.job.onnx:
            raise UserError(
                f"{problem} To export it for torch alone, give {option('onnx', False)}."
            ) from cause
        self.progress.note(f"{problem} It has no detect.py, and runs only on torch.")


def _rebuild_fields(rebuild: Rebuild, progress: Progress) -> dict[str, Any]:
    """Return the manifest's fields about rebuilding, and report if that is not possible."""
    if rebuild.parts:
        return {"rebuildable": True, "code": rebuild.parts.runs}
    if rebuild.obstacle:
        progress.note(
            f"This bundle may need torch {torch.__version__}, since it cannot be rebuilt where "
            f"another version will not load it: {rebuild.obstacle}."
        )
    return {}


def _clear_of_ties(stored: StoredScores, score: DetectionScorer, saved: Threshold) -> Threshold:
    """Raise the overall and per-class thresholds above any ties. See `clear_of_ties`."""
    values, samples = stored.all_scores(saved.dataset), stored.run.samples(saved.dataset)
    cleared = partial(clear_of_ties, score, saved.dataset, values)
    overall = cleared(samples, saved.value)
    if not saved.per_class:
        return replace(saved, value=overall)
    predictions, per_class = stored.predictions(saved.dataset), []
    for index, each in enumerate(saved.per_class):
        value = cleared(samples[predictions == index], each.value) if each.rank else overall
        per_class.append(each._replace(value=value))
    return replace(saved, value=overall, per_class=tuple(per_class))


def _pixel_range(run: RunResults, dataset: str) -> str | None:
    """Return the pixel range given with the calibration images, or else the run's."""
    if stated := stored_range(run.datasets[dataset].source):
        return str(stated)
    texts = [run.datasets[ID].source if ID in run.datasets else None, run.record.settings.data]
    return RunRange(run.record.members[0].network.get("pixel_range"), texts).text


def _guarantee(saved: Threshold) -> Guarantee:
    classes = [ClassGuarantee(rank=each.rank, samples=each.samples) for each in saved.per_class]
    return Guarantee(
        false_alarm=saved.alarm_bound.false_alarm,
        confidence=saved.alarm_bound.confidence,
        threshold=saved.value,
        rank=saved.rank,
        samples=saved.samples,
        dataset=saved.dataset,
        split_seed=saved.split_seed,
        per_class=classes or None,
    )


def _rate(rate: Rate) -> MeasuredRate:
    (flagged, samples, _), (low, high) = rate.flagged, rate.flagged.interval
    return MeasuredRate(
        dataset=rate.dataset, role=rate.role, samples=samples, flagged=flagged, low=low, high=high
    )


def _report(job: ExportJob, run: RunResults, manifest: Manifest, progress: Progress) -> None:
    for warning in manifest.warnings:
        progress.warn(warning, DetectorWarning)
    if manifest.threshold != manifest.guarantee.threshold:
        progress.note(
            f"Several calibration scores tie at the threshold, so the bundle flags from "
            f"{manifest.threshold!r}, clear of rounding."
        )
    dataset = manifest.guarantee.dataset
    if run.datasets[dataset].source.startswith(IN_MEMORY):
        progress.note(
            f"The images of {dataset!r} were in memory, so the bundle was checked without them. "
            "Files and Pillow images get the run's preprocessing, which must match theirs."
        )
    elif manifest.checks[0].against != "images":
        progress.note(
            f"The images of {dataset!r} are gone or changed, so the bundle was checked without "
            "them."
        )
    for check in manifest.checks:
        progress.note(
            f"Checked {check.file}: scores agree to a relative {check.relative_difference:.1e}."
        )
    if manifest.code:
        progress.note(
            f"The bundle holds your code or pickled modules, to run only where torch cannot "
            f"load {names.PROGRAM}, and with {option('trust_code', True)}: "
            f"{comma_list(manifest.code)}."
        )
    progress.note(f"Wrote the bundle. Next: {command('detect', job.folder, SOURCE)}")
