"""What a checkpoint holds, what a network takes, and what users' code depends on."""

import enum
import re
import shutil
import sys
import types

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torchvision import models, transforms

from pipeline import UserError
from pipeline.data.preprocess import Preprocess
from pipeline.models.architectures import find_architecture
from pipeline.models.user_code import UserFunction
from tests.pipeline.models.checking import IMAGES, PLAIN, assert_gives, members_of, outputs_of
from tests.samples import NETS, as_input, make_images, tiny_network


def under(prefix, network):
    return {prefix + name: value for name, value in network.state_dict().items()}


@pytest.fixture
def register(project, tmp_path):
    (tmp_path / "nets.py").write_text(NETS)

    def register(saved=None, arch=f"{tmp_path}/nets.py:Tiny", path=tmp_path / "w.ckpt", **options):
        if saved is not None:
            torch.save(saved, path)
        return project.register("run", f"{arch}={path}", overwrite=True, **PLAIN | options)

    return register


AVERAGED = {
    "model_ema": lambda raw, ema: {"model_ema": under("module.", ema), "model": under("", raw)},
    "state_dict/ema.module": lambda raw, ema: {
        "state_dict": under("ema.module.", ema) | under("encoder.", raw)
    },
    "swa": lambda raw, ema: under("swa.", ema) | under("", raw),
}


@pytest.mark.parametrize("name", AVERAGED)
def test_averaged_weights_are_named_and_can_be_chosen(project, register, name, capsys):
    raw, averaged = tiny_network(0), tiny_network(1)
    register(AVERAGED[name](raw, averaged))
    assert_gives(project, raw(IMAGES))
    for choice in (re.search("EMA.*weights='(.*)'", capsys.readouterr().err)[1], "ema"):
        register(weights=choice)
        assert_gives(project, averaged(IMAGES))
    with pytest.raises(UserError, match=f"Choose from.*{name}"):
        register(weights="best")


@pytest.mark.filterwarnings("error::pipeline.ResultWarning")
@pytest.mark.parametrize(
    "form",
    [
        lambda n: {"weights": under("student.trunk.", n), "best": torch.tensor(0.9)},
        lambda n: under("", n) | {"loss_fn.pos_weight": torch.ones(3)},
        lambda n: {k.replace("conv.", "conv.module."): v for k, v in under("", n).items()},
        lambda n: [under("", n), {"state": {0: {"exp_avg": torch.ones(2)}}}, 7],
        lambda n: {"ema": under("", n), "state_dict": under("", n)},
    ],
)
def test_the_network_is_found_among_other_entries(project, register, form):
    register(form(tiny_network(0)))
    assert_gives(project, tiny_network(0)(IMAGES))


def test_weights_that_may_belong_to_the_network_are_never_dropped_silently(register):
    network = tiny_network(0)
    with pytest.raises(UserError, match=r"not the network's: head\.weight"):
        register(under("backbone.", network) | {"head.weight": torch.ones(2, 3)})
    for extra in ("model.conv2.weight", "model.aux1.fc.weight"):
        with pytest.raises(UserError, match=f"Unexpected: {extra[6:]}"):
            register(under("model.", network) | {extra: torch.ones(2)})


@pytest.mark.parametrize("zipped", [True, False])
def test_settings_objects_are_passed_over_and_never_run(
    project, register, tmp_path, monkeypatch, zipped
):
    class Trap:
        def __reduce__(self):
            return shutil.rmtree, (str(tmp_path / "canary"),)

    (tmp_path / "canary").mkdir()
    module = types.ModuleType("trainer")
    module.AttributeDict = type("AttributeDict", (dict,), {"__module__": "trainer"})
    module.DictConfig = type("DictConfig", (), {"__module__": "trainer"})
    module.Stage = enum.Enum("Stage", "FIT", module="trainer")
    config = module.DictConfig()
    config._parent, config._content = config, {"lr": 0.1, "type": int, "stage": module.Stage.FIT}
    settings = module.AttributeDict(cfg=config, trap=Trap())
    saved = {"state_dict": under("model.", tiny_network(0)), "hyper_parameters": settings}
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "trainer", module)
        torch.save(saved, tmp_path / "w.ckpt", _use_new_zipfile_serialization=zipped)
    register()
    assert_gives(project, tiny_network(0)(IMAGES))
    assert (tmp_path / "canary").exists()


@pytest.mark.parametrize("wrap", [lambda n: n, lambda n: {"epoch": 1, "model": n}])
def test_the_remedy_for_a_pickled_model_works_as_printed(project, register, tmp_path, wrap):
    network = find_architecture("cnn").build(3).eval()
    with pytest.raises(UserError, match="whole model") as refusal:
        register(wrap(network), arch="cnn")
    exec(str(refusal.value).partition("imported: ")[2], {"torch": torch})
    register(arch="cnn", path=tmp_path / "w.weights.pt")
    assert_gives(project, network(IMAGES))


@pytest.mark.parametrize(
    ("built", "size", "shape"),
    [
        ({"img_size": 32}, None, (3, 32, 32)),
        ({"img_size": (16, 48), "in_chans": 1}, "16x48", (1, 16, 48)),
    ],
)
def test_a_timm_network_of_another_size_or_one_channel(project, register, built, size, shape):
    network = pytest.importorskip("timm").create_model("test_vit", num_classes=3, **built).eval()
    register(network.state_dict(), arch="timm:test_vit", size=size)
    images = torch.randn(2, *shape)
    assert_gives(project, network(images), images=images)
    assert Preprocess(**members_of(project)[0].network["preprocess"]).shape == shape[1:]


