"""The resize for GPUs gives the very pixels that Pillow does."""

import numpy as np
import pytest
import torch
from PIL import Image

from pipeline.data.preprocess import Preprocess
from pipeline.data.resize import can_resize, resize_and_crop

COLOURS = {"mean": 0.5, "std": 0.25}
FRAMINGS = [{}, {"squash": True}, {"floor_margins": True}, {"round_sides": True}]
FRAMINGS += [{"letterbox": True, "padding": (9, 80, 255)}, {"grey": True}, {"bgr": True}]


def assert_equals_pillow(preprocess, shape, rng):
    images = rng.integers(0, 256, (2, *shape, 3), np.uint8)
    images[1] = 255 * (images[1] > 127)  # makes bicubic and Lanczos filters overshoot
    expected = np.stack([preprocess.crop(Image.fromarray(each)) for each in images])
    found = resize_and_crop(torch.from_numpy(images), preprocess).numpy()
    np.testing.assert_array_equal(found, expected, f"{shape} {preprocess}", strict=True)


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic", "lanczos"])
def test_every_accepted_geometry_equals_pillow(interpolation):
    rng, accepted = np.random.default_rng(0), 0
    for _ in range(400):
        size, shape = rng.integers(1, 40, 2), tuple(rng.integers(1, 50, 2).tolist())
        sides = {"size": size.tolist(), "resize": (size + rng.integers(0, 6, 2)).tolist()}
        framing = FRAMINGS[rng.integers(len(FRAMINGS))]
        preprocess = Preprocess(**sides, **framing, **COLOURS, interpolation=interpolation)
        if can_resize(preprocess, shape):
            assert_equals_pillow(preprocess, shape, rng)
            accepted += 1
    assert accepted > 50


@pytest.mark.parametrize(("side", "resize"), [(32, 224), (96, 256), (256, 256), (256, 232)])
def test_the_usual_sizes_are_accepted_and_photos_are_not(side, resize):
    preprocess = Preprocess(size=224, resize=resize, interpolation="bicubic", **COLOURS)
    assert can_resize(preprocess, (side, side))
    assert not can_resize(preprocess, (375, 500))
    assert_equals_pillow(preprocess, (side, side), np.random.default_rng(side))
