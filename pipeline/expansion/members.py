"""The three ways to make members from one network.

Laplace members differ in their last layer. The others have the parent's weights, and each its own
fixed dropout masks (Gal & Ghahramani, 2016) or its own view of the image.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.expansion.laplace import LastLayer, Posterior
from pipeline.expansion.settings import ExpandSettings
from pipeline.models.architectures import find_architecture
from pipeline.models.architectures.base import Architecture
from pipeline.models.checkpoints import Weights, weights_of
from pipeline.models.inspection import nondeterminism_error
from pipeline.models.kept_code import build_with_weights
from pipeline.models.members import (
    backbone_digest,
    is_head_weight,
    load_network,
    member_digest,
    member_spec,
    save_head,
    stored_arch,
)
from pipeline.models.network import (
    DROPOUT_LAYERS,
    DropoutCall,
    Network,
    ReplacingDropout,
    class_rows,
    is_close,
    probe_images,
    probe_outputs,
)
from pipeline.models.spec import DropoutSite, Masks, NetworkSpec, View
from pipeline.progress import Progress
from pipeline.scoring.outputs import FEATURES, Outputs
from store.db.files import Files
from store.errors import TrainingWarning, UserError
from store.records import Member, RunRecord
from store.wording import RUN, SOURCE, Placeholder, command, option

_MAX_CHANGED = 0.1
"""Warn if Laplace members change more than this fraction of the predictions on the fit data."""
_STOCHASTIC_DEPTH = ("DropPath", "StochasticDepth")
_SHIFT = 16
"""Test-time augmentation shifts by the image size divided by this: 2 px of 32, 14 px of 224."""
# Opposite shifts follow one another, so that any even number of views is balanced.
_DIRECTIONS = ((1, 1), (-1, -1), (-1, 1), (1, -1), (0, 1), (0, -1), (1, 0), (-1, 0))


@dataclass(frozen=True)
class Parent:
    """The one-member run that is being expanded, with its network loaded and checked."""

    run: RunRecord
    architecture: Architecture
    spec: NetworkSpec
    weights: Weights

    @classmethod
    def of(cls, files: Files, run: RunRecord) -> Self:
        register = command("register", RUN, model=Placeholder("MODEL"))
        if not run.has_networks:
            raise UserError(
                f"The run {run.run!r} was imported, and has no network to make members of. "
                f"Make a run of its checkpoint: {register}"
            )
        if len(run.members) > 1:
            raise UserError(
                f"The run {run.run!r} is an ensemble of {len(run.members)} members already, and "
                f"only a run of one can be expanded. Make one: {register}"
            )
        weights = weights_of(load_network(files, run.run, run.members[0]).body)
        spec = member_spec(run.members[0])
        return cls(
            run, find_architecture(stored_arch(files, run.run, spec)), spec.design(), weights
        )

    @property
    def name(self) -> str:
        return self.run.run

    @property
    def member(self) -> Member:
        return self.run.members[0]


class LaplaceMembers:
    """Makes members by sampling the last layer's Laplace posterior. Call `fit` first."""

    def __init__(self, parent: Parent, seed: int, files: Files, run: str) -> None:
        _check_laplace_applies(parent)
        self._parent, self._seed, self._files, self._run = parent, seed, files, run
        self.spec = parent.spec
        """The spec under which the shared weights are saved."""
        self._names = f"{self.spec.head}.weight", f"{self.spec.head}.bias"
        weight, bias = parent.weights[self._names[0]], parent.weights.get(self._names[1])
        identity = torch.eye(len(weight), dtype=torch.float64)
        to_classes, _ = class_rows(identity, identity[0], self.spec)
        # Leave out of the posterior any network output that maps to none of the run's classes.
        self._rows = rows = to_classes.any(0)
        self._layer = LastLayer(
            weight.flatten(1)[rows].double(),
            None if bias is None else bias[rows].double(),
            to_classes[:, rows],
        )
        self._predictions: list[torch.Tensor] = []

    def fit(self, outputs: Outputs, base: Member) -> float:
        """Fit the posterior on the backbone's stored features, and return the prior's precision."""
        shards = (torch.from_numpy(outputs.read(base, n, FEATURES)) for n in outputs.shards)
        self._posterior, self._samples = Posterior(self._layer, shards), outputs.samples
        self._examples = torch.from_numpy(outputs.read(base, 0, FEATURES)).double()
        return self._posterior.prior_precision

    def member(self, base: Member, number: int) -> Member:
        """Sample and save the head of member `number`, which shares the backbone of `base`."""
        layer = self._posterior.sample(np.random.default_rng([self._seed, number]))
        self._predictions.append(layer.logits(self._examples).argmax(-1))
        weights = dict(self._parent.weights)
        for name, values in zip(self._names, (layer.weight, layer.bias), strict=True):
            if values is not None:
                whole = weights[name] = weights[name].clone()
                whole[self._rows] = values.to(whole.dtype).reshape(-1, *whole.shape[1:])
        return save_head(self._files, self._run, self._parent.architecture, base, weights)

    def report(self, progress: Progress) -> None:
        """Describe the members, and warn if they disagree much with the parent."""
        progress.note(
            f"Each member has its own draw of {self.spec.head}, from a posterior on "
            f"{self._samples:,} images with a prior precision of "
            f"{self._posterior.prior_precision:.3g}."
        )
        own = self._layer.logits(self._examples).argmax(-1)
        changed = float((torch.stack(self._predictions) != own).double().mean())
        if changed > _MAX_CHANGED:
            progress.warn(
                f"The posterior is so wide that a member changes {changed:.0%} of the network's "
                f"predictions on the fit data. More training images in {option('fit', SOURCE)} "
                "narrow it.",
                TrainingWarning,
            )


