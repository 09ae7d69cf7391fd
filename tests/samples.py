"""Tiny image sets and networks for tests of the command line."""

import os
import runpy
import sys
from pathlib import Path

import numpy as np
from PIL import Image

COMMAND = [sys.executable, "-P", "-c", "from pipeline.cli import main; main()"]
"""`ood-pipeline`, for tests that need a process of their own."""
ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "OMP_NUM_THREADS": "1"}

PREPROCESS = ["--size", 16, "--mean", 0.5, "--std", 0.25]

NETS = """
import torch
from torch import nn


class Tiny(nn.Module):
    def __init__(self, num_classes=3):
        super().__init__()
        self.conv = nn.Conv2d(3, 12, 3, padding=1)
        self.bn = nn.BatchNorm2d(12)
        self.fc = nn.Linear(12, num_classes)

    def features(self, x):
        return torch.relu(self.bn(self.conv(x))).mean((2, 3))

    def forward(self, x):
        return self.fc(self.features(x))
"""

TRANSFORMER = """
import torch
from torch import nn


class Transformer(nn.Module):
    def __init__(self, num_classes=3):
        super().__init__()
        self.embed, self.fc = nn.Conv2d(3, 32, 2, 2), nn.Linear(32, num_classes)
        self.qkv = nn.Linear(32, 96)
        self.mlp = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x):
        x = self.embed(x).flatten(2).transpose(1, 2)
        q, k, v = self.qkv(x).chunk(3, -1)
        x = x + (q @ k.transpose(1, 2) / 6).softmax(-1) @ v
        return self.fc((x + self.mlp(x)).mean(1))


def seeded():
    torch.manual_seed(0)
    return Transformer().eval().requires_grad_(False)
"""


def make_images(count, seed=0, size=16, classes=3):
    """Noisy images whose class is their brightest channel, and their labels."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % classes
    images = rng.integers(0, 120, (count, size, size, 3)) + rng.integers(0, 30, (count, 1, 1, 3))
    images[np.arange(count), :, :, labels % 3] += 100
    return images.astype(np.uint8), labels


def write_npz(path, count=60, seed=0, size=16, names=("a", "b", "c")):
    images, labels = make_images(count, seed, size, len(names))
    np.savez(path, images=images, labels=labels, classes=np.array(names))
    return path


def write_noise(path, count=40, seed=100, size=16):
    rng = np.random.default_rng(seed)
    np.save(path, rng.integers(0, 256, (count, size, size, 3), dtype=np.uint8))
    return path


def write_folder(folder, images, names):
    """Each image as a PNG at its relative name."""
    for image, name in zip(images, names, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / name)
    return folder


def tiny_network(seed, classes=3):
    """The network of NETS with seeded weights and BatchNorm statistics, in eval mode."""
    import torch

    # As in a notebook. Without a name, each pickling would search every imported module for it.
    names = {"__name__": "__main__"}
    exec(NETS, names)
    torch.manual_seed(seed)
    network = names["Tiny"](classes).eval().requires_grad_(False)
    network.bn.running_mean.normal_(0, 0.2)
    network.bn.running_var.uniform_(0.5, 1.5)
    network.fc.weight.mul_(8)
    network.fc.bias.add_(6)
    return network


def write_models(folder, members=2, classes=3):
    """nets.py and checkpoints. Returns the networks, and the flags that register them."""
    import torch

    (folder / "nets.py").write_text(NETS)
    networks, flags = [tiny_network(seed, classes) for seed in range(members)], []
    for seed, network in enumerate(networks):
        torch.save(network.state_dict(), folder / f"m{seed}.pt")
        flags += ["--model", f"{folder}/nets.py:Tiny={folder}/m{seed}.pt"]
    return networks, [*flags, *PREPROCESS]


def write_backbone(folder):
    """A file with a seeded network. Returns its ARCH."""
    seeded = "\n\ndef seeded():\n    torch.manual_seed(0)\n    return Tiny()\n"
    (folder / "backbone.py").write_text(NETS + seeded)
    return f"{folder}/backbone.py:seeded"


def write_transformer(folder):
    """A file with a seeded network that int8 applies to. Returns the network and its ARCH."""
    (folder / "transformer.py").write_text(TRANSFORMER)
    return runpy.run_path(f"{folder}/transformer.py")["seeded"](), f"{folder}/transformer.py:seeded"


def as_input(images):
    """uint8 NHWC images as PREPROCESS would normalise them, by plain arithmetic."""
    import torch

    return (torch.tensor(np.asarray(images)).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
