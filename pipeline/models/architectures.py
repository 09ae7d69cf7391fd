"""Building a network from an ARCH: a library's, a Hugging Face model or the user's own."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from pipeline.data.preprocess import REQUIRED
from pipeline.models.user_code import UserFunction, is_reference
from store.errors import UserError

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
HUB = "hf:"
KEPT_CONFIG = ".hf.json"
"""The suffix of a Hugging Face model's config in a run's folder."""
STRUCTURE = ".module"
"""The suffix of a live module's file in a run's folder."""


class Architecture:
    """A family of networks that differ in their number of outputs."""

    small = False
    """Made for small images, and takes any size."""
    published = False
    """Its makers offer weights, whose preprocessing is known."""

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

    @property
    def class_names(self) -> list[str] | None:
        """Those of its own weights' outputs, if it knows them."""
        return None

    def check_own_head(self) -> None:
        """Raise if the head that it comes with is known not to pick one class for each image."""

    def taking(self, shape: tuple[int, int] | None, grey: bool) -> "Architecture":
        """The same family built for other inputs, as far as it can be."""
        return self

    def refuse_dropout(self, dropout: float) -> None:
        if dropout:
            raise UserError(f"{self.name} has no dropout setting. Set dropout to 0.")

    def build(self, outputs: int | None, dropout: float = 0.0) -> nn.Module:
        """A network with new weights; of its usual number of outputs, if none is given."""
        raise NotImplementedError

    def blank(self, outputs: int | None) -> nn.Module:
        """A network whose weights are all about to be replaced, and so may be anything."""
        return self.build(outputs)

    def pretrained(self) -> nn.Module:
        """The network with the weights that come with it."""
        raise UserError(f"{self.name} has no weights of its own. Give {self.name}=CHECKPOINT.")

    def preprocess(self, pretrained: bool = False) -> dict[str, Any]:
        """The usual preprocessing, as the fields of a `Preprocess`.

        Its `unknown` lists the settings that cannot be assumed for weights that are trained.
        """
        return {"size": 32, "resize": 32, **IMAGENET, "unknown": REQUIRED}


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


def find_architecture(name: str) -> Architecture:
    """The architecture that an ARCH names."""
    if is_reference(name):
        return FromFile(name)
    if name.endswith(STRUCTURE):
        from pipeline.models.live import FromStructure

        return FromStructure(Path(name))
    if name.endswith(KEPT_CONFIG) or name.startswith(HUB):
        from pipeline.models.hub import FromConfig, FromHub

        return FromHub(name) if name.startswith(HUB) else FromConfig.read(Path(name))
    from pipeline.models.libraries import from_a_library

    return from_a_library(name)
