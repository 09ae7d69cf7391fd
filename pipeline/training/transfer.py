"""A network that has learned from other images, with a new head for the classes at hand."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from pipeline.data.preprocess import Preprocess
from pipeline.models.architectures import Architecture, find_architecture
from pipeline.models.architectures.user import (
    FileArchitecture,
    LiveArchitecture,
    ModuleArchitecture,
)
from pipeline.models.checkpoints import Weights, is_weight, weights_digest, weights_of
from pipeline.models.huggingface import in_checkpoint_format
from pipeline.models.inspection import InputError, Inspection, inspect_network
from pipeline.models.members import (
    is_head_weight,
    load_network,
    member_spec,
    member_weights,
    stored_arch,
)
from pipeline.models.new_head import WithHead
from pipeline.models.spec import NetworkSpec
from pipeline.progress import Progress
from pipeline.training.data import TrainingData, own_preprocess
from pipeline.training.objectives import returns_logits, with_head_times
from pipeline.training.settings import TrainSettings
from store.db.files import Files, key
from store.db.reader import Store
from store.errors import UserError, listed
from store.records import RunRecord
from store.wording import option


def _design(spec: NetworkSpec) -> NetworkSpec:
    return spec.design().model_copy(update={"code": spec.code, "revision": None})


@dataclass(frozen=True)
class WarmStart:
    """A parent whose members can be trained further as one architecture."""

    files: Files
    parent: RunRecord
    spec: NetworkSpec
    architecture: Architecture

    @classmethod
    def of(cls, files: Files, run: str, backbone_only: bool = False) -> Self:
        """With `backbone_only`, only the first member counts, and its head does not."""
        with Store.open(files.database) as store:
            parent = store.run(run)
        load_network(files, run, parent.members[0])
        specs = [member_spec(member) for member in parent.members]
        first = specs[0]
        alike = all(_design(each) == _design(first) for each in specs)
        if not (backbone_only or (alike and returns_logits(first))):
            raise UserError(
                f"{option('init')} needs members of one architecture whose outputs are all logits, "
                f"and {run!r} has others. Register a run of the members to start from."
            )
        architecture = find_architecture(stored_arch(files, run, first))
        return cls(files, parent, first.design(), architecture)

    def weights(self, chain: int, scaled_output: bool) -> Weights:
        """Where a chain starts. Chains beyond the parent's members go through them again."""
        member = self.parent.members[(chain - 1) % len(self.parent.members)]
        weights = weights_of(load_network(self.files, self.parent.run, member).body)
        # An ordinary classifier's logits are of the size of u. Those of bayes-oe are z = u/S.
        if scaled_output and member.annotators:
            return with_head_times(weights, self.spec.head, member.annotators)
        return weights


SUGGESTED_BACKBONE = "hf:facebook/dinov2-small"


@dataclass(frozen=True)
class Transfer:
    """Where a fine-tuning starts, or what heads are fitted on."""

    architecture: Architecture
    spec: NetworkSpec
    weights: Weights
    """All of them, though the head's have learned nothing."""
    digest: str
    state_dict_digest: str | None = None
    """The digest with the state dict's own names, which some stored runs have in its place."""

    @property
    def below_head(self) -> Weights:
        return {
            name: value
            for name, value in self.weights.items()
            if not is_head_weight(name, self.spec)
        }

    @property
    def has_batch_norm(self) -> bool:
        return any(name.endswith(".running_var") for name in self.weights)

    @classmethod
    def of_frozen_run(cls, files: Files, run: RunRecord) -> Self:
        """The backbone that a run has already, whatever has become of its origin."""
        spec = member_spec(run.members[0])
        weights = member_weights(files, run.run, run.members[0])
        architecture = find_architecture(stored_arch(files, run.run, spec))
        return cls(architecture, spec.design(), weights, run.config["inputs"]["arch"])


def transferred(
    settings: TrainSettings,
    architecture: Architecture,
    start: WarmStart | None,
    data: TrainingData,
    progress: Progress,
) -> Transfer:
    """The architecture's own weights, or those of the parent's first member, under a new head."""
    torch.manual_seed(0)
    classes = len(data.classes)
    if start:
        donor = load_network(start.files, start.parent.run, start.parent.members[0]).body
        preprocess = start.spec.preprocess
    else:
        donor = _with_own_weights(architecture, settings)
        preprocess = own_preprocess(settings, architecture, donor, data)
    if isinstance(architecture, LiveArchitecture | FileArchitecture):
        architecture = _reheaded(architecture, donor, preprocess, classes, progress)
        donor = architecture.pretrained()
    try:
        weights, found = _filled(architecture, donor, preprocess, classes)
    except InputError:
        # A transformer is built for one size.
        resized = architecture.for_input(preprocess.shape, preprocess.grey)
        if start or resized is architecture:
            raise
        architecture = resized
        weights, found = _filled(architecture, architecture.pretrained(), preprocess, classes)
    _check_head(found, weights, settings)
    for note in found.notes:
        progress.note(note)
    fixed = sorted(architecture.frozen) if isinstance(architecture, ModuleArchitecture) else []

    def digest(named: Weights) -> str:
        below = {
            name: value for name, value in named.items() if not is_head_weight(name, found.spec)
        }
        return key(architecture.digest, weights_digest(below), [] if settings.frozen else fixed)

    stored = in_checkpoint_format(donor, weights)
    former = None if stored.keys() == weights.keys() else digest(weights)
    return Transfer(architecture, found.spec, stored, digest(stored), former)


