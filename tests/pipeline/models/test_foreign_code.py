"""Networks that call native code, cannot be copied, or meet a fault of oneDNN."""

import runpy

import numpy as np
import pytest
import torch

from pipeline import UserError
from tests.samples import NETS, as_input, make_images

pytestmark = pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")

PLAIN = {"size": 16, "mean": 0.5, "std": 0.25}
DATA = make_images(32)
CODE = f"""{NETS}
import ctypes, threading
import numpy as np, onnx, onnxruntime


class Session(Tiny):
    def __init__(self):
        super().__init__()
        text = '<ir_version: 8, opset_import: ["": 17]> g (float[N,C,H,W] x) => (float[N,C,H,W] y)'
        model = onnx.parser.parse_model(text + "{{ y = Tanh(x) }}").SerializeToString()
        self.session = onnxruntime.InferenceSession(model)

    def forward(self, x):
        return super().forward(torch.from_numpy(self.session.run(None, dict(x=x.numpy()))[0]))


SESSION = Session().session


class GlobalSession(Tiny):
    def forward(self, x):
        return super().forward(torch.from_numpy(SESSION.run(None, dict(x=x.data.numpy()))[0]))


class Pointer(Tiny):  # it takes the memory to be in the default layout
    def forward(self, x):
        copied = x.new_empty(x.shape)
        ctypes.memmove(copied.data_ptr(), x.data_ptr(), 4 * x.numel())
        return super().forward(copied)


class AsArray(Tiny):
    def forward(self, x):
        return super().forward(torch.from_numpy(np.tanh(np.asarray(x.data))))


class Locked(Tiny):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class Unique(Tiny):
    def __getstate__(self):
        raise TypeError("There is only one")


class AllNative(Tiny):
    def forward(self, x):
        return torch.from_numpy(super().forward(x).numpy())


class Strided(nn.Module):
    def __init__(self, stride, sliced):
        super().__init__()
        self.first, self.fc = nn.Conv2d(3, 5, 1), nn.Linear(32, 3)
        self.weight = nn.Parameter(torch.randn(32, 5, 1, 1))
        self.stride, self.sliced = stride, sliced

    def forward(self, x):
        x = self.first(x).contiguous(memory_format=torch.channels_last)
        if self.sliced:
            x = x[:, :, :: self.stride[0], :: self.stride[1]]
        x = nn.functional.conv2d(x, self.weight, stride=1 if self.sliced else self.stride)
        return self.fc(x.relu().mean((2, 3)))
"""


@pytest.fixture
def code(tmp_path):
    """The names that nets.py defines."""
    (tmp_path / "nets.py").write_text(CODE)
    torch.manual_seed(0)
    return runpy.run_path(tmp_path / "nets.py")


def saved(code, name, tmp_path):
    network = code[name]().eval().requires_grad_(False)
    torch.save(network.state_dict(), tmp_path / "w.pt")
    return network, f"{tmp_path}/nets.py:{name}={tmp_path}/w.pt"


@pytest.mark.parametrize(
    "name", ["Session", "GlobalSession", "Pointer", "AsArray", "Locked", "Unique"]
)
def test_they_are_scored_as_they_are(project, code, tmp_path, name):
    network, model = saved(code, name, tmp_path)
    found = project.register("run", model, **PLAIN).score(id=DATA).logits("id")[0]
    np.testing.assert_allclose(found, network(as_input(DATA[0]).contiguous()), atol=1e-5)


def test_a_session_is_expanded_and_trained_but_not_exported(project, code, tmp_path):
    network, model = saved(code, "Session", tmp_path)
    run = project.register("run", model, **PLAIN)
    views = run.expand("views", by="views", members=2).score(id=DATA)
    np.testing.assert_allclose(views.logits("id")[0], network(as_input(DATA[0])), atol=1e-5)
    run.score(calibration=make_images(70, seed=1)).calibrate("avg_energy")
    with pytest.raises(UserError, match="torch operations alone"):
        run.export(tmp_path / "bundle", "avg_energy")
    with pytest.raises(UserError, match="takes gradients through the network"):
        views.score(id=DATA, with_="odin")
    arch = model.partition("=")[0]
    trained = project.train("trained", data=DATA, arch=arch, members=1, epochs=8)
    losses = trained.training()["loss"]
    assert losses.iloc[-1] < losses.iloc[0]


def test_a_training_that_would_fail_or_be_lost_is_refused_before_it_starts(project, code, tmp_path):
    with pytest.raises(UserError, match="cannot be trained"):
        project.train("run", data=DATA, arch=f"{tmp_path}/nets.py:AllNative", **PLAIN)
    for frozen in (False, True):
        with pytest.raises(UserError, match=r"cannot be stored.*would be lost"):
            project.train("run", data=DATA, arch=code["Session"](), frozen=frozen, **PLAIN)
    with pytest.raises(UserError, match="cannot be copied"):
        project.train("run", data=DATA, arch=code["Unique"](), **PLAIN)
    assert not project.db.exists()


@pytest.mark.parametrize("stride", [(2, 2), (1, 2)])
def test_a_strided_pointwise_convolution_trains_as_slicing_does(project, code, stride):
    data, losses = make_images(32, size=32), []
    for sliced in (False, True):
        torch.manual_seed(0)
        arch = code["Strided"](stride, sliced)
        steps = {"members": 1, "epochs": 3, "batch_size": 16, "size": 32}
        losses.append(project.train(str(sliced), data=data, arch=arch, **steps).training()["loss"])
    np.testing.assert_allclose(*losses, rtol=1e-4)
