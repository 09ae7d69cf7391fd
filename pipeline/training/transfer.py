"""Starting from trained weights: another run's members, or a pretrained network with a new head."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from pipeline.data.preprocess import Preprocess
from pipeline.models.architectures import find_architecture
from pipeline.models.architectures.base import Architecture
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
from pipeline.training.data import TrainingData, preprocess_of_pretrained
from pipeline.training.objectives import returns_logits, scale_head
from pipeline.training.settings import TrainSettings
from store.db.files import Files, key
from store.db.reader import Store
from store.errors import UserError, comma_list
from store.records import Member, RunRecord
from store.wording import option

SUGGESTED_BACKBONE = "hf:facebook/dinov2-small"


@dataclass(frozen=True)
class WarmStart:
    """The parent run whose members a training starts from (the setting `init`)."""

    files: Files
    parent: RunRecord
    spec: NetworkSpec
    architecture: Architecture

    @classmethod
    def of(cls, files: Files, run: str, backbone_only: bool = False) -> Self:
        """Load and check the parent. With `backbone_only`, only member 1's backbone matters."""
        with Store.open(files.database) as store:
            parent = store.run(run)
        load_network(files, run, parent.members[0])
        specs = [member_spec(member) for member in parent.members]
        first = specs[0]
        alike = all(_comparable_spec(each) == _comparable_spec(first) for each in specs)
        if not (backbone_only or (alike and returns_logits(first))):
            raise UserError(
                f"{option('init')} needs members of one architecture whose outputs are all logits, "
                f"and {run!r} has others. Register a run of the members to start from."
            )
        architecture = find_architecture(stored_arch(files, run, first))
        return cls(files, parent, first.design(), architecture)

    def weights(self, chain: int, scaled_output: bool) -> Weights:
        """Return a chain's initial weights. The chains cycle through the parent's members."""
        member = self.parent.members[(chain - 1) % len(self.parent.members)]
        weights = weights_of(load_network(self.files, self.parent.run, member).body)
        # With `scaled_output` the network outputs S times the logits (see `Curation`). A stored
        # bayes-oe member was divided by S, so undo that. Other classifiers are used unchanged.
        if scaled_output and member.annotators:
            return scale_head(weights, self.spec.head, member.annotators)
        return weights


@dataclass(frozen=True)
class PretrainedNetwork:
    """A pretrained backbone with a new head, to fine-tune or to fit linear heads on."""

    architecture: Architecture
    spec: NetworkSpec
    weights: Weights
    """The whole state dict. The head's entries are untrained."""
    digest: str
    state_dict_digest: str | None = None
    """The digest of the same weights under their names in memory, if transformers renames them."""
    saved: Member | None = None
    """This network as a member, if it is saved in the run's folder already."""

    @property
    def backbone_weights(self) -> Weights:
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
        """Load a frozen run's own copy of its backbone, which needs no access to the original."""
        spec = member_spec(run.members[0])
        weights = member_weights(files, run.run, run.members[0])
        architecture = find_architecture(stored_arch(files, run.run, spec))
        assert run.findings.inputs is not None
        return cls(architecture, spec.design(), weights, run.findings.inputs.arch)