def _check_laplace_applies(parent: Parent) -> None:
    spec, views = parent.spec, option("by", "views")
    if spec.varies:
        raise nondeterminism_error(f"The network of {parent.name!r}", spec.varies)
    if not spec.has_logits:
        raise UserError(f"The network of {parent.name!r} has no head to draw. {views} needs none.")
    if not spec.head_gives_logits:
        raise UserError(
            f"The logits of {parent.name!r} are not the output of a linear layer, so it has no "
            f"last layer to draw. {views} needs none."
        )
    parts = {
        name.removeprefix(f"{spec.head}.") for name in parent.weights if is_head_weight(name, spec)
    }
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


class DropoutOrViewMembers:
    """Makes members that share the parent's weights, and differ in dropout masks or view."""

    def __init__(self, parent: Parent, settings: ExpandSettings, count: int) -> None:
        self._parent, self._seed = parent, settings.seed
        self.spec = parent.spec
        """The spec under which the shared weights are saved."""
        if settings.by == "dropout":
            # A run trained here is otherwise rebuilt without the dropout that it was trained with.
            rate = settings.dropout or parent.run.settings.hyperparameters.get("dropout", 0.0)
            self.spec = self.spec.model_copy(update={"dropout": rate})
        self._body = build_with_weights(parent.architecture, self.spec, parent.weights)
        plain = Network(self._body, self.spec)
        if settings.by == "dropout":
            self._sites, self._views = _dropout_sites(plain, parent.name), []
        else:
            self._sites = ()
            self._views = _choose_views(self.spec.preprocess.shape, count, settings.mirror)
        self._spec_updates = self._check_members(plain)

    def _variation(self, number: int) -> dict[str, object]:
        if self._sites:
            return {"masks": Masks(seed=(self._seed, number), sites=self._sites)}
        return {"view": self._views[number - 1]}

    @torch.no_grad()
    def _check_members(self, plain: Network) -> dict[str, object]:
        """Check that members are deterministic and differ, and return the changes to their spec."""
        images = probe_images(self.spec.preprocess, 4)
        varied = Network(self._body, self.spec.model_copy(update=self._variation(1)))
        logits, features = both = varied(images[:3].clone())
        final = 0 if self.spec.has_logits else 1
        first, again = both[final], varied(images[[3, 1]])[final]
        # Fixed masks make a network deterministic even if it leaves dropout on in eval mode.
        if self.spec.varies and not (self._sites and is_close(again[1], first[1], 1e-5)):
            raise nondeterminism_error(f"The network of {self._parent.name!r}", self.spec.varies)
        if self._sites and first.equal(plain(images[:3].clone())[final]):
            raise _no_dropout_error(plain, self._parent.name)
        # A mask inside the head can make the logits no longer a linear function of the features.
        head = varied.head_weights()
        is_affine = head is not None and is_close(features.float() @ head[0].T + head[1], logits)
        return {"varies": None, "head_gives_logits": is_affine}

    def member(self, base: Member, number: int) -> Member:
        """Return member `number`, which shares the weight files of `base`."""
        architecture, weights = self._parent.architecture, self._parent.weights
        spec = member_spec(base).model_copy(update=self._variation(number) | self._spec_updates)
        facts: dict[str, object] = {"backbone": backbone_digest(architecture, spec, weights)}
        if spec.probe:
            facts["probe"] = probe_outputs(self._body, spec)
        network = spec.model_copy(update=facts).model_dump(mode="json")
        return replace(base, digest=member_digest(architecture, spec, weights), network=network)

    def report(self, progress: Progress) -> None:
        """Describe the members, and warn if the dropout rate is not that of the training."""
        if self._sites:
            rates = ", ".join(f"{rate:g}" for rate in sorted({each.rate for each in self._sites}))
            places = f"{len(self._sites)} place{'s' if len(self._sites) > 1 else ''}"
            progress.note(f"Each member has its own dropout masks in {places}, at {rates}.")
            trained = self._parent.run.settings.hyperparameters.get("dropout", self.spec.dropout)
            if trained != self.spec.dropout:
                progress.warn(
                    f"{self._parent.name!r} was trained with a dropout of {trained:g}, so its "
                    f"members may be far less accurate at {self.spec.dropout:g}.",
                    TrainingWarning,
                )
            return
        progress.note("The first member sees the image as it is, and each other its own view.")
        if any(view.mirror for view in self._views):
            progress.note(
                f"Some views are mirrored. Where that changes the class, as with digits, give "
                f"{option('mirror', False)}."
            )