def test_a_torchvision_network_for_grey_images(project, register):
    network = models.shufflenet_v2_x0_5(num_classes=3)
    network.conv1[0] = torch.nn.Conv2d(1, 24, 3, 2, 1, bias=False)
    register(network.state_dict(), arch="shufflenet_v2_x0_5")
    assert_gives(project, network.eval()(IMAGES[:, :1]), images=IMAGES[:, :1])


def test_a_vit_whose_default_weights_are_for_another_size(project, monkeypatch):
    def small(name, weights=None, image_size=224, num_classes=1000):
        torch.manual_seed(0)
        network = models.VisionTransformer(518 if weights else image_size, 14, 1, 1, 4, 4)
        torch.nn.init.normal_(network.heads.head.weight)
        return network.eval()

    monkeypatch.setattr(models, "get_model", small)
    project.register("run", "vit_h_14")
    images = torch.randn(1, 3, 518, 518)
    assert_gives(project, small("", weights=True)(images), images=images)


@pytest.mark.parametrize("squash", [True, False])
def test_height_and_width_may_differ(project, squash):
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 12 * 6, 3))
    run = project.register("run", network, **PLAIN | {"size": (12, 6), "squash": squash})
    pixels = make_images(4, size=24)[0]
    run.score(id=pixels)
    steps = [transforms.Resize((12, 6) if squash else 12), transforms.CenterCrop((12, 6))]
    seen = [transforms.Compose(steps)(Image.fromarray(each)) for each in pixels]
    np.testing.assert_allclose(run.logits("id")[0], network(as_input(seen)).detach(), atol=1e-5)


READING = (
    NETS
    + """
from pathlib import Path
from safetensors.torch import load_file
HERE = Path(__file__).parent
class Scaled(Tiny):
    def __init__(self, scale):
        super().__init__()
        self.scale = float(scale)
    def forward(self, x):
        return super().forward(x * self.scale)
def beside(): return Scaled((HERE / "conf" / "scale.txt").read_text())
def above(): return Scaled((HERE.parent / "scale.txt").read_text())
def from_here(): return Scaled(Path("scale.txt").read_text())
def loading():
    network = Scaled(2)
    network.load_state_dict(load_file("w.safetensors"))
    return network
def unrepeatable(): return Scaled(torch.rand(()))
"""
)


@pytest.fixture
def code(tmp_path, monkeypatch):
    (folder := tmp_path / "project" / "src" / "conf").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    for place in (folder, tmp_path / "project"):
        (place / "scale.txt").write_text("2")
    (folder.parent / "nets.py").write_text(READING)
    save_file(tiny_network(0).state_dict(), "w.safetensors")
    return tmp_path / "project"


@pytest.mark.parametrize("function", ["beside", "above", "from_here", "loading"])
def test_the_kept_network_outlives_the_files_that_it_read(
    project, code, tmp_path, monkeypatch, function
):
    model = f"src/nets.py:{function}" + ("" if function == "loading" else "=w.safetensors")
    project.register("run", model, **PLAIN)
    project.register("run", model, **PLAIN)
    if function != "loading":
        for path in code.rglob("scale.txt"):
            path.write_text("3")
        with pytest.raises(UserError, match="already exists"):
            project.register("run", model, **PLAIN)
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(code)
    assert_gives(project, tiny_network(0)(2 * IMAGES))


def test_a_network_with_random_values_outside_its_weights_is_refused(project, code):
    with pytest.raises(UserError, match="another network each time"):
        project.register("run", "src/nets.py:unrepeatable=w.safetensors", **PLAIN)


def test_a_change_that_no_file_shows_is_refused(project, code, monkeypatch):
    (code / "src" / "nets.py").write_text(
        READING + "import os\ndef net(): return Scaled(os.environ['SCALE'])"
    )
    monkeypatch.setenv("SCALE", "2")
    project.register("run", "src/nets.py:net=w.safetensors", **PLAIN)
    monkeypatch.setenv("SCALE", "3")
    with pytest.raises(UserError, match=r"nets\.py:net no longer gives"):
        outputs_of(project)


def test_a_module_beside_the_file_is_kept_though_the_caller_imported_it(project, code, monkeypatch):
    (code / "layers.py").write_text(NETS)
    (code / "own.py").write_text("from layers import Tiny")
    monkeypatch.syspath_prepend(code)
    monkeypatch.setitem(sys.modules, "layers", imported := types.ModuleType("layers"))
    project.register("run", "own.py:Tiny=w.safetensors", **PLAIN)
    (code / "layers.py").write_text(NETS.replace("relu", "tanh"))
    assert_gives(project, tiny_network(0)(IMAGES))
    assert sys.modules["layers"] is imported


def test_a_copy_refuses_a_file_elsewhere_that_has_changed(code, tmp_path):
    original = UserFunction.load("src/nets.py:from_here")
    original()
    copy = original.copy_to(tmp_path / "kept")
    assert UserFunction.load(copy)().scale == 2
    (code / "scale.txt").write_text("3")
    with pytest.raises(UserError, match=r"scale\.txt, which has changed"):
        UserFunction.load(copy)()
