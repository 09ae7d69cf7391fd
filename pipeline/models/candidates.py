"""One model as the user gave it: built, loaded and tried, with what was understood of it."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from pipeline.data.preprocess import Preprocess, Sides, as_shape, sides_text
from pipeline.models.architectures import Architecture, FromFile, find_architecture
from pipeline.models.checkpoints import Weights, read_state_dicts, weights_of
from pipeline.models.examination import Findings, InputError, examine
from pipeline.models.kept_code import rebuilt
from pipeline.models.live import FromModule
from pipeline.models.matching import Match, choose_part, load_checkpoint, parts_for
from pipeline.models.network import agree, probe_outputs
from pipeline.models.preprocessing import trained_preprocess
from pipeline.models.spec import NetworkSpec
from store.errors import UserError, listed
from store.wording import RUN, SOURCE, command, option

_MARKER = 1237
"""A number of outputs that no other side of a weight has."""


@dataclass(frozen=True)
class Model:
    """One member, as the user gave it."""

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
    """Which of the checkpoint's sets of weights to take."""

    @property
    def text(self) -> str:
        if not isinstance(self.network, str):
            return f"module:{type(self.network).__name__}"
        return f"{self.network}={self.checkpoint}" if self.checkpoint else self.network


def split_model(text: str) -> tuple[str, Path | None]:
    """ARCH[=CHECKPOINT]. Paths may hold `=`, but the name of a function or a network never does."""
    found = re.fullmatch(r"(.*?\.py:\w+)(?:=(.*))?", text, re.DOTALL)
    arch, checkpoint = found.groups() if found else (*text.split("=", 1), None)[:2]
    return str(arch), None if checkpoint is None else Path(checkpoint).expanduser()


@dataclass(frozen=True)
class MemberCandidate:
    """A network that is ready to be kept as a member."""

    model: Model
    architecture: Architecture
    weights: Weights
    findings: Findings
    match: Match | None
    notes: tuple[str, ...]

    @property
    def spec(self) -> NetworkSpec:
        return self.findings.spec

    @property
    def class_names(self) -> list[str] | None:
        """The names that come with its weights."""
        names = None if self.model.checkpoint else self.architecture.class_names
        if names is None or self.spec.one_logit:
            return None
        return names if self.spec.keep is None else [names[each] for each in self.spec.keep]


def prepare(model: Model, number: int, classes: int | None) -> MemberCandidate:
    """Build a model, load its weights, and try it. `classes` is their number, if it is known."""
    if model.weights and model.checkpoint is None:
        raise UserError(f"{option('weights')} chooses in a checkpoint, and {model.text} has none.")
    if isinstance(model.network, nn.Module):
        try:
            return _tried(model, FromModule(model.network), None, number, classes)
        except InputError:
            if not _has_other_floats(model.network):
                raise
            # Its forward casts the images to the type of its weights.
            return _tried(model, FromModule(model.network, float32=False), None, number, classes)
    states = read_state_dicts(model.checkpoint) if model.checkpoint else None
    architecture = find_architecture(model.network)
    try:
        return _tried(model, architecture, states, number, classes)
    except InputError as error:
        # Transformers are built for one size, even where their weights would fit another.
        size = model.preprocess.get("size")
        resized = architecture.taking(as_shape(size), grey=False) if size else architecture
        if resized is architecture:
            raise
        try:
            return _tried(model, resized, states, number, classes)
        except UserError:
            raise error from None


def _has_other_floats(module: nn.Module) -> bool:
    return any(
        each.is_floating_point() and each.element_size() != 4 for each in module.parameters()
    )


