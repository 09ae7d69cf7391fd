"""Finding the images that are copies of one another, also if resized, recompressed or mirrored."""

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from pipeline.data.batches import in_batches
from pipeline.data.classes import Labels
from pipeline.data.prefetching import prefetch
from pipeline.data.source import Indices, Source
from pipeline.progress import Progress
from store.stats.groups import Groups

Sketches = NDArray[np.float32]
"""Images averaged down to a few pixels, as (images, side, side, 3)."""

MOST_COMPARED = 50_000
"""Every two images are compared. Past this many, only those with equal sketches are copies."""

_SIDE = 12
_OF_CONTRAST = 0.2
"""Copies differ by less than this share of their contrast: a correlation of about 0.98."""
_OF_USUAL = 0.2
"""And by less than this share of the usual distance in their class, unlike mere look-alikes."""
_FEW, _MANY = 10, 200
"""The least and the most images that show a usual distance."""


def find_copies(source: Source, labels: Labels, progress: Progress) -> Groups:
    """A number for each image, which its copies share."""
    parts = []
    with progress.task("Looking for copies", len(source)) as task:
        for part in prefetch(lambda at: _sketches(source, at), in_batches(0, len(source), 32)):
            parts.append(part)
            task.advance(len(part))
    sketches = np.concatenate(parts)
    numbers: dict[bytes, int] = {}
    equal = np.array([numbers.setdefault(each.tobytes(), len(numbers)) for each in sketches])
    if len(numbers) > MOST_COMPARED:
        progress.warn(
            f"Among more than {MOST_COMPARED:,} images only exact copies are found, and not "
            "resized or recompressed ones."
        )
        return equal
    distinct = np.unique(equal, return_index=True)[1]
    sets = _near_copies(sketches[distinct], labels[distinct])
    if source.groups is None and (chained := _most_of_a_class(sets, labels[distinct])).any():
        progress.warn(
            f"{chained.sum():,} images, such as {source.origin(int(distinct[chained.argmax()]))}, "
            "are so alike that copies cannot be told among them, and count as independent. If they "
            "are frames or bursts, say which belong together, as ::together=folder does."
        )
        sets = np.where(chained, len(sets) + np.arange(len(sets)), sets)
    copies: Groups = sets[equal]
    return copies


def _sketches(source: Source, indices: Indices) -> Sketches:
    if source.fixed_inputs is not None:
        inputs = torch.tensor(source.inputs(indices, source.fixed_inputs.shape))
        pooled = torch.nn.functional.adaptive_avg_pool2d(inputs.permute(0, 3, 1, 2), _SIDE)
        return pooled.permute(0, 2, 3, 1).numpy()
    smooth = Image.Resampling.BILINEAR
    return np.array(
        [each.resize((_SIDE, _SIDE), smooth) for each in source.previews(indices)], np.float32
    )


def _near_copies(sketches: Sketches, labels: Labels) -> Groups:
    """The sets of sketches that chains of close pairs join."""
    pixels, count = torch.from_numpy(sketches), len(sketches)
    contrast = (pixels - pixels.mean((1, 2), keepdim=True)).flatten(1).norm(dim=1)
    # A copy may be a little brighter or darker.
    pixels = pixels - pixels.mean((1, 2, 3), keepdim=True)
    points, mirrored = pixels.flatten(1), pixels.flip(2).flatten(1)
    reach = torch.minimum(_OF_CONTRAST * contrast, _OF_USUAL * _usual_distances(points, labels))
    sets = np.arange(count)
    for rows in torch.arange(count).split(256):
        apart = torch.cdist(points[rows], points).minimum(torch.cdist(mirrored[rows], points))
        one, other = (apart < reach[rows, None].minimum(reach)).nonzero().T
        ends = sets[rows[one].numpy()], sets[other.numpy()]
        links = coo_array((np.ones(len(one)), ends), shape=(count, count))
        sets = connected_components(links, directed=False)[1][sets]
    return sets.astype(np.int64)


def _usual_distances(points: Tensor, labels: Labels) -> Tensor:
    """Each image's upper quartile of distances within its class, or for a small class overall."""
    usual = torch.empty(len(points))
    for label in np.unique(labels):
        rows = torch.from_numpy(labels == label)
        others = points[rows] if rows.sum() >= _FEW else points
        sample = others[:: -(-len(others) // _MANY)]
        usual[rows] = torch.cdist(points[rows], sample).quantile(0.75, dim=1)
    return usual


def _most_of_a_class(sets: Groups, labels: Labels) -> NDArray[np.bool_]:
    """True in the chains that are rather a subject that varies smoothly, whose ends differ."""
    _, classes, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    sizes = np.bincount(sets)[sets]
    too_long = (sizes > 2 * _FEW) & (sizes > 0.75 * class_sizes[classes])
    return np.bincount(sets, too_long)[sets] > np.bincount(sets)[sets] / 2
