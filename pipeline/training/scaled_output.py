"""The scaled form of `bayes-oe`, in which the network's output is u = S·z.

The curation likelihood's labelled term is a softmax over S·z. A network that gives z has logits
S times smaller than usual, so its lower layers get a fraction of their usual gradient against the
same weight decay. One that gives u trains like any classifier. Stored members always give z.
"""

import math

import torch
from torch import nn

from pipeline.models.checkpoints import Weights
from pipeline.models.network import logits_in, probe_images
from pipeline.models.spec import NetworkSpec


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
            outputs.append(logits_in(body(probe_images(spec.preprocess)), spec.logits_at))
    after, before = outputs
    return spec.head_gives_logits and torch.allclose(after, before / 2, rtol=1e-4, atol=0)


def starting_bias(annotators: int, classes: int) -> float:
    """The c at which a uniform prediction is undefined at odds of about 40 to 1.

    At c = 0 those odds are about C^(S − 1), and every image of a new network is undefined.
    """
    return round(math.log(40) - (annotators - 1) * math.log(classes), 1)
