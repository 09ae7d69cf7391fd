"""The module that a bundle holds: from preprocessed images to prediction, score and verdict."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pipeline.data.preprocess import Preprocess
from pipeline.models.engine import Engine
from pipeline.models.folding import folded
from pipeline.models.network import Network, probe_images, takes_channels_last
from pipeline.scoring.detection import DetectionScorer, Raw
from store.errors import UserError


def distinct_inputs(networks: Sequence[Network]) -> tuple[list[Preprocess], list[int]]:
    """Each distinct preprocessing, and the place among them of each network's own."""
    inputs = list(dict.fromkeys(network.spec.preprocess for network in networks))
    return inputs, [inputs.index(network.spec.preprocess) for network in networks]


class Program(nn.Module):
    """Takes one (N, C, H, W) float32 batch for each distinct preprocessing."""

    threshold: Tensor

    def __init__(
        self, networks: Sequence[Network], score: DetectionScorer, threshold: float
    ) -> None:
        super().__init__()
        self.inputs, self.places = distinct_inputs(networks)
        self.members = nn.ModuleList(map(_for_inference, networks))
        self._layouts = [
            torch.channels_last
            if takes_channels_last(each.body, each.spec.preprocess)
            else torch.contiguous_format
            for each in networks
        ]
        self._score = score
        # A tensor, since a Python number would reach ONNX rounded to float32.
        self.register_buffer("threshold", torch.tensor(threshold, dtype=torch.float64))
        self.eval().requires_grad_(False)

    def forward(self, *images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # Each member gets a copy, since a network may write to its input.
        outputs: list[Raw] = [
            member(images[place].clone(memory_format=layout))
            for member, place, layout in zip(self.members, self.places, self._layouts, strict=True)
        ]
        prediction, score = self._score(outputs)
        # Not `>=`, which would accept a score that is NaN.
        return prediction, score, ~(score < self.threshold)


def _for_inference(network: Network) -> nn.Module:
    """With BatchNorm folded wherever scoring found that faithful."""
    return network if Engine(network, torch.device("cpu")).form == "eager" else folded(network)


def traced(program: Program) -> torch.export.ExportedProgram:
    """The program for any batch size, with only the fitted state that its score reads."""
    examples = tuple(probe_images(each, 3) for each in program.inputs)
    # Fitted state is derived at its first use, which must not happen while tracing.
    program(*examples)
    batch = torch.export.Dim("batch", min=1)
    try:
        return torch.export.export(
            program, examples, dynamic_shapes={"images": ({0: batch},) * len(examples)}
        )
    except Exception as error:  # tracing runs the user's own code, which may raise anything
        raise UserError(
            f"torch.export cannot trace this detector: {first_line(error)} Networks and custom "
            "scores must use torch operations alone, and branch neither on a tensor's values nor "
            "on the batch size."
        ) from error


def first_line(error: BaseException) -> str:
    """The gist of one of torch's long messages."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(".") + "."
