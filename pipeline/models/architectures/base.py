"""The interface of an architecture."""

from typing import Any

from torch import nn

from pipeline.data.preprocess import REQUIRED
from store.errors import UserError

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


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

    def for_input(self, shape: tuple[int, int] | None, grey: bool) -> "Architecture":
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
