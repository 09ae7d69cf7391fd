import os
import re
import shutil
import sys
import time
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipeline import UserError
from pipeline.data.classes import match_labels, training_classes
from tests.pipeline.data.making import opened, origins, pixels, plain, random_pixels, save, shades


def test_class_subfolders_in_order_of_relative_path(tmp_path):
    source = opened(save(tmp_path / "pets", "c/2.png", "a/deep/er/1.png", "c/10.png", "a/0.png"))
    assert (source.name, source.classes) == ("pets", ("a", "c"))
    assert origins(source) == ["a/0.png", "a/deep/er/1.png", "c/10.png", "c/2.png"]
    assert shades(source) == [30, 10, 20, 0]
    assert source.labels.tolist() == [0, 0, 1, 1]


def test_a_flat_folder_of_any_format_and_name(tmp_path):
    kinds = {"a b.JPG": "JPEG", "b'\".Jpeg": "JPEG", "c.webp": "WEBP", "d.TIFF": "TIFF"}
    kinds |= {"e.bmp": "BMP", "f.gif": "GIF", "png named.jpg": "PNG", "é.png": "PNG"}
    for name, kind in kinds.items():
        (tmp_path / name).write_bytes(plain(128, kind))
    source = opened(tmp_path)
    assert origins(source) == list(kinds)
    assert (source.labels, source.classes) == (None, None)
    assert abs(pixels(source).astype(int) - 128).max() <= 1


def test_litter_is_never_a_class_or_a_sample(tmp_path):
    root = save(tmp_path / "set", "a/x.png", "b/y.png", "__MACOSX/a/x.png", "a/._x.jpg")
    save(tmp_path, "set/.ipynb_checkpoints/x.png", "set/a/.ipynb_checkpoints/x.png", "other/z.png")
    (root / "docs").mkdir()
    for name in (".DS_Store", "a/Thumbs.db", "README", "docs/README.md", "png"):
        (root / name).write_text("text")
    for link, target in {"loop": ".", "a/up": "..", "out": "..", "self.png": "self.png"}.items():
        (root / link).symlink_to(target)
    source = opened(root)
    assert (origins(source), source.classes) == (["a/x.png", "b/y.png"], ("a", "b"))


def test_linked_classes_are_followed(tmp_path):
    save(tmp_path, "elsewhere/x.png", "set/a/y.png")
    (tmp_path / "set/b").symlink_to(tmp_path / "elsewhere")
    assert origins(opened(tmp_path / "set")) == ["a/y.png", "b/x.png"]


def test_an_empty_class_keeps_later_classes_in_place(tmp_path):
    save(tmp_path, "a/x.png", "c/x.png")
    (tmp_path / "b").mkdir()
    source = opened(tmp_path)
    assert (source.classes, source.labels.tolist()) == (("a", "b", "c"), [0, 2])


def test_loose_files_beside_one_class_have_no_label(tmp_path):
    source = opened(save(tmp_path, "cat/x.png", "loose.png"))
    assert (source.classes, source.labels.tolist()) == (("cat",), [0, -1])


def test_splits_are_not_taken_for_classes(tmp_path):
    save(tmp_path, "train/a/x.png", "test/a/x.png")
    with pytest.raises(UserError, match=r"splits \(test, train\)"):
        training_classes(opened(tmp_path))
    with pytest.raises(UserError, match=r"splits \(test, train\)"):
        match_labels(opened(tmp_path), ["test", "train"], "")
    assert shades(opened(tmp_path)) == shades(opened(f"{tmp_path}::labels=none")) == [10, 0]


@pytest.mark.parametrize(
    "splits",
    [
        "training_set test_set",
        "seg_train seg_test seg_pred",
        "Train Val",
        "train valid",
        "Training Testing",
        "train2017 val2017",
        "trainset testset",
        "Final_Training Final_Test",
        "images/train images/val",
        "chest_xray train test",
        "train dev",
        "fold1 fold2 fold3",
        "learn exam",
        "entrenamiento prueba",
    ],
)
def test_splits_under_other_names(tmp_path, splits):
    classes = ["cat", "dog", "fox"]
    save(tmp_path, *(f"{split}/{name}/1.png" for split in splits.split() for name in classes))
    with pytest.raises(UserError, match="splits") as refusal:
        training_classes(opened(tmp_path))
    remedy = re.search(r"::label-column=\w+", str(refusal.value))[0]
    assert training_classes(opened(f"{tmp_path}{remedy}")) == classes


