"""The losses. Each takes the logits of a batch's labelled images, and those of its outliers."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, nll_loss

from pipeline.models.checkpoints import Weights
from pipeline.models.network import probe_images, select_logits
from pipeline.models.spec import NetworkSpec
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


def with_head_times(weights: Weights, head: str | None, factor: float) -> Weights:
    """The weights of the network whose linear `head` gives `factor` times its output."""
    prefix = f"{head}." if head else ""
    names = {f"{prefix}weight", f"{prefix}bias"} & weights.keys()
    return weights | {name: weights[name] * factor for name in names}


def head_scales_logits(body: nn.Module, spec: NetworkSpec) -> bool:
    """Whether `with_head_times` scales this network's logits, as it doesn't a cosine head's."""
    body.eval()
    outputs = []
    with torch.no_grad():
        # Both factors are exact, so the weights end as they were.
        for factor in (0.5, 2.0):
            body.load_state_dict(with_head_times(body.state_dict(), spec.head, factor))
            outputs.append(select_logits(body(probe_images(spec.preprocess)), spec.logits_at))
    after, before = outputs
    return spec.head_gives_logits and torch.allclose(after, before / 2, rtol=1e-4, atol=0)


def starting_bias(annotators: int, classes: int) -> float:
    """The c at which a uniform prediction is undefined at odds of about 40 to 1.

    At c = 0 those odds are about C^(S − 1), and every image of a new network is undefined.
    """
    return round(math.log(40) - (annotators - 1) * math.log(classes), 1)


def returns_logits(spec: NetworkSpec) -> bool:
    """Whether the network itself returns one logit for each class, as the objectives need."""
    changed = spec.keep or spec.ends_in_softmax or spec.activation or spec.one_logit
    return not changed and spec.embedding != "output"
