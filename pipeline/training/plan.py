"""From settings to all that a training needs, checked before any long work starts."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from pipeline.data.references import DataRef, source_text
from pipeline.models.architectures import Architecture, find_architecture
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
    fitted_to_data,
    new_preprocess,
    open_training_data,
)
from pipeline.training.objectives import head_scales_logits, returns_logits, starting_bias
from pipeline.training.settings import TrainSettings
from pipeline.training.transfer import Transfer, WarmStart, transferred
from store.db.files import Files, key
from store.errors import DataWarning, UserError, listed
from store.identity import training_identity
from store.records import RunRecord
from store.wording import SOURCE, option

_OF_THE_NETWORK = ("arch", "size", "resize", "mean", "std")
_FINE_TUNING_RATE, _RATE_WITH_BATCH_NORM = 3e-5, 1e-4
"""AdamW's step sizes for published weights. Transformers forget theirs at the larger one."""


@dataclass(frozen=True)
class TrainOptions:
    """What a user asks of a training."""

    settings: Mapping[str, Any]
    """Those that were given, and perhaps a `preset`. For an object below, its text."""
    images: Mapping[str, DataRef] = field(default_factory=dict)
    """The caller's own objects, by the setting that they stand for."""
    architecture: Architecture | None = None
    skip_unreadable: bool = False


@dataclass(frozen=True)
class TrainingPlan:
    """A training, fully resolved."""

    settings: TrainSettings
    data: TrainingData
    architecture: Architecture
    spec: NetworkSpec
    start: WarmStart | None
    inputs: Mapping[str, str | None]
    """Hashes of what the settings only point at."""
    transfer: Transfer | None = None

    @property
    def starts_trained(self) -> bool:
        """Whether a chain starts from weights that have learned something."""
        return bool(
            self.start or self.transfer or isinstance(self.architecture, ModuleArchitecture)
        )

    @property
    def identity(self) -> dict[str, Any]:
        """All that decides a chain's weights."""
        return training_identity(self.settings.in_effect() | {"inputs": self.inputs})

    def seed(self, chain: int) -> int:
        """Chains 1, 2, … of seed 0 get the seeds 1, 2, …, and no two runs' seeds share a chain."""
        return 1000 * self.settings.seed + chain

    def body(self, chain: int) -> nn.Module:
        """A chain's network before its first step."""
        torch.manual_seed(self.seed(chain))
        body = self.architecture.build(self.spec.outputs, self.settings.dropout)
        for name in _frozen(self.architecture, body):
            body.get_parameter(name).requires_grad_(False)
        if self.transfer:
            load_strictly(body, weights_of(body) | self.transfer.below_head, self.spec.arch)
        elif self.start:
            weights = self.start.weights(chain, self.settings.scaled_output)
            load_strictly(body, weights, self.spec.arch)
        return body

    def unscaled(self, given: Mapping[str, Any]) -> "TrainingPlan":
        """The same training of bayes-oe on z, with that form's defaults."""
        names = [*_OF_THE_NETWORK, "augment", *self.settings.sources]
        resolved = {name: getattr(self.settings, name) for name in names}
        settings = TrainSettings.resolve({**given, "scaled_output": False})
        return replace(self, settings=settings.model_copy(update=resolved))


def plan_training(
    wanted: TrainOptions, files: Files, progress: Progress, stored: RunRecord | None = None
) -> TrainingPlan:
    """Open the data, fill in the settings that depend on it, and try the network.

    A `stored` run that is to get more heads lends its backbone.
    """
    given = wanted.settings
    if "data" not in given:
        raise UserError(f"Give the training images with {option('data', SOURCE)}.")
    settings = TrainSettings.resolve(given)
    start, transfer, parent_hash = None, None, None
    if stored and _has_the_backbone(stored, wanted, settings, files):
        transfer, parent_hash = (
            Transfer.of_frozen_run(files, stored),
            stored.config["inputs"]["init"],
        )
    elif settings.init is not None:
        start = WarmStart.of(files, settings.init, settings.frozen)
        parent_hash = member_hashes(start.parent)[0]
    architecture = transfer.architecture if transfer else _architecture(wanted, settings, start)
    # New heads may have other classes than the parent.
    parent = start.parent if start and not settings.frozen else None
    pixel_range = start.spec.pixel_range if start else None
    data = open_training_data(settings, wanted.images, parent, wanted.skip_unreadable, pixel_range)
    if settings.frozen or settings.pretrained:
        transfer = transfer or transferred(settings, architecture, start, data, progress)
        architecture, spec = transfer.architecture, transfer.spec
    elif start:
        spec = start.spec
    else:
        architecture, spec = _new_network(settings, architecture, data, progress)
    if spec.varies:
        raise nondeterminism_error(spec.arch, spec.varies)
    held_out = [data.validation.source] if data.validation else []
    for source in [*data.sources.values(), *held_out]:
        for note in source.notes:
            progress.note(note)
        for warning in source.warnings:
            progress.warn(warning, DataWarning)

    found = {"arch": spec.arch, **spec.preprocess.model_dump(include=set(_OF_THE_NETWORK))}
    for name in _OF_THE_NETWORK:
        if start and name in given and getattr(settings, name) != found[name]:
            raise UserError(f"A warm start keeps its run's {name}, {found[name]}. Leave it out.")
    if start and settings.squash and not spec.preprocess.squash:
        raise UserError(f"A warm start keeps its run's crop. Leave out {option('squash', True)}.")
    spec = fitted_to_data(spec, data, stored, settings.init, progress)
    found["augment"] = choose_augment(settings, data, spec.preprocess, progress)
    found |= {name: source_text(ref, data.sources[name]) for name, ref in data.refs.items()}
    if data.validation:
        found["validation"] = str(data.validation.ref)
    if transfer and "learning_rate" not in given:
        found["learning_rate"] = _fine_tuning_rate(settings, transfer)
    if settings.scaled_output and "undef_bias" not in given:
        found["undef_bias"] = starting_bias(settings.annotators, len(data.classes))
    inputs = {
        "data": key(data.labelled.fingerprint, data.labels.tolist(), list(data.classes)),
        "outliers": data.outliers.fingerprint if data.outliers else None,
        "arch": transfer.digest if transfer else _digest(architecture),
        "init": parent_hash,
    }
    settings = settings.model_copy(update=found)
    recipe = TrainingPlan(settings, data, architecture, spec, start, inputs, transfer)
    if isinstance(architecture, LiveArchitecture | FileArchitecture):
        _check_own_code(recipe)
    return _in_a_form_that_fits(recipe, given, progress)


