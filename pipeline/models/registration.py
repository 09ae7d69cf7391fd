"""The `register` job: make a run from networks that the user has already trained."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from pipeline.data.classes import numbered
from pipeline.data.preprocess import DECODING, Preprocess
from pipeline.models.architectures.user import ModuleArchitecture
from pipeline.models.candidates import (
    Candidate,
    Model,
    describe_candidate,
    describe_input,
    load_candidate,
)
from pipeline.models.checkpoints import (
    weights_digest,
)
from pipeline.models.fingerprint import fingerprint
from pipeline.models.inspection import NO_HEAD, nondeterminism_error
from pipeline.models.kept_code import build_with_weights, restore_network_code
from pipeline.models.members import (
    load_network,
    matches_member,
    member_digest,
    member_spec,
    restore_weights,
    save_member,
    with_preprocess,
    with_stored_names,
)
from pipeline.models.network import Network, is_close, probe_images, probe_outputs
from pipeline.models.patches import has_patches
from pipeline.models.preprocessing import with_overrides
from pipeline.models.spec import NetworkSpec
from pipeline.progress import Progress
from pipeline.runs import already_exists, check_name, lock_run, publishing, replace_damaged_store
from pipeline.versions import versions
from store.db.files import Files
from store.db.reader import Store, find_run
from store.errors import StoreWarning, TrainingWarning, UserError, comma_list
from store.records import Member, RunRecord
from store.run_config import PATCH_KNN, RunFindings, RunSettings
from store.wording import command, option


@dataclass(frozen=True)
class RegisterJob:
    """A request to make a run from trained networks."""

    run: str
    models: Sequence[Model]
    class_names: Sequence[str] | None = None
    overwrite: bool = False


def register_run(job: RegisterJob, files: Files, progress: Progress) -> RunRecord:
    """Check every model, copy its weights and code beside the store, and publish the run."""
    check_name("run", job.run)
    replace_damaged_store(files, job.overwrite, progress)
    find_run(files.database, job.run)
    count = len(job.class_names) if job.class_names else None
    candidates = [load_candidate(model, n, count) for n, model in enumerate(job.models, start=1)]
    classes = _class_names(candidates, job.class_names)
    for number, each in enumerate(candidates, start=1):
        # A single nondeterministic network is allowed, since `expand` can fix its dropout masks.
        if each.spec.varies and len(candidates) > 1:
            raise nondeterminism_error(f"Member {number}", each.spec.varies)
        for note in each.notes:
            progress.note(note)
        for warning in each.inspection.warnings:
            progress.warn(warning, TrainingWarning)
    for warning in _duplicate_warnings(candidates):
        progress.warn(warning, TrainingWarning)
    with lock_run(files, job.run, progress):
        existing = find_run(files.database, job.run)
        extended = None if job.overwrite else existing
        members = _restore_existing(extended, candidates, job, files, progress) if extended else []
        if extended and PATCH_KNN in extended.scoring.versions:
            _check_patches(extended, candidates)
        for each in candidates[len(members) :]:
            spec = _with_run_inputs(each.spec, members)
            kept = save_member(files, job.run, each.architecture, spec, each.weights, members)
            if isinstance(each.architecture, ModuleArchitecture):
                code = _fingerprint(each, spec.preprocess)
                kept = replace(kept, network={**kept.network, "fingerprint": code})
            members.append(kept)
        was_named = extended and extended.findings.named_classes
        is_named = was_named or job.class_names or any(each.class_names for each in candidates)
        settings = RunSettings(models=tuple(model.text for model in job.models))
        findings = RunFindings(versions=versions(), named_classes=bool(is_named))
        run = extended or RunRecord(job.run, "registered", classes, members)
        if not (extended and members == list(extended.members)):
            run = replace(run, members=members, settings=settings, findings=findings)
            with publishing(files, job.run) as writer:
                if existing is not None and job.overwrite:
                    writer.remove_run(job.run)
                writer.put_run(run)
    _report(run, candidates, progress)
    return run


def state_preprocessing(
    name: str, given: Mapping[str, Any], files: Files, progress: Progress
) -> RunRecord:
    """Fill in the unknown preprocessing of a run's members. The run keeps its results."""
    with Store.open(files.database) as store:
        store.run_id(name)
    with lock_run(files, name, progress):
        with Store.open(files.database) as store:
            run = store.run(name)
        if not run.has_networks:
            raise UserError(
                f"The run {name!r} was imported, and has no networks to preprocess for."
            )
        current = [member_spec(member).preprocess for member in run.members]
        has_unknown = any(each.unknown for each in current)
        if not all(
            _can_set_preprocess(each, given) for each in current if each.unknown or not has_unknown
        ):
            raise UserError(
                f"The run {name!r} has another preprocessing, which its results may depend on. "
                f"Give {option('model')} too, and another name for the run."
            )
        members = _fill_in_preprocess(run, [given] * len(current), files)
        if members != list(run.members):
            run = replace(run, members=members)
            with publishing(files, name) as writer:
                writer.put_run(run)
    for text in dict.fromkeys(describe_input(member_spec(each).preprocess) for each in members):
        progress.note(f"Input: {text}")
    return run


