"""The whole job from a short script, on the real networks as live modules, and DataLoaders."""

import subprocess

import numpy as np
import pandas as pd
import pytest
import torch

from tests import real, samples
from tests.app.server import first_visit, free_port, serving

SCRIPT = """\
import runpy, numpy as np, torch, pipeline
from torchvision.transforms import v2 as T
code, depths = runpy.run_path(f"{DATA}/cifar10-resnets/nets.py"), (20, 32, 44, 56)
nets = [torch.nn.DataParallel(code[f"resnet{n}"]()) for n in depths]
for net, n in zip(nets, depths):
    net.load_state_dict(torch.load(f"{DATA}/cifar10-resnets/resnet{n}.th", "cpu")["state_dict"])
steps = T.Compose([T.ToPILImage(), T.Resize(32), T.RGB(), T.ToTensor(), T.Normalize(MEAN, STD)])
def read(name):
    npz = np.load(f"{DATA}/{name}.npz")
    return torch.utils.data.DataLoader([*zip(map(steps, npz["images"]), npz["labels"])], 99, True)
run = pipeline.Project().register("resnets", nets, size=32, mean=MEAN, std=STD)
run.score(id=read("cifar10-test"), ood={n: read(n) for n in ("cifar100-2k","textures","mnist-2k")})
metrics, figure = run.metrics(), run.plot.roc()
run.calibrate("avg_energy", false_alarm=0.05, split=2000)
found = run.export("detector", "avg_energy").detect(f"{DATA}/mnist-2k.npz::sample=100")
"""
METRICS = ["auroc", "fpr95_id_pos", "fpr95_ood_pos", "aupr_in", "aupr_out"]


def torch_settings():
    return (
        torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype(),
        torch.backends.cudnn.benchmark, torch.backends.cudnn.conv.fp32_precision,
        torch.backends.cuda.matmul.fp32_precision, torch.get_rng_state().tolist(),
    )  # fmt: skip


def state_of(network):
    tensors = [*network.named_parameters(), *network.named_buffers()]
    return (
        [(name, t.requires_grad, t.stride(), t.detach().numpy().tobytes()) for name, t in tensors],
        [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in network.modules()],
    )


@pytest.mark.filterwarnings("ignore:The transform `ToTensor")
@pytest.mark.slow
@pytest.mark.parametrize("members", [1, 4])
def test_fifteen_lines_give_the_expected_metrics_and_a_detector(
    real_data, db, query, tmp_path, monkeypatch, members
):
    monkeypatch.chdir(tmp_path)
    lines, names = SCRIPT.splitlines(), {"DATA": real_data, "MEAN": real.MEAN, "STD": real.STD}
    assert len(lines) <= 15
    exec("\n".join(lines[:10]), names)
    del names["nets"][members:]
    before = torch_settings(), [state_of(net) for net in names["nets"]]
    exec("\n".join(lines[10:]), names)
    assert (torch_settings(), [state_of(net) for net in names["nets"]]) == before

    errors = names["run"].classification(dataset="id")["error"]
    expected_errors = [8.27, 7.37, 6.90, 6.61, 5.46] if members == 4 else [8.27, 8.27]
    assert (100 * errors).round(2).tolist() == expected_errors
    keys = ["dataset", "score", "member"]
    expected = pd.read_csv(real_data / "cifar10-resnets/expected-metrics.csv").fillna({"member": 0})
    expected = expected if members == 4 else expected[expected.member == 1]
    found = expected[keys].merge(names["metrics"].fillna({"member": 0}), on=keys)
    assert len(found) == len(expected) == (69 if members == 4 else 12)
    np.testing.assert_allclose(found["auroc"], expected["auroc"], atol=0.0005)
    np.testing.assert_allclose(found[METRICS], expected[METRICS], atol=0.005)
    assert len(names["figure"].data) >= 3
    assert names["found"].ood.mean() > 0.8

    # Another process, in another folder, goes on with the run.
    (elsewhere := tmp_path / "elsewhere").mkdir()
    again = f"again={real_data}/cifar100-2k.npz::sample=20"
    words = [*samples.COMMAND, "score", "resnets", "--ood", again, "--db", db]
    subprocess.run(words, cwd=elsewhere, env=samples.ENVIRONMENT, check=True)
    energies = "SELECT value FROM scores WHERE score = 'avg_energy' AND dataset = ?"
    new, old = (np.array(query(energies, name)) for name in ("again", "cifar100-2k"))
    assert len(new) == 20
    assert np.abs(new - old.T).min(1).max() < 1e-4
    port = free_port()
    app = [*samples.COMMAND, "app", f"--port={port}", "--db", db]
    with serving(app, port, elsewhere, PYTHONPATH=samples.ENVIRONMENT["PYTHONPATH"]) as address:
        assert "mnist-2k" in first_visit(address)[1]
