"""Making a run of networks that the user already has."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from pipeline.data.classes import numbered
from pipeline.data.preprocess import DECODING, Preprocess, sides_text
from pipeline.models.candidates import MemberCandidate, Model, prepare
from pipeline.models.checkpoints import weights_digest
from pipeline.models.examination import varying_outputs
from pipeline.models.fingerprint import fingerprint
from pipeline.models.kept_code import rebuilt, restore_code
from pipeline.models.live import FromModule
from pipeline.models.member_check import with_stored_names
from pipeline.models.members import (
    is_member,
    keep_member,
    load_network,
    member_digest,
    member_spec,
    restore_weights,
    with_preprocess,
)
from pipeline.models.network import Network, agree, probe_images, probe_outputs
from pipeline.models.preprocessing import with_given
from pipeline.models.spec import NetworkSpec
from pipeline.progress import Progress
from pipeline.runs import already_exists, check_name, owning, publishing, replace_damaged_store
from pipeline.versions import versions
from store.db.files import Files
from store.db.reader import Store, find_run
from store.errors import StoreWarning, TrainingWarning, UserError, listed
from store.records import Member, RunRecord
from store.wording import option


@dataclass(frozen=True)
class RegisterJob:
    """The networks to make a run of."""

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
    candidates = [prepare(model, n, count) for n, model in enumerate(job.models, start=1)]
    classes = _class_names(candidates, job.class_names)
    for number, each in enumerate(candidates, start=1):
        # A single network can still be expanded by dropout.
        if each.spec.varies and len(candidates) > 1:
            raise varying_outputs(f"Member {number}", each.spec.varies)
        for note in each.notes:
            progress.note(note)
        for doubt in each.findings.doubts:
            progress.warn(doubt, TrainingWarning)
    for twins in _twins(candidates):
        progress.warn(twins, TrainingWarning)
    with owning(files, job.run, progress):
        existing = find_run(files.database, job.run)
        grown = None if job.overwrite else existing
        members = _confirmed(grown, candidates, job, files, progress) if grown else []
        for each in candidates[len(members) :]:
            spec = _joining(each.spec, members)
            kept = keep_member(files, job.run, each.architecture, spec, each.weights, members)
            if isinstance(each.architecture, FromModule):
                code = _fingerprint(each, spec.preprocess)
                kept = replace(kept, network={**kept.network, "fingerprint": code})
            members.append(kept)
        is_named = job.class_names or any(each.class_names for each in candidates)
        config: dict[str, Any] = {
            "models": [model.text for model in job.models],
            "versions": versions(),
            "named_classes": bool(is_named or (grown and grown.config.get("named_classes"))),
        }
        run = RunRecord(job.run, "registered", classes, members, config)
        if grown and members == list(grown.members):
            run = grown
        else:
            run = replace(grown, members=members, config=config) if grown else run
            with publishing(files, job.run) as writer:
                if existing is not None and job.overwrite:
                    writer.remove_run(job.run)
                writer.put_run(run)
    _report(run, candidates, progress)
    return run


def state_preprocessing(
    name: str, given: Mapping[str, Any], files: Files, progress: Progress
) -> RunRecord:
    """Fill in the preprocessing that a run's members lack. The run keeps its results."""
    with Store.open(files.database) as store:
        store.run_id(name)
    with owning(files, name, progress):
        with Store.open(files.database) as store:
            run = store.run(name)
        if not run.has_networks:
            raise UserError(
                f"The run {name!r} was imported, and has no networks to preprocess for."
            )
        steps = [member_spec(member).preprocess for member in run.members]
        is_open = any(each.unknown for each in steps)
        if not all(_allows(each, given) for each in steps if each.unknown or not is_open):
            raise UserError(
                f"The run {name!r} has another preprocessing, which its results may depend on. "
                f"Give {option('model')} too, and another name for the run."
            )
        members = _with_stated(run, [given] * len(steps), files)
        if members != list(run.members):
            run = replace(run, members=members)
            with publishing(files, name) as writer:
                writer.put_run(run)
    for text in dict.fromkeys(_input_text(member_spec(each).preprocess) for each in members):
        progress.note(f"Input: {text}")
    return run


