"""Building a network from an ARCH: a built-in, torchvision's, timm's or the user's own."""

import inspect
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from pipeline.models import builtin
from pipeline.models.user_code import UserFunction, is_reference
from store.errors import UserError, unknown

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
RESCALING = ("googlenet", "inception_v3")
"""torchvision's networks whose published weights switch on a transform of the input."""
STRUCTURE = ".module"
"""The suffix of a live module's file in a run's folder."""

_SMALL = {"size": 32, "resize": 32, **IMAGENET}


class Architecture:
    """A family of networks that differ in their number of outputs."""

    small = False
    """Made for small images, and takes any size."""

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def digest(self) -> str:
        """What tells its code from that of other architectures."""
        return self.name

    @property
    def identity(self) -> str:
        """What decides the networks that `build` gives, besides the seed."""
        return self.digest

    def taking(self, shape: tuple[int, int] | None, grey: bool) -> "Architecture":
        """The same family built for other inputs, as far as it can be."""
        return self

    def refuse_dropout(self, dropout: float) -> None:
        if dropout:
            raise UserError(f"{self.name} has no dropout setting. Set dropout to 0.")

    def build(self, outputs: int | None, dropout: float = 0.0) -> nn.Module:
        """A network with new weights; of its usual number of outputs, if none is given."""
        raise NotImplementedError

    def pretrained(self) -> nn.Module:
        """The network with the weights that come with it."""
        raise UserError(f"{self.name} has no weights of its own. Give {self.name}=CHECKPOINT.")

    def preprocess(self, pretrained: bool = False) -> dict[str, Any]:
        """The usual preprocessing, as the fields of a `Preprocess`."""
        return dict(_SMALL)


class _Library(Architecture):
    """NAME, or NAME@HEIGHTxWIDTH and NAME@grey for a network that is built for other inputs."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        found = re.fullmatch(r"([^@]*)(?:@([1-9]\d{0,3})x([1-9]\d{0,3}))?(@grey)?", name)
        if not found:
            raise UserError(f"After its name, {name} may have @HEIGHTxWIDTH and then @grey.")
        self.family, self.grey = found[1], bool(found[4])
        self.shape = (int(found[2]), int(found[3])) if found[2] else None

    def taking(self, shape: tuple[int, int] | None, grey: bool) -> Architecture:
        name = self.family
        if shape := shape or self.shape:
            name += f"@{shape[0]}x{shape[1]}"
        return type(self)(f"{name}@grey" if grey or self.grey else name)

    def _for_grey(self, network: nn.Module) -> nn.Module:
        if self.grey:
            first = next(each for each in network.modules() if isinstance(each, nn.Conv2d))
            first.in_channels, first.weight = 1, nn.Parameter(first.weight.detach().sum(1, True))
        return network

    def _sized(self, usual: dict[str, Any]) -> dict[str, Any]:
        if self.shape is None or self.shape in (usual["size"], (usual["size"], usual["size"])):
            return usual
        size = self.shape[0] if self.shape[0] == self.shape[1] else self.shape
        return usual | {"size": size, "resize": size}


class _Builtin(_Library):
    small = True

    def build(self, outputs: int | None, dropout: float = 0.0) -> nn.Module:
        return self._for_grey(self._create(outputs or 10, dropout))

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
    def _create(self, **options: Any) -> nn.Module:
        from torchvision import models

        network: nn.Module = models.get_model(self.family, **options)
        return self._for_grey(network)

    def _weights(self) -> Any:
        from torchvision import models

        return getattr(models.get_model_weights(self.family), "DEFAULT", None)

    def build(self, outputs: int | None, dropout: float = 0.0) -> nn.Module:
        self.refuse_dropout(dropout)
        # Their auxiliary heads never reach the logits.
        options: dict[str, Any] = {}
        if self.family in RESCALING:
            options = {"init_weights": True, "aux_logits": False}
        if self.shape and self.family.startswith("vit_"):
            options["image_size"] = self.shape[0]
        elif self.shape and self.family.startswith("maxvit_"):
            options["input_size"] = self.shape
        return self._create(num_classes=outputs or 1000, **options)

    def pretrained(self) -> nn.Module:
        if self.family in RESCALING:
            raise UserError(f"Use timm's pretrained {self.name}, or give {self.name}=CHECKPOINT.")
        try:
            return self._create(weights=self._weights())
        except OSError as error:
            raise _no_download(self.name, error) from error

    def preprocess(self, pretrained: bool = False) -> dict[str, Any]:
        if not pretrained:
            size, resize = (299, 342) if self.family == "inception_v3" else (224, 256)
            return self._sized({"size": size, "resize": resize, **IMAGENET})
        steps = self._weights().transforms()
        return {
            "size": steps.crop_size[0],
            "resize": steps.resize_size[0],
            "mean": steps.mean,
            "std": steps.std,
            "interpolation": steps.interpolation.value,
        }


class _Timm(_Library):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        try:
            import timm
        except ImportError as error:
            raise UserError(f"{name} needs timm: run `pip install timm`.") from error
        self._timm: Any = timm
        self._model = self.family.removeprefix("timm:")
        if not timm.is_model(self._model):
            raise unknown("timm model", self._model, timm.list_models())
        try:
            self._config = timm.get_pretrained_cfg(self._model)
        except RuntimeError as error:
            tagged = timm.list_pretrained(self._model.partition(".")[0] + ".*")
            raise unknown("timm model", self._model, tagged) from error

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
        try:
            return self._create(pretrained=True)
        except Exception as error:  # the hub's client has no common class for its failures
            raise _no_download(self.name, error) from error

    def preprocess(self, pretrained: bool = False) -> dict[str, Any]:
        return self._sized(timm_preprocess(self._config.to_dict() if self._config else {}))


class FromFile(Architecture):
    """FILE.py:FUNCTION. It is passed the number of outputs if it has a parameter for that."""

    def __init__(self, name: str) -> None:
        self.code = UserFunction.load(name)
        super().__init__(f"{self.code.path}:{self.code.name}")

    @property
    def digest(self) -> str:
        return self.code.digest

    def build(self, outputs: int | None, dropout: float = 0.0) -> nn.Module:
        self.refuse_dropout(dropout)
        return built_by(self.code, self.code.function, outputs, self.name)

    def pretrained(self) -> nn.Module:
        # The file is run again, since its function may return one network that it made earlier.
        network, again = self.build(None), FromFile(self.name).build(None)
        pairs = zip(network.parameters(), again.parameters(), strict=True)
        if not all(one.equal(other) for one, other in pairs):
            raise UserError(f"{self.name} returns random weights. Give {self.name}=CHECKPOINT.")
        return network


def built_by(
    call: Callable[..., Any], function: Callable[..., Any], outputs: int | None, name: str
) -> nn.Module:
    """The network of a user's function, which `call` calls."""
    parameters = inspect.signature(function).parameters
    names = [each for each in ("num_classes", "n_classes", "classes") if each in parameters]
    network = call(**({names[0]: outputs} if names and outputs else {}))
    if not isinstance(network, nn.Module):
        raise UserError(f"{name} must return a torch.nn.Module, not {type(network)}.")
    if any(map(nn.parameter.is_lazy, network.parameters())):
        raise UserError(f"{name} has lazy layers. Give each its number of inputs.")
    for layer in network.modules():
        # weight_norm leaves a computed weight, which cannot be copied while it has a graph.
        if isinstance(weight := vars(layer).get("weight"), Tensor):
            layer.weight = weight.detach()
    return network


