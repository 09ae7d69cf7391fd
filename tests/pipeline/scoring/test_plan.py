"""What `score` makes of its sources: training images, class names and the fit data."""

import ast

import numpy as np
import pytest
import torch

from pipeline import Project, UserError
from tests.samples import make_images, write_folder, write_models, write_npz

CLASS_SCORES = "SELECT count(DISTINCT score) FROM scores WHERE score IN ('rmds', 'mahalanobis')"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_npz("train.npz", 150, seed=1)
    write_npz("test.npz", 150)


@pytest.fixture
def registered(cli, tmp_path):
    cli("register", "run", *write_models(tmp_path, 1)[1])


@pytest.fixture
def trained(cli):
    cli("train", "run", "--data", "train.npz", "--members", 1, "--epochs", 1)


def folder_of(path, count, names="abc", seed=2):
    images, labels = make_images(count, seed, classes=len(names))
    return write_folder(path, images, [f"{names[y]}/{i}.png" for i, y in enumerate(labels)])


def test_a_trained_run_knows_its_images_without_a_fit(trained, cli):
    error = cli("score", "run", "--no-fit", "--calibration", "train.npz::sample=70", code=2).err
    assert "are the same images" in error
    np.save("mixed.npy", np.concatenate([make_images(150, 1)[0][:2], make_images(80, 5)[0]]))
    said = cli("score", "run", "--no-fit", "--calibration", "mixed.npy").err
    assert "2 also in the training data" in said
    assert "of 80 samples of calibration" in cli("calibrate", "run", "--score", "ens_msp").out


def test_the_fit_data_names_the_classes_for_a_test_set_that_lacks_one(
    registered, cli, query, tmp_path
):
    cli("score", "run", "--id", folder_of(tmp_path / "some", 4, "ac"), "--fit", "train.npz")
    assert query("SELECT DISTINCT label FROM samples ORDER BY 1") == [(0,), (2,)]


def test_numbers_that_are_names_are_not_renamed(cli, db):
    write_npz("numbers.npz", names=("0", "1", "2"), seed=3)
    cli("train", "run", "--data", "numbers.npz", "--members", 1, "--epochs", 1)
    assert "classes that the run lacks" in cli("score", "run", "--shift", "test.npz", code=2).err


def test_a_high_error_points_at_the_order_of_the_classes(cli, tmp_path, query):
    cli("register", "run", *write_models(tmp_path, 1, classes=12)[1])
    numbered = folder_of(tmp_path / "numbered", 24, [str(number) for number in range(12)])
    assert "--classes in the order of the outputs" in cli("score", "run", "--id", numbered).err


def test_a_changed_fit_folder_is_noticed(registered, cli, query, tmp_path):
    folder, mean = (
        folder_of(tmp_path / "fit", 30),
        "SELECT avg(value) FROM scores WHERE score = 'knn'",
    )
    cli("score", "run", "--id", "test.npz", "--fit", folder, "--knn-k", 1)
    [(before,)] = query(mean)
    for path in sorted(folder.glob("*/1*.png")):
        path.unlink()
    assert "has changed" in cli("score", "run").err
    assert query(mean)[0][0] > before


def test_ignoring_a_datasets_labels_keeps_those_of_the_training_data(trained, cli, query):
    cli("score", "run", "--id", "test.npz", "--ignore-labels")
    assert query(CLASS_SCORES) == [(2,)]


def test_numbered_folders_in_the_order_of_image_folder_are_refused(query, tmp_path):
    network = torch.nn.Sequential(
        torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 12)
    )
    order = sorted(range(12), key=str)
    levels = torch.tensor(order) * 20 / 255  # output k peaks at the grey of the class order[k]
    network[2].weight.data, network[2].bias.data = (
        600 * levels[:, None].repeat(1, 3),
        -900 * levels**2,
    )
    greys = np.arange(12, dtype=np.uint8).reshape(12, 1, 1, 1) * np.full((16, 16, 3), 20, np.uint8)
    folder = write_folder(tmp_path / "numbered", greys, [f"{n}/a.png" for n in range(12)])
    project = Project(tmp_path / "ood.duckdb")
    with pytest.raises(UserError, match="sorted as text") as refusal:
        project.register("run", network, size=16, mean=0, std=1).score(id=folder)
    classes = ast.literal_eval(str(refusal.value).partition("classes=")[2])
    project.register("named", network, size=16, mean=0, std=1, classes=classes).score(id=folder)
    assert query("SELECT DISTINCT error FROM classification") == [(0,)]
