import argparse
import io
import shutil
import sys
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from pipeline.models.architectures import find_architecture
from tests.samples import NETS, PREPROCESS, as_input, make_images, write_models, write_npz


def prefixed(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


def save_on_cuda(weights, path):
    buffer = io.BytesIO()
    torch.save(weights, buffer)
    with zipfile.ZipFile(buffer) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            if name.endswith("data.pkl"):
                assert b"\x03\0\0\0cpu" in data
                data = data.replace(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:0")
            new.writestr(name, data)


EXTRAS = {"epoch": 3, "args": argparse.Namespace(lr=0.1), "best": np.float64(0.9)}
FORMS = {
    "bare": torch.save,
    "state_dict": lambda w, p: torch.save({"state_dict": prefixed("module.", w), **EXTRAS}, p),
    "model": lambda w, p: torch.save({"model": prefixed("_orig_mod.", w)}, p),
    "lightning": lambda w, p: torch.save({"state_dict": prefixed("model._orig_mod.", w)}, p),
    "nested": lambda w, p: torch.save(prefixed("module.model.", w), p),
    "legacy": lambda w, p: torch.save(w, p, _use_new_zipfile_serialization=False),
    "cuda": save_on_cuda,
    "safetensors": save_file,
}


def max_logits(query, member):
    rows = query(
        "SELECT -value FROM scores WHERE score = 'max_logit' AND member = ? ORDER BY sample", member
    )
    return torch.tensor(rows)[:, 0]


def test_every_checkpoint_form_loads_the_same_weights_and_twins_warn(cli, tmp_path, query):
    [network], _ = write_models(tmp_path, 1)
    flags = []
    for name, save in FORMS.items():
        save(dict(network.state_dict()), tmp_path / f"epoch={name}.ckpt")
        flags += ["--model", f"{tmp_path}/nets.py:Tiny={tmp_path}/epoch={name}.ckpt"]
    assert cli("register", "run", *flags, *PREPROCESS).err.count("are identical") == len(FORMS) - 1
    cli("score", "run", "--id", write_npz(tmp_path / "id.npz"))
    expected = network(as_input(make_images(60)[0])).amax(-1)
    for member in range(1, len(FORMS) + 1):
        torch.testing.assert_close(max_logits(query, member), expected)


BAD = {
    "Missing: fc.bias": lambda w, p: torch.save({n: w[n] for n in w if n != "fc.bias"}, p),
    "Unexpected: extra": lambda w, p: torch.save(w | {"extra": torch.ones(1)}, p),
    "bn.bias is (5,)": lambda w, p: torch.save(w | {"bn.bias": torch.ones(5)}, p),
    ".state_dict()": lambda w, p: torch.save(torch.nn.Linear(2, 2), p),
    "diverged": lambda w, p: torch.save(w | {"fc.bias": torch.full([3], torch.nan)}, p),
    "cut short": lambda w, p: p.write_bytes(p.read_bytes()[:900]),
    "not a torch": lambda w, p: p.write_text("version https://git-lfs.github.com/spec/v1"),
    "no checkpoint file": lambda w, p: p.unlink(),
    "number of classes": lambda w, p: torch.save(
        w | {"fc.weight": torch.ones(4, 12), "fc.bias": torch.ones(4)}, p
    ),
}


@pytest.mark.parametrize("message", BAD)
def test_a_checkpoint_that_does_not_fit_is_named_and_nothing_changes(cli, tmp_path, message):
    networks, flags = write_models(tmp_path)
    BAD[message](dict(networks[1].state_dict()), tmp_path / "m1.pt")
    error = cli("register", "run", *flags, code=2).err
    assert message in error
    assert "m1.pt" in error
    assert not list(tmp_path.glob("ood.duckdb*"))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("{}/nets.py:Tiny", "random weights"),
        ("{}/nets.py:tiny", "Did you mean 'Tiny'"),
        ("{}/gone.py:Tiny", "no file"),
        ("wrn-16-1", "=CHECKPOINT"),
        ("timm:resnet5o", "Did you mean"),
    ],
)
def test_a_model_without_weights_or_of_an_unknown_name(cli, tmp_path, model, message):
    write_models(tmp_path, 1)
    assert message in cli("register", "run", "--model", model.format(tmp_path), code=2).err


