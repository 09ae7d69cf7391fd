"""Building a network from an ARCH: a built-in, torchvision's, timm's or the user's own."""

import inspect
import math
import re
from typing import Any

from torch import Tensor, nn

from pipeline.models import builtin
from pipeline.models.user_code import UserFunction, is_reference
from store.errors import UserError, unknown

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
RESCALING = ("googlenet", "inception_v3")
"""torchvision's networks whose published weights switch on a transform of the input."""

_SMALL = {"size": 32, "resize": 32, **IMAGENET}


class Architecture:
    """A family of networks that differ in their number of outputs."""

    small = False
    """Made for small images, and takes any size."""

    def __init__(self, name: str) -> None:
        self.name = name

    def build(self, outputs: int | None, dropout: float = 0.0) -> nn.Module:
        """A network with new weights; of its usual number of outputs, if none is given."""
        raise NotImplementedError

    def pretrained(self) -> nn.Module:
        """The network with the weights that come with it."""
        raise UserError(f"{self.name} has no weights of its own. Give {self.name}=CHECKPOINT.")

    def preprocess(self, pretrained: bool = False) -> dict[str, Any]:
        """The usual preprocessing, as the fields of a `Preprocess`."""
        return dict(_SMALL)


class _Builtin(Architecture):
    small = True

    def build(self, outputs: int | None, dropout: float = 0.0) -> nn.Module:
        classes = outputs or 10
        if self.name == "cnn":
            return builtin.small_cnn(classes, dropout)
        if self.name == "resnet18-32":
            _refuse_dropout(self.name, dropout)
            return builtin.resnet18_32(classes)
        depth, widen = map(int, self.name.split("-")[1:])
        if depth < 10 or depth % 6 != 4 or depth > 202 or not 1 <= widen <= 20:
            raise UserError(
                f"{self.name} is no Wide ResNet: its depth is 10, 16, 22, 28, … 202, and its "
                "width 1 to 20, as in wrn-40-2."
            )
        return builtin.wide_resnet(depth, widen, classes, dropout)


class _Torchvision(Architecture):
    def _create(self, **options: Any) -> nn.Module:
        from torchvision import models

        network: nn.Module = models.get_model(self.name, **options)
        return network

    def _weights(self) -> Any:
        from torchvision import models

        return getattr(models.get_model_weights(self.name), "DEFAULT", None)

    def build(self, outputs: int | None, dropout: float = 0.0) -> nn.Module:
        _refuse_dropout(self.name, dropout)
        # Their auxiliary heads never reach the logits.
        options = {"init_weights": True, "aux_logits": False} if self.name in RESCALING else {}
        return self._create(num_classes=outputs or 1000, **options)

    def pretrained(self) -> nn.Module:
        if self.name in RESCALING:
            raise UserError(f"Use timm's pretrained {self.name}, or give {self.name}=CHECKPOINT.")
        try:
            return self._create(weights=self._weights())
        except OSError as error:
            raise _no_download(self.name, error) from error

    def preprocess(self, pretrained: bool = False) -> dict[str, Any]:
        if not pretrained:
            size, resize = (299, 342) if self.name == "inception_v3" else (224, 256)
            return {"size": size, "resize": resize, **IMAGENET}
        steps = self._weights().transforms()
        return {
            "size": steps.crop_size[0],
            "resize": steps.resize_size[0],
            "mean": steps.mean,
            "std": steps.std,
            "interpolation": steps.interpolation.value,
        }


class _Timm(Architecture):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        try:
            import timm
        except ImportError as error:
            raise UserError(f"{name} needs timm: run `pip install timm`.") from error
        self._timm: Any = timm
        self._model = name.removeprefix("timm:")
        if not timm.is_model(self._model):
            raise unknown("timm model", self._model, timm.list_models())
        try:
            self._config = timm.get_pretrained_cfg(self._model)
        except RuntimeError as error:
            tagged = timm.list_pretrained(self._model.partition(".")[0] + ".*")
            raise unknown("timm model", self._model, tagged) from error

    def build(self, outputs: int | None, dropout: float = 0.0) -> nn.Module:
        options = {"drop_rate": dropout} if dropout else {}
        network: nn.Module = self._timm.create_model(self._model, num_classes=outputs, **options)
        return network

    def pretrained(self) -> nn.Module:
        try:
            network: nn.Module = self._timm.create_model(self._model, pretrained=True)
        except Exception as error:  # the hub's client has no common class for its failures
            raise _no_download(self.name, error) from error
        return network

    def preprocess(self, pretrained: bool = False) -> dict[str, Any]:
        config = self._timm.data.resolve_data_config(
            pretrained_cfg=self._config.to_dict() if self._config else {"input_size": (3, 224, 224)}
        )
        _, height, size = config["input_size"]
        if height != size or config["crop_mode"] not in ("center", "squash"):
            raise UserError(f"{self.name} needs a crop that is not a centre square. Pick another.")
        return {
            "size": size,
            "resize": max(size, math.floor(size / config["crop_pct"])),
            "mean": config["mean"],
            "std": config["std"],
            "interpolation": config["interpolation"],
            "squash": config["crop_mode"] == "squash",
        }


class FromFile(Architecture):
    """FILE.py:FUNCTION. It is passed the number of outputs if it has a parameter for that."""

    def __init__(self, name: str) -> None:
        self.code = UserFunction.load(name)
        super().__init__(f"{self.code.path}:{self.code.name}")

    def build(self, outputs: int | None, dropout: float = 0.0) -> nn.Module:
        _refuse_dropout(self.name, dropout)
        parameters = inspect.signature(self.code.function).parameters
        names = [name for name in ("num_classes", "n_classes", "classes") if name in parameters]
        network = self.code(**({names[0]: outputs} if names and outputs else {}))
        if not isinstance(network, nn.Module):
            raise UserError(f"{self.name} must return a torch.nn.Module, not {type(network)}.")
        if any(map(nn.parameter.is_lazy, network.parameters())):
            raise UserError(f"{self.name} has lazy layers. Give each its number of inputs.")
        for layer in network.modules():
            # weight_norm leaves a computed weight, which cannot be copied while it has a graph.
            if isinstance(weight := vars(layer).get("weight"), Tensor):
                layer.weight = weight.detach()
        return network

    def pretrained(self) -> nn.Module:
        network, again = self.build(None), self.build(None)
        pairs = zip(network.parameters(), again.parameters(), strict=True)
        if not all(one.equal(other) for one, other in pairs):
            raise UserError(f"{self.name} returns random weights. Give {self.name}=CHECKPOINT.")
        return network


def find_architecture(name: str) -> Architecture:
    """The architecture that an ARCH names."""
    if is_reference(name):
        return FromFile(name)
    if name.startswith("timm:"):
        return _Timm(name)
    if name in ("cnn", "resnet18-32") or re.fullmatch(r"wrn-\d{1,9}-\d{1,9}", name):
        return _Builtin(name)
    from torchvision import models

    known = models.list_models(module=models)
    if name not in known:
        remedy = "Other forms are wrn-DEPTH-WIDTH, timm:NAME and FILE.py:FUNCTION."
        raise unknown("architecture", name, ["cnn", "resnet18-32", "wrn-40-2", *known], remedy)
    return _Torchvision(name)


def _refuse_dropout(name: str, dropout: float) -> None:
    if dropout:
        raise UserError(f"{name} has no dropout setting. Set dropout to 0.")


def _no_download(name: str, error: Exception) -> UserError:
    return UserError(f"Could not get the weights of {name}: {error}. Give {name}=CHECKPOINT.")
