"""Predictors: compute the outputs of one or more members in a single forward pass."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from pipeline.data.preprocess import Preprocess
from pipeline.device import Compute
from pipeline.models.engines.base import Engine
from pipeline.models.engines.int8 import int8_engine
from pipeline.models.engines.selection import choose_engine
from pipeline.models.inspection import nondeterminism_error
from pipeline.models.members import load_network, member_head
from pipeline.models.network import Network
from pipeline.models.patches import NoPatchesError, PatchNetwork
from pipeline.progress import Progress
from store.db.files import Files
from store.errors import UserError
from store.records import Member
from store.run_config import PATCH_KNN
from store.wording import option


class Output(NamedTuple):
    """Identifies one output tensor of a predictor: "logits", "features" or "patches"."""

    name: str
    member: int | None = None
    """The member's index within the predictor, or None if all its members share the tensor."""


class Predictor(Protocol):
    """Members that are computed together. The caller does the decoding, batching and storing."""

    @property
    def preprocess(self) -> Preprocess: ...

    @property
    def thread_safe(self) -> bool:
        """Whether several threads may call it at once."""

    @property
    def batch_size(self) -> int: ...

    def __call__(self, images: Tensor) -> dict[Output, Tensor]:
        """Map (N, C, H, W) inputs on the device to outputs with one row for each image.

        Each row depends only on its own image. The predictor must not modify `images`.
        """


class LinearHead(nn.Module):
    """A member's last layer on its own, which maps features to logits."""

    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        # Clone, so that the rest of the network's weights can be freed.
        self.register_buffer("weight", weight.float().clone())
        self.register_buffer("bias", bias.float().clone())

    def forward(self, features: Tensor) -> Tensor:
        return nn.functional.linear(features, self.weight, self.bias)


class Backbone(nn.Module):
    """Runs one network, and applies the heads of other members to its features.

    It is the `Predictor` of scoring, and a part of each exported detector.
    """

    def __init__(
        self, preprocess: Preprocess, engine: Engine, other_heads: Sequence[LinearHead] = ()
    ) -> None:
        super().__init__()
        self.preprocess, self.thread_safe = preprocess, engine.thread_safe
        self.batch_size = engine.batch_size
        self.engine, self.other_heads = engine, nn.ModuleList(other_heads)

    def forward(self, images: Tensor) -> dict[Output, Tensor]:
        logits, features, *patches = self.engine(images)
        outputs = {Output("features"): features, Output("logits", 0): logits}
        outputs |= {Output("patches"): each for each in patches}
        for place, head in enumerate(self.other_heads, start=1):
            outputs[Output("logits", place)] = head(features)
        return outputs


def load_head(files: Files, run: str, member: Member) -> LinearHead:
    """Load the head of a member that shares its backbone."""
    weights = member_head(files, run, member)
    assert weights is not None, "only members with a linear head name a backbone"
    return LinearHead(*weights)


def _with_patches(network: Network, run: str, member: Member) -> PatchNetwork:
    try:
        return PatchNetwork(network)
    except NoPatchesError:
        raise UserError(
            f"Member {member.member} of {run!r} has no feature map and no patch tokens, so it "
            f"cannot have {PATCH_KNN}. Leave that out of {option('with_')}."
        ) from None


def load_predictor(
    files: Files,
    run: str,
    members: Sequence[Member],
    compute: Compute,
    precision: str,
    images: int,
    progress: Progress,
    patches: bool = False,
) -> Predictor:
    """Load the members of one backbone, to run on that many images."""
    first, *others = members
    network = load_network(files, run, first)
    if cause := network.spec.varies:
        raise nondeterminism_error(f"Member {first.member} of {run!r}", cause)
    if patches:
        network = _with_patches(network, run, first)
    heads = [load_head(files, run, each).to(compute.device) for each in others]
    engine: Engine
    if precision == "int8":
        engine = int8_engine(files, run, first, network, compute, progress)
    else:
        engine = choose_engine(network, compute, precision, images, progress)
    return Backbone(network.spec.preprocess, engine, heads)