def test_openoods_weight_names_load_as_resnet18_32(cli, tmp_path, query):
    def block(name, shape):
        norm = name.replace("conv", "bn").replace("shortcut.0", "shortcut.1")
        parts = ("weight", "bias", "running_mean", "running_var")
        return {f"{name}.weight": torch.zeros(shape)} | {
            f"{norm}.{part}": torch.ones(shape[0]) for part in parts
        }

    weights = block("conv1", (64, 3, 3, 3))
    for stage, width in enumerate([64, 128, 256, 512], start=1):
        before = max(64, width // 2)
        weights |= block(f"layer{stage}.0.conv1", (width, before, 3, 3))
        for name in ("0.conv2", "1.conv1", "1.conv2"):
            weights |= block(f"layer{stage}.{name}", (width, width, 3, 3))
        if stage > 1:
            weights |= block(f"layer{stage}.0.shortcut.0", (width, before, 1, 1))
    weights |= {"fc.weight": torch.zeros(100, 512), "fc.bias": torch.zeros(100)}
    torch.save(weights, tmp_path / "best.ckpt")
    assert (
        "--mean MEAN --std STD"
        in cli("register", "r", "--model", f"resnet18-32={tmp_path}/best.ckpt").err
    )
    assert query("SELECT classes FROM runs") == [(100,)]


def test_members_of_other_architectures_sizes_and_outputs(cli, tmp_path, query):
    [tiny], flags = write_models(tmp_path, 1)
    wide = find_architecture("wrn-10-1").build(9).eval().requires_grad_(False)
    torch.save(wide.state_dict(), tmp_path / "wide.pt")
    flags += ["--model", f"wrn-10-1={tmp_path}/wide.pt", "--size", 8, "--resize", 16]
    cli("register", "run", *flags, "--outputs", "0-2", "--outputs", "4,7-8")
    cli("score", "run", "--id", write_npz(tmp_path / "id.npz"))
    images = as_input(make_images(60)[0])
    torch.testing.assert_close(max_logits(query, 1), tiny(images).amax(-1))
    expected = wide(images[:, :, 4:12, 4:12])[:, [4, 7, 8]].amax(-1)
    torch.testing.assert_close(max_logits(query, 2), expected)


def test_a_run_outlives_the_users_files_and_their_folder_is_never_on_the_path(cli, tmp_path, query):
    (folder := tmp_path / "project").mkdir()
    networks, flags = write_models(folder, 1)
    (folder / "blocks.py").write_text(NETS)
    (folder / "nets.py").write_text("import store\nstore.errors\nfrom blocks import Tiny")
    (folder / "store.py").write_text("raise SystemExit('shadowed')")
    cli("register", "run", *flags)
    assert str(folder) not in sys.path
    shutil.rmtree(folder)
    cli("score", "run", "--id", write_npz(tmp_path / "id.npz"))
    expected = networks[0](as_input(make_images(60)[0])).amax(-1)
    torch.testing.assert_close(max_logits(query, 1), expected)


def test_registering_again_keeps_grows_or_needs_overwrite(cli, tmp_path, query):
    _, flags = write_models(tmp_path, 3)
    cli("register", "run", *flags[:4], *PREPROCESS)
    cli("score", "run", "--id", write_npz(tmp_path / "id.npz"))
    cli("register", "run", *flags)
    assert query("SELECT r.members, d.members FROM runs r, datasets d") == [(3, 2)]
    assert "--overwrite" in cli("register", "run", *flags[2:], code=2).err
    cli("register", "run", *flags[2:], "--overwrite")
    assert query("SELECT members, (SELECT count(*) FROM scores) FROM runs") == [(2, 0)]
    assert not list(tmp_path.rglob("*.logits.npy"))