def _has_the_backbone(
    run: RunRecord, wanted: TrainOptions, settings: TrainSettings, files: Files
) -> bool:
    """Whether a run's heads are on the very backbone that is asked for, by the same names."""
    if not (settings.frozen and run.config.get("frozen")) or wanted.architecture:
        return False
    asked, names = settings.in_effect(), [*_OF_THE_NETWORK, "init"]
    is_asked_for = all(asked.get(name) == run.config.get(name) for name in names)
    is_asked_for &= settings.squash == run.config.get("squash", False)
    return is_asked_for and not member_damage(files, run.run, run.members[0])


def _fine_tuning_rate(settings: TrainSettings, transfer: Transfer) -> float:
    if settings.optimiser == "sgd":
        return 0.001
    return _RATE_WITH_BATCH_NORM if transfer.has_batch_norm else _FINE_TUNING_RATE


def _architecture(
    wanted: TrainOptions, settings: TrainSettings, start: WarmStart | None
) -> Architecture:
    if start and wanted.architecture:
        raise UserError(f"A warm start keeps its run's network. Leave {option('arch')} out.")
    if start:
        return start.architecture
    if wanted.architecture is None and settings.arch.startswith("module:"):
        raise UserError(
            f"The run was trained from {settings.arch}, a Python object. In Python, give the same "
            f"one again, with {option('arch')}."
        )
    return wanted.architecture or find_architecture(settings.arch)


def _new_network(
    settings: TrainSettings, architecture: Architecture, data: TrainingData, progress: Progress
) -> tuple[Architecture, NetworkSpec]:
    """The architecture as built for these images, and what trying it showed."""
    classes = len(data.classes)
    body = architecture.build(classes, settings.dropout)
    preprocess = new_preprocess(settings, architecture, takes_grey(body), data)

    def tried(architecture: Architecture, body: nn.Module) -> Inspection:
        spec = NetworkSpec(arch=architecture.name, outputs=classes, preprocess=preprocess)
        return inspect_network(body, spec, architecture.name, classes=classes)

    try:
        found = tried(architecture, body)
    except InputError:
        # A transformer is built for one size.
        architecture = architecture.for_input(preprocess.shape, preprocess.grey)
        found = tried(architecture, architecture.build(classes, settings.dropout))
    if found.classes != classes or not returns_logits(found.spec):
        raise UserError(
            f"{architecture.name} must return logits for the data's {classes} classes. Give it "
            "that many outputs, or its function a parameter num_classes, and no final softmax."
        )
    for note in found.notes:
        progress.note(note)
    if frozen := _frozen(architecture, body):
        progress.note(f"These stay frozen, as in the module that was given: {listed(frozen)}.")
    return architecture, found.spec


def _frozen(architecture: Architecture, body: nn.Module) -> list[str]:
    """The parameters that a live module had frozen. All of them would only mean inference."""
    names = [name for name, _ in body.named_parameters()]
    if not isinstance(architecture, ModuleArchitecture) or architecture.frozen.issuperset(names):
        return []
    return [name for name in names if name in architecture.frozen]


def _digest(architecture: Architecture) -> str:
    if isinstance(architecture, ModuleArchitecture):
        return key(architecture.identity, sorted(architecture.frozen))
    return architecture.identity


def _check_own_code(recipe: TrainingPlan) -> None:
    """Refuse a user's network that cannot learn, or that no other process could load again."""
    architecture, spec = recipe.architecture, recipe.spec
    if not recipe.settings.frozen:
        body, cause = recipe.body(1), "no gradient reaches its parameters"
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


def _in_a_form_that_fits(
    recipe: TrainingPlan, given: Mapping[str, Any], progress: Progress
) -> TrainingPlan:
    """The scaled form stores z by dividing the last layer, which must be linear for that."""
    if not recipe.settings.scaled_output or head_scales_logits(recipe.body(1), recipe.spec):
        return recipe
    cause = (
        f"{option('scaled_output', True)} needs a network that ends in a plain linear layer, and "
        f"{recipe.spec.arch} doesn't."
    )
    if "scaled_output" in given:
        raise UserError(f"{cause} Use {option('scaled_output', False)}.")
    progress.note(f"{cause} It is trained unscaled.")
    return recipe.unscaled(given)
