"""The run of a one-class detector: a pretrained network with no head, in place of training."""

from dataclasses import replace
from typing import Any

from pipeline.auto.features import FrozenBackbone
from pipeline.auto.images import Inputs
from pipeline.data.normalisation import check_inputs
from pipeline.data.references import DataRef
from pipeline.distributed import ProcessGroup
from pipeline.models.candidates import Candidate, Model, load_candidate
from pipeline.models.inspection import NO_HEAD
from pipeline.models.members import matches_member, member_damage, member_spec, save_member
from pipeline.models.preprocessing import with_overrides
from pipeline.progress import Progress
from pipeline.runs import publishing
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.plan import fit_record
from pipeline.training.plan import TrainOptions
from pipeline.training.settings import TrainSettings
from pipeline.versions import versions
from store.db.files import Files
from store.db.reader import find_run
from store.errors import TrainingWarning, UserError
from store.records import Member, RunRecord
from store.run_config import Fitting, RunFindings, RunSettings
from store.wording import option

METHOD, PATCH_FUSED = "one-class", "patch_fused"
_INPUT_SETTINGS = {"size", "mean", "std"}


def headless_member(
    run: str,
    options: TrainOptions,
    inputs: Inputs,
    stored: Member | None,
    files: Files,
    ranks: ProcessGroup,
    progress: Progress,
) -> Member | None:
    """Return the backbone as a saved member. None if it is not a resumed run's `stored` one."""
    given = _input_settings(options, inputs)
    arch = options.settings.get("arch") or (stored and stored.arch)
    if stored:
        preprocess = member_spec(stored).preprocess
        if with_overrides(preprocess, given) != preprocess:
            return None
        is_named_alike = arch == stored.arch and options.architecture is None
        if is_named_alike and not member_damage(files, run, stored):
            return stored
        given = preprocess.model_dump(include=_INPUT_SETTINGS)

    found = _load(str(arch), options, given, progress)
    whole = {"squash": True, "resize": found.spec.preprocess.size}
    preprocess = with_overrides(found.spec.preprocess, whole)
    for each in (inputs.data, *inputs.inliers, *inputs.outliers):
        check_inputs(each.source, [preprocess])
    if stored and not matches_member(stored, found.architecture, found.weights):
        return None
    spec = found.spec.model_copy(update={"preprocess": preprocess, "pixel_range": inputs.range})
    saved = ranks.broadcast(
        lambda: save_member(files, run, found.architecture, spec, found.weights)
    )
    return stored or replace(saved, network={**saved.network, "made_by": "auto"})


def publish_run(backbone: FrozenBackbone, fit: DataRef, seed: int) -> RunRecord:
    """Store the run, which must be locked. It replaces a run of that name that differs."""
    files, name, member = backbone.files, backbone.run, backbone.member
    added = [PATCH_FUSED] if backbone.cache else []
    scoring = ScoreSettings.newest(precision=backbone.precision).having(added)
    run = RunRecord(
        name,
        METHOD,
        [],
        [member],
        settings=RunSettings(arch=member.arch, seed=seed),
        findings=RunFindings(versions=versions()),
        scoring=scoring.stored(),
    )
    run = replace(run, fitting=Fitting(fit=fit_record(fit, fit.open(), None, files, run)))
    existing = find_run(files.database, name)
    if existing and _identity(existing) == _identity(run):
        return existing
    with publishing(files, name) as writer:
        if existing:
            writer.remove_run(name)
        writer.put_run(run)
    return run


def _identity(run: RunRecord) -> tuple[object, ...]:
    fit, network = run.fitting.fit, (run.members[0].digest, run.scoring.precision)
    return run.method, network, run.settings.seed, fit and fit.fingerprint


def _input_settings(options: TrainOptions, inputs: Inputs) -> dict[str, Any]:
    """Return the size, mean and std that were given. Float tensors have their own size."""
    settings = TrainSettings.parse({**options.settings, "data": ""})
    given = settings.model_dump(include=_INPUT_SETTINGS, exclude_none=True)
    tensors = inputs.data.source.fixed_inputs
    return {"size": tensors.shape} | given if tensors else given


def _load(arch: str, options: TrainOptions, given: dict[str, Any], progress: Progress) -> Candidate:
    if options.architecture is None and arch.startswith("module:"):
        raise UserError(
            f"The run was made with {arch}, a Python object. In Python, give the same one again, "
            f"with {option('arch')}."
        )
    network = options.architecture.pretrained() if options.architecture else arch
    found = load_candidate(Model(network, preprocess=given, head=NO_HEAD), 1, None)
    for warning in found.inspection.warnings:
        progress.warn(warning, TrainingWarning)
    return found
