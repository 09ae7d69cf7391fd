"""The smallest classifier of timm's and torchvision's families, against their own forward pass.

A few run by default. OOD_FAMILIES=all runs every family, and OOD_FAMILIES=timm:vit,resnet some.
"""

import os
import random
import re
import warnings

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torchvision import models

from pipeline import UserError
from tests.pipeline.models.checking import assert_near, outputs_of

timm = pytest.importorskip("timm")

CLASSES = 7
QUICK = ["timm:ghostnet", "timm:hardcorenas", "timm:mobilenetv3", "timm:starnet", "shufflenetv2"]
VARIANTS = ["timm:deit_tiny_distilled_patch16_224", "timm:levit_conv_128s", "timm:test_vit"]


def torchvision_family(name):
    return models.get_model_builder(name).__module__.rpartition(".")[2]


def families():
    chosen = os.environ.get("OOD_FAMILIES")
    if chosen is None:
        return ["squeezenet", "timm:efficientvim", *random.Random(0).sample(QUICK, 2)]
    if chosen != "all":
        return chosen.split(",")
    theirs = sorted(set(map(torchvision_family, models.list_models(models))))
    return [*theirs, *(f"timm:{name}" for name in timm.list_modules()), *VARIANTS]


def build(arch, **options):
    if arch.startswith("timm:"):
        return timm.create_model(arch[5:], num_classes=CLASSES, **options)
    return models.get_model(arch, num_classes=CLASSES)


class Unfilled(TorchFunctionMode):
    """Skips filling the tensors that have only a shape, which is slow for all that."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        first = args[0] if args else (kwargs or {}).get("tensor")
        if re.search(r"[^_]_$", func.__name__) and getattr(first, "is_meta", False):
            return first
        return func(*args, **(kwargs or {}))


def smallest(family):
    """The family's classifier with the fewest parameters, or else its smallest encoder."""
    if family in VARIANTS:
        return family
    if family.startswith("timm:"):
        names = [f"timm:{name}" for name in timm.list_models(module=family[5:])]
        if not names:
            pytest.skip(f"timm {timm.__version__} has no {family}")
    else:
        names = [name for name in models.list_models(models) if torchvision_family(name) == family]

    def size(name):
        try:
            with torch.device("meta"), Unfilled():
                network = build(name)
        except (RuntimeError, NotImplementedError):  # it computes with values while it is built
            network = build(name)
        is_encoder = getattr(network, "num_classes", CLASSES) != CLASSES
        return is_encoder, sum(each.numel() for each in network.parameters())

    return min(names, key=size)


def enliven(network, images):
    """Weights under which images differ: new ones often end in zeros, or let the signal fade."""
    for weight in network.parameters():
        if not weight.any():
            weight.normal_(0, 0.05)
    network.train().eval()  # some layers cache what they derive from their weights until then
    norms = [
        each for each in network.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)
    ]
    for layer in norms:
        layer.train().momentum = 1.0
    if norms:
        network(images)
    for layer in norms:
        layer.eval().running_var.add_(0.1 * layer.running_var.mean() + 1e-4)


def own_outputs(arch, network, images):
    """The library's logits, and its embedding."""
    if arch.startswith("timm:"):
        embedding = network.forward_head(network.forward_features(images), pre_logits=True)
        return network(images), embedding.flatten(1)
    if arch.startswith("squeezenet"):
        return network(images), network.features(images).mean((2, 3))
    logits = network(images)
    last = [name for name, each in network.named_modules() if isinstance(each, nn.Linear)][-1]
    network.set_submodule(last, nn.Identity())
    return logits, network(images)


def built_small(arch):
    """The network and images for it: of 64 px, where the family can take them."""
    config = timm.get_pretrained_cfg(arch[5:]) if arch.startswith("timm:") else None
    options = {"img_size": 64} if config and config.fixed_input_size else {}
    try:
        network = build(arch, **options).eval()
        network(images := torch.randn(2, 3, 64, 64))
    except Exception:
        side = 299 if arch == "inception_v3" else 224
        shape = config.input_size if config else (3, side, side)
        return build(arch).eval(), torch.randn(2, *shape)
    return network, images


@pytest.mark.parametrize("family", families())
@torch.no_grad()
def test_a_family_gives_its_own_logits_and_embedding(project, tmp_path, monkeypatch, family):
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        network, images = built_small(arch := smallest(family))
    enliven(network, images)
    torch.save(network.state_dict(), path := tmp_path / "weights.pt")
    # Drawing weights is most of a build's time, and from here on the checkpoint's replace them.
    for drawing in ("uniform_", "normal_", "erfinv_"):
        monkeypatch.setattr(torch.Tensor, drawing, lambda tensor, *_, **__: tensor.zero_())
    steps = {"size": tuple(images.shape[2:]), "mean": 0.5, "std": 0.5}
    try:
        with warnings.catch_warnings(record=True, action="always") as said:
            project.register("run", f"{arch}={path}", **steps)
    except UserError as error:
        pytest.xfail(f"{arch} is refused: {error}")
    logits, features = outputs_of(project, images=images)
    for each in [path, *tmp_path.rglob("*.safetensors")]:
        each.unlink()
    expected = own_outputs(arch, network, images)
    assert_near(logits, expected[0])
    if not features.numel():
        pytest.xfail(f"{arch} has no features: {said[-1].message}")
    assert_near(features, expected[1])
