"""What a network returns and what it does: its logits and embedding are found, or doubted."""

import copy
import random
import warnings
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812
from torchvision import models

from pipeline import ResultWarning, UserError
from tests.pipeline.models.checking import IMAGES, PLAIN, assert_gives, outputs_of
from tests.samples import as_input, make_images, write_npz

Pair = namedtuple("Pair", "hidden scores")


@dataclass
class Output:
    loss: None
    prediction: torch.Tensor


class Cosine(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(3, 12))

    def forward(self, x):
        return F.cosine_similarity(x[:, None], self.centres[None], dim=2)


class CosineLinear(nn.Linear):
    def forward(self, x):
        return 9 * F.linear(F.normalize(x), F.normalize(self.weight))


class Net(nn.Module):
    """A convolution, with layers for any ending."""

    def __init__(self, ending):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.ending = nn.Conv2d(3, 12, 4, 4), ending
        self.fc, self.twin, self.one = nn.Linear(12, 3), nn.Linear(12, 3), nn.Linear(12, 1)
        self.neck, self.pixels = nn.Linear(12, 12), nn.Conv2d(12, 3, 1)
        self.cosine, self.angular = Cosine(), CosineLinear(12, 3)
        self.anchors = nn.Parameter(torch.randn(12, 3))
        self.norm = nn.BatchNorm1d(12, track_running_stats=False)

    def embed(self, x):
        return self.conv(x).relu().mean((2, 3))

    def forward(self, x):
        return self.ending(self, self.embed(x), x)


def linear(n, h, x):
    return n.fc(h)


def two_sided(n, h, x):
    return torch.cat([-n.one(h), n.one(h)], 1) / 2


def with_neck(n, h, x):
    return n.fc(n.neck(h).relu())


# Each is what the network returns, and the logits where those differ.
CERTAIN = {
    "sigmoid in place": (lambda n, h, x: n.fc(h).sigmoid_(), linear),
    "sigmoid in a dictionary": (lambda n, h, x: {"p": torch.sigmoid(n.fc(h))}, linear),
    "tempered softmax": (lambda n, h, x: (n.fc(h) / 2).softmax(1), lambda n, h, x: n.fc(h) / 2),
    "one logit, squeezed": (lambda n, h, x: n.one(h).squeeze(1), two_sided),
    "one probability": (lambda n, h, x: n.one(h).sigmoid(), two_sided),
    "features first": (lambda n, h, x: (h, n.fc(h)), linear),
    "probabilities first": (lambda n, h, x: [n.fc(h).softmax(1), n.fc(h)], linear),
    "nested": (lambda n, h, x: {"map": n.conv(x), "out": {"aux": n.twin(h), "y": n.fc(h)}}, linear),
    "named tuple": (lambda n, h, x: Pair(h, n.fc(h)), linear),
    "dataclass": (lambda n, h, x: Output(None, n.fc(h)), linear),
    "cosine module": (lambda n, h, x: 10 * n.cosine(h), None),
    "cosine subclass": (lambda n, h, x: n.angular(h), None),
    "cosine product": (lambda n, h, x: F.normalize(h) @ F.normalize(n.anchors, dim=0) / 0.1, None),
    "distances": (lambda n, h, x: -torch.cdist(h, n.anchors.T), None),
    "convolution": (
        lambda n, h, x: n.pixels(h[:, :, None, None]),
        lambda n, h, x: n.pixels(h[:, :, None, None])[:, :, 0, 0],
    ),
    "convolution, pooled": (lambda n, h, x: n.pixels(n.conv(x).relu()).mean((2, 3)), None),
    "tokens, pooled": (lambda n, h, x: n.fc(n.conv(x).relu().flatten(2).mT).mean(1), None),
    "distilled": (lambda n, h, x: (n.fc(h) + n.twin(h)) / 2, None),
}


@pytest.mark.filterwarnings("error::pipeline.ResultWarning")
@pytest.mark.parametrize("kind", CERTAIN)
def test_the_logits_and_the_embedding_are_found(project, kind):
    returned, logits = CERTAIN[kind]
    network = Net(returned)
    project.register("run", network, **PLAIN)
    embedding = network.embed(IMAGES)
    assert_gives(project, (logits or returned)(network, embedding, IMAGES), embedding)