# Checking the models against each other and against an existing run


def _can_set_preprocess(stored: Preprocess, given: Mapping[str, Any]) -> bool:
    """Whether the given settings equal the stored ones, or change only what no result used."""
    new = with_overrides(stored, given)
    if stored.unknown:
        return "size" in stored.unknown or new.size == stored.size
    return new == stored


def _fill_in_preprocess(
    run: RunRecord, given: Sequence[Mapping[str, Any]], files: Files
) -> list[Member]:
    """Fill in the members' unknown preprocessing. Raise if the scored tensors contradict it."""
    with Store.open(files.database) as store:
        names = {each.fingerprint: each.dataset for each in store.datasets(run.run)}
    if fit := run.fitting.fit:
        names[fit.fingerprint] = "the fit data"
    names[run.findings.fingerprints.get("data", "")] = "the training data"
    members = []
    for member, settings in zip(run.members, given, strict=False):
        spec = member_spec(member)
        new = (
            with_overrides(spec.preprocess, settings)
            if spec.preprocess.unknown
            else spec.preprocess
        )
        if new != spec.preprocess and not {"mean", "std"} & set(new.unknown):
            for each in spec.tensors:
                is_checked = each.fingerprint in names and each.channels and not each.is_noise
                if is_checked and not each.fits(new):
                    raise UserError(
                        f"{each.mismatch(names[each.fingerprint], new)} Give the mean and std of "
                        "the transform that made them."
                    )
        members.append(with_preprocess(files, run.run, member, new))
    by_outputs: dict[str | None, Preprocess] = {}
    for member in members:
        spec = member_spec(member)
        if (
            by_outputs.setdefault(spec.backbone or member.digest, spec.preprocess)
            != spec.preprocess
        ):
            raise already_exists(
                files, run, "with members that share their weights and their inputs"
            )
    return members


def _with_run_inputs(spec: NetworkSpec, members: Sequence[Member]) -> NetworkSpec:
    """Copy the run's pixel range and tensor statistics into a new member's spec."""
    if not members:
        return spec
    first = member_spec(members[0])
    return spec.model_copy(update={"pixel_range": first.pixel_range, "tensors": first.tensors})


def _class_names(candidates: Sequence[Candidate], names: Sequence[str] | None) -> list[str]:
    counts = [each.inspection.classes for each in candidates]
    if 0 in counts and any(counts):
        raise UserError(
            f"Member {counts.index(0) + 1} has no classifier head, and others have one. Register "
            f"them as two runs, or use the features alone of all with {option('head', NO_HEAD)}."
        )
    if len(set(counts)) > 1:
        found = comma_list((f"{c.model.text} has {c.inspection.classes}" for c in candidates), 10)
        raise UserError(
            f"The members differ in their number of classes: {found}. Use {option('outputs')}."
        )
    if names is not None and len(names) != counts[0]:
        raise UserError(
            f"{option('classes')} has {len(names)} names, and the members {counts[0]} classes."
        )
    own = {each.model.text: each.class_names for each in candidates if each.class_names}
    if names is None and len({tuple(each) for each in own.values()}) > 1:
        raise UserError(
            f"{comma_list(own)} name their outputs differently. If those mean the same, in the "
            f"same order, name them with {option('classes')}."
        )
    return list(names or next(iter(own.values()), numbered(counts[0])))


def _check_patches(run: RunRecord, candidates: Sequence[Candidate]) -> None:
    """Refuse a new member with which a run that has patch scores could not be scored."""
    for number, each in list(enumerate(candidates, start=1))[len(run.members) :]:
        body = build_with_weights(each.architecture, each.spec, each.weights)
        if not has_patches(Network(body, each.spec)):
            raise UserError(
                f"Member {number} has no feature map and no patch tokens, which the run's score "
                f"{PATCH_KNN} needs. Choose another name for the run, or drop that score first: "
                f"{command('rescore', run.run, drop_score=PATCH_KNN)}"
            )


def _duplicate_warnings(candidates: Sequence[Candidate]) -> list[str]:
    digests = [member_digest(each.architecture, each.spec, each.weights) for each in candidates]
    return [
        f"Members {first} and {number} are identical, and add no diversity."
        for number, digest in enumerate(digests, start=1)
        if (first := digests.index(digest) + 1) < number
    ]


