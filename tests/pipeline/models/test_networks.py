import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import transforms

from pipeline.data.preprocess import Preprocess
from pipeline.device import Compute
from pipeline.models.architectures import find_architecture
from pipeline.models.engines.pytorch import fastest_torch_engine
from pipeline.models.inspection import inspect_network
from pipeline.models.members import count_parameters
from pipeline.models.network import Network, Normalise
from pipeline.models.spec import NetworkSpec
from tests.samples import make_images, tiny_network

CPU = torch.device("cpu")
PREPROCESS = Preprocess(size=32, resize=32, mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.25))
PIXELS = torch.tensor(make_images(7, size=32)[0])
IMAGES = Normalise(PREPROCESS)(PIXELS).contiguous()


@pytest.mark.parametrize(
    ("arch", "classes", "count"),
    [("wrn-40-2", 10, 2_243_546), ("wrn-40-2", 100, 2_255_156), ("resnet18-32", 10, 11_173_962)],
)
def test_published_parameter_counts(arch, classes, count):
    assert count_parameters(find_architecture(arch).build(classes)) == count


@pytest.mark.parametrize("size", [(500, 375), (33, 91), (20, 20), (257, 256), (3, 9000)])
def test_preprocessing_equals_torchvisions(size):
    coarse = np.random.default_rng(0).integers(0, 256, (9, 9, 3), dtype=np.uint8)
    picture = Image.fromarray(coarse).resize(size)
    preprocess = PREPROCESS.model_copy(update={"size": 224, "resize": 256})
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    steps.append(transforms.Normalize(preprocess.mean, preprocess.std))
    ours = Normalise(preprocess)(torch.tensor(preprocess.crop(picture))[None])[0]
    tolerance = 0.03 if size == (3, 9000) else 1e-5
    torch.testing.assert_close(ours, transforms.Compose(steps)(picture), rtol=0, atol=tolerance)


def network_of(body, **spec):
    for layer in body.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(0.5, 2)
    given = NetworkSpec.uninspected(arch="test", outputs=None, preprocess=PREPROCESS, **spec)
    return Network(body.requires_grad_(False), inspect_network(body, given, "test").spec)


class Branching(nn.Sequential):
    def forward(self, x):
        return super().forward(x if x.sum() > -1e9 else -x)


class Sharing(nn.Module):
    """One convolution before two BatchNorms, and an output that is used twice."""

    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(3, 3, 3, padding=1), nn.Linear(3, 4)
        self.first, self.second = nn.BatchNorm2d(3), nn.BatchNorm2d(3)

    def forward(self, x):
        raw = self.conv(self.first(self.conv(x)).relu())
        return self.fc((self.second(raw) + raw + self.conv(x).mean((2, 3), True)).mean((2, 3)))


class Reusing(Sharing):
    """A summand that is needed again after the sum, directly and through a view."""

    def forward(self, x):
        one, two = self.conv(x), self.conv(x).relu()
        view = two[:, :, 1:]
        sums = (one + self.conv(self.conv(one))) * (two + self.conv(x))
        return self.fc(sums.mean((2, 3)) + self.conv(one).mean((2, 3)) + view.mean((2, 3)))


def convolutional(*end):
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), *end)


def pooling():
    return nn.AdaptiveAvgPool2d(1), nn.Flatten()


BODIES = {
    **{
        name: (lambda name=name: find_architecture(name).build(5), "fused")
        for name in ("cnn", "wrn-16-2", "resnet18-32", "resnet18", "mobilenet_v3_small")
    },
    "timm": (lambda: find_architecture("timm:resnet10t").build(5), "fused"),
    "convolutional head": (lambda: convolutional(nn.Conv2d(4, 5, 1), *pooling()), "fused"),
    "sharing": (Sharing, "fused"),
    "reusing": (Reusing, "fused"),
    "branching": (lambda: Branching(*find_architecture("cnn").build(5)), "eager"),
}


@pytest.mark.parametrize("name", BODIES)
def test_the_tuned_network_equals_the_plain_one_at_any_batch_size(name):
    torch.manual_seed(0)
    build, form = BODIES[name]
    network = network_of(build())
    expected, (weight, bias) = network.body(IMAGES), network.head_weights()
    tuned = fastest_torch_engine(network, Compute(CPU, 4))
    assert tuned.form == form or not torch.backends.mkldnn.is_available()
    for batch_size in (1, 4):
        outputs = [tuned(batch.clone()) for batch in IMAGES.split(batch_size)]
        logits, features = map(torch.cat, zip(*outputs, strict=True))
        torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(features @ weight.T + bias, expected, rtol=1e-4, atol=1e-5)


class OtherWhenTraced(nn.Module):
    """Tracing gives it a proxy, and so records the wrong branch without an error."""

    def forward(self, x):
        return x * 2 if isinstance(x, torch.Tensor) else x


def test_a_rewrite_that_changes_the_result_is_not_used():
    body = nn.Sequential(OtherWhenTraced(), tiny_network(0))
    tuned = fastest_torch_engine(network_of(body), Compute(CPU))
    assert tuned.form == "eager"
    torch.testing.assert_close(tuned(IMAGES.clone())[0], body(IMAGES))


@pytest.mark.parametrize("last", [nn.Softmax(-1), nn.LogSoftmax(-1)])
def test_a_final_softmax_is_looked_behind(last):
    body = tiny_network(0)
    network = network_of(nn.Sequential(body, last), keep=(2, 0))
    logits, _ = fastest_torch_engine(network, Compute(CPU))(IMAGES.clone())
    torch.testing.assert_close(logits, body(IMAGES)[:, [2, 0]])


def test_a_single_logit_keeps_the_fast_path():
    body = convolutional(*pooling(), nn.Linear(4, 1))
    tuned = fastest_torch_engine(network_of(body), Compute(CPU))
    assert tuned.form != "eager"
    torch.testing.assert_close(tuned(IMAGES.clone())[0].softmax(-1)[:, 1:], body(IMAGES).sigmoid())


def test_large_linear_layers_run_on_onednn_even_where_tracing_fails():
    torch.manual_seed(0)
    wide = [each for _ in range(4) for each in (nn.Linear(256, 256), nn.GELU())]
    first = [*convolutional(*pooling()), nn.Linear(4, 256)]
    body = Branching(*first, *wide, nn.Linear(256, 5))
    tuned = fastest_torch_engine(network_of(body), Compute(CPU))
    with torch.profiler.profile() as profile:
        logits, _ = tuned(IMAGES.clone())
    calls = [each for each in profile.events() if each.name == "mkldnn::_convolution_pointwise"]
    assert len(calls) == 4 or not torch.backends.mkldnn.is_available()
    torch.testing.assert_close(logits, body(IMAGES))
    assert all(type(each) is nn.Linear for each in wide[::2])
