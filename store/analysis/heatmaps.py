"""The heat maps of a run's stored samples, and the scale that its bundles share with them."""

import io
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from store.analysis.run_results import RunResults
from store.analysis.samples import Hit, original_sizes
from store.db.files import DamagedFileError
from store.db.outputs import backbone_key, patch_output, read_rows
from store.framing import Framing, as_shape
from store.heatmaps import MapLayer, as_jpeg, calibrated_range, draw, heatmap
from store.records import CALIBRATION, ID, Member

_SCALE_IMAGES = 2000
"""The most calibration images that set the scale."""


def has_heatmaps(run: RunResults) -> bool:
    """Whether a run has patch distances, and normal images to scale them by."""
    return patch_output(run.record) is not None and bool({CALIBRATION, ID} & run.datasets.keys())


def map_layers(run: RunResults, members: Sequence[int]) -> list[MapLayer]:
    """Return a layer for each distinct backbone of some members, in their order."""
    firsts: dict[str, int] = {}
    for each in run.record.members:
        if each.member in members:
            firsts.setdefault(backbone_key(each, ""), each.member)
    return [_layer(run, number) for number in firsts.values()]


def with_heatmap(
    run: RunResults, members: Sequence[int], hit: Hit, jpeg: bytes, is_original: bool = False
) -> bytes:
    """Draw some members' heat map on a sample's thumbnail, or on a JPEG of its whole image."""
    layers, sample = map_layers(run, members), np.array([hit.sample])
    distances = [_distances(run, each.member, hit.dataset, sample)[0] for each in layers]
    sizes = _sizes(run, hit.dataset)
    image = None if sizes is None else tuple(sizes[hit.sample, ::-1].tolist())
    within = None if is_original else Framing.of(run.record.members[0].network["preprocess"])
    with Image.open(io.BytesIO(jpeg), formats=["JPEG"]) as picture:
        heat = heatmap(layers, distances, image, (picture.height, picture.width), within)
        return as_jpeg(draw(picture, heat))


@lru_cache(maxsize=64)
def _layer(run: RunResults, number: int) -> MapLayer:
    """The scale does not depend on the threshold, so each of a run's detectors has the same."""
    dataset = CALIBRATION if CALIBRATION in run.datasets else ID
    samples = run.samples(dataset)
    distances = _distances(run, number, dataset, samples[:: -(-len(samples) // _SCALE_IMAGES)])
    network = _member(run, number).network
    framing, view = Framing.of(network["preprocess"]), network.get("view") or {}
    height, width = as_shape(framing.size)
    shift = view.get("down", 0) / height, view.get("right", 0) / width
    return MapLayer(number, framing, shift, *calibrated_range(distances))


def _distances(
    run: RunResults, number: int, dataset: str, samples: NDArray[np.int64]
) -> NDArray[Any]:
    record, output = run.datasets[dataset], patch_output(run.record) or ""
    backbone = backbone_key(_member(run, number), run.record.scoring.precision)
    folder = run.store.files.root / (record.folder or "") / backbone
    try:
        return read_rows(folder, output, record.samples, samples, (None, None))
    except DamagedFileError as error:
        raise error.of_run(run.name) from error


def _member(run: RunResults, number: int) -> Member:
    return next(each for each in run.record.members if each.member == number)


@lru_cache(maxsize=8)
def _sizes(run: RunResults, dataset: str) -> NDArray[np.int32] | None:
    return original_sizes(run.store, run.name, dataset)