@pytest.mark.parametrize(
    "folders",
    [
        "bullet_train test_tube cat",
        "train truck valve",
        "valid invalid",
        "cat/day cat/night dog/day dog/night",
        "cat/train cat/test cat/val dog/train dog/test dog/val",
        "a/day1 a/day2 a/day3 b/day1 b/day2 b/day3",
        "mask no_mask",
        "fist palm thumbs",
    ],
)
def test_classes_that_only_resemble_other_folders(tmp_path, folders):
    for seed, folder in enumerate(folders.split()):
        put(tmp_path, {f"{folder}/{n}.png": random_pixels(8, 8, 3, seed=seed + n) for n in (1, 2)})
    source = opened(tmp_path)
    assert training_classes(source) == sorted({each.split("/")[0] for each in folders.split()})
    assert (len(source), source.notes) == (2 * len(folders.split()), ())


@pytest.mark.parametrize(
    "files",
    [
        "test/9.png",
        "Unlabeled/9.png",
        "images/9.png",
        "pets/cat/9.png pets/dog/9.png",
        "seg_train/a/9.png",
    ],
)
def test_other_folders_do_not_become_classes(tmp_path, files):
    save(tmp_path, "cat/1.png", "dog/2.png", *files.split())
    with pytest.raises(UserError, match="does not seem to be a class") as refusal:
        training_classes(opened(tmp_path))
    leave_out, keep = re.findall(r"::[\w-]+=\w+", str(refusal.value))
    assert training_classes(opened(f"{tmp_path}{leave_out}")) == ["cat", "dog"]
    assert len(training_classes(opened(f"{tmp_path}{keep}"))) == 3


@pytest.mark.parametrize(
    ("files", "classes"),
    [
        ("images/1.png images/2.png", None),
        ("obj_train_data/1.png", None),
        ("data/train/cat/1.png data/train/dog/1.png", ("cat", "dog")),
        ("train/1.png", ("train",)),
    ],
)
def test_wrappers_are_not_classes(tmp_path, files, classes):
    (save(tmp_path, *files.split()) / "annotations").mkdir()
    assert opened(tmp_path).classes == classes


def put(folder, images):
    for name, image in images.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / name)


def mask(number, value=255):
    """A square, or for the first image nothing."""
    drawn = np.zeros((48, 48), np.uint8)
    drawn[5 : 5 + 4 * number, 9:30] = value
    return drawn


@pytest.mark.parametrize(
    ("photo", "other", "value"),
    [
        ("crack/{}.jpg", "crack/{}.png", 255),
        ("{}.jpg", "{}.png", 1),
        ("benign/case ({}).png", "benign/case ({})_mask_1.png", 255),
        ("ISIC_{}.jpg", "ISIC_{}_segmentation.png", 255),
        ("{}_sat.jpg", "{}_mask.png", 128),
        ("kos/Part{}.jpg", "kos/Part{}_label.bmp", 255),
        ("test/cut/00{}.png", "ground_truth/cut/00{}_mask.png", 255),
        ("images/{}.jpg", "masks/{}.jpg", 255),
        ("seg_data/img/img_{}.png", "seg_data/labels/label_{}.png", 2),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png", 7),
        ("a/photo{}.jpg", "GT/other{}.png", 255),
        ("a/{}.jpg", "thumbnails/a/{}.jpg", None),
        ("a/{}.jpg", "a/{}_thumb.jpg", None),
    ],
)
def test_masks_and_thumbnails_are_left_out(tmp_path, photo, other, value):
    photos = {photo.format(n): random_pixels(48, 48, 3, seed=n) for n in range(4)}
    put(tmp_path, photos)
    clean = opened(tmp_path)
    small = random_pixels(12, 12, 3)
    put(tmp_path, {other.format(n): small if value is None else mask(n, value) for n in range(4)})
    source = opened(tmp_path)
    assert origins(source) == list(photos)
    assert (source.classes, source.fingerprint) == (clean.classes, clean.fingerprint)
    [note] = source.notes
    assert "Left out 4 files" in note
    everything = opened(f"{tmp_path}{re.search('::.*=yes', note)[0]}")
    assert (len(everything), everything.fingerprint == source.fingerprint) == (8, False)