def _restore_existing(
    run: RunRecord,
    candidates: Sequence[Candidate],
    job: RegisterJob,
    files: Files,
    progress: Progress,
) -> list[Member]:
    """Check that the job starts with the run's members, restore lost files, and return them."""
    pairs = [
        (member, replace(each, weights=with_stored_names(files, run.run, member, each.weights)))
        for member, each in zip(run.members, candidates, strict=False)
    ]
    renamed = job.class_names is not None and list(run.class_names) != list(job.class_names)
    is_prefix = run.method == "registered" and len(pairs) == len(run.members)
    if renamed or not is_prefix or not all(_is_same_member(*pair, run, files) for pair in pairs):
        raise already_exists(files, run, "with other members, preprocessing or classes")
    for member, candidate in pairs:
        stored, new = member_spec(member).hashed(), candidate.spec.hashed()
        if stored != new | {"preprocess": stored["preprocess"]}:
            progress.note(
                f"Member {member.member} keeps the logits and features that were chosen when it "
                "was first registered, and not those described below."
            )
        if "unknown" not in stored["preprocess"] and candidate.spec.preprocess.unknown:
            progress.note(
                f"Member {member.member} keeps the input that it was first registered with. If it "
                "was trained with another, register a new run with its size, mean and std."
            )
        restore_weights(files, run.run, member, candidate.weights)
        restore_network_code(candidate.architecture, member_spec(member), files.run_folder(run.run))
    return _fill_in_preprocess(run, [each.model.preprocess for each in candidates], files)


def _is_same_member(member: Member, candidate: Candidate, run: RunRecord, files: Files) -> bool:
    """Whether the user gave the same model as before, even if we now inspect it differently."""
    stored, new, architecture = member_spec(member), candidate.spec, candidate.architecture
    if not _has_same_preprocess(stored.preprocess, candidate):
        return False
    chosen = {"keep", "outputs", "has_logits"}
    if candidate.model.head or stored.checksum:
        chosen |= {"head", "logits_at"}
    if candidate.model.logits:
        chosen.add("logits_at")
    if stored.model_dump(include=chosen) != new.model_dump(include=chosen):
        return False
    if not isinstance(architecture, ModuleArchitecture):
        return matches_member(member, architecture, candidate.weights)
    # Pickles can't be compared: they also hold irrelevant state, such as cached activations.
    if stored.checksum != weights_digest(candidate.weights):
        return False
    if stored.fingerprint != _fingerprint(candidate, stored.hashed_preprocess or stored.preprocess):
        return False
    body = build_with_weights(architecture, stored, candidate.weights)
    if stored.probe is None:  # its outputs are random
        return True
    if not is_close(probe_outputs(body, stored), stored.probe, 1e-4):
        return False
    try:
        kept = load_network(files, run.run, member)
    except UserError:  # its files are lost or were never stored, and registering restores them
        return True
    with torch.no_grad():
        images = probe_images(stored.preprocess, 4)
        outputs = zip(Network(body, stored)(images), kept(images), strict=True)
        return all(
            is_close(ours.nan_to_num(), theirs.nan_to_num(), 1e-5) for ours, theirs in outputs
        )


def _has_same_preprocess(stored: Preprocess, candidate: Candidate) -> bool:
    """Compare all settings if both are complete and decode alike, else only the given ones."""
    new = candidate.spec.preprocess
    if stored.unknown or new.unknown or stored.model_dump(include=set(DECODING)) != DECODING:
        return _can_set_preprocess(stored, candidate.model.preprocess)
    return stored == new


def _fingerprint(candidate: Candidate, preprocess: Preprocess) -> str:
    architecture = candidate.architecture
    spec = candidate.spec.model_copy(update={"preprocess": preprocess})
    assert isinstance(architecture, ModuleArchitecture)
    body = build_with_weights(architecture, spec, candidate.weights)
    return fingerprint(architecture.structure(None).fingerprint, body, spec)


# Telling the user what was found


def _report(run: RunRecord, candidates: Sequence[Candidate], progress: Progress) -> None:
    alike: defaultdict[str, list[int]] = defaultdict(list)
    for member, candidate in zip(run.members, candidates, strict=True):
        alike[describe_candidate(candidate, member_spec(member).preprocess)].append(member.member)
        if reason := member.network.get("unstored"):
            progress.warn(
                f"Member {member.member} cannot be stored, since {reason}. The run works in this "
                "process. Any other can read its results, but must register the same modules "
                "again before it scores or exports.",
                StoreWarning,
            )
    for text, numbers in alike.items():
        who = "Members" if len(numbers) > 1 else "Member"
        progress.note(f"{who} {comma_list(numbers, 20)}: {text}")