def _with_own_weights(architecture: Architecture, settings: TrainSettings) -> nn.Module:
    if not (
        architecture.published or isinstance(architecture, ModuleArchitecture | FileArchitecture)
    ):
        asked = option("frozen" if settings.frozen else "pretrained", True)
        raise UserError(
            f"{asked} needs a network that comes with weights, and {architecture.name} has none. "
            f"Give one such as {option('arch', SUGGESTED_BACKBONE)}, a module that has its "
            f"weights, or a run with {option('init')}."
        )
    return architecture.pretrained()


def _reheaded(
    architecture: Architecture,
    donor: nn.Module,
    preprocess: Preprocess,
    classes: int,
    progress: Progress,
) -> ModuleArchitecture:
    """A user's network cannot be asked for other outputs, so its last layer is replaced."""
    name = architecture.name
    spec = NetworkSpec(arch=name, outputs=None, preprocess=preprocess)
    found = inspect_network(donor, spec, name, headless=True)
    fixed = architecture.frozen if isinstance(architecture, ModuleArchitecture) else set()
    parameters = dict(donor.named_parameters())
    for each, parameter in parameters.items():
        parameter.requires_grad_(each not in fixed or fixed.issuperset(parameters))
    spec, heads = found.spec, [each for each in (found.spec.head, found.spec.second_head) if each]
    if spec.head_gives_logits:
        for head in heads:
            donor.set_submodule(head, _like(donor.get_submodule(head), found.width, classes))
        progress.note(f"The new head takes the place of {listed(heads)} in {name}.")
    else:
        width = found.width if spec.embedding == "output" else found.classes
        donor = WithHead(donor, nn.Linear(width, classes), spec.logits_at)
        progress.note(f"The new head reads the {width} outputs of {name}, as its embedding.")
    reheaded = ModuleArchitecture(donor)
    reheaded.name = name
    return reheaded


def _like(head: nn.Module, width: int, classes: int) -> nn.Module:
    if isinstance(head, nn.Conv2d):
        return nn.Conv2d(head.in_channels, classes, head.weight.shape[2:])  # type: ignore[arg-type]
    return nn.Linear(getattr(head, "in_features", width), classes)


def _filled(
    architecture: Architecture, donor: nn.Module, preprocess: Preprocess, classes: int
) -> tuple[Weights, Inspection]:
    """The state dict of a network of that many classes, with the donor's weights but the head."""
    body, given = architecture.blank(classes), donor.state_dict()
    new = []
    for name, value in body.state_dict().items():
        if name in given and given[name].shape == value.shape:
            value.copy_(given[name])
        else:
            # Not zeros, since the head is found by its outputs.
            value.normal_(0, 0.02)
            new.append(name)
    weights = {
        n: each.contiguous().clone() for n, each in body.state_dict().items() if is_weight(each)
    }
    spec = NetworkSpec(arch=architecture.name, outputs=classes, preprocess=preprocess)
    found = inspect_network(body, spec, architecture.name, classes=classes)
    if lacking := [name for name in new if not is_head_weight(name, found.spec)]:
        raise UserError(
            f"The weights of {architecture.name} don't fit it with {classes} classes at "
            f"{preprocess.size_text} px: {listed(lacking)}. Leave out {option('size')}, or give "
            "another network."
        )
    return weights, found


def _check_head(found: Inspection, weights: Mapping[str, Any], settings: TrainSettings) -> None:
    spec = found.spec
    if not settings.frozen:
        if not returns_logits(spec):
            raise UserError(f"{spec.arch} must return logits. Remove its final softmax.")
        return
    own = [name for name in weights if is_head_weight(name, spec)]
    plain = {
        f"{h}.{part}" for h in (spec.head, spec.second_head) if h for part in ("weight", "bias")
    }
    if not spec.head_gives_logits or set(own) != plain or spec.embedding == "joined":
        raise UserError(
            f"{option('frozen', True)} needs a network that ends in a plain linear layer, and "
            f"{spec.arch} doesn't. Fine-tune it with {option('pretrained', True)}, or in Python "
            "give it as a module without its head."
        )
