import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from pipeline import UserError
from tests.pipeline.data.making import everything, opened, pixels, random_pixels, save_idx

RGB = random_pixels(5, 6, 7, 3)
GREY = RGB[..., 0]
FORMS = {
    "nhwc": RGB,
    "nchw": RGB.transpose(0, 3, 1, 2).copy(),
    "fortran": np.asfortranarray(RGB),
    "unit": RGB / 255,
    "half": (RGB / 255).astype(np.float16),
    "overshoot": RGB / 255 * 1.000001,
    "float": RGB.astype(">f4"),
    "int64": RGB.astype(np.int64),
    "uint16": RGB.astype(np.uint16) * 257,
    "opaque": np.concatenate([RGB, np.full((5, 6, 7, 1), 255, np.uint8)], axis=3),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_equals_the_uint8_one(tmp_path, form):
    np.save(tmp_path / "clean.npy", RGB)
    np.save(tmp_path / "a.npy", FORMS[form])
    np.savez(tmp_path / "b.npz", other=[1], images=FORMS[form])
    np.savez_compressed(tmp_path / "c.npz", FORMS[form])
    for name in ("a.npy", "b.npz", "c.npz"):
        source = opened(tmp_path / name)
        batch = source.array(np.array([4, 0]))
        assert (batch.dtype, batch.flags.c_contiguous, batch.flags.writeable) == ("u1", True, True)
        assert np.array_equal(batch, RGB[[4, 0]])
        assert np.array_equal(pixels(source), RGB)
        assert source.fingerprint == opened(tmp_path / "clean.npy").fingerprint


@pytest.mark.parametrize("values", [GREY, GREY[:, None], GREY[..., None]])
def test_grey_gets_three_channels(tmp_path, values):
    np.save(tmp_path / "a.npy", values)
    assert np.array_equal(pixels(opened(tmp_path / "a.npy")), np.stack([GREY] * 3, axis=3))


def test_the_range_is_the_whole_arrays_not_the_chosen_samples(tmp_path):
    np.savez(tmp_path / "a.npz", images=np.ones((2, 5, 5)) * [[[1]], [[200]]], labels=[0, 1])
    assert pixels(opened(f"{tmp_path}/a.npz::classes=0")).max() == 1


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (RGB / 127.5 - 1, "from -1 to"),
        (RGB * 2.0, "neither 0 to 1 nor 0 to 255"),
        (RGB / 200, "neither 0 to 1 nor 0 to 255"),
        (np.where(RGB.max() == RGB, np.nan, RGB), "NaN"),
        (RGB.astype(complex), "not pixels"),
        (RGB.reshape(5, -1), "not a set of images"),
        (RGB[:0], "not a set of images"),
        (random_pixels(2, 6, 7, 4), "fourth channel"),
        (random_pixels(2, 6, 7, 5), "1, 3 or 4 channels"),
        (RGB[:, :3], "layout=nhwc or ::layout=nchw"),
        (RGB[0], "layout=nhw or ::layout=hwc"),
        (np.array([RGB, None], object), "pickled"),
    ],
)
def test_unusable_arrays_are_refused(tmp_path, values, message):
    np.save(tmp_path / "a.npy", values)
    with pytest.raises(UserError, match=rf"a\.npy.*{message}"):
        opened(tmp_path / "a.npy")


def test_layout_settles_an_ambiguous_shape(tmp_path):
    np.save(tmp_path / "a.npy", values := RGB[:, :3])
    assert np.array_equal(pixels(opened(f"{tmp_path}/a.npy::layout=nhwc")), values)
    assert np.array_equal(
        pixels(opened(f"{tmp_path}/a.npy::layout=nchw")), np.moveaxis(values, 1, 3)
    )


