"""Members as plain modules for `torch.export`, with each shared backbone held and run once."""

from collections.abc import Sequence

from torch import Tensor, nn

from pipeline.models.engine import for_inference, memory_format_of
from pipeline.models.network import Network
from pipeline.models.predictors import LinearHead


class BackboneWithHeads(nn.Module):
    """From (N, C, H, W) network inputs to the logits and features of each of its members."""

    def __init__(self, networks: Sequence[Network], places: Sequence[int]) -> None:
        super().__init__()
        first, *others = (networks[place] for place in places)
        self.places = list(places)
        """Which of the networks its results belong to, in order."""
        self.preprocess = first.spec.preprocess
        self.first = for_inference(first)
        self.other_heads = nn.ModuleList(map(LinearHead, others))
        self._memory_format = memory_format_of(first)

    def forward(self, images: Tensor) -> list[tuple[Tensor, Tensor]]:
        # A copy, since a network may write to its input.
        logits, features = self.first(images.clone(memory_format=self._memory_format))
        return [(logits, features), *((head(features), features) for head in self.other_heads)]


def for_export(networks: Sequence[Network]) -> list[BackboneWithHeads]:
    """One module for each distinct backbone, with BatchNorm folded where that is faithful."""
    groups: dict[str | int, list[int]] = {}
    for place, network in enumerate(networks):
        groups.setdefault(getattr(network.spec, "backbone", None) or place, []).append(place)
    return [BackboneWithHeads(networks, places) for places in groups.values()]
