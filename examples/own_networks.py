"""From two networks and DataLoaders in a training script to a detector. It downloads nothing.

The networks learn the digits 0 to 5. The digits 6 to 9 are the OOD data that they should flag.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from pipeline import Project

torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
labels = torch.tensor(digits.target)
known = labels < 6
train, calibration, test = random_split(
    TensorDataset(images[known], labels[known]), [0.5, 0.25, 0.25]
)
unseen = TensorDataset(images[~known])


def trained_network() -> nn.Module:
    """Train a network with an ordinary PyTorch loop."""
    network = nn.Sequential(
        nn.Conv2d(1, 16, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(576, 32),
        nn.ReLU(),
        nn.Linear(32, 6),
    )
    optimiser = torch.optim.Adam(network.parameters(), 0.003)
    for _ in range(15):
        for batch, targets in DataLoader(train, 32, shuffle=True):
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(batch), targets).backward()
            optimiser.step()
    return network


project = Project("digits.duckdb")
networks = [trained_network(), trained_network()]
run = project.register("digits", networks, size=8, mean=0, std=1, overwrite=True)
run.score(id=DataLoader(test, 64), ood={"6 to 9": unseen}, fit=train, calibration=calibration)

print(run.metrics(member=None).nlargest(5, "auroc")[["score", "auroc", "fpr95_id_pos"]])
run.plot.roc().write_html("roc.html")

print(run.calibrate("avg_fused", false_alarm=0.05))
detector = run.export("detector", "avg_fused", overwrite=True)
print(f"Strangers flagged: {detector.detect(unseen).ood.mean():.0%}")