def _tried(
    model: Model,
    architecture: Architecture,
    states: Mapping[str, Weights] | None,
    number: int,
    classes: int | None,
) -> MemberCandidate:
    outputs, match = None, None
    if states is None:
        architecture.check_own_head()
        body = architecture.pretrained()
        if getattr(body, "image_size", 224) != 224:
            # torchvision builds a ViT for the size of its default weights only along with them.
            architecture = architecture.taking(as_shape(vars(body)["image_size"]), grey=False)
    else:
        architecture, outputs = _fitted(architecture, states, model)
        body = architecture.build(outputs)
        what = f"{model.checkpoint}, as {architecture.name},"
        match = load_checkpoint(body, states, what, model.weights)
    # Before it runs, since a layer that ignores eval mode changes its statistics.
    weights = weights_of(body)
    preprocess = trained_preprocess(architecture, body, states is None, model.preprocess)

    def examined(grey: bool) -> Findings:
        spec = NetworkSpec(
            arch=architecture.name,
            outputs=outputs,
            preprocess=preprocess.model_copy(update={"grey": grey}),
            keep=model.keep,
            head=model.head,
        )
        what = f"Member {number} ({model.text})"
        return examine(body, spec, what, classes=classes, logits=model.logits)

    try:
        findings = examined(preprocess.grey)
    except InputError as error:
        try:
            findings = examined(not preprocess.grey)
        except InputError:
            raise error from None
    if isinstance(architecture, FromFile):
        _check_repeatable(architecture, body, findings.spec, weights)
    if states is None and architecture.published:
        _refuse_clip_embedding(architecture.name, body)
    notes = (*_left_out(match, model), *findings.notes, *_timm_defaults(architecture, preprocess))
    return MemberCandidate(model, architecture, weights, findings, match, notes)


def _fitted(
    architecture: Architecture, states: Mapping[str, Weights], model: Model
) -> tuple[Architecture, int | None]:
    """The architecture for the inputs that the weights take, and the number of their outputs."""
    try:
        network = architecture.blank(_MARKER)
    except UserError:
        return architecture, None
    weights = choose_part(parts_for(network, states), model.weights, str(model.checkpoint)).weights
    outputs, grey, shape = None, False, None
    for name, usual in network.state_dict().items():
        found = weights.get(name)
        if found is None or found.shape == usual.shape or found.ndim != usual.ndim:
            continue
        if len(usual) == _MARKER:
            outputs = outputs or len(found)
        elif usual.ndim == 4 and (usual.shape[1], found.shape[1]) == (3, 1):
            grey = True
        elif size := model.preprocess.get("size") or _size_of(name, found, usual, architecture):
            shape = as_shape(size)
    return architecture.taking(shape, grey) if shape or grey else architecture, outputs


def _size_of(name: str, found: Any, usual: Any, architecture: Architecture) -> Sides | None:
    """The side of the square images that a transformer's position embedding was made for."""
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
    architecture: FromFile, body: nn.Module, spec: NetworkSpec, weights: Weights
) -> None:
    with architecture.code.watched():
        probe = probe_outputs(body, spec)
    if not spec.varies and not agree(
        probe_outputs(rebuilt(architecture, spec, weights), spec), probe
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


def _timm_defaults(architecture: Architecture, preprocess: Preprocess) -> list[str]:
    """A note with the values that a checkpoint has if it was trained with timm's own config."""
    if not (preprocess.unknown and architecture.name.startswith("timm:")):
        return []
    usual = Preprocess.model_validate(architecture.preprocess())
    sides = {"size": usual.size_text, "resize": sides_text(usual.resize)}
    flags = [option(*each) for each in (sides | {"mean": usual.mean, "std": usual.std}).items()]
    return [f"If it was trained with the config of {architecture.name}, give {' '.join(flags)}"]


def _left_out(match: Match | None, model: Model) -> list[str]:
    """A note on a checkpoint's other sets of weights. Unexplained weights are refused."""
    if match is None or model.weights is not None:
        return []
    if match.strangers:
        raise UserError(
            f"{model.checkpoint} has weights beside {match.part.prefix}* that are not the "
            f"network's: {listed(match.strangers)}. If they take part in its predictions, give an "
            f"architecture that has them. If not, add {option('weights', match.part.name)}"
        )
    if not match.alternatives:
        return []
    other = match.alternatives[0]
    kind = "averaged (EMA or SWA) weights" if other.is_averaged else "other weights"
    return [
        f"{model.checkpoint} also holds {kind}: {listed(p.name for p in match.alternatives)}. "
        f"Those under {match.part.name!r} are taken; {option('weights', other.name)} takes "
        "the others."
    ]
