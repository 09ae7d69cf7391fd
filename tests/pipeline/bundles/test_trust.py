"""Loading a bundle runs none of its code unless that is asked for."""

import hashlib
import json
import shutil
import zipfile

import pytest
import torch

from pipeline import Detector, UserError

pytestmark = pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")


@pytest.fixture
def folder(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "bundle")


def resealed(folder):
    """Give the manifest the files' checksums, as a bundle's author can."""
    manifest = json.loads((folder / "bundle.json").read_text())
    del manifest["files"]["detector.onnx"]
    for name in manifest["files"]:
        manifest["files"][name] = hashlib.sha256((folder / name).read_bytes()).hexdigest()
    (folder / "bundle.json").write_text(json.dumps(manifest | {"code": []}))
    return folder


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_rebuild_asks_before_it_runs_code(folder, cli, tmp_path, monkeypatch, is_listed):
    [code], mark = folder.glob("code/*/*.py"), tmp_path / "ran"
    code.write_text(f"{code.read_text()}\nopen({str(mark)!r}, 'w').close()\n")
    if not is_listed:
        rebuild = json.loads((folder / "rebuild.json").read_text())
        rebuild["parts"]["code"] = []
        (folder / "rebuild.json").write_text(json.dumps(rebuild))
    monkeypatch.setattr(torch.export, "load", lambda _: 1 / 0)
    with pytest.raises(UserError, match=r"own Python code: .*nets\.py.*trust_code=True"):
        Detector(resealed(folder))
    detect = ["detect", folder, "gaussian::count=1"]
    flag = cli(*detect, code=2).err.split()[-1].rstrip(".")
    assert not mark.exists()
    assert "gaussian" in cli(*detect, flag).out
    assert mark.exists()


@pytest.mark.parametrize(
    ("entry", "old", "new"),
    [
        ("data/aotinductor/model/model.so", "", "native code"),
        ("data/sample_inputs/model.pt", "", "a pickle"),
        ("data/constants/model_constants_config.json", '"tensor_0"', '"opaque_obj_0"'),
        ("data/weights/model_weights_config.json", '"use_pickle": false', '"use_pickle": true'),
        ("models/model.json", "\"Symbol('s", "\"print(1) or Symbol('s"),
        ("models/model.json", "\"Symbol('s", "\"Symbol('print(1) or s"),
        ("models/model.json", '"images_0"', '"images_0=print(1)"'),
        ("models/model.json", '"threshold"', '"a\\" + print(1) + \\""'),
        ("models/model.json", "builtins.dict", "collections.defaultdict"),
        ("models/model.json", "torch.ops.aten.lt.Tensor", "torch.ops.aten.from_file.default"),
    ],
)
def test_a_program_with_code_never_reaches_torch(folder, monkeypatch, entry, old, new):
    with zipfile.ZipFile(folder / "detector.pt2") as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    text = entries.get(f"archive/{entry}", b"").decode()
    assert old in text
    entries[f"archive/{entry}"] = text.replace(old, new)
    with zipfile.ZipFile(folder / "detector.pt2", "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    monkeypatch.setattr(torch.export, "load", lambda _: pytest.fail("It was loaded"))
    with pytest.raises(UserError, match="pickled objects or code"):
        Detector(resealed(folder))
