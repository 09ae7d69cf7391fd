"""The engines and the choice between them, against plain networks."""

import numpy as np
import pytest
import torch
from torch import nn

from pipeline import UserError
from pipeline.models.engines import selection
from pipeline.models.engines.graphs import export_program, fold_program
from pipeline.models.engines.kernels import FusedConv, WinogradConv, fuse_layers
from pipeline.models.engines.onnx import TensorSession, to_onnx
from tests.samples import as_input, make_images, tiny_network

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="No oneDNN")

IMAGES = make_images(5)[0]


@pytest.mark.parametrize("seed", range(12))
def test_winograd_equals_the_convolution(seed):
    torch.manual_seed(seed)
    images, inputs, outputs, height, width = np.random.default_rng(seed).integers(1, 14, 5).tolist()
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=seed % 2).requires_grad_(False)
    x, added = (
        torch.randn(images, inputs, height, width),
        torch.randn(images, outputs, height, width),
    )
    plain, fusing = WinogradConv(conv, relu=False), WinogradConv(conv, relu=True)
    exact = conv.double()(x.double()).float()
    torch.testing.assert_close(plain(x), exact, rtol=0, atol=1e-5)
    torch.testing.assert_close(fusing(x, added), (exact + added).relu(), rtol=0, atol=1e-5)


def fused_program(network):
    """The exported and fused form of a network with seeded weights, once it is checked."""
    torch.manual_seed(0)
    network.eval().requires_grad_(False)
    for value in network.state_dict().values():
        value.add_((0.05 * torch.rand(value.shape)).to(value.dtype))
    images = as_input(IMAGES).contiguous(memory_format=torch.channels_last)
    fast = fuse_layers(fold_program(export_program(network, (images[:2].clone(),)).module()), 4)
    for batch in images.split([1, 4]):
        torch.testing.assert_close(fast(batch.clone())[0], network(batch), rtol=1e-4, atol=1e-4)
    return fast


def test_an_exported_residual_block_becomes_fused_convolutions():
    from torchvision.models.resnet import BasicBlock

    fast = fused_program(nn.Sequential(nn.Conv2d(3, 8, 1), BasicBlock(8, 8)))
    assert [type(each) for each in fast.children()] == [FusedConv] * 3
    assert {node.op for node in fast.graph.nodes} == {"placeholder", "call_module", "output"}


class Aliasing(nn.Module):
    def forward(self, x):
        doubled = 2 * x
        corner = doubled[:, :, 0, 0]
        doubled.relu_()
        return corner + doubled.mean((2, 3))


def test_a_write_that_a_view_sees_is_not_rewritten():
    with pytest.raises(ValueError, match="may be shared"):
        fused_program(Aliasing())


@pytest.fixture
def uses_onnxruntime(cli, project, tmp_path, monkeypatch):
    """Score new images, check their logits, and tell whether onnxruntime computed them."""
    run = project.register("run", tiny_network(0), size=16, mean=0.5, std=0.25)

    def score(seed, count, *flags, onnx_seconds=1e-4):
        def pace(engine, images):
            return onnx_seconds if engine.form == "onnxruntime" else 2e-4

        monkeypatch.setattr(selection, "seconds_per_image", pace)
        images = make_images(count, seed)[0]
        np.save(tmp_path / f"{seed}.npy", images)
        said = cli("score", "run", "--shift", tmp_path / f"{seed}.npy", "--device", "cpu", *flags)
        expected = tiny_network(0)(as_input(images))
        np.testing.assert_allclose(run.logits(str(seed))[0], expected, atol=1e-5)
        return "onnxruntime is 2.00 times as fast" in said.err

    return score


@pytest.mark.slow
def test_onnxruntime_runs_a_long_job_if_it_is_faster(uses_onnxruntime, project, monkeypatch):
    assert not uses_onnxruntime(1, 300)
    monkeypatch.setattr(selection, "LONG_JOB", 0.01)
    assert not uses_onnxruntime(2, 300, "--engine", "quick")
    assert not uses_onnxruntime(3, 20)
    assert uses_onnxruntime(4, 300)
    assert uses_onnxruntime(5, 20, "--engine", "fastest")
    assert not uses_onnxruntime(6, 300, onnx_seconds=3e-4)
    with pytest.raises(UserError, match="Did you mean 'fastest'"):
        project["run"].score(engine="fast")


def test_an_engine_that_gives_other_results_is_not_used(uses_onnxruntime, monkeypatch):
    def zeros(images):
        return torch.zeros(len(images), 3), torch.zeros(len(images), 8)

    monkeypatch.setattr(selection, "OnnxEngine", lambda *_: zeros)
    assert not uses_onnxruntime(1, 5, "--engine", "fastest")


@pytest.mark.parametrize("groups", [1, 4, 64])
@torch.no_grad()
def test_a_fused_convolution_packs_its_weights_again_for_each_batch_size(groups):
    torch.manual_seed(0)
    conv = nn.Conv2d(64, 64, 3, padding=1, groups=groups)
    layer = FusedConv(conv, relu=True)
    for count in (32, 1, 5, 32):
        x = torch.randn(count, 64, 8, 8).contiguous(memory_format=torch.channels_last)
        torch.testing.assert_close(layer(x), conv(x).relu())


class Standardising(nn.Module):
    def forward(self, x):
        return x / x.std((1, 2, 3), keepdim=True)


def with_batch_norm(*first):
    torch.manual_seed(0)
    body = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Identity()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)]
    return nn.Sequential(*first, *body, *head).eval().requires_grad_(False)


def test_a_networks_nan_does_not_become_a_score(project):
    run = project.register("run", with_batch_norm(Standardising()), size=16, mean=0, std=1)
    with pytest.raises(UserError, match="NaN"):
        run.score(id=np.zeros_like(IMAGES), device="cpu")


def clamp(layer, inputs, output):
    return output.clamp(max=20)


@pytest.mark.parametrize("layer", range(4))
def test_a_hook_that_only_extreme_images_trigger_is_kept(project, layer):
    network = with_batch_norm()
    network[1].weight.fill_(2)
    network[layer].register_forward_hook(clamp)
    run = project.register("run", network, size=16, mean=0.5, std=0.001)
    expected = network(250 * as_input(IMAGES))
    found = run.score(id=IMAGES, device="cpu").logits("id")[0]
    np.testing.assert_allclose(found, expected, atol=1e-3)


class Squeezing(nn.Module):
    def forward(self, x):
        return x.mean((2, 3), keepdim=True).squeeze()


def test_onnxruntime_gets_no_single_image_from_a_larger_batch():
    images = torch.rand(18, 3, 64, 64)
    session = TensorSession(to_onnx(export_program(Squeezing(), (images,)), ["images"], ["means"]))
    for count in range(2, 19):
        torch.testing.assert_close(session(images[:count])[0], images[:count].mean((2, 3)))
