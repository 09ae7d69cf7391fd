"""Networks and checkpoints that are unusual, yet plausible."""

import numpy as np
import pytest
import torch
import torchvision

from pipeline.models.architectures import find_architecture
from pipeline.models.checkpoints import load_strictly
from tests.samples import NETS, PREPROCESS, as_input, make_images, write_npz

SQUEEZING = NETS.replace(".mean((2, 3))", ".mean((2, 3), keepdim=True).squeeze()")
LINEAR = "nn.Linear(12, num_classes)"


def register(cli, folder, code, expect=0):
    (folder / "own.py").write_text(code)
    exec(code, names := {})
    network = names["Tiny"]().eval()
    torch.save(network.state_dict() if not expect else {"x": torch.ones(1)}, folder / "own.pt")
    model = f"{folder}/own.py:Tiny={folder}/own.pt"
    return network, cli("register", "run", "--model", model, *PREPROCESS, code=expect)


def stored(query, score):
    return np.ravel(query("SELECT value FROM scores WHERE score = ? ORDER BY sample", score))


def test_a_network_that_squeezes_scores_a_last_batch_of_one(cli, query, tmp_path):
    network, _ = register(cli, tmp_path, SQUEEZING)
    cli("score", "run", "--id", write_npz(tmp_path / "id.npz", 5), "--batch-size", 4)
    expected = -network(as_input(make_images(5)[0])).logsumexp(-1).detach()
    np.testing.assert_allclose(stored(query, "energy"), expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("norm", ["weight_norm", "spectral_norm"])
def test_a_normalised_head_gives_its_real_weights_to_feature_scores(cli, query, tmp_path, norm):
    register(cli, tmp_path, NETS.replace(LINEAR, f"nn.utils.{norm}({LINEAR})"))
    data = write_npz(tmp_path / "id.npz")
    cli("score", "run", "--unlabelled", f"id2={data}", "--fit", data, "--react-percentile", 99.9999)
    np.testing.assert_allclose(stored(query, "react"), stored(query, "energy"), rtol=1e-3)


def test_lazy_layers_are_refused(cli, tmp_path):
    _, result = register(cli, tmp_path, NETS.replace(LINEAR, "nn.LazyLinear(3)"), expect=2)
    assert "lazy layers" in result.err


@pytest.mark.parametrize("aux_logits", [True, False])
def test_googlenet_loads_with_or_without_its_auxiliary_heads(aux_logits):
    theirs = torchvision.models.googlenet(num_classes=3, aux_logits=aux_logits, init_weights=False)
    ours, images = find_architecture("googlenet").build(3).eval(), torch.randn(1, 3, 32, 32)
    load_strictly(ours, theirs.state_dict(), "It")
    assert ours(images).equal(theirs.eval()(images))