def timm_preprocess(pretrained: Mapping[str, Any]) -> dict[str, Any]:
    """The preprocessing that one of timm's `pretrained_cfg` describes."""
    from timm.data import config as data

    timm_data: Any = data
    config = timm_data.resolve_data_config(
        pretrained_cfg=dict(pretrained) or {"input_size": (3, 224, 224)}
    )
    _, *shape = config["input_size"]
    resize = [max(side, math.floor(side / config["crop_pct"])) for side in shape]
    return {
        "size": shape[0] if shape[0] == shape[1] else tuple(shape),
        "resize": resize[0] if shape[0] == shape[1] else tuple(resize),
        "mean": config["mean"],
        "std": config["std"],
        "interpolation": config["interpolation"],
        "squash": config["crop_mode"] == "squash",
    }


def find_architecture(name: str) -> Architecture:
    """The architecture that an ARCH names."""
    if is_reference(name):
        return FromFile(name)
    if name.endswith(STRUCTURE):
        from pipeline.models.live import FromStructure

        return FromStructure(Path(name))
    if name.startswith("timm:"):
        return _Timm(name)
    family = name.partition("@")[0]
    if family in ("cnn", "resnet18-32") or re.fullmatch(r"wrn-\d{1,9}-\d{1,9}", family):
        return _Builtin(name)
    from torchvision import models

    known = models.list_models(module=models)
    if family not in known:
        remedy = "Other forms are wrn-DEPTH-WIDTH, timm:NAME and FILE.py:FUNCTION."
        raise unknown("architecture", name, ["cnn", "resnet18-32", "wrn-40-2", *known], remedy)
    return _Torchvision(name)


def _no_download(name: str, error: Exception) -> UserError:
    return UserError(f"Could not get the weights of {name}: {error}. Give {name}=CHECKPOINT.")
