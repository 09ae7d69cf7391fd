"""Small JPEGs of what a network saw."""

import io

import numpy as np
from PIL import Image

from pipeline.data.preprocess import Preprocess
from pipeline.data.source import Source
from pipeline.scoring.outputs import Array

THUMBNAIL_SIDE = 112


def make_thumbnails(pixels: Array, source: Source, preprocess: Preprocess) -> list[bytes]:
    """A JPEG of each image in a (N, H, W, C) batch that was loaded for `preprocess`."""
    if pixels.dtype != np.uint8:
        if source.fixed_inputs is None:
            levels = (pixels + 1) * 127.5  # generated sets show from −1 to 1
        else:
            levels = preprocess.denormalise(pixels)
            if preprocess.grey:
                levels = levels[..., [0, 0, 0]]
        pixels = np.nan_to_num(levels).round().clip(0, 255).astype(np.uint8)
    else:
        pixels = preprocess.as_rgb(pixels)
    return [_jpeg(each) for each in pixels]


def _jpeg(pixels: Array) -> bytes:
    picture, buffer = Image.fromarray(pixels), io.BytesIO()
    longest = max(picture.size)
    small = longest <= THUMBNAIL_SIDE
    if not small:
        width, height = (max(1, side * THUMBNAIL_SIDE // longest) for side in picture.size)
        picture = picture.resize((width, height), Image.Resampling.BOX)
    picture.save(buffer, "JPEG", quality=92 if small else 80, subsampling=0 if small else 2)
    return buffer.getvalue()
