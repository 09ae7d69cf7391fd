import json
import re

import numpy as np
import pytest
import torch

from pipeline import UserError
from tests.samples import make_images, tiny_network, write_npz


def test_validation_is_the_saved_members_accuracy_and_changes_nothing(
    train, cli, project, query, weights, tmp_path
):
    held_out = write_npz(tmp_path / "held.npz", 41, seed=1)
    flags = ["--members", 1, "--dropout", 0.2, "--epochs", 2, "--learning-rate", 0.002]
    train("plain", *flags)
    assert "Validation accuracy at the end" in train("run", *flags, "--validation", held_out).err
    torch.testing.assert_close(weights("run"), weights("plain"), rtol=0, atol=0)
    run = project["run"].score(id=held_out, no_fit=True)
    accuracy = (run.logits("id")[0].argmax(-1) == make_images(41)[1]).mean()
    stored = query("SELECT validation_accuracy FROM training WHERE run = 'run' ORDER BY epoch")
    assert stored[-1] == (accuracy,)
    assert list(run.plot.training("validation_accuracy").data[0].y) == [each for (each,) in stored]

    assert "none do" in train("plain", *flags, "--validation", held_out).err
    cli("train", "plain", "--members", 2, "--validation", held_out)
    [line] = project["plain"].plot.training("validation_accuracy").data
    assert line.name == "Chain 2"
    held_out.unlink()
    cli("train", "run", "--members", 2)
    torch.testing.assert_close(weights("run"), weights("plain"), rtol=0, atol=0)


def test_validation_needs_labels_and_other_images(project, train, tmp_path):
    with pytest.raises(UserError, match="has no labels"):
        project.train("run", data=make_images(9), validation=make_images(9, seed=1)[0])
    for leaky in (tmp_path / "train.npz", f"{tmp_path / 'train.npz'}::part=0-10%"):
        assert "Give others" in train("run", "--validation", leaky, code=2).err
    assert not project.db.exists()


@pytest.mark.parametrize("frozen", [False, True])
def test_training_images_do_not_count_in_the_validation_accuracy(project, frozen):
    (images, labels), (others, theirs) = make_images(30), make_images(12, seed=1)
    # The shared images have wrong labels here, so they would show in the accuracy.
    mixed = np.concatenate([images[:9], others]), np.concatenate([(labels[:9] + 1) % 3, theirs])
    settings = {"data": (images, labels), "arch": tiny_network(0), "frozen": frozen, "members": 1}
    settings |= {"size": 16, "mean": 0.5, "std": 0.25}
    found, expected = (
        project.train(name, validation=held_out, **settings).training()["validation_accuracy"]
        for name, held_out in [("mixed", mixed), ("clean", (others, theirs))]
    )
    assert list(found) == list(expected)
    assert found.iloc[-1] > 0.5


def test_too_few_steps_are_warned_of_with_a_remedy_that_makes_enough(train):
    said = " ".join(train("run", "--members", 1).err.split())
    assert "makes only 12 steps" in said
    batch, epochs = map(int, re.search(r"--batch-size (\d+) and --epochs (\d+)", said).groups())
    assert 60 // batch * epochs >= 300


def test_a_network_that_ends_far_from_fitting_is_warned_of(cli, tmp_path):
    images, labels = make_images(60)
    labels[:20] = (labels[:20] + 1) % 3
    np.savez(tmp_path / "noisy.npz", images=images, labels=labels)
    flags = ["--members", 1, "--epochs", 3, "--batch-size", 20, "--learning-rate", 0.01]
    said = cli("train", "run", "--data", tmp_path / "noisy.npz", *flags).err
    assert "far from fitting" in said
    assert "--epochs from 3" in said


def test_fine_tuning_learns_new_classes_and_keeps_batch_norms_statistics(project, query, weights):
    network, (images, labels) = tiny_network(0, classes=7), make_images(48)
    inputs = {"size": 16, "mean": 0.5, "std": 0.25, "members": 1, "learning_rate": 0.01}
    run = project.train("run", data=(images, labels), arch=network, pretrained=True, **inputs)
    [tuned] = weights("run")
    assert tuned["bn.running_var"].equal(network.bn.running_var)
    assert 0 < (tuned["conv.weight"] - network.conv.weight).abs().max() < 0.3
    run.score(id=make_images(30, seed=1), no_fit=True)
    assert (run.logits("id")[0].argmax(-1) == labels[:30]).all()
    config = json.loads(query("SELECT config FROM runs")[0][0])
    assert (config["optimiser"], config["batch_size"], config["epochs"]) == ("adamw", 16, 10)
