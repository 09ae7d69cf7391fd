"""Small image files for tests, and short ways to read a source back."""

import gzip
import io
import struct

import numpy as np
from PIL import Image

from pipeline.data.spec import parse_source


def opened(text, **options):
    return parse_source(str(text)).open(**options)


def everything(source):
    return np.arange(len(source))


def pixels(source):
    return np.stack([np.asarray(picture) for picture in source.pictures(everything(source))])


def shades(source):
    """The first value of each picture, which tells the pictures of `save` apart."""
    return [picture.getpixel((0, 0))[0] for picture in source.pictures(everything(source))]


def origins(source):
    return [source.origin(index) for index in range(len(source))]


def random_pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def encode(array, kind="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(array).save(file, kind, **options)
    return file.getvalue()


def plain(shade, kind="PNG"):
    return encode(np.full((6, 8, 3), shade, np.uint8), kind)


def save(folder, *names):
    """Plain pictures, of the shades 0, 10, 20..."""
    for index, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(plain(10 * index))
    return folder


def save_idx(path, array):
    data = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path
