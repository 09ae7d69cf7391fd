"""Photos from phones and cameras are read upright and in sRGB."""

import io
import itertools
import struct
import tarfile

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from pipeline import Detector
from pipeline.runtime.decoding import READABLE_SUFFIXES, UnreadableError, decode
from tests.formats.write import FOLDER
from tests.samples import tiny_network

SMOOTH = Image.fromarray(
    np.random.default_rng(0).integers(40, 216, (3, 4, 3), dtype=np.uint8)
).resize((64, 48), Image.Resampling.BICUBIC)
# Linear Display P3 to linear sRGB, from the primaries in SMPTE EG 432-1 and IEC 61966-2-1.
P3_TO_SRGB = np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]])


def saved(picture, form, **options):
    file = io.BytesIO()
    picture.save(file, form, **options)
    return file


def gap(one, other):
    return np.abs(np.asarray(one, float) - np.asarray(other, float)).mean()


def encoded(light):
    light = np.clip(light, 0, 1)
    return 255 * np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def linear(levels):
    values = np.asarray(levels) / 255
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def fixed(*values):
    return struct.pack(f">{len(values)}i", *(round(each * 65536) for each in values))


def icc(kind, **tags):
    """A version 2 profile. `kind` is its class, its colour space and its connection space."""
    white = fixed(0.9642, 1, 0.8249)
    tags["wtpt"] = b"XYZ \0\0\0\0" + white
    offset, index = 132 + 12 * len(tags), b""
    for name, data in tags.items():
        index += struct.pack(">4sII", name.encode(), offset, len(data))
        offset += len(data)
    head = bytearray(128)
    head[:24] = struct.pack(">I4xI", offset, 0x02400000) + kind
    head[36:40], head[68:80] = b"acsp", white
    return bytes(head) + struct.pack(">I", len(tags)) + index + b"".join(tags.values())


SRGB_CURVE = b"para\0\0\0\0\0\3\0\0" + fixed(2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)
P3 = icc(
    b"mntrRGB XYZ ",
    rXYZ=b"XYZ \0\0\0\0" + fixed(0.51512, 0.24120, -0.00105),
    gXYZ=b"XYZ \0\0\0\0" + fixed(0.29198, 0.69225, 0.04189),
    bXYZ=b"XYZ \0\0\0\0" + fixed(0.15710, 0.06657, 0.78407),
    **dict.fromkeys(("rTRC", "gTRC", "bTRC"), SRGB_CURVE),
)
FROM_P3 = encoded(linear(SMOOTH) @ P3_TO_SRGB.T)
NCLX = {"matrix_coefficients": 6, "full_range_flag": 1, "transfer_characteristics": 13}


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("PNG", {"icc_profile": P3}),
        ("TIFF", {"icc_profile": P3}),
        ("WEBP", {"icc_profile": P3, "lossless": True}),
        ("HEIF", {"icc_profile": P3, "quality": -1, "chroma": 444}),
        ("HEIF", NCLX | {"color_primaries": 12, "quality": -1, "chroma": 444}),
    ],
)
def test_display_p3_becomes_srgb(form, options):
    assert gap(SMOOTH, FROM_P3) > 4
    assert gap(decode(saved(SMOOTH, form, **options)), FROM_P3) < 1


def test_a_profile_leaves_transparency_white():
    clear = SMOOTH.convert("RGBA")
    clear.paste((0, 200, 0, 0), (0, 0, 64, 8))
    found = np.asarray(decode(saved(clear, "PNG", icc_profile=P3)))
    assert found[:8].min() == 255
    assert gap(found[8:], FROM_P3[8:]) < 1


def test_grey_and_cmyk_profiles():
    grey = SMOOTH.convert("L")
    linear_grey = icc(b"mntrGRAYXYZ ", kTRC=b"curv" + bytes(8))
    found = decode(saved(grey, "PNG", icc_profile=linear_grey))
    assert gap(found, encoded(np.asarray(grey) / 255)[..., None]) < 1
    # A press on which only black ink shows, and prints L* = 50 (119 in sRGB) at half cover.
    corners = [(0 if k else 255, 128, 128) for *_, k in itertools.product((0, 1), repeat=4)]
    ramp, identity = bytes(range(256)), fixed(*np.eye(3).flat)
    table = b"mft1\0\0\0\0\4\3\2\0" + identity + ramp * 4 + bytes(np.uint8(corners)) + ramp * 3
    press = icc(b"prtrCMYKLab ", A2B0=table)
    inked = Image.new("CMYK", (8, 8), (200, 0, 90, 128))
    assert gap(decode(saved(inked, "TIFF", icc_profile=press)), 119) < 2


