import json
import os
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from pipeline import Detector, UserError
from pipeline.data.preprocess import Preprocess
from pipeline.models.huggingface import as_preprocess
from tests.hub import need_hub, tiny_hub_model
from tests.samples import make_images

rng = np.random.default_rng(0)
PICTURES = [
    Image.fromarray(rng.integers(256, size=(high, wide, 3), dtype=np.uint8))
    for high, wide in [(20, 23), (47, 31), (16, 16), (33, 58)]
]


def theirs(model, processor, pictures):
    with torch.no_grad():
        return model(**processor(pictures, return_tensors="pt"))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_classifier_keeps_its_logits_and_names_without_its_folder(project, query, tmp_path):
    folder = tmp_path / "model"
    model, processor = tiny_hub_model(folder, ["crane", "cat", "crane"])
    run = project.register("run", f"hf:{folder}")
    edit(folder / "config.json", return_dict=False)
    project.register("part", f"hf:{folder}", outputs=[2, 1])
    shutil.rmtree(folder)
    run.score(id=PICTURES)
    expected = theirs(model, processor, PICTURES).logits
    np.testing.assert_allclose(run.logits("id")[0], expected, atol=1e-5)
    assert query("SELECT class_names FROM _store.runs_data ORDER BY run_id") == [
        (["crane (0)", "cat", "crane (2)"],),
        (["crane (2)", "cat"],),
    ]


def test_a_backbone_gets_heads_grows_and_exports_without_its_folder(project, tmp_path, monkeypatch):
    folder, bundle = tmp_path / "model", tmp_path / "bundle"
    model, processor = tiny_hub_model(folder)
    with pytest.raises(UserError, match=r"no classifier head.*frozen=True"):
        project.register("run", f"hf:{folder}", classes=["a", "b"])
    plain = project.register("plain", f"hf:{folder}").score(id=PICTURES, fit=make_images(30)[0])
    embedding = theirs(model, processor, PICTURES).pooler_output
    np.testing.assert_allclose(plain.features("id"), embedding, atol=1e-4)
    data = make_images(30)
    project.train("run", data=data, arch=f"hf:{folder}", frozen=True, members=1)
    shutil.rmtree(folder)
    run = project.train("run", data=data, members=2)
    run.score(ood={"odd": PICTURES}, calibration=make_images(60, seed=1))
    expected = theirs(model, processor, PICTURES).pooler_output
    np.testing.assert_allclose(run.features("odd", member=2), expected, atol=1e-5)
    run.calibrate("avg_energy")
    run.export(bundle, "avg_energy")
    manifest = json.loads((bundle / "bundle.json").read_text())
    assert (manifest["rebuildable"], manifest.get("code", [])) == (True, [])
    [backbone] = json.loads((bundle / "rebuild.json").read_text())["parts"]["backbones"]
    assert len(backbone["places"]) == 2
    assert not any(str(folder) in each.read_text() for each in bundle.rglob("*.json"))
    monkeypatch.setitem(sys.modules, "transformers", None)
    found = Detector(bundle).detect(PICTURES)
    energy = -torch.tensor(run.logits("odd")).logsumexp(-1).mean(0)
    np.testing.assert_allclose(found.score, energy, rtol=1e-4)


@pytest.mark.parametrize("labels", [None, list("wxyz")])
def test_fine_tuning_starts_from_the_weights_that_a_toml_file_names(
    cli, db, query, tmp_path, labels
):
    from safetensors.torch import load_file

    tiny_hub_model(tmp_path / "model", labels)
    np.savez(
        tmp_path / "train.npz", **dict(zip(["images", "labels"], make_images(18), strict=True))
    )
    settings = 'arch = "hf:model"\ndata = "train.npz"\nmembers = 1\nepochs = 1\n'
    (tmp_path / "run.toml").write_text(settings)
    assert (
        "published ones are not used" in cli("train", "new", "--config", tmp_path / "run.toml").err
    )
    (tmp_path / "run.toml").write_text(f"{settings}pretrained = true")
    assert "not used" not in cli("train", "run", "--config", tmp_path / "run.toml").err
    [(path,)] = query("SELECT weights FROM members WHERE run = 'run'")
    found = load_file(db.with_name("ood.duckdb.files") / path)
    for name, value in load_file(tmp_path / "model" / "model.safetensors").items():
        if "classifier" not in name:
            ours = found[name if labels else f"backbone.model.{name}"]
            torch.testing.assert_close(ours, value, rtol=0, atol=0 if "running" in name else 1e-3)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ViT", {"size": {"height": 16, "width": 24}}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("DeiT", {"size": 21, "crop_size": 16}),
        ("CLIP", {"size": 16, "crop_size": 16}),
        ("ViT", {"size": 16, "do_normalize": False}),
        ("ViT", {"size": 16, "rescale_factor": 1 / 127.5}),
    ],
)
def test_processors_are_followed_exactly(kind, options):
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**options)
    fields = as_preprocess(processor, "model")
    steps = Preprocess(**fields)
    ours = (np.stack([steps.crop(each) for each in PICTURES]) / 255 - steps.mean) / steps.std
    expected = processor(PICTURES, return_tensors="np")["pixel_values"]
    np.testing.assert_allclose(ours.transpose(0, 3, 1, 2), expected, atol=2e-5)


