import pytest

from tests.samples import write_models, write_npz

BRIEF = ["--members", 1, "--epochs", 1]


@pytest.fixture
def other(tmp_path):
    return write_npz(tmp_path / "other.npz", seed=7)


def test_it_knows_its_ancestors_images_after_they_are_removed(train, cli, tmp_path, other):
    first, outliers = tmp_path / "train.npz", tmp_path / "outliers.npy"
    train("parent", *BRIEF, method="oe")
    cli("train", "child", *BRIEF, "--init", "parent", "--data", other)
    cli("remove", "parent")
    cli("train", "grandchild", *BRIEF, "--init", "child", "--data", other)
    cli("remove", "child")
    test = write_npz(tmp_path / "test.npz", seed=1)
    for source in (first, f"{first}::part=0-50%"):
        refused = cli("score", "grandchild", "--id", test, "--calibration", source, code=2)
        assert "the training data of 'parent' are the same images" in refused.err
    said = cli("score", "grandchild", "--id", test, "--ood", outliers, "--no-fit", code=2).err
    assert "the outliers of 'parent'" in said


def test_it_knows_a_registered_parents_fit_data(cli, tmp_path, other):
    fit, test = write_npz(tmp_path / "fit.npz"), write_npz(tmp_path / "test.npz", seed=1)
    cli("register", "parent", *write_models(tmp_path, 1)[1], "--classes", "a,b,c")
    cli("score", "parent", "--id", test, "--fit", fit)
    cli("train", "child", *BRIEF, "--init", "parent", "--data", other)
    cli("remove", "parent")
    refused = cli("score", "child", "--id", test, "--calibration", f"{fit}::part=0-50%", code=2)
    assert "the fit data of 'parent'" in refused.err


def test_it_grows_after_its_parent_has_but_not_after_that_was_replaced(train, cli, weights):
    train("parent", *BRIEF)
    train("child", *BRIEF, "--init", "parent")
    cli("train", "parent", "--members", 2)
    assert "Member 1" not in cli("train", "child", "--members", 2).err
    train("direct", "--members", 2, "--epochs", 1, "--init", "parent")
    for grown, direct in zip(weights("child"), weights("direct"), strict=True):
        assert grown["fc.weight"].equal(direct["fc.weight"])
    train("parent", *BRIEF, "--seed", 1, "--overwrite")
    assert "other init" in cli("train", "child", "--members", 3, code=2).err
