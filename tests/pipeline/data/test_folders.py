import os
import shutil
import sys

import pytest

from pipeline.data.classes import match_labels, training_classes
from store.errors import UserError
from tests.pipeline.data.making import opened, origins, pixels, plain, save, shades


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
