"""`preprocess.onnx` gives the very pixels that Pillow does."""

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from pipeline.bundles.preprocess_onnx import preprocess_model
from pipeline.data.preprocess import Preprocess

GEOMETRIES = [
    {"size": 16, "resize": 19},
    {"size": (8, 14), "resize": (11, 15), "floor_margins": True, "bgr": True},
    {"size": 16, "resize": 16, "squash": True, "grey": True},
    {"size": 15, "resize": 18, "round_sides": True},
    {"size": 16, "resize": 16, "letterbox": True, "padding": (200, 100, 3)},
    {"size": 17, "resize": 12, "padding": (9, 80, 255), "grey": True},
]
SHAPES = [(1, 1), (16, 16), (19, 19), (2, 300), (900, 3), (1500, 14), (480, 640), (640, 480)]


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic", "lanczos"])
def test_every_filter_and_geometry_matches_pillow(interpolation):
    colours = {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.25), "interpolation": interpolation}
    steps = {f"x{i}": Preprocess(**each, **colours) for i, each in enumerate(GEOMETRIES)}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, rng = (
        onnxruntime.InferenceSession(preprocess_model(steps), options),
        np.random.default_rng(0),
    )
    for shape in [*SHAPES, *rng.integers(1, 90, (30, 2)).tolist()]:
        image = rng.integers(0, 256, (*shape, 3), np.uint8)
        for each, found in zip(steps.values(), session.run(None, {"image": image}), strict=True):
            expected = each.normalise(each.crop(Image.fromarray(image))[None])
            assert found.shape == expected.shape
            assert abs(found - expected).max() < 1e-5, (shape, each)