def test_a_linear_embedding_before_the_logits_is_not_taken_for_them(project):
    network = Net(lambda n, h, x: (n.neck(h), with_neck(n, h, x)))
    project.register("run", network, **PLAIN)
    assert_gives(project, network(IMAGES)[1], network(IMAGES)[0].relu())


def test_two_heads_of_different_widths_have_their_inputs_joined(project):
    network = Net(lambda n, h, x: (n.fc(h) + n.narrow(h[:, :4])) / 2)
    network.narrow = nn.Linear(4, 3)
    project.register("run", network, **PLAIN)
    embedding = network.embed(IMAGES)
    assert_gives(project, network(IMAGES), torch.cat([embedding, embedding[:, :4]], 1))


def test_scoring_gives_the_same_as_the_network(project, tmp_path):
    kinds = ["sigmoid in place", "features first", "cosine product", "distilled", "convolution"]
    networks = [Net(CERTAIN[kind][0]) for kind in kinds]
    run = project.register("run", networks, **PLAIN)
    with warnings.catch_warnings(action="ignore"):
        run.score(id=write_npz(tmp_path / "id.npz", 6))
    images = as_input(make_images(6)[0])
    for number, (kind, network) in enumerate(zip(kinds, networks, strict=True), start=1):
        embedding = network.embed(images).detach()
        expected = (CERTAIN[kind][1] or CERTAIN[kind][0])(network, embedding, images).detach()
        np.testing.assert_allclose(run.logits("id")[number - 1], expected, atol=1e-4)
        np.testing.assert_allclose(run.features("id", member=number), embedding, atol=1e-4)


@pytest.mark.parametrize(
    ("ending", "second"),
    [
        (lambda n, h, x: (n.twin(h), n.fc(h)), 1),
        (lambda n, h, x: {"colour": n.twin(h), "shape": n.fc(h)}, "shape"),
        (lambda n, h, x: [n.neck(h), n.fc(h + 1)], 1),
    ],
)
def test_of_two_likely_outputs_one_must_be_named(project, ending, second):
    network = Net(ending)
    if isinstance(network(IMAGES), list):  # a wider head, which does not feed the other
        network.neck = nn.Linear(12, 7)
    with pytest.raises(UserError, match=r"several outputs that may be its logits.*logits="):
        project.register("run", network, **PLAIN)
    project.register("run", network, logits=second, **PLAIN)
    assert_gives(project, network(IMAGES)[second])


REFUSED = {
    r"BatchNorm uses no running statistics.*in norm": lambda n, h, x: n.fc(n.norm(h)),
    "draws random numbers": lambda n, h, x: n.fc(h + torch.randn_like(h)),
    "it is random": lambda n, h, x: n.fc(h * (2 if random.random() < 0.2 else 1)),
    "mixes the images": lambda n, h, x: n.fc(h - h.mean(0)),
    "from 0 to 1, not logits": lambda n, h, x: 1 / (1 + (-9 * n.fc(h)).exp()),
}


@pytest.mark.parametrize("message", REFUSED)
def test_outputs_that_are_random_or_no_logits_are_refused(project, message):
    random.seed(0)
    with pytest.raises(UserError, match=message):
        project.register("run", Net(REFUSED[message]), **PLAIN)
    assert not project.db.exists()


def test_dropout_that_stays_on_is_neither_scored_nor_trained(project):
    network = Net(lambda n, h, x: n.fc(F.dropout(h * 1e-8)))
    run = project.register("run", network, **PLAIN)
    with pytest.raises(UserError, match=r"dropout stays on.*in its forward"):
        run.score(id=make_images(6))
    with pytest.raises(UserError, match="dropout stays on"):
        project.train("trained", data=make_images(6), arch=network, **PLAIN)
    assert run.datasets().empty


def test_constant_logits_are_warned_of(project):
    with pytest.warns(ResultWarning, match="same logits for different images"):
        project.register("run", Net(lambda n, h, x: n.fc(0 * h)), **PLAIN)


@pytest.mark.parametrize(
    "ending",
    [
        lambda n, h, x: n.fc(h) + torch.tensor([0.0, 9.0, -9.0]) * h[:, :1],
        lambda n, h, x: (9 * n.fc(h)).tanh(),
    ],
)
def test_a_head_whose_output_is_changed_gives_the_features(project, ending):
    network = Net(ending)
    project.register("run", network, **PLAIN)
    assert_gives(project, network(IMAGES), network.embed(IMAGES))


