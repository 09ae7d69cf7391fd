"""What the store keeps of a member besides its weights."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, SerializerFunctionWrapHandler, model_serializer

from pipeline.data.normalisation import TensorSummary
from pipeline.data.preprocess import Preprocess

Embedding = Literal["input", "mean", "joined", "product", "timm", "output"]
Activation = Literal["softmax", "log_softmax", "sigmoid"]

_ALWAYS_WRITTEN = frozenset(
    {"arch", "code", "outputs", "preprocess", "keep", "head", "head_gives_logits"}
    | {"ends_in_softmax"}
)
"""The fields of store format 1. Later ones are written only where set, so that digests last."""

_OF_STORAGE = (
    "code",
    "backbone",
    "shared",
    "checksum",
    "head_checksum",
    "fingerprint",
    "probe",
    "unstored",
    "made_by",
    "hashed_preprocess",
)
_NOT_HASHED = ("arch", "revision", "varies", "pixel_range", "tensors", *_OF_STORAGE)


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class View(_Frozen):
    """A network's input, moved by some pixels and then perhaps mirrored."""

    down: int = 0
    right: int = 0
    mirror: bool = False


class DropoutSite(_Frozen):
    """One call of dropout in a network's forward pass."""

    shape: tuple[int, ...]
    """The mask's, which is 1 along the batch."""
    rate: float
    alpha: bool = False


class Masks(_Frozen):
    """A seeded mask for each call of dropout, in their order."""

    seed: tuple[int, ...]
    sites: tuple[DropoutSite, ...]


class NetworkSpec(_Frozen):
    """How to rebuild a member around its weights. The store keeps it as JSON."""

    arch: str
    code: str | None = None
    """The store's copy of a FILE.py:FUNCTION or of a live module, relative to the run's folder."""
    revision: str | None = None
    """The commit of the Hugging Face repository that the network was downloaded from."""
    outputs: int | None
    """The number of outputs to build the architecture with."""
    preprocess: Preprocess
    hashed_preprocess: Preprocess | None = None
    """The preprocessing in the member's digest, if `unknown` settings were filled in later."""
    pixel_range: str | None = None
    """The run's values of black and white in images of over 8 bits, such as `0-4095`."""
    tensors: tuple[TensorSummary, ...] = ()
    """The torch datasets that the run has seen, which a bundle's preprocessing must agree with."""
    keep: tuple[int, ...] | None = None
    """The outputs that count, where not all do."""

    logits_at: tuple[str | int, ...] | None = None
    """The keys that lead to the logits, where they are neither first nor named `logits`."""
    one_logit: bool = False
    """The network gives one logit z for two classes, which counts as (-z/2, z/2)."""
    ends_in_softmax: bool = False
    """The network ends in a softmax, its log or a sigmoid, so the head's output serves instead."""
    activation: Activation | None = None
    """Likewise, where the head's output does not serve: the logits are this function's input."""

    head: str | None = None
    """The layer that turns the embedding into logits. Without one there are no features."""
    second_head: str | None = None
    """The layer whose output a distilled network averages with the head's."""
    embedding: Embedding = "input"
    """What the features are: the head's `input`; its `mean` over positions, calls and both heads;
    the `joined` inputs of two heads of different widths; the vector of the last matrix `product`,
    where `head` names a bare parameter; what `timm` calls the pre-logits; or the `output` of a
    backbone, which has no logits."""
    head_gives_logits: bool = False
    """The logits are an affine function of the features."""
    varies: str | None = None
    """Why one image may get different outputs, if it may."""

    view: View | None = None
    masks: Masks | None = None
    dropout: float = 0.0
    """The rate to build the architecture with, which matters only to `masks`."""

    backbone: str | None = None
    """A hash of all that decides the features. Members that agree on it differ only in the head."""
    shared: str | None = None
    """The file, relative to the store's folder, with the weights that the member's own lacks."""
    checksum: str | None = None
    """A hash of the weights."""
    head_checksum: str | None = None
    """A hash of the head's weights, which are also read alone."""
    fingerprint: str | None = None
    """A hash of a registered live module's code and settings."""
    probe: tuple[float, ...] | None = None
    """Some outputs for fixed images, which show whether a user's code still does what it did."""
    unstored: str | None = None
    """Why a live module runs only in the process that gave it."""
    made_by: str | None = None
    """The command that writes the member's files again, if neither `register` nor `train`."""

    @model_serializer(mode="wrap")
    def _without_later_defaults(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields = type(self).model_fields
        return {
            name: value
            for name, value in dump(self).items()
            if name in _ALWAYS_WRITTEN or value != fields[name].default
        }

    def design(self) -> Self:
        """The spec without what belongs to one member's weights and files."""
        return self.model_copy(update=dict.fromkeys(_OF_STORAGE))

    def hashed(self) -> dict[str, Any]:
        """What goes into a member's digest."""
        first = self.model_copy(update={"preprocess": self.hashed_preprocess or self.preprocess})
        return first.model_dump(exclude=set(_NOT_HASHED))
