import numpy as np
import pytest
from PIL import Image, ImageFile

from pipeline import UserError
from tests.pipeline.data.making import encode, opened, origins, pixels, random_pixels, save

RGB = random_pixels(12, 20, 3)
GREY = RGB[..., 0]


def read_back(path, picture, **options):
    picture.save(path, **options)
    return pixels(opened(path))[0]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("8.png", GREY),
        ("16.png", GREY.astype(np.uint16) * 257),
        ("16.tif", GREY.astype(np.uint16) * 257),
        ("16-big-endian.tif", (GREY.astype(np.uint16) * 257).astype(">u2")),
        ("16.pgm", GREY.astype(np.uint16) * 257),
        ("unit.tif", GREY.astype(np.float32) / 255),
        ("alpha.png", np.dstack([GREY, np.full_like(GREY, 255)])),
    ],
)
def test_grey_of_any_depth_equals_its_8_bit_form(tmp_path, name, values):
    assert np.array_equal(
        read_back(tmp_path / name, Image.fromarray(values)), np.dstack([GREY] * 3)
    )


def test_palette_rgba_and_cmyk_equal_the_rgb_picture(tmp_path):
    palette = Image.fromarray(np.arange(240, dtype=np.uint8).reshape(12, 20))
    palette.putpalette(RGB.tobytes())
    cmyk = Image.frombytes("CMYK", (20, 12), np.dstack([255 - RGB, 0 * GREY]).tobytes())
    rgba = Image.fromarray(np.dstack([RGB, np.full_like(GREY, 255)]))
    for name, picture in {"p.png": palette, "c.tif": cmyk, "a.png": rgba}.items():
        assert np.array_equal(read_back(tmp_path / name, picture), RGB), name
    orange = read_back(tmp_path / "c.jpg", Image.new("CMYK", (8, 8), (0, 128, 255, 0)))
    assert np.allclose(orange, [255, 127, 0], atol=2)


def test_transparent_parts_are_white(tmp_path):
    picture = Image.fromarray(np.array([[[9, 9, 9, 0], [9, 9, 9, 255]]], np.uint8))
    assert read_back(tmp_path / "a.png", picture).tolist() == [[[255] * 3, [9] * 3]]


STORED = {2: np.fliplr(RGB), 3: np.rot90(RGB, 2), 6: np.rot90(RGB), 8: np.rot90(RGB, -1)}


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "jpg"])
def test_exif_rotation_is_undone(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"lossless": True, "quality": 100, "subsampling": 0} if suffix != "tif" else {}
    stored = Image.fromarray(STORED[orientation])
    upright = read_back(tmp_path / f"x.{suffix}", stored, exif=exif, **options)
    assert abs(upright.astype(int) - RGB).max() <= (4 if suffix == "jpg" else 0)


def test_mixed_sizes_stay_as_they_are(tmp_path):
    (save(tmp_path, "a.png") / "b.png").write_bytes(encode(RGB))
    assert [picture.size for picture in opened(tmp_path).pictures(np.arange(2))] == [
        (8, 6),
        (20, 12),
    ]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF"])
def test_truncation_is_found_on_opening(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # as model files do
    data = encode(random_pixels(64, 64, 3), kind)
    (save(tmp_path, "a.png") / f"cut.{kind}").write_bytes(data[: len(data) * 3 // 4])
    with pytest.raises(UserError, match=rf"cut\.{kind} is truncated.*skip_unreadable=True"):
        opened(tmp_path)


def test_bytes_after_the_end_marker_are_harmless(tmp_path):
    (tmp_path / "a.png").write_bytes(encode(RGB) + b"trailer")
    assert np.array_equal(pixels(opened(tmp_path))[0], RGB)


def test_skipping_records_each_file_and_keeps_labels_in_step(tmp_path):
    good = opened(save(tmp_path, "a/1.png", "b/1.png")).fingerprint
    (tmp_path / "a/empty.jpg").touch()
    (tmp_path / "a/page.jpg").write_text("<html>404</html>")
    source = opened(tmp_path, skip_unreadable=True)
    assert (origins(source), source.labels.tolist()) == (["a/1.png", "b/1.png"], [0, 1])
    assert source.fingerprint == good
    assert source.skipped == (
        ("a/empty.jpg", "is empty"),
        ("a/page.jpg", "is not an image in a supported format"),
    )


def test_damage_in_the_middle_is_named_when_it_is_reached(tmp_path):
    data = encode(random_pixels(64, 64, 3))
    (save(tmp_path, "a.png") / "hole.png").write_bytes(data[:2000] + data[6000:])
    with pytest.raises(UserError, match=r"hole\.png is truncated or damaged"):
        pixels(opened(tmp_path))
    assert origins(opened(tmp_path, skip_unreadable=True)) == ["a.png"]


@pytest.mark.parametrize("values", [GREY.astype(np.int32) - 9, GREY.astype(np.float32) - 9])
def test_tiffs_with_no_known_white_are_refused(tmp_path, values):
    with pytest.raises(UserError, match=r"x\.tif holds"):
        read_back(tmp_path / "x.tif", Image.fromarray(values))
