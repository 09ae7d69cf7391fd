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

_PRECISION_RANGE = (1e-12, 1e12)


@dataclass(frozen=True)
class LastLayer:
    """A linear layer in float64, for which logits = to_classes · (weight · h + bias)."""

    weight: Tensor
    bias: Tensor | None
    to_classes: Tensor
    """The identity matrix, unless a single logit represents two classes."""

    def logits(self, features: Tensor) -> Tensor:
        outputs = torch.nn.functional.linear(features, self.weight, self.bias)
        return outputs @ self.to_classes.T


@dataclass(frozen=True)
class Factor:
    """The eigendecomposition of a Kronecker factor, with the eigenvectors in columns."""

    values: Tensor
    vectors: Tensor

    @classmethod
    def of(cls, matrix: Tensor) -> Self:
        values, vectors = torch.linalg.eigh(matrix)
        return cls(values.clamp(min=0), vectors)


class Posterior:
    """A layer's Laplace posterior, fitted in one pass over the training images' features."""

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
        """Return the prior precision δ that maximises the marginal likelihood.

        For curvatures λ and trained parameters θ, its derivative has the sign of
        Σ λ/(λ + δ) − δ‖θ‖², which falls as δ grows, and so has one root.
        """
        weight, bias = self.layer.weight, self.layer.bias
        curvatures = self.outputs.values.outer(self.inputs.values).flatten()
        squared_norm = float(weight.square().sum())
        if bias is not None:
            curvatures = torch.cat([curvatures, self.outputs.values])
            squared_norm += float(bias.square().sum())

        def slope(log_precision: float) -> float:
            precision = math.exp(log_precision)
            return float((curvatures / (curvatures + precision)).sum()) - precision * squared_norm

        low, high = map(math.log, _PRECISION_RANGE)
        if slope(low) <= 0:
            return _PRECISION_RANGE[0]
        return _PRECISION_RANGE[1] if slope(high) >= 0 else math.exp(brentq(slope, low, high))

    def sample(self, generator: np.random.Generator) -> LastLayer:
        """Sample a layer, leaving out the component that shifts all logits equally.

        The data does not constrain that shift, and it changes no probability. Sampled from the
        prior, it would only add noise to scores such as energy.
        """
        layer, left, right = self.layer, self.outputs.vectors, self.inputs.vectors
        noise = torch.from_numpy(generator.standard_normal(tuple(layer.weight.shape)))
        precisions = self.outputs.values.outer(self.inputs.values) + self.prior_precision
        # The symmetric square root does not depend on which eigenvectors the library returns.
        step = left @ ((left.T @ noise @ right) / precisions.sqrt()) @ right.T
        weight, bias = layer.weight + _centre(step), layer.bias
        if bias is not None:
            noise = torch.from_numpy(generator.standard_normal(len(bias)))
            step = left @ ((left.T @ noise) / (self.outputs.values + self.prior_precision).sqrt())
            bias = bias + _centre(step)
        return LastLayer(weight, bias, layer.to_classes)


def _centre(step: Tensor) -> Tensor:
    """Subtract the mean over the outputs. A single logit is already a difference of two."""
    return step - step.mean(0) if len(step) > 1 else step
