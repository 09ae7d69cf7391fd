"""Finding where a network applies dropout, as in Monte Carlo dropout (Gal & Ghahramani, 2016)."""

import torch
from torch import Tensor, nn

from pipeline.models.network import Network, probe_images
from pipeline.models.spec import DropoutSite
from pipeline.models.variations import DROPOUT_LAYERS, DropoutCall, ReplacingDropout
from store.errors import UserError
from store.wording import Placeholder, option

_STOCHASTIC_DEPTH = ("DropPath", "StochasticDepth")


def dropout_sites(network: Network, run: str) -> tuple[DropoutSite, ...]:
    """A site for each call of dropout, or the error that says why there is none."""
    few, more = _calls(network, 2), _calls(network, 3)
    if not few:
        raise no_dropout(network, run)
    if len(few) != len(more):
        raise UserError(
            f"The network of {run!r} calls dropout more often for more images, so no masks can "
            f"be fixed. {_other_ways()}"
        )
    return tuple(map(_site, few, more))


def _calls(network: Network, images: int) -> list[DropoutCall]:
    calls = []

    def note(call: DropoutCall) -> Tensor:
        calls.append(call._replace(values=call.values.to("meta")))
        return call.values

    with torch.no_grad(), ReplacingDropout(note):
        network(probe_images(network.spec.preprocess, images))
    return calls


def _site(call: DropoutCall, other: DropoutCall) -> DropoutSite:
    # The axis that grows with the batch need not be the first, and may also hold windows.
    sides = zip(call.values.shape, other.values.shape, strict=True)
    shape = [side if side == same else 1 for side, same in sides]
    if call.of_channels:
        shape[2:] = [1] * len(shape[2:])
    return DropoutSite(shape=tuple(shape), rate=call.rate, alpha=call.alpha)


def no_dropout(network: Network, run: str) -> UserError:
    """The error for a network whose logits no dropout reaches, with what it has instead."""
    layers: list[nn.Module] = list(network.body.modules())
    rates = [layer.p for layer in layers if isinstance(layer, DROPOUT_LAYERS)]
    parts = [f"The network of {run!r} has no dropout that reaches its logits."]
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
    return UserError(" ".join([*parts, _other_ways()]))


def _other_ways() -> str:
    return f"{option('by', 'laplace')} and {option('by', 'views')} need no dropout."