def _dropout_sites(network: Network, run: str) -> tuple[DropoutSite, ...]:
    """Return the mask shape and rate of each dropout call in a forward pass."""
    few, more = _dropout_calls(network, 2), _dropout_calls(network, 3)
    if not few:
        raise _no_dropout_error(network, run)
    if len(few) != len(more):
        raise UserError(
            f"The network of {run!r} calls dropout more often for more images, so no masks can "
            f"be fixed. {_suggest_other_methods(network.spec)}"
        )
    return tuple(map(_dropout_site, few, more))


def _dropout_calls(network: Network, images: int) -> list[DropoutCall]:
    calls = []

    def record(call: DropoutCall) -> Tensor:
        calls.append(call._replace(values=call.values.to("meta")))
        return call.values

    with torch.no_grad(), ReplacingDropout(record):
        network(probe_images(network.spec.preprocess, images))
    return calls


def _dropout_site(call: DropoutCall, other: DropoutCall) -> DropoutSite:
    # The axis that grows with the batch need not be the first, and may also hold windows.
    sides = zip(call.values.shape, other.values.shape, strict=True)
    shape = [side if side == same else 1 for side, same in sides]
    if call.of_channels:
        shape[2:] = [1] * len(shape[2:])
    return DropoutSite(shape=tuple(shape), rate=call.rate, alpha=call.alpha)


def _no_dropout_error(network: Network, run: str) -> UserError:
    """Return the error for a network whose logits no dropout affects, with the likely cause."""
    layers: list[nn.Module] = list(network.body.modules())
    rates = [layer.p for layer in layers if isinstance(layer, DROPOUT_LAYERS)]
    outputs = "logits" if network.spec.has_logits else "features"
    parts = [f"The network of {run!r} has no dropout that reaches its {outputs}."]
    if any(rates):
        parts.append("Its dropout layers run only in training, in attention or for other outputs.")
    elif rates:
        parts.append("Its dropout layers have the rate 0.")
    else:
        parts.append("Dropout under `if self.training` cannot be seen.")
    if any(kind in type(layer).__name__ for layer in layers for kind in _STOCHASTIC_DEPTH):
        parts.append("Stochastic depth does not count.")
    if network.spec.arch.startswith(("cnn", "wrn-", "timm:")) and not network.spec.code:
        rate = option("dropout", Placeholder("RATE"))
        parts.append(f"A checkpoint keeps no rate: if it was trained with one, give {rate}.")
    return UserError(" ".join([*parts, _suggest_other_methods(network.spec)]))


def _suggest_other_methods(spec: NetworkSpec) -> str:
    if not spec.has_logits:
        return f"{option('by', 'views')} needs no dropout."
    return f"{option('by', 'laplace')} and {option('by', 'views')} need no dropout."


def _choose_views(shape: tuple[int, int], count: int, mirror: bool) -> list[View]:
    """Return the image, its mirror, and then shifted views, of which every second is mirrored."""
    down, right = (max(1, side // _SHIFT) for side in shape)
    views = [View(), View(mirror=True)] if mirror else [View()]
    for turn in range(2 if mirror else 1):
        views += [
            View(down=y * down, right=x * right, mirror=mirror and (place + turn) % 2 == 1)
            for place, (y, x) in enumerate(_DIRECTIONS)
        ]
    if count > len(views):
        raise UserError(
            f"There are {len(views)} views{'' if mirror else ' without a mirror'}, so "
            f"{option('members')} can be {len(views)} at most."
        )
    return views[:count]