def _allows(stored: Preprocess, given: Mapping[str, Any]) -> bool:
    """Whether the given settings repeat the stored ones, or no result depends on those."""
    new = with_given(stored, given)
    if stored.unknown:
        return "size" in stored.unknown or new.size == stored.size
    return new == stored


def _with_stated(run: RunRecord, given: Sequence[Mapping[str, Any]], files: Files) -> list[Member]:
    """The run's members with unknown settings filled in, if the scored tensors agree with them."""
    with Store.open(files.database) as store:
        names = {each.fingerprint: each.dataset for each in store.datasets(run.run)}
    if fit := run.scoring.get("fit"):
        names[fit["fingerprint"]] = "the fit data"
    names[run.config.get("fingerprints", {}).get("data", "")] = "the training data"
    members = []
    for member, settings in zip(run.members, given, strict=False):
        spec = member_spec(member)
        new = with_given(spec.preprocess, settings) if spec.preprocess.unknown else spec.preprocess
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


def _joining(spec: NetworkSpec, members: Sequence[Member]) -> NetworkSpec:
    """A new member's spec, with what the run's other members have recorded of its inputs."""
    if not members:
        return spec
    first = member_spec(members[0])
    return spec.model_copy(update={"pixel_range": first.pixel_range, "tensors": first.tensors})


def _class_names(candidates: Sequence[MemberCandidate], names: Sequence[str] | None) -> list[str]:
    counts = [each.findings.classes for each in candidates]
    if len(set(counts)) > 1:
        found = listed((f"{c.model.text} has {c.findings.classes}" for c in candidates), 10)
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
            f"{listed(own)} name their outputs differently. If those mean the same, in the same "
            f"order, name them with {option('classes')}."
        )
    return list(names or next(iter(own.values()), numbered(counts[0])))


def _twins(candidates: Sequence[MemberCandidate]) -> list[str]:
    digests = [member_digest(each.architecture, each.spec, each.weights) for each in candidates]
    return [
        f"Members {first} and {number} are identical, and add no diversity."
        for number, digest in enumerate(digests, start=1)
        if (first := digests.index(digest) + 1) < number
    ]


def _confirmed(
    run: RunRecord,
    candidates: Sequence[MemberCandidate],
    job: RegisterJob,
    files: Files,
    progress: Progress,
) -> list[Member]:
    """The members of a run that the job repeats or adds to, with any lost files restored."""
    pairs = [
        (member, replace(each, weights=with_stored_names(files, run.run, member, each.weights)))
        for member, each in zip(run.members, candidates, strict=False)
    ]
    renamed = job.class_names is not None and list(run.class_names) != list(job.class_names)
    is_start = run.method == "registered" and len(pairs) == len(run.members)
    if renamed or not is_start or not all(_is_same(*pair, run, files) for pair in pairs):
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
        restore_code(candidate.architecture, member_spec(member), files.run_folder(run.run))
    return _with_stated(run, [each.model.preprocess for each in candidates], files)


def _is_same(member: Member, candidate: MemberCandidate, run: RunRecord, files: Files) -> bool:
    """Whether the user gave what they gave before, however it was understood then."""
    stored, new, architecture = member_spec(member), candidate.spec, candidate.architecture
    if not _has_same_preprocess(stored.preprocess, candidate):
        return False
    chosen = {"keep", "outputs"}
    if candidate.model.head or stored.checksum:
        chosen |= {"head", "logits_at"}
    if candidate.model.logits:
        chosen.add("logits_at")
    if stored.model_dump(include=chosen) != new.model_dump(include=chosen):
        return False
    if not isinstance(architecture, FromModule):
        return is_member(member, architecture, candidate.weights)
    # A module's pickle also holds what doesn't matter, such as activations that it has cached.
    if stored.checksum != weights_digest(candidate.weights):
        return False
    if stored.fingerprint != _fingerprint(candidate, stored.hashed_preprocess or stored.preprocess):
        return False
    body = rebuilt(architecture, stored, candidate.weights)
    if stored.probe is None:  # its outputs are random
        return True
    if not agree(probe_outputs(body, stored), stored.probe, 1e-4):
        return False
    try:
        kept = load_network(files, run.run, member)
    except UserError:  # its files are lost or were never stored, which registering mends
        return True
    with torch.no_grad():
        images = probe_images(stored.preprocess, 4)
        outputs = zip(Network(body, stored)(images), kept(images), strict=True)
        return all(agree(ours.nan_to_num(), theirs.nan_to_num(), 1e-5) for ours, theirs in outputs)


