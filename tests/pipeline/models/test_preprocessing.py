"""A network gets exactly the preprocessing that its library states, and none is guessed."""

import json

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from torch import nn

from pipeline import Detector, UserError
from pipeline.data.preprocess import Preprocess
from pipeline.models.architectures.libraries import timm_preprocess
from tests.pipeline.models.checking import assert_near

CONFIG = {"input_size": (3, 32, 32), "mean": (0.2, 0.4, 0.6), "std": (0.3, 0.2, 0.1)}
BORDER = CONFIG | {"crop_mode": "border", "crop_pct": 0.9, "interpolation": "bicubic"}


def photo(rng, width=None, height=None):
    size = (width or int(rng.integers(20, 90)), height or int(rng.integers(20, 90)))
    return Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize(size, 3)


PHOTOS = [photo(np.random.default_rng(seed)) for seed in range(6)]


def timm_network():
    torch.manual_seed(0)
    return timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay=BORDER).eval()


def timm_inputs(config):
    transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config))
    return torch.stack([transform(each) for each in PHOTOS])


def logits_of(project, model, name="run"):
    run = project.register(name, model)
    run.score(id=PHOTOS)
    return torch.tensor(run.logits("id")[0])


class Wrapper(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, images):
        return self.call(self.inner, images)


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("share", [0.875, 1.0, 1.15])
@pytest.mark.parametrize("shape", [(32, 32), (24, 41)])
def test_pixels_equal_those_of_timms_transform(mode, share, shape):
    config = CONFIG | {"input_size": (3, *shape), "crop_mode": mode, "crop_pct": share}
    settings = timm.data.resolve_data_config(pretrained_cfg=config)
    theirs = timm.data.create_transform(**settings, normalize=False)
    ours, rng = Preprocess.model_validate(timm_preprocess(config)), np.random.default_rng(1)
    for picture in (photo(rng) for _ in range(25)):
        assert np.array_equal(ours.crop(picture), theirs(picture).permute(1, 2, 0))


def test_a_wrapper_gets_the_preprocessing_of_the_network_inside(project):
    # As Lightning modules do, it calls methods of the network, and not the network.
    wrapper = Wrapper(timm_network(), lambda net, x: net.forward_head(net.forward_features(x)))
    assert_near(logits_of(project, nn.Sequential(wrapper)), wrapper(timm_inputs(BORDER)))


def test_a_wrapper_that_normalises_by_itself_states_nothing(project):
    with pytest.raises(UserError, match="nothing states its size, mean, std"):
        logits_of(project, Wrapper(timm_network(), lambda net, x: net((x - 0.4) / 0.2)))


def test_torchvision_weights_are_recognised_in_the_cache(project, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    weights = torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    network = torchvision.models.squeezenet1_1(num_classes=3).eval()
    nn.init.constant_(network.classifier[1].bias, 1)
    with pytest.raises(UserError, match="nothing states its size, mean, std"):
        logits_of(project, network, "own weights")
    (cache := tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    torch.save(network.state_dict(), cache / weights.url.rpartition("/")[2])
    expected = network(torch.stack([weights.transforms()(each) for each in PHOTOS]))
    assert_near(logits_of(project, nn.Sequential(network)), expected)


@pytest.fixture
def hf():
    return pytest.importorskip("transformers", reason="the hf extra is not installed")


def resnet(hf):
    torch.manual_seed(0)
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3)
    return hf.ResNetForImageClassification(config).eval()


@pytest.mark.parametrize(
    "settings", [{"do_rescale": False, "do_normalize": False}, {"do_normalize": False}]
)
def test_a_processor_above_a_trainers_checkpoint(project, hf, tmp_path, settings):
    model, processor = resnet(hf), hf.ViTImageProcessorPil(size=24, **settings)
    model.save_pretrained(folder := tmp_path / "out" / "checkpoint-12")
    processor.save_pretrained(folder.parent)
    expected = model(processor(PHOTOS, return_tensors="pt")["pixel_values"].float()).logits
    assert_near(logits_of(project, f"hf:{folder}"), expected)
    loaded = type(model).from_pretrained(folder)
    wrapper = Wrapper(loaded, lambda net, x: net(pixel_values=x).logits)
    assert_near(logits_of(project, wrapper, "wrapped"), expected)


def test_a_processor_above_another_folder_is_not_the_models(project, hf, tmp_path):
    resnet(hf).save_pretrained(tmp_path / "other")
    hf.ViTImageProcessorPil(size=24).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="nothing states its size, mean, std"):
        logits_of(project, f"hf:{tmp_path}/other")


def test_transformers_wrapper_of_timm(project, hf, tmp_path):
    config = hf.TimmWrapperConfig.from_dict(
        {"architecture": "test_resnet", "num_classes": 3, "pretrained_cfg": BORDER}
    )
    model = hf.TimmWrapperForImageClassification(config).eval()
    expected = model(timm_inputs(BORDER)).logits
    assert_near(logits_of(project, model), expected)
    model.save_pretrained(tmp_path / "tuned")
    assert_near(logits_of(project, f"hf:{tmp_path}/tuned", "saved"), expected)


@pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")
def test_swapped_channels_reach_the_bundle(project, hf, tmp_path):
    model, processor = resnet(hf), hf.MobileViTImageProcessorPil(size=20, crop_size=16)
    model.save_pretrained(tmp_path / "model")
    processor.save_pretrained(tmp_path / "model")
    expected = model(**processor(PHOTOS, return_tensors="pt")).logits
    assert_near(logits_of(project, f"hf:{tmp_path}/model"), expected)
    rng = np.random.default_rng(9)
    project["run"].score(calibration=[photo(rng) for _ in range(60)])
    project["run"].calibrate("avg_energy")
    project["run"].export(tmp_path / "bundle", "avg_energy", onnx=False)
    found = Detector(tmp_path / "bundle").detect(PHOTOS).score
    assert_near(torch.tensor(found).float(), -expected.logsumexp(1))
    assert json.loads((tmp_path / "bundle" / "bundle.json").read_text())["inputs"][0]["bgr"]
    assert "blue, green, red" in (tmp_path / "bundle" / "README.md").read_text()
