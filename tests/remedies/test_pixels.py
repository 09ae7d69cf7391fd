"""Unknown preprocessing, other normalisations and doubtful ranges: each remedy works as printed."""

import re

import duckdb
import numpy as np
import pytest
import timm
import torch
from torch.utils.data import DataLoader, TensorDataset
from torchvision import datasets, transforms

from pipeline import Detector, UserError
from tests.samples import (
    NETS,
    as_input,
    make_images,
    tiny_network,
    write_folder,
    write_models,
    write_npz,
)
from tests.stored import unpack

pytestmark = pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")

PLAIN = {"size": 16, "mean": 0.5, "std": 0.25}
STATED = {"SIZE": 16, "MEAN": 0.5, "STD": 0.25}
IMAGES = make_images(90)[0]


def logits(images):
    return tiny_network(0)(as_input(images)).numpy()


def follow_in_python(project, error, **placeholders):
    [call] = re.findall(r"`(project.+?)`", str(error.value))
    return eval(call, {"project": project, **placeholders})


def test_pictures_need_the_preprocessing(cli, follow, project, tmp_path):
    said = cli("register", "run", *write_models(tmp_path, 1)[1][:2]).err
    np.save(path := tmp_path / "id.npy", IMAGES)
    refusal = cli("score", "run", "--id", path, code=2).err
    assert project["run"].datasets().empty
    assert "its size" in cli("score", "run", "--ood", "builtin:gaussian", code=2).err
    follow(refusal, **STATED)
    [again] = follow(said, **STATED)
    follow(again.err, SOURCE=[path, "builtin:gaussian::count=8"])
    np.testing.assert_allclose(project["run"].logits("id")[0], logits(IMAGES), atol=1e-4)
    assert "another preprocessing" in cli("register", "run", "--mean", 0.4, code=2).err


