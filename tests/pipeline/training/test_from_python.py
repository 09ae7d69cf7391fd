import json

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from pipeline import Project, UserError
from pipeline.runtime.prefetching import MANY_IMAGES
from tests.samples import as_input, make_images, tiny_network, write_npz

BRIEF = {"members": 1, "epochs": 1, "batch_size": 20}
NORMALISED = {"mean": 0.5, "std": 0.25}
IMAGES, LABELS = make_images(60)


@pytest.fixture
def config(query):
    return lambda run: json.loads(query("SELECT config FROM runs WHERE run = ?", run)[0][0])


def loader(images=None):
    floats = as_input(IMAGES) if images is None else images
    return DataLoader(TensorDataset(floats, torch.tensor(LABELS)), 16, shuffle=True)


def test_files_arrays_and_loaders_of_the_same_images_train_alike(project, train, weights):
    train("shell", "--members", 1, "--epochs", 1, "--mean", 0.5, "--std", 0.25)
    state = torch.get_rng_state()
    with torch.no_grad():
        run = project.train("arrays", data=(IMAGES, LABELS), **BRIEF, **NORMALISED)
        assert not torch.is_grad_enabled()
    assert torch.get_rng_state().equal(state)
    project.train("floats", data=loader(), augment="flip-crop", **BRIEF, **NORMALISED)
    assert run.name == "arrays"
    torch.testing.assert_close(weights("arrays"), weights("shell"), rtol=0, atol=0)
    torch.testing.assert_close(weights("floats"), weights("shell"), rtol=1e-2, atol=1e-3)


def test_a_run_on_a_loader_resumes_grows_and_fits_when_given_it_again(db, capsys, interrupted):
    project, settings = Project(db), BRIEF | NORMALISED | {"epochs": 3}
    with interrupted("epoch 2/"), pytest.raises(KeyboardInterrupt):
        project.train("run", data=loader(), **settings)
    project.train("run", data=loader(), **settings)
    said = capsys.readouterr().err
    assert "resumes after epoch 2" in said
    assert "training data again there, as fit=" in said
    with pytest.raises(UserError, match="same ones again, with data="):
        project.train("run", members=2)
    with pytest.raises(UserError, match="other data"):
        project.train("run", data=loader(-as_input(IMAGES)), members=2)
    run = project.train("run", data=loader(), members=2)
    assert "Member 1" not in capsys.readouterr().err
    run.score(id=make_images(30, seed=1), ood="gaussian::count=20", fit=loader())
    assert "avg_knn" in set(run.metrics()["score"])


def test_floats_from_0_to_1_are_unnormalised(project, config):
    grey = torch.tensor(IMAGES[:, None, :, :, 0]) / 255
    project.train("unit", data=loader(grey), **BRIEF)
    assert (config("unit")["mean"], config("unit")["std"]) == ([0, 0, 0], [1, 1, 1])
    assert (config("unit")["augment"], config("unit")["size"]) == ("none", 16)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"method": "oe", "outliers": 255 - IMAGES}, "tell them apart by their normalisation"),
        ({"augment": "resized-crop", **NORMALISED}, "never resized"),
        ({"size": 32, **NORMALISED}, "16x16 and the run takes 32x32"),
        ({"method": "oe"}, "outliers=SOURCE"),
    ],
)
def test_what_floats_cannot_do_is_refused(project, keywords, message):
    with pytest.raises(UserError, match=message):
        project.train("run", data=loader(), **BRIEF, **keywords)


def test_init_takes_a_run_and_settings_take_natural_values(project, config, tmp_path):
    data = write_npz(tmp_path / "train.npz")
    parent = project.train("parent", data=data, mean=np.full(3, 0.5), config=BRIEF)
    project.train("child", data=data, init=parent, seed=np.int64(2), milestones=[1], **BRIEF)
    expected = {"init": "parent", "seed": 2, "mean": [0.5] * 3, "schedule": "steps"}
    assert config("child").items() >= expected.items()
    with pytest.raises(UserError, match="a run of this project"):
        Project(tmp_path / "other.duckdb").train("child", data=data, init=parent)


@pytest.mark.slow
def test_a_live_module_is_the_start_and_stays_as_it_was(project, cli, weights, tmp_path):
    data, network = write_npz(tmp_path / "train.npz"), tiny_network(0)
    before = {name: value.clone() for name, value in network.state_dict().items()}
    network.fc.requires_grad_(True)
    project.train("run", data=data, arch=network, size=16, **BRIEF)
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert not network.training
    [trained] = weights("run")
    assert trained["conv.weight"].equal(before["conv.weight"])
    assert not trained["fc.weight"].equal(before["fc.weight"])
    with pytest.raises(UserError, match="again, with arch="):
        project.train("run", members=2)
    project.train("run", arch=network, members=2)
    cli("train", "child", "--init", "run", "--data", data, "--members", 1, "--epochs", 1)
    cli("score", "child", "--id", write_npz(tmp_path / "test.npz", seed=1), "--no-fit")


def test_a_function_gives_each_member_new_weights(project, weights):
    def linear(num_classes):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, num_classes))

    still = BRIEF | {"members": 2, "learning_rate": 1e-12}
    project.train("run", data=(IMAGES, LABELS), arch=linear, size=16, **still)
    for seed, found in enumerate(weights("run"), start=1):
        torch.manual_seed(seed)
        torch.testing.assert_close(found, linear(3).state_dict())


@pytest.mark.parametrize("augment", ["flip-crop", "resized-crop"])
def test_an_oblong_size_trains_grows_and_scores(train, cli, config, tmp_path, augment):
    flags = ["--size", "16x32", "--augment", augment, "--members", 1, "--epochs", 1]
    train("run", *flags, "--outliers", "gaussian::count=20", method="oe")
    cli("train", "run", "--members", 2)
    cli("score", "run", "--id", write_npz(tmp_path / "test.npz", seed=1), "--no-fit")
    assert config("run")["size"] == [16, 32]


def test_the_default_mean_and_std_are_those_of_each_channel(project, config):
    count = MANY_IMAGES + 5  # enough for worker processes, with a last batch that is not full
    images = np.random.default_rng(0).integers(0, [60, 150, 256], (count, 8, 8, 3), np.uint8)
    images[-5:] = 255
    project.train("run", data=(images, np.arange(count) % 2), config=BRIEF)
    assert config("run")["mean"] == pytest.approx((images / 255).mean((0, 1, 2)), abs=5e-5)
    assert config("run")["std"] == pytest.approx((images / 255).std((0, 1, 2)), abs=5e-5)
