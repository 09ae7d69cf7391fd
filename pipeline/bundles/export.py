"""Writing a run's calibrated score as a bundle."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from pipeline.bundles import manifest as names
from pipeline.bundles.archive import load_program, save_program
from pipeline.bundles.card import card
from pipeline.bundles.checks import Reference, flagging_threshold
from pipeline.bundles.folder import check_target, whole_folder
from pipeline.bundles.manifest import BundledMember, Guarantee, Manifest, MeasuredRate, file_digest
from pipeline.bundles.onnx_export import load_onnx, require_onnx, save_onnx
from pipeline.bundles.program import Program, traced
from pipeline.calibration import reader_of
from pipeline.models.members import load_network
from pipeline.progress import Progress
from pipeline.runs import owning
from pipeline.scoring.detection import DetectionScorer
from pipeline.versions import versions
from store.analysis.calibration import Rate, calibrate_command, measure
from store.analysis.detection_score import DetectionScore, choose
from store.analysis.run_results import RunResults
from store.analysis.thresholds import Threshold, saved_thresholds
from store.db.files import Files
from store.db.reader import Store
from store.errors import UserError
from store.records import now


@dataclass(frozen=True)
class ExportJob:
    """A request to write a bundle."""

    run: str
    folder: Path
    score: str
    member: int | None = None
    members: Sequence[int] = ()
    onnx: bool = False
    overwrite: bool = False


def export_run(job: ExportJob, files: Files, progress: Progress) -> Manifest:
    """Write and check a bundle. The store is not changed."""
    check_target(job.folder, job.overwrite)
    if job.onnx:
        require_onnx()
    with Store.open(files.database) as store:
        store.run_id(job.run)
    # Owned, so that no other command deletes the run's files meanwhile.
    with owning(files, job.run, progress), Store.open(files.database) as store, torch.no_grad():
        run = RunResults(store, job.run)
        _check_run(run)
        return _write(job, run, _saved(run, choose(run, job.score, job.member, job.members)))


def _check_run(run: RunResults) -> None:
    if not all(each.network for each in run.record.members) or not run.record.members:
        raise UserError(
            f"The run {run.name!r} was imported, and has no networks to export. `register` its "
            "checkpoints as another run, then score and calibrate that."
        )
    if (precision := run.record.scoring.get("precision", "float32")) != "float32":
        raise UserError(
            f"The run {run.name!r} was scored in {precision} and a bundle runs in float32, where "
            "its threshold may not hold. Run `ood-pipeline score RUN --precision float32`, and "
            "calibrate again."
        )


def _saved(run: RunResults, choice: DetectionScore) -> Threshold:
    saved = {each.choice: each for each in saved_thresholds(run.store, run.name)}
    if choice not in saved:
        others = "; ".join(each.owner for each in saved if each.score == choice.score)
        raise UserError(
            f"The run {run.name!r} has no threshold for {choice.score!r} of {choice.owner}"
            f"{f' (only of {others})' * bool(others)}. Set one: "
            f"{calibrate_command(run.name, choice)}"
        )
    return saved[choice]


def _write(job: ExportJob, run: RunResults, saved: Threshold) -> Manifest:
    read, score = reader_of(run, saved.choice), DetectionScorer(run, saved.choice)
    values, measured = read(saved.dataset).copy(), measure(run, saved, read)
    networks = [load_network(run.store.files, run.name, member) for member in score.members]
    reference = Reference(run, score, networks, saved, values)
    threshold = flagging_threshold(score, saved, values)
    program = Program(networks, score, threshold)
    exported = traced(program)
    with whole_folder(job.folder, job.overwrite) as folder:
        if job.onnx:
            save_onnx(exported, len(program.inputs), folder / names.ONNX)
        save_program(exported, folder / names.PROGRAM)
        # The files are checked as their users will get them: read back from the disk.
        loaded = load_program(folder / names.PROGRAM, torch.device("cpu"))
        checks = [reference.check(names.PROGRAM, loaded, threshold)]
        if job.onnx:
            checks.append(reference.check(names.ONNX, load_onnx(folder / names.ONNX), threshold))
        manifest = Manifest(
            created_at=now(),
            run=run.name,
            score=saved.choice.score,
            threshold=threshold,
            classes=list(run.record.class_names),
            inputs=program.inputs,
            members=[
                BundledMember(member=each.member, arch=Path(each.arch or "").name, input=place)
                for each, place in zip(score.members, program.places, strict=True)
            ],
            guarantee=_guarantee(saved),
            rates=[_rate(each) for each in measured.rates],
            warnings=measured.warnings,
            checks=checks,
            versions=versions(),
            files={path.name: file_digest(path) for path in sorted(folder.iterdir())},
        )
        (folder / names.CARD).write_text(card(manifest), encoding="utf-8")
        (folder / names.MANIFEST).write_text(manifest.model_dump_json(indent=1), encoding="utf-8")
    return manifest


def _guarantee(saved: Threshold) -> Guarantee:
    return Guarantee(
        false_alarm=saved.promise.false_alarm,
        confidence=saved.promise.confidence,
        threshold=saved.value,
        rank=saved.rank,
        samples=saved.samples,
        dataset=saved.dataset,
        split_seed=saved.split_seed,
    )


def _rate(rate: Rate) -> MeasuredRate:
    (flagged, samples), (low, high) = rate.flagged, rate.flagged.interval
    return MeasuredRate(
        dataset=rate.dataset, role=rate.role, samples=samples, flagged=flagged, low=low, high=high
    )