def load_pretrained(
    settings: TrainSettings,
    architecture: Architecture,
    warm_start: WarmStart | None,
    data: TrainingData,
    progress: Progress,
) -> PretrainedNetwork:
    """Put a new head on the architecture's weights, or on those of the parent's first member."""
    torch.manual_seed(0)
    classes = len(data.classes)
    if warm_start:
        original = load_network(
            warm_start.files, warm_start.parent.run, warm_start.parent.members[0]
        ).body
        preprocess = warm_start.spec.preprocess
    else:
        original = _published_network(architecture, settings)
        preprocess = preprocess_of_pretrained(settings, architecture, original, data)
    if isinstance(architecture, LiveArchitecture | FileArchitecture):
        architecture = _replace_head(architecture, original, preprocess, classes, progress)
        original = architecture.pretrained()
    try:
        weights, found = _copy_backbone(architecture, original, preprocess, classes)
    except InputError:
        # A transformer has a fixed input size, so try again with one built for these images.
        resized = architecture.for_input(preprocess.shape, preprocess.grey)
        if warm_start or resized is architecture:
            raise
        architecture = resized
        weights, found = _copy_backbone(
            architecture, architecture.pretrained(), preprocess, classes
        )
    _check_head(found, weights, settings)
    for note in found.notes:
        progress.note(note)
    frozen = sorted(architecture.frozen) if isinstance(architecture, ModuleArchitecture) else []

    def digest(named: Weights) -> str:
        below = {
            name: value for name, value in named.items() if not is_head_weight(name, found.spec)
        }
        return key(architecture.digest, weights_digest(below), [] if settings.frozen else frozen)

    stored = in_checkpoint_format(original, weights)
    state_dict_digest = None if stored.keys() == weights.keys() else digest(weights)
    return PretrainedNetwork(architecture, found.spec, stored, digest(stored), state_dict_digest)


def _published_network(architecture: Architecture, settings: TrainSettings) -> nn.Module:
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


def _replace_head(
    architecture: Architecture,
    original: nn.Module,
    preprocess: Preprocess,
    classes: int,
    progress: Progress,
) -> ModuleArchitecture:
    """Replace the last layer of a user's network, which cannot be rebuilt with other classes."""
    name = architecture.name
    spec = NetworkSpec.uninspected(arch=name, outputs=None, preprocess=preprocess)
    found = inspect_network(original, spec, name, headless=True)
    frozen = architecture.frozen if isinstance(architecture, ModuleArchitecture) else set()
    parameters = dict(original.named_parameters())
    for each, parameter in parameters.items():
        parameter.requires_grad_(each not in frozen or frozen.issuperset(parameters))
    spec, heads = found.spec, [each for each in (found.spec.head, found.spec.second_head) if each]
    if spec.head_gives_logits:
        for head in heads:
            original.set_submodule(
                head, _new_head_like(original.get_submodule(head), found.width, classes)
            )
        progress.note(f"The new head takes the place of {comma_list(heads)} in {name}.")
    else:
        width = found.width if spec.embedding == "output" else found.classes
        original = WithHead(original, nn.Linear(width, classes), spec.logits_at)
        progress.note(f"The new head reads the {width} outputs of {name}, as its embedding.")
    with_new_head = ModuleArchitecture(original)
    with_new_head.name, with_new_head.base = name, architecture
    return with_new_head


def _new_head_like(head: nn.Module, width: int, classes: int) -> nn.Module:
    if isinstance(head, nn.Conv2d):
        return nn.Conv2d(head.in_channels, classes, head.weight.shape[2:])  # type: ignore[arg-type]
    return nn.Linear(getattr(head, "in_features", width), classes)


def _copy_backbone(
    architecture: Architecture, original: nn.Module, preprocess: Preprocess, classes: int
) -> tuple[Weights, Inspection]:
    """Build the network for `classes`, and copy in all of the original's weights but the head."""
    body, given = architecture.blank(classes), original.state_dict()
    new = []
    for name, value in body.state_dict().items():
        if name in given and given[name].shape == value.shape:
            value.copy_(given[name])
        else:
            # Not zeros, since inspection finds the head by matching its outputs.
            value.normal_(0, 0.02)
            new.append(name)
    weights = {
        n: each.contiguous().clone() for n, each in body.state_dict().items() if is_weight(each)
    }
    spec = NetworkSpec.uninspected(arch=architecture.name, outputs=classes, preprocess=preprocess)
    found = inspect_network(body, spec, architecture.name, classes=classes)
    if missing := [name for name in new if not is_head_weight(name, found.spec)]:
        raise UserError(
            f"The weights of {architecture.name} don't fit it with {classes} classes at "
            f"{preprocess.size_text} px: {comma_list(missing)}. Leave out {option('size')}, or "
            "give another network."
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


def _comparable_spec(spec: NetworkSpec) -> NetworkSpec:
    """Return the part of a spec that members must share to count as one architecture."""
    return spec.design().model_copy(update={"code": spec.code, "revision": None})
