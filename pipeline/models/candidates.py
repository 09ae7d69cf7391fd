"""Build, load and inspect one trained network that the user wants to register, and describe it."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from pipeline.data.preprocess import Preprocess
from pipeline.models.architectures import Architecture, find_architecture
from pipeline.models.architectures.user import FileArchitecture, ModuleArchitecture
from pipeline.models.checkpoints import (
    LoadReport,
    Weights,
    choose_part,
    load_checkpoint,
    matching_parts,
    read_state_dicts,
    weights_of,
)
from pipeline.models.inspection import NO_HEAD, InputError, Inspection, inspect_network
from pipeline.models.kept_code import build_with_weights, probe_and_record
from pipeline.models.network import is_close, probe_outputs
from pipeline.models.preprocessing import trained_preprocess
from pipeline.models.spec import NetworkSpec
from pipeline.runtime.transform import Sides, as_shape, sides_text
from store.errors import UserError, comma_list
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
    """The layer whose input is the features, or `NO_HEAD`."""
    keep: tuple[int, ...] | None = None
    logits: str | None = None
    """Where the logits are in the network's output."""
    weights: str | None = None
    """Which of the checkpoint's state dicts to use."""

    @property
    def wants_logits(self) -> bool:
        return self.head != NO_HEAD

    @property
    def text(self) -> str:
        if not isinstance(self.network, str):
            return f"module:{type(self.network).__name__}"
        return f"{self.network}={self.checkpoint}" if self.checkpoint else self.network


def split_model(text: str) -> tuple[str, Path | None]:
    """Split ARCH[=CHECKPOINT]. Paths may contain `=`, but function and network names never do."""
    found = re.fullmatch(r"(.*?\.py:\w+)(?:=(.*))?", text, re.DOTALL)
    arch, checkpoint = found.groups() if found else (*text.split("=", 1), None)[:2]
    return str(arch), None if checkpoint is None else Path(checkpoint).expanduser()


@dataclass(frozen=True)
class Candidate:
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
        if names is None or self.spec.one_logit or not self.spec.has_logits:
            return None
        return names if self.spec.keep is None else [names[each] for each in self.spec.keep]


# Loading and inspecting one model


def load_candidate(model: Model, number: int, classes: int | None) -> Candidate:
    """Build, load and inspect a model, retrying with another dtype or size if its input fails."""
    if model.weights and model.checkpoint is None:
        raise UserError(f"{option('weights')} chooses in a checkpoint, and {model.text} has none.")
    if not model.wants_logits and (classes or model.keep):
        other = option("classes" if classes else "outputs")
        raise UserError(f"With {option('head', NO_HEAD)} there are no classes. Leave out {other}.")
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
) -> Candidate:
    outputs, loaded = None, None
    if states is None:
        if model.wants_logits:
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
        spec = NetworkSpec.uninspected(
            arch=architecture.name,
            outputs=outputs,
            preprocess=preprocess.model_copy(update={"grey": grey}),
            keep=model.keep,
            head=model.head if model.wants_logits else None,
            has_logits=model.wants_logits,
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
    if states is None and architecture.published and inspection.spec.has_logits:
        _refuse_clip_embedding(architecture.name, body)
    notes = (
        *_skipped_weights_notes(loaded, model),
        *inspection.notes,
        *_timm_defaults_notes(architecture, preprocess),
    )
    return Candidate(model, architecture, weights, inspection, loaded, notes)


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
    if outputs is None and not model.wants_logits and architecture.name.startswith("timm:"):
        outputs = 0  # it was saved with num_classes=0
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
    probe = probe_and_record(architecture, body, spec)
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
            f"with ft_ in its name, add {option('head', NO_HEAD)} to score its features alone, or "
            "train heads on this backbone: "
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
            f"network's: {comma_list(loaded.unexplained)}. If they take part in its predictions, "
            f"give an architecture that has them. If not, add {option('weights', loaded.part.name)}"
        )
    if not loaded.alternatives:
        return []
    other = loaded.alternatives[0]
    kind = "averaged (EMA or SWA) weights" if other.is_averaged else "other weights"
    return [
        f"{model.checkpoint} also holds {kind}: {comma_list(p.name for p in loaded.alternatives)}. "
        f"Those under {loaded.part.name!r} are taken; {option('weights', other.name)} takes "
        "the others."
    ]


# Describing what was found


def describe_candidate(candidate: Candidate, preprocess: Preprocess) -> str:
    """Describe a member's logits, features, input and weights, one line each."""
    spec, inspection = candidate.spec, candidate.inspection
    place = ".".join(map(str, spec.logits_at or ()))
    logits = [f"{inspection.classes:,} classes"]
    if place:
        logits.append(f"from the output {place}")
    if inspection.bypassed:
        logits.append(f"taken before the final {inspection.bypassed}")
    if spec.one_logit:
        logits.append("from one logit, which is high for the second class")
    layers = " and ".join(filter(None, [spec.head, spec.second_head]))
    origin = {
        "mean": "the mean input of",
        "product": "the vector that is compared with",
        "timm": "the pre-logits of",
        "output": "the network's output",
    }
    features = f"{origin.get(spec.embedding, 'the input of')} {layers or place}".strip()
    lines = {
        "logits": ", ".join(logits) if spec.has_logits else "none, so it predicts no classes",
        "features": f"{inspection.width} wide, {features}" if inspection.width else "none",
        "input": describe_input(preprocess),
        "weights": _weights_text(candidate),
    }
    return "\n".join([spec.arch, *(f"  {topic:9}{text}" for topic, text in lines.items())])


def describe_input(preprocess: Preprocess) -> str:
    """Describe a preprocessing in one line."""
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
        texts.append(f"float tensors only, until its {comma_list(preprocess.unknown)} are given")
    return ", ".join(texts)


def _weights_text(candidate: Candidate) -> str:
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
    return f"{text}; left out: {comma_list(left)}" if left else text
