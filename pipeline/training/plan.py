"""Resolving a user's options into a checked plan, before any long work starts."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from pipeline.data.references import DataRef, source_text
from pipeline.models.architectures import find_architecture
from pipeline.models.architectures.base import Architecture
from pipeline.models.architectures.user import (
    FileArchitecture,
    LiveArchitecture,
    ModuleArchitecture,
)
from pipeline.models.checkpoints import load_strictly, weights_of
from pipeline.models.inspection import InputError, Inspection, inspect_network, nondeterminism_error
from pipeline.models.members import member_damage
from pipeline.models.network import probe_images, probe_outputs, select_logits, takes_grey
from pipeline.models.spec import NetworkSpec
from pipeline.models.structure import why_unstorable
from pipeline.progress import Progress
from pipeline.runs import member_hashes
from pipeline.training.data import (
    TrainingData,
    choose_augment,
    open_training_data,
    preprocess_from_scratch,
    spec_for_data,
)
from pipeline.training.objectives import head_scales_logits, initial_undef_bias, returns_logits
from pipeline.training.settings import TrainSettings
from pipeline.training.transfer import PretrainedNetwork, WarmStart, load_pretrained
from store.db.files import Files, key
from store.errors import DataWarning, UserError, comma_list
from store.records import RunRecord
from store.run_config import InputHashes
from store.wording import SOURCE, option

_NETWORK_SETTINGS = ("arch", "size", "resize", "mean", "std")
_FINE_TUNING_RATE, _FINE_TUNING_RATE_WITH_BATCH_NORM = 3e-5, 1e-4
"""AdamW's fine-tuning learning rates. The larger causes catastrophic forgetting in transformers."""


@dataclass(frozen=True)
class TrainOptions:
    """The training options as the user gave them, without defaults."""

    settings: Mapping[str, Any]
    """Only those that were given, perhaps with a `preset`. A Python object appears as its label."""
    images: Mapping[str, DataRef] = field(default_factory=dict)
    """Images given as Python objects, by setting."""
    architecture: Architecture | None = None
    skip_unreadable: bool = False
    pretrained: PretrainedNetwork | None = None
    """The backbone that `settings` name, if the caller has loaded it for the same classes."""


@dataclass(frozen=True)
class TrainingPlan:
    """Everything that a training needs: complete settings, open data and a checked network."""

    settings: TrainSettings
    data: TrainingData
    architecture: Architecture
    spec: NetworkSpec
    warm_start: WarmStart | None
    inputs: InputHashes
    pretrained: PretrainedNetwork | None = None

    @property
    def starts_trained(self) -> bool:
        """Whether the chains start from trained weights rather than random ones."""
        return bool(
            self.warm_start or self.pretrained or isinstance(self.architecture, ModuleArchitecture)
        )

    @property
    def identity(self) -> dict[str, Any]:
        """The settings and input hashes that determine a chain's weights."""
        return self.settings.deciding | vars(self.inputs)

    def seed(self, chain: int) -> int:
        """Return a chain's seed. Runs with different seeds share no chain's seed."""
        return 1000 * self.settings.seed + chain

    def initial_network(self, chain: int) -> nn.Module:
        """Build a chain's network with its initial weights."""
        torch.manual_seed(self.seed(chain))
        body = self.architecture.build(self.spec.outputs, self.settings.dropout)
        for name in _frozen_parameters(self.architecture, body):
            body.get_parameter(name).requires_grad_(False)
        if self.pretrained:
            load_strictly(body, weights_of(body) | self.pretrained.backbone_weights, self.spec.arch)
        elif self.warm_start:
            weights = self.warm_start.weights(chain, self.settings.scaled_output)
            load_strictly(body, weights, self.spec.arch)
        return body


