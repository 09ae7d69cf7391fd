"""The training losses.

Each is a module that takes the logits of a batch's labelled images, their labels, and the logits of
its outliers. To add one, write it here and return it from `make_objective`.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, nll_loss

from pipeline.models.checkpoints import Weights
from pipeline.models.network import probe_images, select_logits
from pipeline.models.spec import NetworkSpec
from pipeline.scores.curation import curated_log_likelihood
from pipeline.training.settings import TrainSettings


def make_objective(settings: TrainSettings) -> nn.Module:
    """Return the loss of the training method."""
    if settings.method == "oe":
        return OutlierExposure(settings.outlier_weight)
    if settings.method == "bayes-oe":
        return Curation(
            settings.annotators,
            settings.outlier_weight,
            settings.undef_bias,
            settings.scaled_output,
        )
    return CrossEntropy()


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
    """The negative curation log-likelihood (Wang & Aitchison, 2021, Eq. 10), with its bias c.

    Its labelled term is a softmax over S·z, for S annotators. A network that outputs z has logits S
    times smaller than usual, and underfits at the usual weight decay. So there are two forms:

    - With `scaled_output`, the network outputs u = S·z and trains like any classifier. A
      temperature of 1 is untempered. The last layer is divided by S on saving, so that stored
      members always output z.
    - Otherwise it outputs z, and the loss is divided by S, since at c = 0 the labelled term is
      S times the cross-entropy. A temperature of 1/S is untempered.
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


def returns_logits(spec: NetworkSpec) -> bool:
    """Whether the network itself returns one logit for each class, as the losses need."""
    changed = spec.keep or spec.ends_in_softmax or spec.activation or spec.one_logit
    return not changed and spec.embedding != "output"


def scale_head(weights: Weights, head: str | None, factor: float) -> Weights:
    """Return the weights with the linear layer `head` multiplied by `factor`."""
    prefix = f"{head}." if head else ""
    names = {f"{prefix}weight", f"{prefix}bias"} & weights.keys()
    return weights | {name: weights[name] * factor for name in names}


def head_scales_logits(body: nn.Module, spec: NetworkSpec) -> bool:
    """Whether `scale_head` scales the logits of this network. A cosine head ignores it."""
    body.eval()
    outputs = []
    with torch.no_grad():
        # Powers of two are exact, so the second factor restores the weights.
        for factor in (0.5, 2.0):
            body.load_state_dict(scale_head(body.state_dict(), spec.head, factor))
            outputs.append(select_logits(body(probe_images(spec.preprocess)), spec.logits_at))
    after, before = outputs
    return spec.head_gives_logits and torch.allclose(after, before / 2, rtol=1e-4, atol=0)


def initial_undef_bias(annotators: int, classes: int) -> float:
    """Return the bias c at which a uniform prediction is "undefined" at odds of about 40 to 1.

    At c = 0 those odds are about C^(S − 1) for C classes, so an untrained network would call every
    image undefined.
    """
    return round(math.log(40) - (annotators - 1) * math.log(classes), 1)
