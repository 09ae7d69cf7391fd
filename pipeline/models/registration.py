"""The `register` job: make a run from networks that the user has already trained."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pipeline.data.classes import numbered
from pipeline.data.preprocess import DECODING, Preprocess, Sides, as_shape, sides_text
from pipeline.models.architectures import Architecture, find_architecture
from pipeline.models.architectures.user import FileArchitecture, ModuleArchitecture
from pipeline.models.checkpoints import (
    LoadReport,
    Weights,
    choose_part,
    load_checkpoint,
    matching_parts,
    read_state_dicts,
    weights_digest,
    weights_of,
)
from pipeline.models.fingerprint import fingerprint
from pipeline.models.inspection import InputError, Inspection, inspect_network, nondeterminism_error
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
from pipeline.models.preprocessing import trained_preprocess, with_overrides
from pipeline.models.spec import NetworkSpec
from pipeline.progress import Progress
from pipeline.runs import already_exists, check_name, lock_run, publishing, replace_damaged_store
from pipeline.versions import versions
from store.db.files import Files
from store.db.reader import Store, find_run
from store.errors import StoreWarning, TrainingWarning, UserError, listed
from store.records import Member, RunRecord
from store.run_config import RunFindings, RunSettings
from store.wording import RUN, SOURCE, command, option

_MARKER_OUTPUTS = 1237
"""An unusual number of outputs, which reveals the weights that depend on that number."""


@dataclass(frozen=True)
class Model:
    """One network to register, with the options that the user gave for it."""

    network: str | nn.Module
    """An ARCH, or a live module."""
    checkpoint: Path | None = None
    preprocess: Mapping[str, Any] = field(default_factory=dict)
    """The fields of a `Preprocess` that were given."""
    head: str | None = None
    keep: tuple[int, ...] | None = None
    logits: str | None = None
    """Where the logits are in the network's output."""
    weights: str | None = None
    """Which of the checkpoint's state dicts to use."""

    @property
    def text(self) -> str:
        if not isinstance(self.network, str):
            return f"module:{type(self.network).__name__}"
        return f"{self.network}={self.checkpoint}" if self.checkpoint else self.network


@dataclass(frozen=True)
class RegisterJob:
    """A request to make a run from trained networks."""

    run: str
    models: Sequence[Model]
    class_names: Sequence[str] | None = None
    overwrite: bool = False


def split_model(text: str) -> tuple[str, Path | None]:
    """Split ARCH[=CHECKPOINT]. Paths may contain `=`, but function and network names never do."""
    found = re.fullmatch(r"(.*?\.py:\w+)(?:=(.*))?", text, re.DOTALL)
    arch, checkpoint = found.groups() if found else (*text.split("=", 1), None)[:2]
    return str(arch), None if checkpoint is None else Path(checkpoint).expanduser()


def register_run(job: RegisterJob, files: Files, progress: Progress) -> RunRecord:
    """Check every model, copy its weights and code beside the store, and publish the run."""
    check_name("run", job.run)
    replace_damaged_store(files, job.overwrite, progress)
    find_run(files.database, job.run)
    count = len(job.class_names) if job.class_names else None
    candidates = [_prepare(model, n, count) for n, model in enumerate(job.models, start=1)]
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
    for text in dict.fromkeys(_input_text(member_spec(each).preprocess) for each in members):
        progress.note(f"Input: {text}")
    return run


@dataclass(frozen=True)
class _Candidate:
    """A loaded and inspected network, ready to be saved as a member."""

    model: Model
    architecture: Architecture
    weights: Weights
    inspection: Inspection
    loaded: LoadReport | None
    notes: tuple[str, ...]

    @property
    def spec(self) -> NetworkSpec:
        return self.inspection.spec

    @property
    def class_names(self) -> list[str] | None:
        """The class names that come with its pretrained weights."""
        names = None if self.model.checkpoint else self.architecture.class_names
        if names is None or self.spec.one_logit:
            return None
        return names if self.spec.keep is None else [names[each] for each in self.spec.keep]


# Loading and inspecting one model