@pytest.mark.parametrize(
    ("arrays", "labels", "classes"),
    [
        ({"labels": [2, 0, -1, -7, 2]}, [2, 0, -1, -1, 2], None),
        ({"labels": np.uint8([[1], [0], [0], [1], [255]])}, [1, 0, 0, 1, 255], None),
        ({"y": [1.0, np.nan, 0, 0, 0], "classes": [b"z", b"a"]}, [1, -1, 0, 0, 0], ("z", "a")),
        ({"labels": np.eye(3)[[2, 0, 1, 1, 0]]}, [2, 0, 1, 1, 0], None),
        ({"labels": list("babab")}, [1, 0, 1, 0, 1], ("a", "b")),
        ({"labels": list("babab"), "classes": ["b", "a"]}, [0, 1, 0, 1, 0], ("b", "a")),
    ],
)
def test_labels(tmp_path, arrays, labels, classes):
    np.savez_compressed(tmp_path / "a.npz", images=RGB, **arrays)
    source = opened(tmp_path / "a.npz")
    assert (source.labels.tolist(), source.classes) == (labels, classes)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"labels": [0, 1]}, "there are 5 images"),
        ({"labels": [0.5] * 5}, "neither whole numbers nor names"),
        ({"labels": [1, 2, 1, 2, 1], "classes": ["a", "b"]}, "only 2 class names"),
        ({"labels": [0] * 5, "classes": np.array(["a"], object)}, "pickled"),
    ],
)
def test_bad_labels(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", images=RGB, **arrays)
    with pytest.raises(UserError, match=message):
        opened(tmp_path / "a.npz")


def test_an_archive_of_several_splits(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=RGB[:2], y_train=[0, 1], x_test=RGB[3:], y_test=[7, 8])
    with pytest.raises(UserError, match="::key=NAME"):
        opened(tmp_path / "a.npz")
    source = opened(f"{tmp_path}/a.npz::key=x_test")
    assert source.labels.tolist() == [7, 8]
    assert np.array_equal(pixels(source), RGB[3:])


def test_labels_from_another_file(tmp_path):
    np.save(tmp_path / "a.npy", RGB)
    np.save(tmp_path / "y.npy", [4, 3, 2, 1, 0])
    save_idx(tmp_path / "y.idx", np.uint8([4, 3, 2, 1, 0]))
    (tmp_path / "y.txt").write_text("e\nd\nc\nb\na\n")
    for name in ("y.npy", "y.idx", "y.txt"):
        labels = opened(f"{tmp_path}/a.npy::labels={tmp_path / name}").labels
        assert labels.tolist() == [4, 3, 2, 1, 0]


@pytest.mark.parametrize(("images", "labels"), [("", ""), (".gz", ".gz"), ("", ".gz")])
def test_idx_finds_its_labels(tmp_path, images, labels):
    save_idx(tmp_path / f"t10k-labels-idx1-ubyte{labels}", np.uint8([3, 1, 4, 1, 5]))
    source = opened(save_idx(tmp_path / f"t10k-images-idx3-ubyte{images}", GREY))
    assert source.labels.tolist() == [3, 1, 4, 1, 5]
    assert np.array_equal(pixels(source)[..., 1], GREY)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.idx", "a.idx.gz"])
@pytest.mark.parametrize("kept", [0, 9, -9])
def test_a_truncated_file_is_named(tmp_path, name, kept):
    path = tmp_path / name
    {".npy": np.save, ".npz": np.savez_compressed}.get(path.suffix, save_idx)(path, GREY)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match=f"Cannot read .*{name}"):
        opened(path)


def test_a_flipped_bit_in_an_archive_is_noticed(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", images=random_pixels(40, 32, 32, 3))
    data = bytearray((tmp_path / "a.npz").read_bytes())
    data[100_000] ^= 1
    (tmp_path / "a.npz").write_bytes(data)
    with pytest.raises(UserError, match="CRC"):
        opened(tmp_path / "a.npz")


def test_unpacking_checks_for_room_and_leaves_no_file(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "a.npz", images=RGB)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    source = opened(tmp_path / "a.npz")
    assert (len(source), [path.name for path in tmp_path.iterdir()]) == (5, ["a.npz"])
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(UserError, match="set TMPDIR"):
        opened(tmp_path / "a.npz")


@pytest.mark.skipif("OOD_TEST_DATA" not in os.environ, reason="$OOD_TEST_DATA names no real data")
def test_cifar10_equals_what_numpy_loads():
    path = Path(os.environ["OOD_TEST_DATA"], "cifar10-test.npz")
    source = opened(path)
    with np.load(path) as expected:
        assert np.array_equal(source.array(everything(source)), expected["images"])
        assert np.array_equal(source.labels, expected["labels"])
    assert source.classes[:2] == ("airplane", "automobile")
