"""The module that a bundle holds: from preprocessed images to prediction, score and verdict."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from pipeline.data.preprocess import Preprocess
from pipeline.device import in_bfloat16
from pipeline.models.engines.check import check_images
from pipeline.models.engines.exported import exported
from pipeline.models.engines.folding import faithfully_folded
from pipeline.models.members import load_network, member_files, member_head
from pipeline.models.network import Network, takes_channels_last
from pipeline.scoring.outputs import by_backbone
from store.db.files import Files
from store.errors import UserError
from store.records import Member

Outputs = list[tuple[Tensor, Tensor]]
"""Each member's logits and features."""

Scorer = Callable[[Outputs], tuple[Tensor, Tensor]]
"""From the members' outputs to the predictions and the scores."""


class Backbone(nn.Module):
    """One network, and any further members with its features.

    Those have a linear head each. Where there are no `heads`, they are the same network again.
    """

    def __init__(
        self,
        network: Network,
        heads: Sequence[tuple[Tensor, Tensor]],
        places: Sequence[int],
        channels_last: bool,
        bfloat16: bool,
    ) -> None:
        super().__init__()
        self.network, self.channels_last, self.mixed = network, channels_last, bfloat16
        # Folding changes what bfloat16 rounds, so the network is folded as it was for scoring.
        self.folded = faithfully_folded(network) if bfloat16 else None
        self.places = list(places)
        """Where its members stand among the detector's: the network's own, then each head's."""
        self.weights = nn.ParameterList(weight.float().clone() for weight, _ in heads)
        self.biases = nn.ParameterList(bias.float().clone() for _, bias in heads)

    def forward(self, images: Tensor) -> Outputs:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        # A copy, since a network may write to its input.
        images = images.clone(memory_format=layout)
        with in_bfloat16(images.device, self.mixed):
            logits, features = (self.folded or self.network)(images)
        if self.mixed:
            logits, features = logits.float(), features.float()
        heads = zip(self.weights, self.biases, strict=True)
        others = [nn.functional.linear(features, weight, bias) for weight, bias in heads]
        twins = [logits] * (len(self.places) - len(others))
        return [(each, features) for each in (*twins, *others)]


def load_backbones(
    files: Files, run: str, members: Sequence[Member], bfloat16: bool
) -> list[Backbone]:
    """Stored members, grouped as scoring groups them. Weights that several share are held once."""
    numbers = [member.member for member in members]
    bodies: dict[tuple[str, ...], nn.Module] = {}
    backbones = []
    for first, *others in by_backbone(members):
        network = load_network(files, run, first)
        # Members that differ in their view or their masks name the same files.
        network.body = bodies.setdefault(tuple(member_files(first)), network.body)
        heads = [member_head(files, run, each) for each in others]
        places = [numbers.index(each.member) for each in (first, *others)]
        # The layout only speeds up convolutions, so a transformer is spared the trial pass.
        convolutions = sum(isinstance(each, nn.Conv2d) for each in network.modules())
        fast = convolutions > 1 and takes_channels_last(network.body, network.spec.preprocess)
        backbones.append(
            Backbone(network, [each for each in heads if each], places, fast, bfloat16)
        )
    return backbones


class Networks(nn.Module):
    """A detector's members. It takes one (N, C, H, W) float32 batch for each of `inputs`."""

    def __init__(self, backbones: Sequence[Backbone]) -> None:
        super().__init__()
        self.backbones = list(backbones)
        self._registered = nn.ModuleList(backbones)
        self.inputs: list[Preprocess] = list(
            dict.fromkeys(each.network.spec.preprocess for each in backbones)
        )
        self._input_of = [self.inputs.index(each.network.spec.preprocess) for each in backbones]
        self.eval().requires_grad_(False)

    def examples(self) -> tuple[Tensor, ...]:
        """A batch of made-up images for each input."""
        return tuple(check_images(each) for each in self.inputs)

    def input_places(self) -> list[int]:
        """For each member, which of the inputs it takes."""
        pairs = zip(self.backbones, self._input_of, strict=True)
        found = {place: at for backbone, at in pairs for place in backbone.places}
        return [found[place] for place in range(len(found))]

    def forward(self, *images: Tensor) -> Outputs:
        found: dict[int, tuple[Tensor, Tensor]] = {}
        for backbone, at in zip(self._registered, self._input_of, strict=True):
            found.update(zip(backbone.places, backbone(images[at]), strict=True))  # type: ignore[arg-type]
        return [found[place] for place in range(len(found))]


class Program(nn.Module):
    """The networks, the score and the thresholds."""

    threshold: Tensor
    class_thresholds: Tensor | None

    def __init__(
        self,
        networks: Networks,
        score: Scorer,
        threshold: float,
        class_thresholds: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        self.networks, self._score = networks, score
        # Tensors, since a Python number would reach ONNX rounded to float32.
        limits = torch.tensor(class_thresholds, dtype=torch.float64) if class_thresholds else None
        self.register_buffer("threshold", torch.tensor(threshold, dtype=torch.float64))
        self.register_buffer("class_thresholds", limits)
        self.eval()

    def forward(self, *images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        prediction, score = self._score(self.networks(*images))
        limits = self.class_thresholds
        limit = self.threshold if limits is None else limits[prediction]
        # Not `>=`, which would accept a score that is NaN.
        return prediction, score, ~(score < limit)


def traced(program: Program) -> torch.export.ExportedProgram:
    """The program for any batch size, with only the fitted state that its score reads.

    The score must have run before: it derives that state at its first use, which tracing cannot.
    """
    try:
        return exported(program, program.networks.examples())
    except Exception as error:  # tracing runs the user's own code, which may raise anything
        raise UserError(
            f"torch.export cannot trace this detector: {first_line(error)} Networks and custom "
            "scores must use torch operations alone, and branch neither on a tensor's values nor "
            "on the batch size."
        ) from error


def first_line(error: BaseException) -> str:
    """The gist of one of torch's long messages."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(".") + "."
