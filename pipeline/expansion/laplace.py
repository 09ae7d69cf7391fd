"""The last layer's Laplace posterior, with Kronecker factors (Daxberger et al., 2021).

Over N images with features h and probabilities p, let G = Σ (diag p − p pᵀ) and A = Σ h hᵀ / N.
The posterior's mean is the trained layer. Its precision is G ⊗ A + δI for the weights and G + δI
for the biases, where δ is the prior's. No matrix is larger than G or A.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.optimize import brentq
from torch import Tensor

_PRECISIONS = (1e-12, 1e12)


@dataclass(frozen=True)
class LastLayer:
    """A linear layer in float64, for which logits = to_classes · (weight · h + bias)."""

    weight: Tensor
    bias: Tensor | None
    to_classes: Tensor
    """The identity, unless one output stands for two classes."""

    def logits(self, features: Tensor) -> Tensor:
        outputs = torch.nn.functional.linear(features, self.weight, self.bias)
        return outputs @ self.to_classes.T


@dataclass(frozen=True)
class Factor:
    """A symmetric matrix as its eigenvalues, and its eigenvectors in columns."""

    values: Tensor
    vectors: Tensor

    @classmethod
    def of(cls, matrix: Tensor) -> Self:
        values, vectors = torch.linalg.eigh(matrix)
        return cls(values.clamp(min=0), vectors)


class Posterior:
    """The posterior of a layer, from one pass over the features of its training images."""

    def __init__(self, layer: LastLayer, shards: Iterable[Tensor]) -> None:
        classes, width, samples = len(layer.to_classes), layer.weight.shape[1], 0
        curvature = layer.weight.new_zeros(classes, classes)
        squares = layer.weight.new_zeros(width, width)
        for shard in shards:
            features = shard.double()
            p = layer.logits(features).softmax(-1)
            curvature += p.sum(0).diag() - p.T @ p
            squares += features.T @ features
            samples += len(features)
        self.layer = layer
        self.outputs = Factor.of(layer.to_classes.T @ curvature @ layer.to_classes)
        self.inputs = Factor.of(squares / samples)
        self.prior_precision = self._best_precision()

    def _best_precision(self) -> float:
        """The δ that maximises the marginal likelihood.

        For curvatures λ and trained parameters θ, its derivative has the sign of
        Σ λ/(λ + δ) − δ‖θ‖², which falls as δ grows, and so has one root.
        """
        weight, bias = self.layer.weight, self.layer.bias
        curvatures = self.outputs.values.outer(self.inputs.values).flatten()
        size = float(weight.square().sum())
        if bias is not None:
            curvatures = torch.cat([curvatures, self.outputs.values])
            size += float(bias.square().sum())

        def slope(log_precision: float) -> float:
            precision = math.exp(log_precision)
            return float((curvatures / (curvatures + precision)).sum()) - precision * size

        low, high = map(math.log, _PRECISIONS)
        if slope(low) <= 0:
            return _PRECISIONS[0]
        return _PRECISIONS[1] if slope(high) >= 0 else math.exp(brentq(slope, low, high))

    def draw(self, generator: np.random.Generator) -> LastLayer:
        """One layer from the posterior, but for a shift of all logits alike.

        No data bears on that shift, and it changes no probability. Drawn from the prior, it would
        only be noise in the scores of the logits' size, such as energy.
        """
        layer, left, right = self.layer, self.outputs.vectors, self.inputs.vectors
        noise = torch.from_numpy(generator.standard_normal(tuple(layer.weight.shape)))
        precisions = self.outputs.values.outer(self.inputs.values) + self.prior_precision
        # The symmetric root, which is the same whichever eigenvectors a library picks.
        step = left @ ((left.T @ noise @ right) / precisions.sqrt()) @ right.T
        weight, bias = layer.weight + _centred(step), layer.bias
        if bias is not None:
            noise = torch.from_numpy(generator.standard_normal(len(bias)))
            step = left @ ((left.T @ noise) / (self.outputs.values + self.prior_precision).sqrt())
            bias = bias + _centred(step)
        return LastLayer(weight, bias, layer.to_classes)


def _centred(step: Tensor) -> Tensor:
    """A single output is a difference of logits already."""
    return step - step.mean(0) if len(step) > 1 else step
