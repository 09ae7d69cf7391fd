"""The preprocessing of a trained network: what the user gives, over what its library states."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.data.preprocess import DECODING, REQUIRED, Preprocess, parse_sides
from pipeline.models.architectures import Architecture
from pipeline.models.architectures.libraries import timm_preprocess, torchvision_preprocess
from pipeline.models.architectures.user import FileArchitecture, LiveArchitecture
from pipeline.models.huggingface import processor_preprocess
from pipeline.models.network import probe_images, takes_grey
from pipeline.models.structure import copy_of
from pipeline.settings import validated
from store.errors import UserError


def trained_preprocess(
    architecture: Architecture, body: nn.Module, pretrained: bool, given: Mapping[str, Any]
) -> Preprocess:
    """The preprocessing of `body`, which has its weights. What nothing states is `unknown`.

    `pretrained` says that the weights are those that come with the architecture.
    """
    usual: dict[str, Any] = architecture.preprocess(pretrained) | {"grey": takes_grey(body)}
    is_incomplete = any(name not in given for name in usual.get("unknown", ()))
    if is_incomplete and isinstance(architecture, FileArchitecture | LiveArchitecture):
        usual = _of_wrapped_network(body, given) or usual
    return with_overrides(validated(Preprocess, usual | DECODING), given)


def with_overrides(usual: Preprocess, given: Mapping[str, Any]) -> Preprocess:
    """A preprocessing with some settings replaced. `resize` follows a new `size`."""
    fields = usual.model_dump() | dict(given)
    is_new = "size" in given and (
        "size" in usual.unknown or parse_sides(given["size"]) != usual.size
    )
    if is_new and "resize" not in given:
        fields["resize"] = given["size"]
    fields["unknown"] = [name for name in REQUIRED if name in usual.unknown and name not in given]
    return validated(Preprocess, fields)


def _of_wrapped_network(body: nn.Module, given: Mapping[str, Any]) -> dict[str, Any] | None:
    """What a library states for its network in `body`, if that gets the images unchanged.

    A wrapper that normalises or resizes by itself needs other inputs, which nothing states.
    """
    found = list(_library_networks(body, ""))
    if not found or any(fields != found[0][1] for _, fields in found):
        return None
    fields = found[0][1] | {"grey": takes_grey(body)}
    preprocess = with_overrides(validated(Preprocess, fields), given)
    names = [name for name, _ in found]
    return fields if names == [""] or _all_get_the_input(body, names, preprocess) else None


def _library_networks(module: nn.Module, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The outermost submodules whose library states their preprocessing."""
    if fields := _stated_by_library(module):
        yield name, fields
        return
    for child_name, child in module.named_children():
        yield from _library_networks(child, f"{name}.{child_name}".lstrip("."))


def _stated_by_library(module: nn.Module) -> dict[str, Any] | None:
    # Not getattr: a wrapper may forward unknown attributes to the network inside it.
    own = vars(module)
    library = type(module).__module__.partition(".")[0]
    config = own.get("config") if library == "transformers" else None
    if timm_config := own.get("pretrained_cfg") or getattr(config, "pretrained_cfg", None):
        return timm_preprocess(timm_config)
    if place := getattr(config, "name_or_path", None):
        place = str(Path(place).resolve()) if Path(place).is_dir() else place
        with suppress(UserError):  # the user is then asked for the preprocessing
            return processor_preprocess(place, place)
    return _of_torchvision_weights(module) if library == "torchvision" else None


def _of_torchvision_weights(module: nn.Module) -> dict[str, Any] | None:
    """A torchvision network doesn't name its weights, so they are looked for in torch's cache."""
    from torchvision import models

    name, first = next(module.named_parameters(), ("", None))
    for model in models.list_models(module=models):
        if first is None or models.get_model_builder(model).__module__ != type(module).__module__:
            continue
        for weights in models.get_model_weights(model):
            path = Path(torch.hub.get_dir(), "checkpoints", Path(weights.url).name)
            with suppress(Exception):  # it is not cached, or is damaged
                if torch.load(path, "cpu", weights_only=True)[name].equal(first):
                    return torchvision_preprocess(weights)
    return None


def _all_get_the_input(body: nn.Module, names: list[str], preprocess: Preprocess) -> bool:
    """Whether the first tensor that each of these submodules sees is the network's input."""
    body, images = copy_of(body).eval(), probe_images(preprocess)
    first: dict[str, bool] = {}
    with ExitStack() as hooks, torch.no_grad(), torch.random.fork_rng([]):
        for name in names:

            def record(_: nn.Module, args: Any, keywords: Any, name: str = name) -> None:
                tensors = [x for x in (*args, *keywords.values()) if isinstance(x, Tensor)]
                first.setdefault(name, any(x.equal(images.to(x.dtype)) for x in tensors))

            # Its layers too, since a wrapper may call `forward_features` and not the module.
            for layer in body.get_submodule(name).modules():
                hooks.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
        with suppress(Exception):  # the examination that follows reports it
            body(images.clone())
    return bool(first) and all(first.values())