def test_outputs_of_no_head_are_logits_only_if_the_user_says_so(project):
    network = Net(lambda n, h, x: n.neck(h).view(-1, 3, 4).amax(2))
    with pytest.raises(UserError, match=r"may be an embedding.*classes=.*head=.none"):
        project.register("run", network, **PLAIN)
    project.register("run", network, classes=list("abc"), **PLAIN)
    assert outputs_of(project)[1].shape == (len(IMAGES), 0)
    project.register("run", network, head="neck", overwrite=True, **PLAIN)
    assert_gives(project, network(IMAGES), network.embed(IMAGES))


def backbones():
    timm = pytest.importorskip("timm")
    shuffle = models.shufflenet_v2_x0_5()
    shuffle.fc = nn.Identity()
    yield shuffle
    yield timm.create_model("test_resnet", num_classes=0)
    yield timm.create_model("mobilenetv3_small_050", num_classes=0)
    yield nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.ReLU(), nn.AdaptiveAvgPool2d(1))


def test_a_backbone_has_features_and_no_logits(project):
    for backbone in backbones():
        with pytest.raises(UserError, match="no classifier head"):
            project.register("run", backbone, classes=list("abc"), overwrite=True, **PLAIN)
        project.register("run", backbone, overwrite=True, **PLAIN)
        assert_gives(project, IMAGES[:, :0, 0, 0], backbone.eval()(IMAGES).flatten(1))


def test_an_output_that_may_be_an_embedding_is_one_only_if_the_user_says_so(project):
    pooled = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    projected = nn.Sequential(OrderedDict(body=pooled, proj=nn.Linear(8, 5)))
    normalised = Net(lambda n, h, x: nn.functional.normalize(n.neck(h)))
    for network in (pooled, projected, normalised):
        with pytest.raises(UserError, match="may be an embedding"):
            project.register("run", network, overwrite=True, **PLAIN)
        project.register("run", network, head="none", overwrite=True, **PLAIN)
        assert_gives(project, IMAGES[:, :0, 0, 0], network.eval()(IMAGES))


def test_a_checkpoint_may_lack_its_head_only_if_the_user_says_so(project, tmp_path):
    backbone = pytest.importorskip("timm").create_model("test_resnet", num_classes=0).eval()
    torch.save(backbone.state_dict(), tmp_path / "backbone.pt")
    model = f"timm:test_resnet={tmp_path / 'backbone.pt'}"
    with pytest.raises(UserError, match=r"Missing: fc\.weight"):
        project.register("run", model, **PLAIN)
    project.register("run", model, head="none", **PLAIN)
    assert_gives(project, IMAGES[:, :0, 0, 0], backbone(IMAGES))


def test_a_classifier_without_its_head_gives_the_heads_input(project):
    network = Net(lambda n, h, x: n.fc(h))
    project.register("run", network, head="none", **PLAIN)
    assert_gives(project, IMAGES[:, :0, 0, 0], network.embed(IMAGES))
    with pytest.raises(UserError, match="other members"):
        project.register("run", network, **PLAIN)
    with pytest.raises(UserError, match="Member 2 has no classifier head, and others have one"):
        project.register("mixed", [network, network], head=[None, "none"], **PLAIN)


def test_register_says_what_it_understood(cli, tmp_path):
    network = nn.Sequential(nn.Flatten(), nn.Linear(128, 1), nn.Sigmoid())
    code = (
        "from torch.nn import *\ndef net(): return Sequential(Flatten(), Linear(128, 1), Sigmoid())"
    )
    (tmp_path / "own.py").write_text(code)
    torch.save({"net": copy.deepcopy(network.state_dict())}, tmp_path / "own.pt")
    model = f"{tmp_path}/own.py:net={tmp_path}/own.pt"
    said = cli("register", "run", "--model", model, "--size", "8x16", "--mean", 0.5).err
    for part in ["2 classes", "final sigmoid", "one logit", "128 wide, the input of 1"]:
        assert part in said
    for part in ["8x16 px grey", "mean 0.5, float tensors only", "under net", "--std STD"]:
        assert part in said
