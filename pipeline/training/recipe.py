"""From settings to all that a training needs, checked before any long work starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from pipeline.data.batches import in_batches, load_batch
from pipeline.data.classes import Labels, adopted_names, match_labels, training_classes
from pipeline.data.opening import open_source
from pipeline.data.preprocess import Preprocess
from pipeline.data.source import Source
from pipeline.data.spec import parse_source
from pipeline.models.architectures import Architecture, FromFile, find_architecture
from pipeline.models.members import load_network, located, member_spec
from pipeline.models.network import NetworkSpec, examine, takes_grey
from pipeline.settings import validated
from pipeline.training.settings import TrainSettings
from store.db.files import Files, key
from store.db.reader import Store
from store.errors import UserError
from store.records import NO_LABEL, RunRecord

_FROM_WARM_START = ("arch", "size", "resize", "mean", "std")
_GROWING = {"members", "chains"}


@dataclass(frozen=True)
class Recipe:
    """A training, fully resolved."""

    settings: TrainSettings
    data: Source
    labels: Labels
    classes: Sequence[str]
    outliers: Source | None
    architecture: Architecture
    spec: NetworkSpec
    start: RunRecord | None
    files: Files

    @property
    def inputs(self) -> dict[str, Any]:
        """Hashes of what the settings only point at."""
        architecture = self.architecture
        return {
            "data": key(self.data.fingerprint, self.labels.tolist(), list(self.classes)),
            "outliers": self.outliers.fingerprint if self.outliers else None,
            "arch": architecture.code.digest
            if isinstance(architecture, FromFile)
            else self.spec.arch,
            "init": key([each.digest for each in self.start.members]) if self.start else None,
        }

    def seed(self, chain: int) -> int:
        """Chains 1, 2, … of seed 0 get the seeds 1, 2, …, and no two runs' seeds share a chain."""
        return 1000 * self.settings.seed + chain

    def body(self, chain: int) -> nn.Module:
        """A chain's network before its first step."""
        torch.manual_seed(self.seed(chain))
        body = self.architecture.build(self.spec.outputs, self.settings.dropout)
        if self.start:
            member = self.start.members[(chain - 1) % len(self.start.members)]
            body.load_state_dict(load_network(self.files, self.start.run, member).body.state_dict())
        return body


def identity(settings: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """All that decides a chain's weights: neither how many chains there are nor where files lie."""
    return {name: value for name, value in settings.items() if name not in _GROWING} | dict(inputs)


def prepare(given: Mapping[str, Any], files: Files, skip_unreadable: bool = False) -> Recipe:
    """Open the data, fill in the settings that depend on it, and try the network."""
    if "data" not in given:
        raise UserError("Give the training images with --data SOURCE.")
    settings = TrainSettings.resolve(given)
    start = None
    if settings.init is not None:
        with Store.open(files.database) as store:
            start = store.run(settings.init)
    architecture = _warm_architecture(files, start) if start else find_architecture(settings.arch)
    specs = {"data": parse_source(settings.data)}
    if settings.uses_outliers:
        specs["outliers"] = parse_source(str(settings.outliers))
    sources = {n: open_source(spec, skip_unreadable=skip_unreadable) for n, spec in specs.items()}
    data, outliers = sources["data"], sources.get("outliers")
    if outliers and outliers.fingerprint == data.fingerprint:
        raise UserError("--outliers are the same images as --data. Give images of other classes.")

    classes = training_classes(data)
    if start:
        classes = list(adopted_names(data, start))
    labels = match_labels(data, classes, "A warm start keeps its run's classes.")
    assert labels is not None
    if (labels == NO_LABEL).any():
        first = data.origin(int((labels == NO_LABEL).argmax()))
        raise UserError(f"{first} of {data.name} has no label. Label it, or leave it out.")

    if start:
        spec = member_spec(start.members[0]).model_copy(update={"code": None})
    else:
        spec = _new_spec(settings, architecture, data, len(classes))
    facts = {"arch": spec.arch, **spec.preprocess.model_dump(include=set(_FROM_WARM_START))}
    for name in _FROM_WARM_START if start else ():
        if name in given and getattr(settings, name) != facts[name]:
            raise UserError(f"A warm start keeps its run's {name}, {facts[name]}. Leave it out.")
    augment = settings.augment or ("flip-crop" if spec.preprocess.size <= 64 else "resized-crop")
    facts |= {"augment": augment} | {name: str(spec) for name, spec in specs.items()}
    settings = settings.model_copy(update=facts)
    return Recipe(settings, data, labels, classes, outliers, architecture, spec, start, files)


def _warm_architecture(files: Files, start: RunRecord) -> Architecture:
    load_network(files, start.run, start.members[0])
    first, *others = map(member_spec, start.members)
    if any(other != first for other in others) or first.keep or first.ends_in_softmax:
        raise UserError(
            f"--init needs members of one architecture whose outputs are all logits, and "
            f"{start.run!r} has others. Register a run of the members to start from."
        )
    return find_architecture(located(files, start.run, first))


def _new_spec(
    settings: TrainSettings, architecture: Architecture, data: Source, classes: int
) -> NetworkSpec:
    body = architecture.build(classes, settings.dropout)
    usual = architecture.preprocess()
    size = settings.size or _native_size(data, architecture) or usual["size"]
    resize = settings.resize or (usual["resize"] if size == usual["size"] else size)
    fields = usual | {"size": size, "resize": resize, "grey": takes_grey(body)}
    if settings.mean is None or settings.std is None:
        fields |= _statistics(data, validated(Preprocess, fields))
    fields |= settings.model_dump(include={"mean", "std"}, exclude_none=True)
    preprocess = validated(Preprocess, fields)
    spec = NetworkSpec(arch=architecture.name, outputs=classes, preprocess=preprocess)
    spec, outputs = examine(body, spec, architecture.name)
    if outputs != classes or spec.ends_in_softmax:
        raise UserError(
            f"{architecture.name} must return logits for the data's {classes} classes. Give the "
            "function a parameter num_classes, and no final softmax."
        )
    return spec


def _native_size(data: Source, architecture: Architecture) -> int | None:
    """Small square arrays go into the built-in networks as they are."""
    array = data.array(np.zeros(1, np.int64))
    if architecture.small and array is not None and 8 <= array.shape[1] == array.shape[2] <= 64:
        return int(array.shape[1])
    return None


def _statistics(data: Source, preprocess: Preprocess) -> dict[str, Any]:
    """Each channel's mean and deviation over up to 2,000 evenly spaced images."""
    chosen = np.unique(np.linspace(0, len(data) - 1, 2000).astype(np.int64))
    moments = np.zeros((2, 3))
    for part in in_batches(0, len(chosen), 64):
        pixels = load_batch(data, chosen[part], [preprocess]).pixels[0] / 255
        moments += [pixels.mean((1, 2)).sum(0), np.square(pixels).mean((1, 2)).sum(0)]
    mean, square = moments / len(chosen)
    std = np.sqrt(np.maximum(square - mean**2, 1e-4))
    return {"mean": mean.round(4).tolist(), "std": std.round(4).tolist()}