def test_photos_are_not_taken_for_masks(tmp_path):
    names = ("a/1.jpg", "a/1.png", "a/2.jpg", "a/2_mask.jpg", "b/3.jpg")
    put(tmp_path, {name: random_pixels(48, 48, 3, seed=n) for n, name in enumerate(names)})
    put(tmp_path, {"b/3.png": mask(3)[:20]})  # clip art of another shape
    assert len(opened(tmp_path)) == 6
    put(tmp_path / "c", {f"{name}/{n}.png": mask(n) for name in ("label", "x") for n in (1, 2)})
    assert len(opened(tmp_path / "c")) == 4
    assert len(opened(tmp_path / "c/label")) == 2


def test_no_image_file_is_passed_over_in_silence(tmp_path):
    save(tmp_path, "a.jpg", "a.CR2", "b", "c.jpg_large", "d.png.bak", "e.jfif")
    (tmp_path / "logo.svg").write_text("<svg/>")
    source = opened(tmp_path)
    assert origins(source) == ["a.jpg", "b", "c.jpg_large", "e.jfif"]
    assert all(name in "".join(source.notes) for name in ("a.CR2", "d.png.bak", "logo.svg"))
    (tmp_path / "IM0001").write_bytes(bytes(128) + b"DICM" + bytes(50))
    (tmp_path / "f.nii.gz").write_bytes(b"data")
    (tmp_path / "g.NEF").write_bytes(plain(0, "TIFF"))  # Pillow would read its thumbnail
    with pytest.raises(UserError, match=r"IM0001 is .*f\.nii\.gz is .*g\.NEF is a camera RAW"):
        opened(tmp_path)
    assert len(opened(tmp_path, skip_unreadable=True)) == 4


def test_a_very_deep_folder_is_quick(tmp_path):
    levels = list(
        accumulate(
            ["d"] * (1200 if sys.platform == "linux" else 99), Path.joinpath, initial=tmp_path
        )
    )[1:]
    try:
        for level in levels:
            level.mkdir()
        (levels[-1] / "x.png").write_bytes(plain(10))
        start = time.process_time()
        assert shades(opened(tmp_path)) == [10]
        assert time.process_time() - start < 5
    finally:  # rmtree would pass Python's recursion limit
        (levels[-1] / "x.png").unlink(missing_ok=True)
        for level in reversed(levels):
            level.rmdir()


def test_a_single_file(tmp_path):
    source = opened(save(tmp_path, "a.png", "b.png") / "b.png")
    assert (source.name, origins(source), shades(source)) == ("b", ["b.png"], [10])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux allows such names")
def test_a_name_that_is_not_utf8_can_be_stored(tmp_path):
    source = opened(save(tmp_path, os.fsdecode(b"caf\xe9/x.png")))
    assert (origins(source), source.classes) == ([r"caf\xe9/x.png"], (r"caf\xe9",))


def test_the_fingerprint_follows_content_and_order_only(tmp_path):
    first = save(tmp_path / "one", "a/1.png", "b/2.png")
    before = opened(first).fingerprint
    assert opened(shutil.copytree(first, tmp_path / "copy")).fingerprint == before
    assert opened(save(tmp_path / "renamed", "x.png", "y.png")).fingerprint == before
    assert opened(save(tmp_path / "swapped", "y.png", "x.png")).fingerprint != before
    times = (first / "a/1.png").stat()
    (first / "a/1.png").write_bytes(plain(1))
    os.utime(first / "a/1.png", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert opened(first).fingerprint != before


def test_folders_without_usable_images(tmp_path):
    with pytest.raises(UserError, match="holds no images"):
        opened(tmp_path)
    os.mkfifo(tmp_path / "pipe.png")
    (tmp_path / "gone.png").symlink_to("nowhere")
    with pytest.raises(UserError, match=r"gone\.png is missing, pipe\.png is not a file"):
        opened(tmp_path, skip_unreadable=True)
