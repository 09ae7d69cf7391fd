"""Pixels of over 8 bits: a stated range gives the 8-bit picture, and a doubtful one is named."""

import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from pipeline import UserError
from pipeline.data.references import data_ref, source_text, stored_range
from pipeline.runtime.pixel_range import PixelRange, range_problem
from tests.pipeline.data.making import encode, opened, pixels, random_pixels

COLOUR = random_pixels(2, 16, 16, 3)
GREY = COLOUR[..., 0]


def deepened(values, bits):
    return np.rint(values * ((2**bits - 1) / 255)).astype(np.uint16)


def problem(source):
    return source.extent and range_problem(source.name, source.extent, source.in_memory)


def colour_png(values):
    """Pillow cannot write 16-bit colour."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = b"IHDR" + struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        map(chunk, [header, b"IDAT" + zlib.compress(rows), b"IEND"])
    )


def write(form, folder, bits):
    values = deepened(COLOUR if form == "colour" else GREY, bits)
    if form in ("png", "tiff", "ppm", "colour"):
        for index, each in enumerate(values):
            data = colour_png(each) if form == "colour" else encode(each, form)
            (folder / f"{index}.{'png' if form == 'colour' else form}").write_bytes(data)
        return folder
    path = folder / f"x.{form}"
    if form == "npy":
        np.save(path, values)
    elif form == "parquet":
        pq.write_table(pa.table({"image": [encode(each) for each in values]}), path)
    else:
        av = pytest.importorskip("av", reason="the video extra is not installed")
        with av.open(str(path), "w") as container:
            stream = container.add_stream("ffv1", 25, width=16, height=16, pix_fmt="gray16le")
            for each in values:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(each, "gray16le")))
            container.mux(stream.encode())
    return path


@pytest.mark.parametrize("bits", [10, 14])
@pytest.mark.parametrize("form", ["png", "tiff", "ppm", "colour", "npy", "parquet", "mkv"])
def test_the_remedy_for_unused_bits_gives_the_8_bit_pictures(tmp_path, form, bits):
    path = write(form, tmp_path, bits)
    inferred, stated = opened(path), opened(f"{path}::bits={bits}")
    assert f"add ::bits={bits} " in problem(inferred)
    assert pixels(inferred).max() <= 2 ** (bits - 8)
    assert np.array_equal(pixels(stated), COLOUR if form == "colour" else np.stack([GREY] * 3, -1))
    assert (stated.warnings, problem(stated)) == ((), None)
    assert stated.fingerprint != inferred.fingerprint
    assert "clipped" in opened(f"{path}::bits=9").warnings[0]
    inherited = (ref := data_ref(path)).open(default_range=PixelRange.of_bits(bits))
    assert problem(inherited) is None
    assert inherited.fingerprint == stated.fingerprint
    assert opened(source_text(ref, inherited)).fingerprint == stated.fingerprint


@pytest.mark.parametrize("form", ["png", "colour", "npy", "mkv"])
def test_all_16_bits_need_no_word(tmp_path, form):
    alone = opened(path := write(form, tmp_path, 16))
    assert (alone.warnings, problem(alone)) == ((), None)
    for run_range in (PixelRange(0, 65535), PixelRange(0, 1)):
        assert data_ref(path).open(default_range=run_range).fingerprint == alone.fingerprint


def test_dark_images_that_were_widened_from_8_bits():
    source = data_ref(deepened(COLOUR // 8, 16)).open()
    assert problem(source) is None
    assert np.array_equal(pixels(source), COLOUR // 8)


@pytest.mark.parametrize(
    ("dim", "bright", "white"),
    [
        (GREY[0].astype("u2"), deepened(GREY[1], 16), 65535),
        (GREY[0] / 255.0, GREY[1] * 1.0, 255),
        ((GREY[0] > 99).astype("f4"), GREY[1].astype("f4"), 255),
    ],
)
def test_a_dark_image_alone_is_read_as_among_brighter_ones(dim, bright, white):
    for together in (np.stack([dim, bright]), [dim, bright]):
        both = data_ref(together).open()
        assert both.extent.lasting_range == PixelRange(0, white)
        alone = data_ref(dim).open(default_range=PixelRange(0, white))
        assert np.array_equal(pixels(both)[0], pixels(alone)[0])
        # Fractions from 0 to 1 may also be an image that is scaled already.
        assert bool(problem(alone)) == bool((dim % 1).any())


@pytest.mark.parametrize("compression", ["raw", "deflate"])
def test_12_bit_colour_in_tiff(tmp_path, compression):
    av = pytest.importorskip("av", reason="the video extra is not installed")
    codec = av.CodecContext.create("tiff", "w")
    codec.width, codec.height, codec.pix_fmt = 16, 16, "rgb48le"
    codec.options = {"compression_algo": compression}
    packets = codec.encode(av.VideoFrame.from_ndarray(deepened(COLOUR[0], 12), "rgb48le"))
    (tmp_path / "x.tif").write_bytes(b"".join(map(bytes, packets + codec.encode())))
    assert "::bits=12" in problem(opened(tmp_path))
    assert np.array_equal(pixels(opened(f"{tmp_path}::bits=12")), COLOUR[:1])


def test_float_files_that_are_read_in_two_ways(tmp_path):
    Image.fromarray(GREY[0] / np.float32(255)).save(tmp_path / "dim.tif")
    Image.fromarray(GREY[1].astype("f4")).save(tmp_path / "bright.tif")
    assert "others with greater ones" in problem(opened(tmp_path))


def test_signed_values_by_a_window(tmp_path):
    np.save(tmp_path / "x.npy", GREY / 127.5 - 1)
    assert np.array_equal(pixels(opened(tmp_path / "x.npy::range=-1-1"))[..., 0], GREY)
    Image.fromarray(GREY[0].astype("i4") * 16 - 1024).save(tmp_path / "ct.tif")
    assert np.array_equal(pixels(opened(tmp_path / "ct.tif::range=-1024-3071"))[0, ..., 0], GREY[0])


def test_a_range_leaves_8_bits_alone_and_is_remembered(tmp_path):
    np.save(tmp_path / "x.npy", COLOUR)
    ref = data_ref(f"{tmp_path}/x.npy::bits=12")
    assert np.array_equal(pixels(ref.open()), COLOUR)
    assert "only 8-bit" in ref.open().notes[0]
    assert stored_range(str(ref)) == PixelRange(0, 4095)


@pytest.mark.parametrize("option", ["bits=0", "range=5-5", "range=12", "bits=8::range=0-9"])
def test_bad_ranges(tmp_path, option):
    with pytest.raises(UserError, match=r"(bits|range)="):
        opened(f"{tmp_path}::{option}")