def test_other_processors_are_refused():
    with pytest.raises(UserError, match="does more than"):
        as_preprocess(transformers.DonutImageProcessorPil(size=(32, 24)), "padded")
    with pytest.raises(UserError, match="one fixed size"):
        as_preprocess(transformers.BitImageProcessorPil(do_center_crop=False), "oblong")
    boxed = transformers.ViTImageProcessorPil(size=32, resample=Image.Resampling.BOX)
    with pytest.raises(UserError, match="does more than"):
        as_preprocess(boxed, "box")


def test_a_models_own_code_is_never_run(project, tmp_path):
    folder, mark = tmp_path / "model", tmp_path / "ran"
    tiny_hub_model(folder, ["a", "b"])
    (folder / "own.py").write_text(f"open({str(mark)!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForImageClassification": "own.Model"}
    edit(folder / "config.json", auto_map=classes)
    edit(folder / "preprocessor_config.json", auto_map={"AutoImageProcessor": "own.Processor"})
    with pytest.raises(UserError, match="defined by code that comes with it"):
        project.register("known", f"hf:{folder}")
    edit(folder / "config.json", model_type="own")
    with pytest.raises(UserError, match="is never run"):
        project.register("unknown", f"hf:{folder}")
    assert not mark.exists()


def test_what_is_missing_is_named_with_a_remedy(project, tmp_path, monkeypatch):
    folder = tmp_path / "model"
    tiny_hub_model(folder, ["a", "b"])
    (folder / "preprocessor_config.json").unlink()
    edit(folder / "config.json", depths=[1, 2])
    with pytest.raises(UserError, match="lacks weights"):
        project.register("run", f"hf:{folder}")
    with pytest.raises(UserError, match="neither a folder nor a name"):
        project.register("run", f"hf:{tmp_path}/gone")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="hf download some/model --local-dir FOLDER"):
        project.register("run", "hf:some/model")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match="pip install 'transformers"):
        project.register("run", "hf:some/model")


@pytest.mark.parametrize(
    "name",
    ["microsoft/resnet-50", pytest.param("google/vit-base-patch16-224", marks=pytest.mark.slow)],
)
def test_published_models_give_the_logits_of_transformers(project, real_data, name):
    """OOD_ALL_PHOTOS=1 takes all the photos, and shows the largest differences with -s."""
    need_hub(name)
    everything = os.environ.get("OOD_ALL_PHOTOS")
    paths = sorted((real_data / "photos").rglob("*.jpg"))[:: 1 if everything else 22]
    pictures = [Image.open(path).convert("RGB") for path in paths]
    for picture in pictures:
        picture.info.pop("icc_profile", None)  # which we would apply, and transformers ignores
    run = project.register("run", f"hf:{name}").score(id=pictures)
    model = transformers.AutoModelForImageClassification.from_pretrained(name, use_kernels=False)
    differences = {}
    for backend in ("pil", "torchvision") if everything else ("pil",):
        processor = transformers.AutoImageProcessor.from_pretrained(name, backend=backend)
        expected = theirs(model, processor, pictures).logits.numpy()
        differences[backend] = np.abs(run.logits("id")[0] - expected).max()
    print(name, len(paths), differences)
    assert differences["pil"] < 1e-3