@pytest.mark.parametrize(
    "profile",
    [
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        P3[:150],
        b"no profile",
        icc(b"mntrGRAYXYZ ", kTRC=SRGB_CURVE),
    ],
    ids=["sRGB", "truncated", "garbage", "grey"],
)
def test_srgb_and_unusable_profiles_change_nothing(profile):
    assert gap(decode(saved(SMOOTH, "PNG", icc_profile=profile)), SMOOTH) == 0


def test_hdr_is_refused():
    options = NCLX | {"color_primaries": 9, "transfer_characteristics": 16}
    with pytest.raises(UnreadableError, match="HDR"):
        decode(saved(SMOOTH, "HEIF", **options))


@pytest.mark.parametrize("form", ["JPEG", "HEIF", "PNG"])
def test_orientation_is_applied_once_and_exif_is_kept(form):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Model] = 6, "phone"
    found = decode(saved(SMOOTH, form, exif=exif.tobytes(), quality=95))
    assert gap(found, np.rot90(SMOOTH, -1)) < 2.5
    assert found.getexif()[ExifTags.Base.Model] == "phone"
    assert gap(decode(saved(found, "PNG", exif=found.info["exif"])), found) == 0


@pytest.mark.parametrize(
    "odd",
    [
        struct.pack(">HHI4s", 0x011B, 2, 4, b"300"),  # a resolution as text
        struct.pack(">HHI4s", 0x0213, 2, 2, b"1"),  # a short as text
        struct.pack(">HHIi", 0x0128, 9, 1, -1),  # a negative unit
        struct.pack(">HHII", 0x8769, 4, 1, 10**6),  # a pointer past the end
    ],
)
def test_a_mistyped_exif_tag_is_passed_over(odd):
    turn = struct.pack(">HHIH2x", 0x0112, 3, 1, 8)
    exif = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, 2) + turn + odd + bytes(4)
    plain = decode(saved(SMOOTH, "JPEG"))
    assert gap(decode(saved(SMOOTH, "JPEG", exif=exif)), np.rot90(plain)) == 0


@pytest.mark.parametrize("suffix", [".qoi", ".pcx", ".sgi", ".dib", ".j2k", ".apng", ".dds"])
def test_other_formats_of_pillow(suffix):
    assert suffix in READABLE_SUFFIXES
    assert gap(decode(saved(SMOOTH, Image.registered_extensions()[suffix])), SMOOTH) == 0


@pytest.fixture
def photos(tmp_path):
    """One picture with a P3 profile, the same values without it, and its colours in sRGB."""
    (folder := tmp_path / "photos").mkdir()
    SMOOTH.save(folder / "a.png", icc_profile=P3)
    SMOOTH.save(folder / "b.png")
    Image.fromarray(np.rint(FROM_P3).astype(np.uint8)).save(folder / "c.png")
    return folder


def test_files_and_pillow_images_are_scored_in_srgb(project, photos):
    run = project.register("run", tiny_network(0), size=16, mean=0.5, std=0.25)
    held = [Image.open(path) for path in sorted(photos.iterdir())]
    run.score(ood={"files": photos, "held": held})
    tagged, untagged, converted = run.logits("files")[0]
    assert np.abs(tagged - converted).max() < np.abs(tagged - untagged).max() / 10
    np.testing.assert_allclose(run.logits("held"), run.logits("files"), atol=1e-5)
    for each in held:
        each.close()


def test_an_old_run_and_its_bundles_ignore_profiles(project, photos, tmp_path):
    with tarfile.open(FOLDER / "format-2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    run = project["trained"]
    run.score(unlabelled={"phone": photos})
    tagged, untagged, converted = run.logits("phone")[0]
    assert np.abs(tagged - untagged).max() < 1e-5 < np.abs(tagged - converted).max()
    tagged, untagged, converted = Detector(tmp_path / "bundle").detect(photos).score
    assert abs(tagged - untagged) < 1e-6 < abs(tagged - converted)
