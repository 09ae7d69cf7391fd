"""A trained network's preprocessing, from the user's options and its library's defaults."""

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
    """Return the preprocessing for the network `body`: its defaults, overridden by `given`.

    If neither provides `size`, `mean` or `std`, that name is listed in `Preprocess.unknown`.
    `pretrained` means that the weights are the architecture's own, not a checkpoint's.
    """
    defaults: dict[str, Any] = architecture.preprocess(pretrained) | {"grey": takes_grey(body)}
    is_incomplete = any(name not in given for name in defaults.get("unknown", ()))
    if is_incomplete and isinstance(architecture, FileArchitecture | LiveArchitecture):
        defaults = _wrapped_network_preprocess(body, given) or defaults
    return with_overrides(validated(Preprocess, defaults | DECODING), given)


def with_overrides(defaults: Preprocess, given: Mapping[str, Any]) -> Preprocess:
    """Return `defaults` overridden by `given`. A new `size` also sets `resize`, unless given."""
    fields = defaults.model_dump() | dict(given)
    is_new = "size" in given and (
        "size" in defaults.unknown or parse_sides(given["size"]) != defaults.size
    )
    if is_new and "resize" not in given:
        fields["resize"] = given["size"]
    fields["unknown"] = [
        name for name in REQUIRED if name in defaults.unknown and name not in given
    ]
    return validated(Preprocess, fields)


def _wrapped_network_preprocess(body: nn.Module, given: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the preprocessing of a library network inside `body`, if it gets the input unchanged.

    A wrapper that normalises or resizes the images itself needs a preprocessing that we can't know.
    """
    found = list(_library_networks(body, ""))
    if not found or any(fields != found[0][1] for _, fields in found):
        return None
    fields = found[0][1] | {"grey": takes_grey(body)}
    preprocess = with_overrides(validated(Preprocess, fields), given)
    names = [name for name, _ in found]
    return fields if names == [""] or _all_receive_raw_input(body, names, preprocess) else None


def _library_networks(module: nn.Module, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the outermost submodules whose library knows their preprocessing."""
    if fields := _library_preprocess(module):
        yield name, fields
        return
    for child_name, child in module.named_children():
        yield from _library_networks(child, f"{name}.{child_name}".lstrip("."))


def _library_preprocess(module: nn.Module) -> dict[str, Any] | None:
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
    return _cached_torchvision_preprocess(module) if library == "torchvision" else None


def _cached_torchvision_preprocess(module: nn.Module) -> dict[str, Any] | None:
    """Identify a torchvision network's weights in torch's cache, and return their preprocessing."""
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


def _all_receive_raw_input(body: nn.Module, names: list[str], preprocess: Preprocess) -> bool:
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
        with suppress(Exception):  # the inspection that follows reports it
            body(images.clone())
    return bool(first) and all(first.values())