def plan_training(
    options: TrainOptions, files: Files, progress: Progress, stored: RunRecord | None = None
) -> TrainingPlan:
    """Open the data, check the network, and fill in the settings that depend on them.

    If `stored` is a frozen run that is to get more heads, its own backbone is reused.
    """
    given = options.settings
    if "data" not in given:
        raise UserError(f"Give the training images with {option('data', SOURCE)}.")
    settings = TrainSettings.resolve(given)

    warm_start, pretrained, parent_hash = None, options.pretrained, None
    if stored and stored.findings.inputs and _can_reuse_backbone(stored, options, settings, files):
        pretrained = PretrainedNetwork.of_frozen_run(files, stored)
        parent_hash = stored.findings.inputs.init
    elif settings.init is not None:
        warm_start = WarmStart.of(files, settings.init, settings.frozen)
        parent_hash = member_hashes(warm_start.parent)[0]
    architecture = (
        pretrained.architecture if pretrained else _architecture(options, settings, warm_start)
    )

    # Heads on a frozen backbone need not have the parent's classes.
    parent = warm_start.parent if warm_start and not settings.frozen else None
    pixel_range = warm_start.spec.pixel_range if warm_start else None
    data = open_training_data(
        settings, options.images, parent, options.skip_unreadable, pixel_range
    )

    if settings.frozen or settings.pretrained:
        if pretrained is None:
            pretrained = load_pretrained(settings, architecture, warm_start, data, progress)
        architecture, spec = pretrained.architecture, pretrained.spec
    elif warm_start:
        spec = warm_start.spec
    else:
        architecture, spec = _new_network(settings, architecture, data, progress)
    if spec.varies:
        raise nondeterminism_error(spec.arch, spec.varies)
    for source in data.all_sources:
        for note in source.notes:
            progress.note(note)
        for warning in source.warnings:
            progress.warn(warning, DataWarning)

    resolved = {"arch": spec.arch, **spec.preprocess.model_dump(include=set(_NETWORK_SETTINGS))}
    if warm_start:
        _check_keeps_network(settings, given, resolved, spec)
    spec = spec_for_data(spec, data, stored, settings.init, progress)
    resolved["augment"] = choose_augment(settings, data, spec.preprocess, progress)
    resolved |= {name: source_text(ref, data.sources[name]) for name, ref in data.refs.items()}
    if data.validation:
        resolved["validation"] = str(data.validation.ref)
    if pretrained and "learning_rate" not in given:
        resolved["learning_rate"] = _fine_tuning_rate(settings, pretrained)
    if settings.scaled_output and "undef_bias" not in given:
        resolved["undef_bias"] = initial_undef_bias(settings.annotators, len(data.classes))
    settings = settings.model_copy(update=resolved)

    inputs = InputHashes(
        data=key(data.labelled.fingerprint, data.labels.tolist(), list(data.classes)),
        outliers=data.outliers.fingerprint if data.outliers else None,
        arch=pretrained.digest if pretrained else _architecture_digest(architecture),
        init=parent_hash,
    )
    plan = TrainingPlan(settings, data, architecture, spec, warm_start, inputs, pretrained)
    if isinstance(architecture, LiveArchitecture | FileArchitecture):
        _check_user_network(plan)
    return _unscaled_if_necessary(plan, given, progress)


def _check_keeps_network(
    settings: TrainSettings, given: Mapping[str, Any], parent: Mapping[str, Any], spec: NetworkSpec
) -> None:
    """Refuse settings that contradict the architecture or preprocessing of a warm start."""
    for name in _NETWORK_SETTINGS:
        if name in given and getattr(settings, name) != parent[name]:
            raise UserError(f"A warm start keeps its run's {name}, {parent[name]}. Leave it out.")
    if settings.squash and not spec.preprocess.squash:
        raise UserError(f"A warm start keeps its run's crop. Leave out {option('squash', True)}.")


def _can_reuse_backbone(
    run: RunRecord, options: TrainOptions, settings: TrainSettings, files: Files
) -> bool:
    """Whether a frozen run has an undamaged backbone with the requested name and preprocessing."""
    stored = TrainSettings.of(run.settings)
    if not (settings.frozen and stored.frozen) or options.architecture:
        return False
    names = [*_NETWORK_SETTINGS, "init", "squash"]
    is_same = all(getattr(settings, name) == getattr(stored, name) for name in names)
    return is_same and not member_damage(files, run.run, run.members[0])


def _fine_tuning_rate(settings: TrainSettings, pretrained: PretrainedNetwork) -> float:
    if settings.optimiser == "sgd":
        return 0.001
    return _FINE_TUNING_RATE_WITH_BATCH_NORM if pretrained.has_batch_norm else _FINE_TUNING_RATE


def _architecture(
    options: TrainOptions, settings: TrainSettings, warm_start: WarmStart | None
) -> Architecture:
    if warm_start and options.architecture:
        raise UserError(f"A warm start keeps its run's network. Leave {option('arch')} out.")
    if warm_start:
        return warm_start.architecture
    if options.architecture is None and settings.arch.startswith("module:"):
        raise UserError(
            f"The run was trained from {settings.arch}, a Python object. In Python, give the same "
            f"one again, with {option('arch')}."
        )
    return options.architecture or find_architecture(settings.arch)