def test_tensors_need_none_and_keep_their_results(project, tmp_path):
    network = tiny_network(0)
    run = project.register("run", network)
    run.score(
        id=TensorDataset(as_input(IMAGES[:20])), calibration=TensorDataset(as_input(IMAGES[20:]))
    )
    np.testing.assert_allclose(run.logits("id")[0], logits(IMAGES[:20]), atol=1e-4)
    run.calibrate("avg_energy")
    with pytest.raises(UserError, match="nothing states its mean, std"):
        run.score(ood={"pixels": IMAGES[:5] // 2})
    for of_pixels in ({"with_": "odin"}, {"corrupt": "blur"}):
        with pytest.raises(UserError, match="nothing states its mean, std"):
            project.register("new", network).score(id=TensorDataset(as_input(IMAGES)), **of_pixels)
    with pytest.raises(UserError, match="A bundle needs") as refusal:
        run.export(tmp_path / "bundle", "avg_energy")
    with pytest.raises(UserError, match="are not normalised with"):
        follow_in_python(project, refusal, MEAN=0.45, STD=0.225)
    follow_in_python(project, refusal, MEAN=0.5, STD=0.25)
    project.register("run", network)
    project.register("run", network, **PLAIN)
    run.export(tmp_path / "bundle", "avg_energy", onnx=False)
    stored = run.scores(dataset="id", score="avg_energy")["value"]
    np.testing.assert_allclose(
        Detector(tmp_path / "bundle").detect(IMAGES[:20]).score, stored, 1e-5
    )


def test_training_from_a_network_needs_its_preprocessing(cli, follow, project, tmp_path):
    data = write_npz(tmp_path / "data.npz", 30)
    with pytest.raises(UserError, match="size=SIZE mean=MEAN std=STD"):
        project.train("heads", data=data, arch=tiny_network(0), frozen=True, members=1)
    project.train("heads", data=data, arch=tiny_network(0), frozen=True, members=1, **PLAIN)
    project.register("parent", tiny_network(0))
    warm = ("train", "child", "--data", data, "--init", "parent", "--members", 1, "--epochs", 1)
    follow(cli(*warm, code=2).err, **STATED)
    cli(*warm)


def test_a_run_trained_on_tensors_learns_its_normalisation_later(project):
    images, labels = make_images(30)
    data = TensorDataset(as_input(images), torch.tensor(labels))
    run = project.train("run", data=data, arch="cnn", members=1, epochs=1)
    with pytest.raises(UserError, match="nothing states its mean, std") as refusal:
        run.score(id=IMAGES[40:])
    follow_in_python(project, refusal, MEAN=0.5, STD=0.25)
    project.train("run", data=data, members=2)
    run.score(id=IMAGES[40:], shift={"floats": TensorDataset(as_input(IMAGES[40:50]))}, no_fit=True)
    np.testing.assert_allclose(run.logits("floats"), run.logits("id")[:, :10], atol=1e-4)


@pytest.fixture
def folder(tmp_path):
    wide = np.concatenate([IMAGES, IMAGES[::-1, :, :8]], axis=2)
    return write_folder(tmp_path / "val", wide, [f"{n % 3}/{n}.png" for n in range(len(wide))])


def loader(folder, *steps, mean=0.5, std=0.25):
    steps = [*steps, transforms.ToTensor(), transforms.Normalize(mean, std)]
    return DataLoader(datasets.ImageFolder(folder, transforms.Compose(steps)), 32)


@pytest.mark.parametrize(
    "tensors",
    [
        as_input(IMAGES) * 0.25 + 0.5,
        as_input(IMAGES) / 2,
        as_input(IMAGES) * 1.02,
        torch.nn.functional.interpolate(as_input(IMAGES[:, :4, :4]) * 2.5, 16, mode="bilinear"),
    ],
    ids=["raw", "std", "nearly", "resampled"],
)
def test_tensors_of_another_normalisation_are_refused(project, tensors):
    run = project.register("run", tiny_network(0), **PLAIN)
    with pytest.raises(UserError, match="are not normalised with"):
        run.score(calibration=TensorDataset(tensors))
    assert run.datasets().empty


def test_the_refusal_names_the_transforms_normalisation(project, folder):
    given = loader(folder, transforms.CenterCrop(16), mean=0.4, std=0.2)
    with pytest.raises(UserError, match="Their transform has") as refusal:
        project.register("run", tiny_network(0), **PLAIN).score(calibration=given)
    mean, std = map(eval, re.findall(r"=(\(.+?\))", str(refusal.value))[-2:])
    assert (mean, std) == ((0.4,) * 3, (0.2,) * 3)
    project.register("new", tiny_network(0), size=16, mean=mean, std=std).score(calibration=given)


def test_random_augmentation_is_refused_except_in_fit_data(project, folder):
    run = project.register("run", tiny_network(0), **PLAIN)
    augmented = loader(folder, transforms.RandomCrop(16))
    for role in ("calibration", "id"):
        with pytest.raises(UserError, match="Remove the random augmentation"):
            run.score(**{role: augmented})
    run.score(ood={"noise": TensorDataset(3 * torch.randn(20, 3, 16, 16))}, fit=augmented)
    assert "avg_knn" in set(run.scores()["score"])


def test_a_bundle_must_crop_as_the_calibration_loader_did(project, cli, follow, folder, tmp_path):
    run = project.register("run", tiny_network(0), **PLAIN)
    run.score(calibration=loader(folder, transforms.Resize((16, 16))))
    run.calibrate("avg_energy")
    export = ("export", "run", tmp_path / "bundle", "--score", "avg_energy", "--no-onnx")
    follow(cli(*export, code=2).err, SOURCE=folder)
    run.calibrate("avg_energy")
    cli(*export)


def test_an_old_run_with_tensors_of_another_normalisation(cli, follow, db, query, tmp_path):
    unpack("format-2", tmp_path)
    [(source,)] = query("SELECT source FROM datasets WHERE run = 'trained' AND dataset = 'id'")
    with duckdb.connect(db) as connection:
        connection.execute(
            "UPDATE _store.datasets_data SET source = 'memory:x::normalisation=other' "
            "WHERE source = ?",
            [source],
        )
    refusal = cli("export", "trained", tmp_path / "new", "--score", "avg_knn", code=2).err
    assert "are not normalised with" in refusal
    follow(refusal, SOURCE=source)
    assert not query("FROM datasets WHERE source LIKE '%normalisation%'")


def test_a_run_has_one_pixel_range(cli, project, tmp_path):
    def deep(name, images, bits):
        np.save(tmp_path / name, images.astype(np.uint16) << (bits - 8))
        return tmp_path / name

    run, dark = project.register("run", tiny_network(0), **PLAIN), IMAGES[:9] // 16
    twelve = deep("id.npy", IMAGES, 12)
    option = re.search(r"::bits=\d+", cli("score", "run", "--id", twelve, code=2).err)[0]
    cli("score", "run", "--calibration", f"{twelve}{option}")
    cli("score", "run", "--ood", deep("dark.npy", dark, 12))
    assert "changed" not in cli("score", "run").err
    np.testing.assert_allclose(run.logits("dark")[0], logits(dark), atol=1e-4)
    full = deep("full.npy", 255 - IMAGES, 16)
    option = re.findall(r"::range=[\d-]+", cli("score", "run", "--ood", full, code=2).err)[-1]
    cli("score", "run", "--ood", f"{full}{option}")
    np.testing.assert_allclose(run.logits("full")[0], logits(255 - IMAGES), atol=1e-4)


def test_an_inferred_range_lasts_and_reaches_the_bundle(project, tmp_path):
    run, dark = project.register("run", tiny_network(0), **PLAIN), IMAGES[:4] // 128
    run.score(calibration=IMAGES.astype(np.float32))
    run.score(ood={"dark": dark.astype(np.float32)})
    np.testing.assert_allclose(run.logits("dark")[0], logits(dark), atol=1e-4)
    with pytest.raises(UserError, match=r"dict\(images=..., range='0-1'\)"):
        run.score(ood={"scaled": (255 - IMAGES) / 255})
    run.score(ood={"scaled": {"images": (255 - IMAGES) / 255, "range": "0-1"}})
    run.calibrate("avg_energy")
    detector = run.export(tmp_path / "bundle", "avg_energy", onnx=False)
    assert np.array_equal(
        detector.detect(dark.astype(np.float32)).score, detector.detect(dark).score
    )


def test_weights_beside_the_network_need_a_choice(cli, tmp_path):
    [network], flags = write_models(tmp_path, 1)
    weights = {f"backbone.{name}": value for name, value in network.state_dict().items()}
    torch.save(weights | {"head.weight": torch.ones(2, 3)}, tmp_path / "m0.pt")
    refusal = cli("register", "run", *flags, code=2).err
    assert "head.weight" in refusal
    cli("register", "run", *flags, *refusal.split()[-2:])


def test_a_network_with_dropout_left_on_is_expanded_next(cli, follow, project, tmp_path):
    flags = write_models(tmp_path, 1)[1]
    dropping = NETS.replace("self.features(x))", "nn.functional.dropout(self.features(x)))")
    (tmp_path / "nets.py").write_text(dropping)
    follow(cli("register", "run", *flags).err.splitlines()[-1], NAME="masks")
    assert len(project["masks"].members()) > 1


def test_a_clip_embedding_is_a_backbone(cli, follow, project, tmp_path, monkeypatch):
    create = timm.create_model

    def offline(name, pretrained=False, **options):
        return create(name, pretrained_cfg_overlay={"tag": "clip_laion2b"}, **options)

    monkeypatch.setattr(timm, "create_model", offline)
    refusal = cli("register", "run", "--model", "timm:test_resnet", code=2).err
    follow(refusal, RUN="heads", SOURCE=write_npz(tmp_path / "data.npz", 12))
    assert list(project) == ["heads"]


def test_a_checkpoint_has_timms_config_only_if_the_user_says_so(cli, tmp_path):
    torch.save(timm.create_model("test_resnet", num_classes=3).state_dict(), tmp_path / "w.pt")
    said = cli("register", "bare", "--model", f"timm:test_resnet={tmp_path}/w.pt").err
    assert "float tensors only" in said
    stated = cli("register", "bare", *re.search("give (--size.*)", said)[1].split()).err
    tagged = cli("register", "tag", "--model", f"timm:test_resnet.r160_in1k={tmp_path}/w.pt").err
    assert re.search("Input: (.*)", stated)[1] in tagged