def _prepare(model: Model, number: int, classes: int | None) -> _Candidate:
    """Build, load and inspect a model, retrying with another dtype or size if its input fails."""
    if model.weights and model.checkpoint is None:
        raise UserError(f"{option('weights')} chooses in a checkpoint, and {model.text} has none.")
    if isinstance(model.network, nn.Module):
        try:
            return _load_and_inspect(
                model, ModuleArchitecture(model.network), None, number, classes
            )
        except InputError:
            if not _has_non_float32(model.network):
                raise
            # Its forward casts the images to the type of its weights.
            return _load_and_inspect(
                model, ModuleArchitecture(model.network, float32=False), None, number, classes
            )
    states = read_state_dicts(model.checkpoint) if model.checkpoint else None
    architecture = find_architecture(model.network)
    try:
        return _load_and_inspect(model, architecture, states, number, classes)
    except InputError as error:
        # Transformers are built for one size, even where their weights would fit another.
        size = model.preprocess.get("size")
        resized = architecture.for_input(as_shape(size), grey=False) if size else architecture
        if resized is architecture:
            raise
        try:
            return _load_and_inspect(model, resized, states, number, classes)
        except UserError:
            raise error from None


def _has_non_float32(module: nn.Module) -> bool:
    return any(
        each.is_floating_point() and each.element_size() != 4 for each in module.parameters()
    )


def _load_and_inspect(
    model: Model,
    architecture: Architecture,
    states: Mapping[str, Weights] | None,
    number: int,
    classes: int | None,
) -> _Candidate:
    outputs, loaded = None, None
    if states is None:
        architecture.check_own_head()
        body = architecture.pretrained()
        if getattr(body, "image_size", 224) != 224:
            # The pretrained ViT has a non-default input size, which rebuilding it must use too.
            architecture = architecture.for_input(as_shape(vars(body)["image_size"]), grey=False)
    else:
        architecture, outputs = _fit_to_checkpoint(architecture, states, model)
        body = architecture.build(outputs)
        what = f"{model.checkpoint}, as {architecture.name},"
        loaded = load_checkpoint(body, states, what, model.weights)
    # Copy the weights before it runs, since a layer that ignores eval mode changes its statistics.
    weights = weights_of(body)
    preprocess = trained_preprocess(architecture, body, states is None, model.preprocess)

    def inspect_as(grey: bool) -> Inspection:
        spec = NetworkSpec(
            arch=architecture.name,
            outputs=outputs,
            preprocess=preprocess.model_copy(update={"grey": grey}),
            keep=model.keep,
            head=model.head,
        )
        what = f"Member {number} ({model.text})"
        return inspect_network(body, spec, what, classes=classes, logits=model.logits)

    try:
        inspection = inspect_as(preprocess.grey)
    except InputError as error:
        try:
            inspection = inspect_as(not preprocess.grey)
        except InputError:
            raise error from None
    if isinstance(architecture, FileArchitecture):
        _check_repeatable(architecture, body, inspection.spec, weights)
    if states is None and architecture.published:
        _refuse_clip_embedding(architecture.name, body)
    notes = (
        *_skipped_weights_notes(loaded, model),
        *inspection.notes,
        *_timm_defaults_notes(architecture, preprocess),
    )
    return _Candidate(model, architecture, weights, inspection, loaded, notes)


def _fit_to_checkpoint(
    architecture: Architecture, states: Mapping[str, Weights], model: Model
) -> tuple[Architecture, int | None]:
    """Adapt an architecture to a checkpoint's input size and channels, and count its outputs."""
    try:
        network = architecture.blank(_MARKER_OUTPUTS)
    except UserError:
        return architecture, None
    weights = choose_part(
        matching_parts(network, states), model.weights, str(model.checkpoint)
    ).weights
    outputs, grey, shape = None, False, None
    for name, usual in network.state_dict().items():
        found = weights.get(name)
        if found is None or found.shape == usual.shape or found.ndim != usual.ndim:
            continue
        if len(usual) == _MARKER_OUTPUTS:
            outputs = outputs or len(found)
        elif usual.ndim == 4 and (usual.shape[1], found.shape[1]) == (3, 1):
            grey = True
        elif size := model.preprocess.get("size") or _size_from_position_embedding(
            name, found, usual, architecture
        ):
            shape = as_shape(size)
    return architecture.for_input(shape, grey) if shape or grey else architecture, outputs


