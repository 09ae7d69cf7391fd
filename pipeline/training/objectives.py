"""The losses. Each takes the logits of a batch's labelled images, and those of its outliers."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, nll_loss

from pipeline.scores.curation import curated_log_likelihood


class CrossEntropy(nn.Module):
    """The plain classification loss."""

    def forward(self, logits: Tensor, labels: Tensor, outliers: Tensor) -> Tensor:
        return cross_entropy(logits, labels)


class OutlierExposure(nn.Module):
    """Cross-entropy + λ · mean(LSE(z) − mean z) on the outliers (Hendrycks et al., 2018)."""

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, logits: Tensor, labels: Tensor, outliers: Tensor) -> Tensor:
        to_uniform = outliers.logsumexp(-1) - outliers.mean(-1)
        return cross_entropy(logits, labels) + self.weight * to_uniform.mean()


class Curation(nn.Module):
    """Minus Eq. 10 of Wang & Aitchison (2021), with c learned.

    With `scaled_output` the network gives u = S·z, and a temperature of 1 is untempered.
    Otherwise it gives z, and the loss is divided by S, since at c = 0 its labelled term is S times
    the cross-entropy. A temperature of 1/S is then untempered.
    """

    def __init__(self, annotators: int, weight: float, bias: float, scaled_output: bool) -> None:
        super().__init__()
        self.annotators, self.weight, self.scaled_output = annotators, weight, scaled_output
        self.bias = nn.Parameter(torch.tensor(float(bias)))

    def forward(self, logits: Tensor, labels: Tensor, outliers: Tensor) -> Tensor:
        outputs = torch.cat([logits, outliers])
        z = outputs / self.annotators if self.scaled_output else outputs
        both = curated_log_likelihood(z, self.annotators, self.bias)
        labelled, undefined = both[: len(labels), 1:], both[len(labels) :, 0]
        loss = nll_loss(labelled, labels) - self.weight * undefined.mean()
        return loss if self.scaled_output else loss / self.annotators
