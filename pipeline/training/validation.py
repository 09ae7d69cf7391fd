"""Accuracy on held-out images after each epoch. It changes nothing about the training."""

from dataclasses import dataclass

import numpy as np
import torch

from pipeline.data.batches import in_batches
from pipeline.data.classes import Labels
from pipeline.data.source import Indices
from pipeline.training.feeds import DICE, BatchDraw, CropFeed
from pipeline.training.learner import Learner, settled_statistics


@dataclass(frozen=True)
class Validator:
    """The validation images, preprocessed as for scoring."""

    feed: CropFeed
    labels: Labels
    batch_size: int
    rows: Indices
    """The images that count."""

    def accuracy(self, learner: Learner, new_norms: list[str]) -> float:
        """Of the network as it would be saved now."""
        parts = [self.rows[each] for each in in_batches(0, len(self.rows), self.batch_size)]
        steps = [BatchDraw(indices, np.zeros((len(indices), DICE))) for indices in parts]
        settled = settled_statistics(learner.body, new_norms)
        predictions = []
        learner.eval()
        with torch.no_grad():
            for pixels in self.feed.batches(steps):
                statistics = {name: value.to(pixels.device) for name, value in settled.items()}
                predictions.append(learner.logits(pixels, buffers=statistics).argmax(-1).cpu())
        learner.train()
        return float((torch.cat(predictions).numpy() == self.labels[self.rows]).mean())