def _has_same_preprocess(stored: Preprocess, candidate: MemberCandidate) -> bool:
    """Defaults count only where they are known, and the run was made with the same decoding."""
    new = candidate.spec.preprocess
    if stored.unknown or new.unknown or stored.model_dump(include=set(DECODING)) != DECODING:
        return _allows(stored, candidate.model.preprocess)
    return stored == new


def _fingerprint(candidate: MemberCandidate, preprocess: Preprocess) -> str:
    architecture = candidate.architecture
    spec = candidate.spec.model_copy(update={"preprocess": preprocess})
    assert isinstance(architecture, FromModule)
    body = rebuilt(architecture, spec, candidate.weights)
    return fingerprint(architecture.structure(None).fingerprint, body, spec)


def _report(run: RunRecord, candidates: Sequence[MemberCandidate], progress: Progress) -> None:
    alike: defaultdict[str, list[int]] = defaultdict(list)
    for member, candidate in zip(run.members, candidates, strict=True):
        alike[_understanding(candidate, member_spec(member).preprocess)].append(member.member)
        if reason := member.network.get("unstored"):
            progress.warn(
                f"Member {member.member} cannot be stored, since {reason}. The run works in this "
                "process. Any other can read its results, but must register the same modules "
                "again before it scores or exports.",
                StoreWarning,
            )
    for text, numbers in alike.items():
        who = "Members" if len(numbers) > 1 else "Member"
        progress.note(f"{who} {listed(numbers, 20)}: {text}")


def _understanding(candidate: MemberCandidate, steps: Preprocess) -> str:
    """What was understood of a network, a line for each topic."""
    spec, findings = candidate.spec, candidate.findings
    logits = [f"{findings.classes:,} classes"]
    if spec.logits_at:
        logits.append(f"from the output {'.'.join(map(str, spec.logits_at))}")
    if findings.bypassed:
        logits.append(f"taken before the final {findings.bypassed}")
    if spec.one_logit:
        logits.append("from one logit, which is high for the second class")
    layers = " and ".join(filter(None, [spec.head, spec.second_head]))
    origin = {
        "mean": "the mean input of",
        "product": "the vector that is compared with",
        "timm": "the pre-logits of",
    }
    features = f"{findings.width} wide, {origin.get(spec.embedding, 'the input of')} {layers}"
    lines = {
        "logits": ", ".join(logits),
        "features": features if spec.head else "none",
        "input": _input_text(steps),
        "weights": _weights_taken(candidate),
    }
    return "\n".join([spec.arch, *(f"  {topic:9}{text}" for topic, text in lines.items())])


def _input_text(steps: Preprocess) -> str:
    how = "squashed" if steps.squash else "letterboxed" if steps.letterbox else "resized"
    colours = " grey" if steps.grey else " BGR" if steps.bgr else ""
    channels = 1 if steps.grey else 3
    parts = {
        "size": f"{steps.size_text} px{colours}, {how} to {sides_text(steps.resize)} "
        f"({steps.interpolation})",
        "mean": f"mean {','.join(f'{each:g}' for each in steps.mean[:channels])}",
        "std": f"std {','.join(f'{each:g}' for each in steps.std[:channels])}",
    }
    texts = [text for name, text in parts.items() if name not in steps.unknown]
    if steps.unknown:
        texts.append(f"float tensors only, until its {listed(steps.unknown)} are given")
    return ", ".join(texts)


def _weights_taken(candidate: MemberCandidate) -> str:
    match = candidate.match
    if match is None:
        is_live = isinstance(candidate.architecture, FromModule)
        return "a copy of the module's, as they are now" if is_live else "those that it comes with"
    text = "the checkpoint's"
    if match.part.name != ".":
        text += f", under {match.part.name}"
    left = [*(part.name for part in match.alternatives), *match.of_training, *match.strangers]
    return f"{text}; left out: {listed(left)}" if left else text
