"""Miniature copies in each publisher's layout, read by torchvision with its checksums off."""

import pickle
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest
from scipy.io import savemat
from torchvision import datasets

from pipeline import UserError
from tests.pipeline.data.making import (
    opened,
    origins,
    pixels,
    random_pixels,
    save,
    save_idx,
    shades,
)

RGB = random_pixels(3, 32, 32, 3)
GREY = RGB[:, :28, :28, 0]


@pytest.fixture
def no_checksums(monkeypatch):
    for module in (datasets.cifar, datasets.svhn, datasets.places365):
        monkeypatch.setattr(module, "check_integrity", lambda *_, **__: True)


def save_cifar100(root):
    (folder := root / "cifar-100-python").mkdir()
    rows = RGB.transpose(0, 3, 1, 2).reshape(3, -1)
    (folder / "test").write_bytes(pickle.dumps({"data": rows, "fine_labels": [1, 0, 1]}))
    (folder / "meta").write_bytes(pickle.dumps({"fine_label_names": ["apple", "bed"]}))
    return folder


@pytest.mark.usefixtures("no_checksums")
def test_cifar(tmp_path):
    for root in (save_cifar100(tmp_path), tmp_path):
        source = opened(f"cifar100::split=test::root={root}")
        assert (source.name, source.classes) == ("cifar100", ("apple", "bed"))
        assert source.labels.tolist() == [1, 0, 1]
        assert np.array_equal(pixels(source), RGB)


def test_a_pickle_that_is_not_the_published_one_is_not_loaded(tmp_path):
    with pytest.raises(UserError, match=r"Cannot read cifar100.*corrupted"):
        opened(f"cifar100::split=test::root={save_cifar100(tmp_path)}")


@pytest.mark.usefixtures("no_checksums")
def test_svhn_calls_its_tenth_class_zero(tmp_path):
    savemat(tmp_path / "test_32x32.mat", {"X": RGB.transpose(1, 2, 3, 0), "y": [[10], [1], [9]]})
    source = opened(f"svhn::split=test::root={tmp_path}")
    assert source.labels.tolist() == [0, 1, 9]
    assert np.array_equal(pixels(source), RGB)


def save_mnist(folder, suffix=""):
    for split, rows in (("train", slice(2)), ("t10k", slice(2, 3))):
        save_idx(folder / f"{split}-images-idx3-ubyte{suffix}", GREY[rows])
        save_idx(folder / f"{split}-labels-idx1-ubyte{suffix}", np.uint8([9, 0, 3])[rows])


@pytest.mark.parametrize(("folder", "suffix"), [("FashionMNIST/raw", ""), (".", ".gz")])
def test_fashion_mnist_in_torchvisions_and_debians_layout(tmp_path, folder, suffix):
    save_mnist(tmp_path / folder, suffix)
    train, test = (opened(f"fashion-mnist::split={s}::root={tmp_path}") for s in ("train", "test"))
    assert train.classes == tuple(datasets.FashionMNIST.classes)
    assert (train.labels.tolist(), test.labels.tolist()) == ([9, 0], [3])
    assert np.array_equal(pixels(test)[..., 0], GREY[2:])


def test_dtd_equals_torchvisions(tmp_path):
    save(tmp_path / "dtd/dtd/images", "woven/1.jpg", "banded/1.jpg", "banded/2.jpg")
    (tmp_path / "dtd/dtd/labels").mkdir()
    (tmp_path / "dtd/dtd/labels/val1.txt").write_text("woven/1.jpg\nbanded/2.jpg\n")
    source, expected = opened(f"dtd::split=val::root={tmp_path}"), datasets.DTD(tmp_path, "val")
    assert source.labels.tolist() == [label for _, label in expected] == [1, 0]
    assert shades(source) == [0, 20]
    assert len(opened(f"dtd::split=all::root={tmp_path}")) == 3


@pytest.mark.usefixtures("no_checksums")
def test_places365_names_follow_the_label_numbers(tmp_path):
    save(tmp_path / "val_256", "1.jpg", "2.jpg")
    (tmp_path / "categories_places365.txt").write_text("/z/zoo 0\n/a/alley 1\n")
    (tmp_path / "places365_val.txt").write_text("2.jpg 0\n1.jpg 1\n")
    source = opened(f"places365::split=val::root={tmp_path}")
    assert (origins(source), shades(source)) == (["2.jpg", "1.jpg"], [10, 0])
    assert [source.classes[label] for label in source.labels] == ["/z/zoo", "/a/alley"]


def test_downloading_happens_only_on_request(tmp_path, monkeypatch):
    def offline(_):
        raise URLError("no route")

    text = f"mnist::split=test::root={tmp_path}"
    monkeypatch.setattr(datasets.MNIST, "download", offline)
    with pytest.raises(UserError, match=r"no copy of mnist.*::download=yes"):
        opened(text)
    with pytest.raises(UserError, match=r"Cannot download mnist.*no route"):
        opened(f"{text}::download=yes")
    monkeypatch.setattr(datasets.MNIST, "download", lambda self: save_mnist(Path(self.raw_folder)))
    assert opened(f"{text}/new::download=yes").labels.tolist() == [3]


@pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").is_dir(),
    reason="Debian's dataset-fashion-mnist is not installed",
)
def test_debians_fashion_mnist_is_found(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    source = opened("fashion-mnist::split=test")
    assert np.bincount(source.labels).tolist() == [1000] * 10
    assert source.classes[source.labels[0]] == "Ankle boot"
