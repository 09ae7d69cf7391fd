"""A backbone with a head of our own. Stored structures name this class."""

from collections.abc import Sequence

from torch import Tensor, nn

from pipeline.models.network import as_rows, select_logits


class WithHead(nn.Module):
    """A head on the embedding that a backbone returns, under the keys `at` if it has any."""

    def __init__(
        self, backbone: nn.Module, head: nn.Module, at: Sequence[str | int] | None = None
    ) -> None:
        super().__init__()
        self.backbone, self.head, self.at = backbone, head, at

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(as_rows(select_logits(self.backbone(images), self.at)))
        return logits