def _size_from_position_embedding(
    name: str, found: Any, usual: Any, architecture: Architecture
) -> Sides | None:
    """Infer the side of a transformer's square input from its position embedding."""
    size = architecture.preprocess()["size"]
    if "pos_embed" not in name or found.ndim != 3 or not isinstance(size, int):
        return None
    grid = math.isqrt(usual.shape[1])
    patches = found.shape[1] - (usual.shape[1] - grid**2)
    if patches < 1 or math.isqrt(patches) ** 2 != patches:
        raise UserError(
            f"The weights are those of {architecture.name} for images that are not square. "
            f"Give {option('size')} as HEIGHTxWIDTH."
        )
    return math.isqrt(patches) * (size // grid)


def _check_repeatable(
    architecture: FileArchitecture, body: nn.Module, spec: NetworkSpec, weights: Weights
) -> None:
    with architecture.code.recording_reads():
        probe = probe_outputs(body, spec)
    if not spec.varies and not is_close(
        probe_outputs(build_with_weights(architecture, spec, weights), spec), probe
    ):
        raise UserError(
            f"{architecture.name} makes random values that are not among its weights, so it is "
            "another network each time. Make them buffers, and save the checkpoint again."
        )


def _refuse_clip_embedding(name: str, body: nn.Module) -> None:
    """timm's CLIP weights end in a projection, which looks like a head."""
    config = vars(body).get("pretrained_cfg") or {}
    tagged = f"{config.get('architecture')}.{config.get('tag')}"
    if "clip" in tagged and not re.search(r"ft_|in\d+k", tagged):
        raise UserError(
            f"The outputs of {name} are a CLIP embedding, not the logits of classes. Give a tag "
            "with ft_ in its name, or train heads on this backbone: "
            f"{command('train', RUN, data=SOURCE, arch=name, frozen=True)}"
        )


def _timm_defaults_notes(architecture: Architecture, preprocess: Preprocess) -> list[str]:
    """Suggest timm's default preprocessing for a checkpoint whose own is unknown."""
    if not (preprocess.unknown and architecture.name.startswith("timm:")):
        return []
    usual = Preprocess.model_validate(architecture.preprocess())
    sides = {"size": usual.size_text, "resize": sides_text(usual.resize)}
    flags = [option(*each) for each in (sides | {"mean": usual.mean, "std": usual.std}).items()]
    return [f"If it was trained with the config of {architecture.name}, give {' '.join(flags)}"]


def _skipped_weights_notes(loaded: LoadReport | None, model: Model) -> list[str]:
    """Mention a checkpoint's other state dicts. Raise if it has unexplained weights."""
    if loaded is None or model.weights is not None:
        return []
    if loaded.unexplained:
        raise UserError(
            f"{model.checkpoint} has weights beside {loaded.part.prefix}* that are not the "
            f"network's: {listed(loaded.unexplained)}. If they take part in its predictions, give "
            f"an architecture that has them. If not, add {option('weights', loaded.part.name)}"
        )
    if not loaded.alternatives:
        return []
    other = loaded.alternatives[0]
    kind = "averaged (EMA or SWA) weights" if other.is_averaged else "other weights"
    return [
        f"{model.checkpoint} also holds {kind}: {listed(p.name for p in loaded.alternatives)}. "
        f"Those under {loaded.part.name!r} are taken; {option('weights', other.name)} takes "
        "the others."
    ]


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


def _class_names(candidates: Sequence[_Candidate], names: Sequence[str] | None) -> list[str]:
    counts = [each.inspection.classes for each in candidates]
    if len(set(counts)) > 1:
        found = listed((f"{c.model.text} has {c.inspection.classes}" for c in candidates), 10)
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


def _duplicate_warnings(candidates: Sequence[_Candidate]) -> list[str]:
    digests = [member_digest(each.architecture, each.spec, each.weights) for each in candidates]
    return [
        f"Members {first} and {number} are identical, and add no diversity."
        for number, digest in enumerate(digests, start=1)
        if (first := digests.index(digest) + 1) < number
    ]


def _restore_existing(
    run: RunRecord,
    candidates: Sequence[_Candidate],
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


def _is_same_member(member: Member, candidate: _Candidate, run: RunRecord, files: Files) -> bool:
    """Whether the user gave the same model as before, even if we now inspect it differently."""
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


def _has_same_preprocess(stored: Preprocess, candidate: _Candidate) -> bool:
    """Compare all settings if both are complete and decode alike, else only the given ones."""
    new = candidate.spec.preprocess
    if stored.unknown or new.unknown or stored.model_dump(include=set(DECODING)) != DECODING:
        return _can_set_preprocess(stored, candidate.model.preprocess)
    return stored == new


def _fingerprint(candidate: _Candidate, preprocess: Preprocess) -> str:
    architecture = candidate.architecture
    spec = candidate.spec.model_copy(update={"preprocess": preprocess})
    assert isinstance(architecture, ModuleArchitecture)
    body = build_with_weights(architecture, spec, candidate.weights)
    return fingerprint(architecture.structure(None).fingerprint, body, spec)


# Telling the user what was found


def _report(run: RunRecord, candidates: Sequence[_Candidate], progress: Progress) -> None:
    alike: defaultdict[str, list[int]] = defaultdict(list)
    for member, candidate in zip(run.members, candidates, strict=True):
        alike[_summary(candidate, member_spec(member).preprocess)].append(member.member)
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


def _summary(candidate: _Candidate, preprocess: Preprocess) -> str:
    """Describe a member's logits, features, input and weights, one line each."""
    spec, inspection = candidate.spec, candidate.inspection
    logits = [f"{inspection.classes:,} classes"]
    if spec.logits_at:
        logits.append(f"from the output {'.'.join(map(str, spec.logits_at))}")
    if inspection.bypassed:
        logits.append(f"taken before the final {inspection.bypassed}")
    if spec.one_logit:
        logits.append("from one logit, which is high for the second class")
    layers = " and ".join(filter(None, [spec.head, spec.second_head]))
    origin = {
        "mean": "the mean input of",
        "product": "the vector that is compared with",
        "timm": "the pre-logits of",
    }
    features = f"{inspection.width} wide, {origin.get(spec.embedding, 'the input of')} {layers}"
    lines = {
        "logits": ", ".join(logits),
        "features": features if spec.head else "none",
        "input": _input_text(preprocess),
        "weights": _weights_text(candidate),
    }
    return "\n".join([spec.arch, *(f"  {topic:9}{text}" for topic, text in lines.items())])


def _input_text(preprocess: Preprocess) -> str:
    how = "squashed" if preprocess.squash else "letterboxed" if preprocess.letterbox else "resized"
    colours = " grey" if preprocess.grey else " BGR" if preprocess.bgr else ""
    channels = 1 if preprocess.grey else 3
    parts = {
        "size": f"{preprocess.size_text} px{colours}, {how} to {sides_text(preprocess.resize)} "
        f"({preprocess.interpolation})",
        "mean": f"mean {','.join(f'{each:g}' for each in preprocess.mean[:channels])}",
        "std": f"std {','.join(f'{each:g}' for each in preprocess.std[:channels])}",
    }
    texts = [text for name, text in parts.items() if name not in preprocess.unknown]
    if preprocess.unknown:
        texts.append(f"float tensors only, until its {listed(preprocess.unknown)} are given")
    return ", ".join(texts)


def _weights_text(candidate: _Candidate) -> str:
    loaded = candidate.loaded
    if loaded is None:
        is_live = isinstance(candidate.architecture, ModuleArchitecture)
        return "a copy of the module's, as they are now" if is_live else "those that it comes with"
    text = "the checkpoint's"
    if loaded.part.name != ".":
        text += f", under {loaded.part.name}"
    left = [
        *(part.name for part in loaded.alternatives),
        *loaded.training_only,
        *loaded.unexplained,
    ]
    return f"{text}; left out: {listed(left)}" if left else text
