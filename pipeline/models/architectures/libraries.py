"""Architectures chosen by name: built-in, torchvision and timm."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pipeline.data.preprocess import REQUIRED
from pipeline.models import builtin
from pipeline.models.architectures.base import IMAGENET, Architecture
from pipeline.models.huggingface import first_line, gated_remedy
from pipeline.settings import per_channel
from store.errors import UserError, unknown
from store.wording import install_line

_RESCALING = ("googlenet", "inception_v3")
"""torchvision networks that rescale their input when loaded with pretrained weights."""


def library_architecture(name: str) -> Architecture:
    """Return the built-in, torchvision or timm architecture with that name."""
    if name.startswith("timm:"):
        return _Timm(name)
    family = name.partition("@")[0]
    if family in ("cnn", "resnet18-32") or re.fullmatch(r"wrn-\d{1,9}-\d{1,9}", family):
        return _Builtin(name)
    from torchvision import models

    known = models.list_models(module=models)
    if family not in known:
        remedy = "Other forms are wrn-DEPTH-WIDTH, timm:NAME, hf:NAME and FILE.py:FUNCTION."
        raise unknown("architecture", name, ["cnn", "resnet18-32", "wrn-40-2", *known], remedy)
    return _Torchvision(name)


def torchvision_preprocess(weights: Any) -> dict[str, Any]:
    """Return the `Preprocess` fields for a torchvision weights enum."""
    steps = weights.transforms()
    return {
        "size": steps.crop_size[0],
        "resize": steps.resize_size[0],
        "mean": steps.mean,
        "std": steps.std,
        "interpolation": steps.interpolation.value,
    }


def timm_preprocess(pretrained: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `Preprocess` fields for a timm `pretrained_cfg`."""
    from timm.data import config as data

    timm_data: Any = data
    config = timm_data.resolve_data_config(
        pretrained_cfg=dict(pretrained) or {"input_size": (3, 224, 224)}
    )
    _, *shape = config["input_size"]
    resize = [math.floor(side / config["crop_pct"]) for side in shape]
    mode, padding = config["crop_mode"], None
    if mode == "border":
        padding = tuple(round(255 * each) for each in per_channel(list(config["mean"])))
    elif config["crop_pct"] > 1:
        padding = (0, 0, 0)
    return {
        "size": shape[0] if shape[0] == shape[1] else tuple(shape),
        "resize": resize[0] if shape[0] == shape[1] else tuple(resize),
        "mean": config["mean"],
        "std": config["std"],
        "interpolation": config["interpolation"],
        "squash": mode == "squash",
        "letterbox": mode == "border",
        "round_sides": mode == "center" and resize[0] != resize[1],
        "padding": padding,
        "unknown": () if pretrained else REQUIRED,
    }


