"""A small store with every opt-in score, whose networks classify their images rightly."""

import numpy as np
import torch

from tests import samples
from tests.bundles import command

CENTROIDS = """
import torch


class Centroids:
    candidates = {"power": [1, 2, 4]}

    def __init__(self, power=2):
        self.power = power

    def fit(self, features, labels):
        self.means = torch.stack([features[labels == c].mean(0) for c in labels.unique()])

    def __call__(self, features):
        return (features[:, None] - self.means).abs().pow(self.power).sum(-1).amin(-1)
"""


def write_store(folder, *flags):
    """Two members, with id, calibration, fit and two OOD sets. Returns the networks."""
    networks, models = samples.write_models(folder)
    images, labels = samples.make_images(60, seed=3)
    for seed, network in enumerate(networks):
        features = network.features(samples.as_input(images))
        means = torch.stack([features[labels == each].mean(0) for each in range(3)])
        network.fc.weight.copy_(6 * (means - means.mean(0)))
        network.fc.bias.copy_(3 - (network.fc.weight * (means + means.mean(0))).sum(1) / 2)
        torch.save(network.state_dict(), folder / f"m{seed}.pt")
    for name, seed in (("near", 4), ("far", 5)):
        # Tinted ID images, which no score tells apart with ease.
        write_shifted(folder / f"{name}.npy", seed)
    database = folder / "ood.duckdb"
    command(database, "register", "run", *models, "--classes", "a,b,c")
    command(
        database, "score", "run", *flags,
        "--id", samples.write_npz(folder / "id.npz", 30, seed=1),
        "--calibration", samples.write_npz(folder / "held.npz", 60, seed=2),
        "--fit", samples.write_npz(folder / "fit.npz", 150, seed=3),
        "--ood", folder / "near.npy", "--ood", folder / "far.npy",
    )  # fmt: skip
    return networks


def write_shifted(path, seed):
    images, _ = samples.make_images(24, seed)
    np.save(
        path, (images * np.random.default_rng(seed).uniform(0.7, 1, (24, 1, 1, 3))).astype(np.uint8)
    )
