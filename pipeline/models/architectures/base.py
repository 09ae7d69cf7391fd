"""The base class of all architectures."""

from typing import Any

from torch import nn

from pipeline.data.preprocess import REQUIRED
from store.errors import UserError

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


class Architecture:
    """Builds networks of one design, with any number of outputs."""

    small = False
    """Whether it is designed for small images and accepts any size."""
    published = False
    """Whether pretrained weights with known preprocessing are available."""

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def digest(self) -> str:
        """Identifies the architecture's code. It is part of each member's digest."""
        return self.name

    @property
    def backbone_digest(self) -> str:
        """Identifies the code below the head, whatever the number of classes."""
        return self.digest

    @property
    def identity(self) -> str:
        """Identifies everything that determines the result of `build`, except the seed."""
        return self.digest

    @property
    def class_names(self) -> list[str] | None:
        """The class names of the pretrained weights, if known."""
        return None

    def check_own_head(self) -> None:
        """Raise if the pretrained head is known not to be a single-label classifier."""

    def for_input(self, shape: tuple[int, int] | None, grey: bool) -> "Architecture":
        """Return a variant for another image shape or for grey images, or `self` if none."""
        return self

    def refuse_dropout(self, dropout: float) -> None:
        if dropout:
            raise UserError(f"{self.name} has no dropout setting. Set dropout to 0.")

    def build(self, outputs: int | None, dropout: float = 0.0) -> nn.Module:
        """Build a newly initialised network. `outputs=None` means the default number."""
        raise NotImplementedError

    def blank(self, outputs: int | None) -> nn.Module:
        """Build a network to load weights into. It may skip initialisation."""
        return self.build(outputs)

    def pretrained(self) -> nn.Module:
        """Build the network with its pretrained weights."""
        raise UserError(
            f"{self.name} has no weights of its own. Choose a network that has, or give "
            f"`register` {self.name}=CHECKPOINT."
        )

    def preprocess(self, pretrained: bool = False) -> dict[str, Any]:
        """Return the default preprocessing, as fields of a `Preprocess`.

        The field `unknown` lists the settings that are mere placeholders for trained weights.
        """
        return {"size": 32, "resize": 32, **IMAGENET, "unknown": REQUIRED}
