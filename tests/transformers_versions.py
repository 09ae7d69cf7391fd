"""Stores of hf: runs, written under one version of transformers and checked under another.

    python -m tests.transformers_versions write FOLDER
    python -m tests.transformers_versions check FOLDER
    python -m tests.transformers_versions fixture

`fixture` records the state dicts and logits that the installed version gives.
"""

import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.torch
import torch
import transformers

from pipeline import Detector, Project
from tests.samples import as_input, make_images

FIXTURES = Path(__file__).with_name("formats") / "transformers"
IMAGES = make_images(6, seed=3)[0]

_SMALL = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
_VIT = _SMALL | {"intermediate_size": 8}
_STAGES = {"depths": [1, 1], "num_heads": [1, 2], "embed_dim": 4, "patch_size": 2, "window_size": 2}
_BLOCKS = dict.fromkeys(["depths", "num_attention_heads", "mlp_ratios"], [1]) | {"sr_ratios": [2]}  # noqa: RUF024
FAMILIES = {
    "vit": _VIT,
    "dinov2": _SMALL | {"use_swiglu_ffn": True},
    "swin": _STAGES,
    "deit": _VIT,
    "vit_msn": _VIT,
    "beit": _VIT | {"use_relative_position_bias": True, "use_shared_relative_position_bias": True},
    "segformer": _BLOCKS | {"num_encoder_blocks": 1, "hidden_sizes": [4]},
    "clip_vision_model": _VIT,
    "siglip_vision_model": _VIT,
    "dinov3_vit": _VIT | {"hidden_size": 8},
}
CLASSIFIERS = ("vit", "dinov2", "swin", "vit_msn", "beit", "segformer")
RECORDED = CLASSIFIERS[:3]


def save_model(family, folder, headless=False):
    """A tiny model with random weights, saved with a processor that `as_input` repeats."""
    config = transformers.CONFIG_MAPPING[family](image_size=16, num_labels=3, **FAMILIES[family])
    kind = transformers.AutoModel if headless else transformers.AutoModelForImageClassification
    torch.manual_seed(0)
    model = kind.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(0, 0.5)
    model.save_pretrained(folder)
    colours = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    transformers.ViTImageProcessorPil(size=16, **colours).save_pretrained(folder)
    return model


def fixture():
    FIXTURES.mkdir(exist_ok=True)
    version = transformers.__version__.rpartition(".")[0]
    for family in RECORDED:
        with tempfile.TemporaryDirectory() as folder:
            model = save_model(family, folder)
        state = {name: each.contiguous() for name, each in model.state_dict().items()}
        safetensors.torch.save_file(state, FIXTURES / f"{family}-{version}.safetensors")
        np.save(FIXTURES / f"{family}-{version}.npy", model(as_input(IMAGES)).logits)


def _make_runs(project, folder):
    data, steps = make_images(30), {"members": 1, "device": "cpu"}
    for family in CLASSIFIERS:
        project.register(f"{family}-classifier", f"hf:{folder / family}")
    for family in FAMILIES:
        project.train(
            family, data=data, arch=f"hf:{folder / family}-backbone", frozen=True, **steps
        )
    project.train(
        "tuned", data=data, arch=f"hf:{folder / 'vit'}", pretrained=True, epochs=1, **steps
    )


def write(folder):
    for family in FAMILIES:
        save_model(family, folder / f"{family}-backbone", headless=True)
    for family in CLASSIFIERS:
        save_model(family, folder / family)
    project = Project(folder / "ood.duckdb")
    _make_runs(project, folder)
    for name in project.runs()["run"]:
        np.save(
            folder / f"{name}.npy", project[name].score(ood={"before": IMAGES}).logits("before")
        )
    run = project["dinov2"].score(calibration=make_images(70, seed=1))
    run.calibrate("avg_energy")
    run.export(folder / "bundle", "avg_energy")
    np.save(folder / "detected.npy", Detector(folder / "bundle").detect(IMAGES).score)


def check(folder):
    project = Project(folder / "ood.duckdb")
    for name in project.runs()["run"]:
        found = project[name].score(ood={"after": IMAGES[1:]}).logits("after")
        np.testing.assert_allclose(
            found, np.load(folder / f"{name}.npy")[:, 1:], 1e-3, 1e-3, err_msg=name
        )
    with mock.patch("torch.export.load", side_effect=RuntimeError("Another schema version")):
        rebuilt = Detector(folder / "bundle").detect(IMAGES).score
    np.testing.assert_allclose(rebuilt, np.load(folder / "detected.npy"), 1e-3, 1e-3)
    project["vit-classifier"].expand("views", by="views", members=2).score(ood={"odd": IMAGES})
    project.train("warm", data=make_images(30), init="tuned", members=1, epochs=1)
    _make_runs(project, folder)
    for name in ("dinov2", "tuned"):
        assert len(project.train(name, data=make_images(30), members=2).members()) == 2


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    step, *folders = sys.argv[1:]
    {"write": write, "check": check, "fixture": fixture}[step](*map(Path, folders))
