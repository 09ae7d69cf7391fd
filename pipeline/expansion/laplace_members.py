"""Members that share the parent's backbone, each with one draw of its last layer."""

import numpy as np
import torch

from pipeline.expansion.laplace import LastLayer, Posterior
from pipeline.expansion.parent import Parent
from pipeline.models.examination import varying_outputs
from pipeline.models.members import keep_head, of_head
from pipeline.models.network import class_rows
from pipeline.progress import Progress
from pipeline.scoring.outputs import FEATURES, Outputs
from store.db.files import Files
from store.errors import TrainingWarning, UserError
from store.records import Member
from store.wording import SOURCE, option

_MOST_CHANGED = 0.1
"""The share of the fit data's predictions that the members may change without a warning."""


class LaplaceMembers:
    """Makes the members, having checked that the network allows it. `fit` comes first."""

    def __init__(self, parent: Parent, seed: int, files: Files, run: str) -> None:
        _check(parent)
        self._parent, self._seed, self._files, self._run = parent, seed, files, run
        self.spec = parent.spec
        """That of the network whose weights are to be kept."""
        self._names = f"{self.spec.head}.weight", f"{self.spec.head}.bias"
        weight, bias = parent.weights[self._names[0]], parent.weights.get(self._names[1])
        identity = torch.eye(len(weight), dtype=torch.float64)
        to_classes, _ = class_rows(identity, identity[0], self.spec)
        # Outputs that the run leaves out have no part in the posterior.
        self._rows = rows = to_classes.any(0)
        self._layer = LastLayer(
            weight.flatten(1)[rows].double(),
            None if bias is None else bias[rows].double(),
            to_classes[:, rows],
        )
        self._drawn: list[torch.Tensor] = []

    def fit(self, outputs: Outputs, base: Member) -> float:
        """Fit the posterior on the backbone's stored features, and return the prior's precision."""
        shards = (torch.from_numpy(outputs.read(base, n, FEATURES)) for n in outputs.shards)
        self._posterior, self._samples = Posterior(self._layer, shards), outputs.samples
        self._examples = torch.from_numpy(outputs.read(base, 0, FEATURES)).double()
        return self._posterior.prior_precision

    def member(self, base: Member, number: int) -> Member:
        """The member of that number: a file of its head, on the files of `base`."""
        layer = self._posterior.draw(np.random.default_rng([self._seed, number]))
        self._drawn.append(layer.logits(self._examples).argmax(-1))
        weights = dict(self._parent.weights)
        for name, values in zip(self._names, (layer.weight, layer.bias), strict=True):
            if values is not None:
                whole = weights[name] = weights[name].clone()
                whole[self._rows] = values.to(whole.dtype).reshape(-1, *whole.shape[1:])
        return keep_head(self._files, self._run, self._parent.architecture, base, weights)

    def report(self, progress: Progress) -> None:
        """Say what the members are, and warn if they are far from the network."""
        progress.note(
            f"Each member has its own draw of {self.spec.head}, from a posterior on "
            f"{self._samples:,} images with a prior precision of "
            f"{self._posterior.prior_precision:.3g}."
        )
        own = self._layer.logits(self._examples).argmax(-1)
        changed = float((torch.stack(self._drawn) != own).double().mean())
        if changed > _MOST_CHANGED:
            progress.warn(
                f"The posterior is so wide that a member changes {changed:.0%} of the network's "
                f"predictions on the fit data. More training images in {option('fit', SOURCE)} "
                "narrow it.",
                TrainingWarning,
            )


def _check(parent: Parent) -> None:
    spec, views = parent.spec, option("by", "views")
    if spec.varies:
        raise varying_outputs(f"The network of {parent.name!r}", spec.varies)
    if not spec.head_gives_logits:
        raise UserError(
            f"The logits of {parent.name!r} are not the output of a linear layer, so it has no "
            f"last layer to draw. {views} needs none."
        )
    parts = {name.removeprefix(f"{spec.head}.") for name in parent.weights if of_head(name, spec)}
    if spec.second_head or parts not in ({"weight"}, {"weight", "bias"}):
        raise UserError(
            f"The head of {parent.name!r} is more than one linear layer's weight and bias, and "
            f"only those can be drawn. {views} takes any head."
        )
    if parent.member.annotators:
        raise UserError(
            f"The run {parent.name!r} was trained with bayes-oe, and the Laplace posterior is "
            f"that of cross-entropy. Train more samples of it, or use {views}."
        )
