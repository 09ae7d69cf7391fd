"""The engines that start from torch.export, and the choice among them, against plain networks."""

import numpy as np
import pytest
import torch
from torch import nn

from pipeline import UserError
from pipeline.models.engines import selection
from pipeline.models.engines.graphs import export_program, simplify_graph, to_layer_graph
from pipeline.models.engines.kernels import FusedConv, WinogradConv, fuse_layers
from pipeline.models.engines.onnx import Session, to_onnx
from store.db.files import Files
from tests.samples import as_input, make_images, tiny_network

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="No oneDNN")

aten = torch.ops.aten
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


def rewritten(network):
    """The simplified graph of a network with seeded weights, once its fused form is checked."""
    torch.manual_seed(0)
    network.eval().requires_grad_(False)
    for value in network.parameters():
        value.add_(0.05 * torch.randn_like(value))
    images = as_input(IMAGES)
    simple = simplify_graph(export_program(network, (images[:2].clone(),)).module())
    fast = fuse_layers(to_layer_graph(simple), 4)
    for batch in images.split([1, 4]):
        torch.testing.assert_close(fast(batch.clone())[0], network(batch), rtol=1e-4, atol=1e-4)
    return simple


def calls(graph, target):
    return graph.graph.find_nodes(op="call_function", target=target)


@pytest.mark.parametrize(("pool", "on_one_token"), [("token", 4), ("avg", 1)])
def test_a_transformer_computes_only_the_tokens_that_it_reads(pool, on_one_token):
    from timm.models import VisionTransformer

    sizes = {"embed_dim": 192, "depth": 2, "num_heads": 2, "init_values": 0.5}
    simple = rewritten(VisionTransformer(16, 8, num_classes=3, global_pool=pool, **sizes))
    ranks = [len(each.meta["shape"]) for each in calls(simple, aten.linear.default)]
    assert ranks.count(2) == on_one_token
    assert not calls(simple, aten.mul.Tensor)


def test_convnexts_scales_go_into_its_weights():
    from timm.models import ConvNeXt

    stages = {
        "depths": (2, 1, 1, 1),
        "dims": (96, 8, 8, 8),
        "output_stride": 8,
        "ls_init_value": 0.5,
    }
    assert not calls(rewritten(ConvNeXt(num_classes=3, **stages)), aten.mul.Tensor)


class Shortcut(nn.Module):
    def __init__(self, first, filling):
        super().__init__()
        self.first, self.filling = first, filling

    def forward(self, x):
        some = x[:, :, self.first :: 2, ::3]
        return nn.functional.pad(some, (0, 0, 0, 0, 1, 2), value=self.filling).flatten(1)


@pytest.mark.parametrize(("first", "filling", "left"), [(0, 0.0, 0), (1, None, 0), (0, 1.0, 1)])
def test_a_shortcut_that_adds_empty_channels_becomes_a_convolution(first, filling, left):
    assert len(calls(rewritten(Shortcut(first, filling)), aten.pad.default)) == left


class Aliasing(nn.Module):
    def forward(self, x):
        doubled = 2 * x
        corner = doubled[:, :, 0, 0]
        doubled.relu_()
        return corner + doubled.mean((2, 3))


def test_a_write_that_a_view_sees_is_not_rewritten():
    with pytest.raises(ValueError, match="may be shared"):
        rewritten(Aliasing())


@pytest.fixture
def race(project, monkeypatch):
    """A run whose trials onnxruntime wins, with the engines that were timed and that were used."""
    timed, used, choose = [], [], selection.choose_engine

    def pace(engine, images):
        timed.append(engine.form)
        return 1e-4 if engine.form == "onnxruntime" else 2e-4

    def watched(*arguments):
        used.append(choose(*arguments))
        return used[-1]

    monkeypatch.setattr(selection, "_seconds_per_image", pace)
    monkeypatch.setattr("pipeline.models.predictors.choose_engine", watched)
    return project.register("run", tiny_network(0), size=16, mean=0.5, std=0.25), timed, used


@pytest.mark.slow
def test_only_a_long_job_has_a_trial_and_its_result_is_kept(race, db, monkeypatch):
    run, timed, used = race

    def scored(seed, count=300, **keywords):
        timed.clear()
        images = make_images(count, seed)[0]
        found = run.score(shift={str(seed): images}, device="cpu", **keywords).logits(str(seed))
        np.testing.assert_allclose(found[0], tiny_network(0)(as_input(images)), atol=1e-5)
        return used[-1].form, set(timed)

    assert scored(1) == ("fused", {"fused"})
    monkeypatch.setattr(selection, "LONG_JOB", 0.01)
    assert scored(2, engine="quick") == scored(3, 20) == ("fused", set())
    assert scored(4) == ("onnxruntime", {"fused", "exported", "onnxruntime"})
    assert scored(5) == scored(6, 20, engine="fastest") == ("onnxruntime", set())
    # Converting again would take longer than it saves.
    [kept] = selection.engines_folder(Files(db), "run").glob("*.onnx")
    content = bytearray(kept.read_bytes())
    kept.unlink()
    assert scored(7) == ("fused", set())
    content[len(content) // 2] ^= 1
    kept.write_bytes(content)
    assert scored(8) == ("onnxruntime", set())
    assert kept.read_bytes() != content
    with pytest.raises(UserError, match="Did you mean 'fastest'"):
        run.score(engine="fast")


def test_an_engine_that_gives_other_results_is_not_tried(race, monkeypatch):
    run, timed, used = race
    other = export_program(nn.Flatten(), (as_input(IMAGES),))
    monkeypatch.setattr(selection, "export_program", lambda *_: other)
    run.score(id=IMAGES, engine="fastest", device="cpu")
    assert (used[-1].form, set(timed)) == ("fused", {"fused"})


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
    session = Session(to_onnx(export_program(Squeezing(), (images,)), ["images"], ["means"]))
    for count in range(2, 19):
        torch.testing.assert_close(session(images[:count])[0], images[:count].mean((2, 3)))
