"""`NetworkSpec`: the stored description of a member, without its weights."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, SerializerFunctionWrapHandler, model_serializer

from pipeline.data.normalisation import TensorSummary
from pipeline.data.preprocess import Preprocess

Embedding = Literal["input", "mean", "joined", "product", "timm", "output"]
Activation = Literal["softmax", "log_softmax", "sigmoid"]

_STORAGE_FIELDS = (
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
    "ignores_data_files",
)
_NOT_HASHED = ("arch", "revision", "varies", "pixel_range", "tensors", *_STORAGE_FIELDS)


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class View(_Frozen):
    """A fixed shift of the input image in pixels, optionally followed by a horizontal flip."""

    down: int = 0
    right: int = 0
    mirror: bool = False


class DropoutSite(_Frozen):
    """One call of dropout in a network's forward pass."""

    shape: tuple[int, ...]
    """The shape of the mask, with a batch dimension of 1."""
    rate: float
    alpha: bool = False


class Masks(_Frozen):
    """Seeded dropout masks, one for each dropout call, in call order."""

    seed: tuple[int, ...]
    sites: tuple[DropoutSite, ...]


class NetworkSpec(_Frozen):
    """Everything needed to rebuild a member, given its weights. Stored as JSON.

    A field with a default is written and hashed only when set, so adding one changes no digest.
    """

    arch: str
    code: str | None
    """The path of the kept code or config, relative to the run's folder (see `kept_code`)."""
    ignores_data_files: bool | None = None
    """The digest covers the user's source code, but not the data files that it reads."""
    revision: str | None = None
    """The commit of the Hugging Face repository that the network was downloaded from."""
    outputs: int | None
    """The number of outputs to build the architecture with."""
    preprocess: Preprocess
    hashed_preprocess: Preprocess | None = None
    """The preprocessing in the member's digest, if `unknown` settings were filled in later."""
    pixel_range: str | None = None
    """The black and white levels of images with over 8 bits, such as `0-4095`."""
    tensors: tuple[TensorSummary, ...] = ()
    """Statistics of the run's tensor datasets. A bundle's preprocessing must match them."""
    keep: tuple[int, ...] | None
    """The indices of the outputs to use, or None for all."""

    has_logits: bool = True
    """False for a network that gives features alone: it has no head, or its head is not used."""
    logits_at: tuple[str | int, ...] | None = None
    """The path to the logits in the output. None means the key `logits`, else the first item."""
    one_logit: bool = False
    """The network has one logit z for two classes, which we expand to (-z/2, z/2)."""
    ends_in_softmax: bool
    """The network ends in softmax, log-softmax or sigmoid; the logits are the head's output."""
    activation: Activation | None = None
    """A final activation that doesn't directly follow the head; the logits are its input."""

    head: str | None
    """The name of the layer that maps features to logits, if it is known."""
    second_head: str | None = None
    """The layer whose output a distilled network averages with the head's."""
    embedding: Embedding = "input"
    """Where the features come from.

    - `input`: the head's input.
    - `mean`: the head's input, averaged over positions, calls and both heads.
    - `joined`: the concatenated inputs of two heads of different widths.
    - `product`: the first operand of the last matrix product; `head` then names a parameter.
    - `timm`: timm's pre-logits.
    - `output`: the output of a backbone, which has no logits.
    """
    head_gives_logits: bool
    """The logits are an affine function of the features."""
    varies: str | None = None
    """Why the network is not deterministic, or None if it is."""

    view: View | None = None
    masks: Masks | None = None
    dropout: float = 0.0
    """The dropout rate to build the architecture with. It matters only with `masks`."""

    backbone: str | None = None
    """Hash of all that determines the features. Members that share it differ only in the head."""
    shared: str | None = None
    """The file with the shared backbone's weights, relative to the store's folder."""
    checksum: str | None = None
    """A hash of the weights."""
    head_checksum: str | None = None
    """A hash of the head's weights, which can be loaded on their own."""
    fingerprint: str | None = None
    """A hash of a registered live module's code and settings."""
    probe: tuple[float, ...] | None = None
    """The result of `probe_outputs`, which detects changes in what a user's code computes."""
    unstored: str | None = None
    """Why a live module could not be stored, and so runs only in its original process."""
    made_by: str | None = None
    """The command that restores the member's files, if it is not `register` or `train`."""

    @classmethod
    def uninspected(cls, **known: Any) -> Self:
        """Describe a network whose head has yet to be found, and whose code is not yet kept."""
        unknown = {"code": None, "keep": None, "head": None}
        return cls.model_validate(
            unknown | {"head_gives_logits": False, "ends_in_softmax": False} | known
        )

    @model_serializer(mode="wrap")
    def _without_defaults(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields = type(self).model_fields
        return {name: value for name, value in dump(self).items() if value != fields[name].default}

    def design(self) -> Self:
        """Return a copy without the fields that describe one member's weights and files."""
        return self.model_copy(update=dict.fromkeys(_STORAGE_FIELDS))

    def hashed(self) -> dict[str, Any]:
        """Return the fields that go into a member's digest."""
        first = self.model_copy(update={"preprocess": self.hashed_preprocess or self.preprocess})
        return first.model_dump(exclude=set(_NOT_HASHED))
