"""A backbone with a new head. Stored pickles name `WithHead`: never move or rename it."""

from collections.abc import Sequence

from torch import Tensor, nn

from pipeline.models.network import as_rows, select_logits


class WithHead(nn.Module):
    """Applies `head` to a backbone's embedding. `at` is the embedding's path in the output."""

    def __init__(
        self, backbone: nn.Module, head: nn.Module, at: Sequence[str | int] | None = None
    ) -> None:
        super().__init__()
        self.backbone, self.head, self.at = backbone, head, at

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(as_rows(select_logits(self.backbone(images), self.at)))
        return logits