def _new_network(
    settings: TrainSettings, architecture: Architecture, data: TrainingData, progress: Progress
) -> tuple[Architecture, NetworkSpec]:
    """Build and inspect an untrained network for these images."""
    classes = len(data.classes)
    body = architecture.build(classes, settings.dropout)
    preprocess = preprocess_from_scratch(settings, architecture, takes_grey(body), data)

    def inspect(architecture: Architecture, body: nn.Module) -> Inspection:
        spec = NetworkSpec.uninspected(
            arch=architecture.name, outputs=classes, preprocess=preprocess
        )
        return inspect_network(body, spec, architecture.name, classes=classes)

    try:
        found = inspect(architecture, body)
    except InputError:
        # A transformer has a fixed input size, so rebuild it for these images.
        architecture = architecture.for_input(preprocess.shape, preprocess.grey)
        found = inspect(architecture, architecture.build(classes, settings.dropout))
    if found.classes != classes or not returns_logits(found.spec):
        raise UserError(
            f"{architecture.name} must return logits for the data's {classes} classes. Give it "
            "that many outputs, or its function a parameter num_classes, and no final softmax."
        )
    for note in found.notes:
        progress.note(note)
    if frozen := _frozen_parameters(architecture, body):
        progress.note(f"These stay frozen, as in the module that was given: {comma_list(frozen)}.")
    return architecture, found.spec


def _frozen_parameters(architecture: Architecture, body: nn.Module) -> list[str]:
    """Return the parameters that the user's module had frozen, unless all were (for inference)."""
    names = [name for name, _ in body.named_parameters()]
    if not isinstance(architecture, ModuleArchitecture) or architecture.frozen.issuperset(names):
        return []
    return [name for name in names if name in architecture.frozen]


def _architecture_digest(architecture: Architecture) -> str:
    if isinstance(architecture, ModuleArchitecture):
        return key(architecture.identity, sorted(architecture.frozen))
    return architecture.identity


def _check_user_network(plan: TrainingPlan) -> None:
    """Refuse a user's network that cannot learn, or that no other process could load again."""
    architecture, spec = plan.architecture, plan.spec
    if not plan.settings.frozen:
        body, cause = plan.initial_network(1), "no gradient reaches its parameters"
        body.eval()
        try:
            with torch.enable_grad():
                logits = select_logits(body(probe_images(spec.preprocess)), spec.logits_at)
            learns = logits.requires_grad
        except RuntimeError as error:
            learns, cause = False, str(error).strip().rstrip(".")
        if not learns:
            raise UserError(
                f"{spec.arch} cannot be trained: {cause}. Call any code other than torch's on "
                "detached tensors, and compute the logits with torch layers after it. A finished "
                "network needs only `register`."
            )
    if isinstance(architecture, LiveArchitecture):
        structure = architecture.structure(spec.outputs)
        if obstacle := why_unstorable(structure, lambda each: probe_outputs(each, spec)):
            raise UserError(
                f"{spec.arch} cannot be stored, since {obstacle}, so the training would be lost "
                "with this process. Remove that, or build the network with its own head in a "
                f"file, and give {option('arch', 'FILE.py:FUNCTION')} without "
                f"{option('frozen', True)} or {option('pretrained', True)}."
            )


def _unscaled_if_necessary(
    plan: TrainingPlan, given: Mapping[str, Any], progress: Progress
) -> TrainingPlan:
    """Fall back to unscaled bayes-oe if the last layer is not linear, and so cannot be rescaled."""
    if not plan.settings.scaled_output or head_scales_logits(plan.initial_network(1), plan.spec):
        return plan
    cause = (
        f"{option('scaled_output', True)} needs a network that ends in a plain linear layer, and "
        f"{plan.spec.arch} doesn't."
    )
    if "scaled_output" in given:
        raise UserError(f"{cause} Use {option('scaled_output', False)}.")
    progress.note(f"{cause} It is trained unscaled.")
    names = [*_NETWORK_SETTINGS, "augment", *plan.settings.sources]
    resolved = {name: getattr(plan.settings, name) for name in names}
    settings = TrainSettings.resolve({**given, "scaled_output": False})
    return replace(plan, settings=settings.model_copy(update=resolved))