class _Library(Architecture):
    """A named architecture. The suffixes @HEIGHTxWIDTH and @grey adapt it to other inputs."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        found = re.fullmatch(r"([^@]*)(?:@([1-9]\d{0,3})x([1-9]\d{0,3}))?(@grey)?", name)
        if not found:
            raise UserError(f"After its name, {name} may have @HEIGHTxWIDTH and then @grey.")
        self.family, self.grey = found[1], bool(found[4])
        self.shape = (int(found[2]), int(found[3])) if found[2] else None

    def for_input(self, shape: tuple[int, int] | None, grey: bool) -> Architecture:
        name = self.family
        if shape := shape or self.shape:
            name += f"@{shape[0]}x{shape[1]}"
        return type(self)(f"{name}@grey" if grey or self.grey else name)

    def _adapt_to_grey(self, network: nn.Module) -> nn.Module:
        if self.grey:
            first = next(each for each in network.modules() if isinstance(each, nn.Conv2d))
            first.in_channels, first.weight = 1, nn.Parameter(first.weight.detach().sum(1, True))
        return network

    def _adapt_size(self, defaults: dict[str, Any]) -> dict[str, Any]:
        if self.shape is None or self.shape in (
            defaults["size"],
            (defaults["size"], defaults["size"]),
        ):
            return defaults
        size = self.shape[0] if self.shape[0] == self.shape[1] else self.shape
        return defaults | {"size": size, "resize": size}


class _Builtin(_Library):
    small = True

    def build(self, outputs: int | None, dropout: float = 0.0) -> nn.Module:
        return self._adapt_to_grey(self._create(outputs or 10, dropout))

    def preprocess(self, pretrained: bool = False) -> dict[str, Any]:
        return super().preprocess() | {"unknown": ("mean", "std")}

    def _create(self, classes: int, dropout: float) -> nn.Module:
        if self.family == "cnn":
            return builtin.small_cnn(classes, dropout)
        if self.family == "resnet18-32":
            self.refuse_dropout(dropout)
            return builtin.resnet18_32(classes)
        depth, widen = map(int, self.family.split("-")[1:])
        if depth < 10 or depth % 6 != 4 or depth > 202 or not 1 <= widen <= 20:
            raise UserError(
                f"{self.name} is no Wide ResNet: its depth is 10, 16, 22, 28, … 202, and its "
                "width 1 to 20, as in wrn-40-2."
            )
        return builtin.wide_resnet(depth, widen, classes, dropout)


class _Torchvision(_Library):
    published = True

    def _create(self, **options: Any) -> nn.Module:
        from torchvision import models

        network: nn.Module = models.get_model(self.family, **options)
        return self._adapt_to_grey(network)

    def _weights(self) -> Any:
        from torchvision import models

        return getattr(models.get_model_weights(self.family), "DEFAULT", None)

    def build(self, outputs: int | None, dropout: float = 0.0) -> nn.Module:
        self.refuse_dropout(dropout)
        # GoogLeNet and Inception are built without auxiliary heads, which the logits don't use.
        options: dict[str, Any] = {}
        if self.family in _RESCALING:
            options = {"init_weights": True, "aux_logits": False}
        if self.shape and self.family.startswith("vit_"):
            options["image_size"] = self.shape[0]
        elif self.shape and self.family.startswith("maxvit_"):
            options["input_size"] = self.shape
        return self._create(num_classes=outputs or 1000, **options)

    def pretrained(self) -> nn.Module:
        if self.family in _RESCALING:
            raise UserError(f"Use timm's pretrained {self.name}, or give {self.name}=CHECKPOINT.")
        try:
            return self._create(weights=self._weights())
        except OSError as error:
            raise _download_error(self.name, error, _url_remedy(self._weights().url)) from error

    def preprocess(self, pretrained: bool = False) -> dict[str, Any]:
        if pretrained:
            return torchvision_preprocess(self._weights())
        size, resize = (299, 342) if self.family == "inception_v3" else (224, 256)
        has_one_size = self.shape or self.family.startswith(("vit_", "maxvit_"))
        unknown = ("mean", "std") if has_one_size else REQUIRED
        return self._adapt_size({"size": size, "resize": resize, **IMAGENET, "unknown": unknown})


class _Timm(_Library):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        try:
            import timm
        except ImportError as error:
            raise UserError(f"{name} needs timm: run `{install_line('timm')}`.") from error
        self._timm: Any = timm
        self._model = self.family.removeprefix("timm:")
        if not timm.is_model(self._model):
            raise unknown("timm model", self._model, timm.list_models())
        try:
            self._config: Any = timm.get_pretrained_cfg(self._model)
        except RuntimeError as error:
            tagged = timm.list_pretrained(self._model.partition(".")[0] + ".*")
            raise unknown("timm model", self._model, tagged) from error
        self.published = bool(self._config and self._config.has_weights)

    def _create(self, **options: Any) -> nn.Module:
        if self.grey:
            options["in_chans"] = 1
        if self.shape:
            options["img_size"] = self.shape[0] if self.shape[0] == self.shape[1] else self.shape
        network: nn.Module = self._timm.create_model(self._model, **options)
        return network

    def build(self, outputs: int | None, dropout: float = 0.0) -> nn.Module:
        try:
            return self._create(num_classes=outputs, **({"drop_rate": dropout} if dropout else {}))
        except (TypeError, ValueError, AssertionError, RuntimeError) as error:
            raise UserError(f"timm cannot build {self.name}: {error}") from error

    def pretrained(self) -> nn.Module:
        if not self.published:
            return super().pretrained()
        try:
            return self._create(pretrained=True)
        except Exception as error:  # the hub's client has no common class for its failures
            repository = self._config.hf_hub_id
            if repository and (gated := gated_remedy(repository, error)):
                raise UserError(f"Could not get the weights of {self.name}. {gated}") from error
            remedy = _hub_cache_remedy(repository) if repository else _url_remedy(self._config.url)
            raise _download_error(self.name, error, remedy) from error

    def preprocess(self, pretrained: bool = False) -> dict[str, Any]:
        defaults = self._adapt_size(timm_preprocess(self._config.to_dict() if self._config else {}))
        # A checkpoint's preprocessing is known only if the name has a tag, as in resnet50.a1_in1k.
        return defaults if pretrained or "." in self._model else defaults | {"unknown": REQUIRED}


def _download_error(name: str, error: Exception, remedy: str) -> UserError:
    return UserError(
        f"Could not get the weights of {name}: {first_line(error)}. Check the connection. "
        f"Without a network, {remedy}."
    )


def _url_remedy(url: str) -> str:
    folder = Path(torch.hub.get_dir(), "checkpoints")
    return f"download {url} on a machine that has one, and copy it into {folder}"


def _hub_cache_remedy(repository: str) -> str:
    from huggingface_hub.constants import HF_HUB_CACHE

    return (
        f"run `hf download {repository} --cache-dir FOLDER` on a machine that has one, and copy "
        f"what that folder holds into {HF_HUB_CACHE}"
    )
