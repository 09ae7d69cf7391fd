"""`DetectorModule`: the whole detector as one `nn.Module`, from network inputs to verdicts.

It is made of the parts that scoring runs: a `Backbone` for each network, and the scorers. The
export traces it into the `.pt2` and ONNX files, and a rebuilt bundle runs it as it is.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pipeline.models.engines.base import Engine
from pipeline.models.engines.pytorch import TorchEngine
from pipeline.models.members import load_network, member_files, member_head
from pipeline.models.network import Network
from pipeline.models.patches import PatchNetwork
from pipeline.models.predictors import Backbone, LinearHead, Output
from pipeline.scores.patch_knn import PatchBank, patch_distances
from pipeline.scoring.detection import JointScorer, MemberOutputs
from pipeline.scoring.outputs import FEATURES, LOGITS, PATCHES, by_backbone
from store.db.files import Files
from store.records import Member


class MemberGroup(NamedTuple):
    """One network, and any other members that share its features."""

    network: Network
    heads: Sequence[LinearHead]
    """The other members. If there are no heads, they are duplicates of the network."""
    places: Sequence[int]
    """The members' indices in the detector, starting with the network's."""


EngineFactory = Callable[[int, Network], Engine]
"""Makes the engine of a network, given its member's index in the detector."""


def torch_engines(precision: str) -> EngineFactory:
    """Return the factory of engines for a detector in float32 or bfloat16."""
    return lambda _, network: TorchEngine(network, precision == "bfloat16")


class DetectorModule(nn.Module):
    """Returns each image's predicted class, score and OOD verdict, and any patch distances.

    It takes one normalised (N, C, H, W) float32 batch for each of `inputs`. If the score uses
    patches, each group adds an output of shape (N, rows, columns).
    """

    threshold: Tensor
    class_thresholds: Tensor | None

    def __init__(
        self,
        groups: Sequence[MemberGroup],
        scorer: JointScorer,
        threshold: float,
        class_thresholds: Sequence[float] | None,
        make_engine: EngineFactory,
    ) -> None:
        super().__init__()
        self.groups, self.scorer = groups, scorer
        self.backbones, self.unfolded = nn.ModuleList(), nn.ModuleList()
        for network, heads, places in groups:
            bank = scorer.patch_bank(places[0])
            engine = make_engine(places[0], network if bank is None else PatchNetwork(network))
            backbone = Backbone(network.spec.preprocess, engine, heads)
            backbone.register_buffer("patch_bank", None if bank is None else bank.patches)
            self.backbones.append(backbone)
            if engine.form == "folded":  # a rebuild reads the original weights from the `.pt2`
                self.unfolded.append(network)
        self.inputs = list(dict.fromkeys(each.network.spec.preprocess for each in groups))
        # Tensors, since a Python number would reach ONNX rounded to float32.
        limits = torch.tensor(class_thresholds, dtype=torch.float64) if class_thresholds else None
        self.register_buffer("threshold", torch.tensor(threshold, dtype=torch.float64))
        self.register_buffer("class_thresholds", limits)
        self.eval().requires_grad_(False)

    def forward(self, *images: Tensor) -> tuple[Tensor, ...]:
        outputs = self.member_outputs(*images)
        prediction, score = self.scorer(outputs)
        limits = self.class_thresholds
        limit = self.threshold if limits is None else limits[prediction]
        # Not `>=`, which would accept a score that is NaN.
        return prediction, score, ~(score < limit), *self._patch_distances(outputs)

    def predict(self, *images: Tensor) -> tuple[Tensor, ...]:
        """Like `forward`, with confidences for verdicts, and with the networks on any device."""
        # The scorer's fitted state stays on the CPU.
        outputs = [
            MemberOutputs._make(v if v is None else v.cpu() for v in each)
            for each in self.member_outputs(*images)
        ]
        confidences = self.scorer.confidences(outputs)
        return *self.scorer(outputs), confidences, *self._patch_distances(outputs)

    def _patch_distances(self, outputs: Sequence[MemberOutputs]) -> list[Tensor]:
        found = (outputs[group.places[0]].patch_distances for group in self.groups)
        return [each for each in found if each is not None]

    def member_outputs(self, *images: Tensor) -> list[MemberOutputs]:
        """Return each member's outputs."""
        found = {}
        for group, backbone in zip(self.groups, self.backbones, strict=True):
            outputs = backbone(images[self.inputs.index(group.network.spec.preprocess)])
            distances = None
            if Output(PATCHES) in outputs:
                bank = PatchBank(backbone.get_buffer("patch_bank"))
                distances = patch_distances(outputs[Output(PATCHES)], bank)
            for index, place in enumerate(group.places):
                logits = outputs[Output(LOGITS, index if group.heads else 0)]
                found[place] = MemberOutputs(logits, outputs[Output(FEATURES)], distances)
        return [found[place] for place in sorted(found)]


def load_groups(files: Files, run: str, members: Sequence[Member]) -> list[MemberGroup]:
    """Load stored members, grouped by backbone as in scoring. Shared weights are loaded once."""
    numbers = [member.member for member in members]
    bodies: dict[tuple[str, ...], nn.Module] = {}
    groups = []
    for first, *others in by_backbone(members):
        network = load_network(files, run, first)
        # Members that differ only in augmentation or dropout masks have the same weight files.
        network.body = bodies.setdefault(tuple(member_files(first)), network.body)
        heads = [LinearHead(*head) for each in others if (head := member_head(files, run, each))]
        places = [numbers.index(each.member) for each in (first, *others)]
        groups.append(MemberGroup(network, heads, places))
    return groups
