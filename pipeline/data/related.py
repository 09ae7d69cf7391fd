"""Finding near-duplicates: copies of one photo, and several shots of one scene.

Every test is relative to the rest of the set. Two images are related if they are much closer to
each other than to the others, so distinct photos that all look alike are not grouped.
"""

import re
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image
from scipy.fft import dct
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from pipeline.data.source import Indices, Pixels
from pipeline.data.vector_search import (
    NEIGHBOURS,
    Neighbours,
    Vectors,
    blockwise,
    nearest,
    whitened,
)
from store.records import NO_LABEL
from store.stats.groups import Groups

Signatures = NDArray[np.uint8]
"""(N, SIGNATURE_BYTES). A row of zeros means that the image has no signature."""
Links = NDArray[np.int64]
"""(2, M): pairs of rows that are related."""
_SIDE = 16
_RECORD = np.dtype(
    [("grey", "u1", (_SIDE, _SIDE)), ("colour", "u1", 3), ("camera", "<u4"), ("second", "<u4")]
)
SIGNATURE_BYTES = _RECORD.itemsize
_LARGEST_SIDE = 72
"""Pillow reduces larger pictures first. It is faster than NumPy, whose matrix products would also
start BLAS threads in every decoding worker."""
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_FREQUENCIES = 12
"""The lowest DCT frequencies are compared, since resizing or a small shift changes the others."""
_DCT = dct(np.eye(_SIDE, dtype=np.float32), axis=0, norm="ortho")[:_FREQUENCIES]
_SINE = np.sin(np.pi * (np.arange(_SIDE, dtype=np.float32) + 0.5) / _SIDE)
_CENTRE = np.outer(_SINE, _SINE)
"""A window that discounts the borders, which change most between crops and shots."""
_WHOLE = np.ones_like(_CENTRE)
_MIN_CONTRAST = 2.0
"""The standard deviation, in grey levels, below which a thumbnail shows no pattern to compare."""
_COPY_NOISE, _SHOT_NOISE = 0.03, 0.005
"""The noise level assumed for a DCT coefficient when searching for copies, and for shots."""
_COPY_CORRELATION = 0.98
_COPY_RATIO = 0.3
"""Candidate copies are closer than this fraction of the distance to the farthest neighbour."""
_COPY_DISTANCE = 0.15
"""Anything closer than this is also a candidate copy. Unrelated images are about 1.4 apart."""
_STILL_CORRELATION, _STILL_DISTANCE = 0.998, 0.45
"""Any number of images this similar are one static scene, unless they are most of a class."""
_STRICT, _LIKELY, _LOOSE = 0.55, 0.7, 0.85
"""A cluster is isolated if its links are shorter than this fraction of any link that leaves it."""
_COMMON = 0.3
"""The loose ratio replaces the strict one if this share of the images is in likely clusters."""
_CHANCE = 0.002
"""The share of unrelated images that may pass the strict test."""
_AS_ISOLATED = 0.7
"""Features also cluster by kind of object. So a cluster of features replaces the clusters inside
it only if its log ratio is at least this share of theirs."""
_MIN_DIMENSION = 6
"""Features of a lower intrinsic dimension cannot identify a photo: they are close by chance."""
_BURST_SECONDS, _SERIES_SECONDS = 2, 15
_MIN_SETS = 15
"""A file naming scheme is trusted only if it gives at least this many sets."""
_ROBOFLOW = re.compile(r"([^/]*/)?([^/]+)\.rf\.[0-9a-zA-Z]{16,}\.\w+$")
_MAX_AUGMENTED = 50
"""If more files share a Roboflow name, it is a generic one such as image.jpg."""
_NUMBER = re.compile(r"[0-9]+")
_WORD = re.compile(r"[^\W_]+")


@dataclass(frozen=True, eq=False)
class Images:
    """The data used to compare images, with one row for each image."""

    names: Sequence[str]
    """Paths as `Source.origin` gives them, or an empty sequence if they are unknown."""
    digests: NDArray[np.uint64]
    signatures: Signatures
    features: NDArray[Any] | None = None
    labels: NDArray[Any] | None = None
    """True classes. They prevent a whole class from being grouped as one scene."""
    groups: Groups | None = None
    """The groups that the source states, which are always kept together."""
    predictions: NDArray[Any] | None = None
    """Predicted classes, used instead if there are no labels. Copies may differ in them."""


def signature(picture: Image.Image) -> NDArray[np.uint8]:
    """Summarise an RGB image: a 16x16 grey thumbnail, the mean colour, EXIF camera and time."""
    reduced = picture.reduce((_reduction(picture.width), _reduction(picture.height)))
    record = _thumbnails(np.asarray(reduced)[None], picture.height, picture.width)
    if "exif" in picture.info:
        record["camera"], record["second"] = _camera_and_time(picture)
    return record.view(np.uint8)


def signatures(pixels: Pixels) -> Signatures:
    """The signatures of an (N, H, W, 3) array of pictures."""
    count, height, width, _ = pixels.shape
    if max(height, width) > _LARGEST_SIDE:
        found = np.array([signature(Image.fromarray(each)) for each in pixels], np.uint8)
    else:
        found = _thumbnails(pixels, height, width).view(np.uint8)
    return found.reshape(count, SIGNATURE_BYTES)


def find_groups(images: Images) -> Groups:
    """Group related images. Returns a group number for each, in order of first occurrence."""
    count = len(images.digests)
    same_photo = [_link_equal(images.digests), _link_equal(roboflow_photos(images.names))]
    stated = [] if images.groups is None else [_link_equal(images.groups)]
    # One row for each distinct image, so that repeats don't fill the lists of neighbours.
    rows = np.sort(np.unique(images.digests, return_index=True)[1])
    found = list(_find_links(images, rows)) if len(rows) > 1 else []
    return _connected_components(count, [*same_photo, *stated, *found])


def find_copies(images: Images, among: Images) -> NDArray[np.int64]:
    """For each of `images`, the row of `among` that is the same photo, or -1.

    A copy is identical, resized, recompressed, mirrored or rotated by right angles, or has the name
    that Roboflow gives to augmented copies. Other shots of the same scene are not copies.
    """
    count = len(among.digests)
    copies = np.full(len(images.digests), -1, np.int64)
    records = _records(np.concatenate([among.signatures, images.signatures]))
    patterned = np.flatnonzero(_has_pattern(records))
    if 0 < (known := int(np.searchsorted(patterned, count))) < len(patterned):
        vectors = _copy_vectors(records, patterned)
        one, other = _copy_candidates(nearest(vectors[known:], vectors[:known]))
        one, other = _matching(patterned[np.stack([known + one, other])], records)
        copies[one - count] = other

    keys = [np.concatenate([among.digests, images.digests])]
    if len(among.names) and len(images.names):
        keys.insert(0, roboflow_photos([*among.names, *images.names]))
    for key in keys:
        first = _first_rows(key)[count:]
        copies = np.where(first < count, first, copies)
    return copies


# Signatures


def _reduction(length: int) -> int:
    """The whole factor that brings a side down to `_LARGEST_SIDE` or less."""
    return -(-length // _LARGEST_SIDE)


@lru_cache(maxsize=1024)
def _area_weights(length: int) -> Vectors:
    """The matrix that averages a side of `length` pixels, once reduced, into `_SIDE` by area."""
    edges = np.linspace(0, length, _SIDE + 1)
    covered = (edges[:, None] - np.arange(0, length, _reduction(length))).clip(
        0, _reduction(length)
    )
    return np.asarray(np.diff(covered, axis=0) * _SIDE / length, np.float32)


def _thumbnails(reduced: Pixels, height: int, width: int) -> NDArray[np.void]:
    """Summarise the reduced pixels of pictures whose full size is `height` by `width`."""
    count, high, wide, _ = reduced.shape
    rows = _area_weights(height) @ reduced.reshape(count, high, wide * 3).astype(np.float32)
    small = _area_weights(width) @ rows.reshape(count, _SIDE, wide, 3)
    flat = small.reshape(count, _SIDE**2, 3)
    records = np.zeros(count, _RECORD)
    records["grey"] = np.rint(flat @ _LUMA).reshape(count, _SIDE, _SIDE)
    records["colour"] = np.rint(np.full(_SIDE**2, _SIDE**-2, np.float32) @ flat)
    return records


def _camera_and_time(picture: Image.Image) -> tuple[int, int]:
    """A checksum of the camera's name and the time of the shot in seconds, or zeros."""
    # Pillow raises errors of many types on a damaged EXIF block, and the picture is still sound.
    with suppress(Exception):
        exif, tag = picture.getexif(), ExifTags.Base
        tags = {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}
        taken = datetime.strptime(tags[tag.DateTimeOriginal][:19], "%Y:%m:%d %H:%M:%S")
        camera = [tags.get(each) for each in (tag.Make, tag.Model, tag.BodySerialNumber)]
        return zlib.crc32(repr(camera).encode()), int(taken.replace(tzinfo=UTC).timestamp()) % 2**32
    return 0, 0


def _records(signatures: Signatures) -> NDArray[np.void]:
    return np.ascontiguousarray(signatures).view(_RECORD)[:, 0]


def _has_pattern(records: NDArray[np.void]) -> NDArray[np.bool_]:
    contrast: Vectors = blockwise(lambda grey: grey.std((1, 2), np.float32), records["grey"])
    return contrast >= _MIN_CONTRAST


def _spectra(grey: Pixels, window: Vectors = _CENTRE) -> Vectors:
    """Each thumbnail's DCT, centred and L2-normalised to remove exposure and contrast."""
    mean = (grey * window).sum((1, 2), keepdims=True) / window.sum()
    spectra: Vectors = _DCT @ ((grey - mean) * window) @ _DCT.T
    spectra /= np.linalg.norm(spectra, axis=(1, 2), keepdims=True) + 1e-6
    return spectra


def _shot_vectors(records: NDArray[np.void], rows: Indices) -> Vectors:
    """DCT features of some rows, for finding other shots of a scene."""
    spectra: Vectors = blockwise(lambda at: _spectra(records["grey"][at]), rows)
    return whitened(spectra.reshape(len(rows), -1), _SHOT_NOISE)


def _copy_vectors(records: NDArray[np.void], rows: Indices) -> Vectors:
    """DCT features that are invariant to mirroring (which flips signs) and to transposing."""
    upper = np.triu(np.ones((_FREQUENCIES, _FREQUENCIES), bool))

    def invariant(at: Indices) -> Vectors:
        size = np.abs(_spectra(records["grey"][at]))
        return np.where(upper, size + size.mT, np.abs(size - size.mT))

    return whitened(blockwise(invariant, rows).reshape(len(rows), -1), _COPY_NOISE)


def _same_hue(one: NDArray[np.void], other: NDArray[np.void]) -> NDArray[np.bool_]:
    colours = np.stack([one["colour"], other["colour"]]) + np.float32(8)
    shares = colours / colours.sum(-1, keepdims=True)
    same: NDArray[np.bool_] = np.abs(shares[0] - shares[1]).max(-1) < 0.04
    return same


# Links from pixels and features


def _find_links(images: Images, rows: Indices) -> Iterator[Links]:
    """Yield links between the related images among `rows`.

    One search is held at a time, since each takes about as much memory as the signatures.
    """
    records = _records(images.signatures)
    stated = np.full(len(records), NO_LABEL) if images.labels is None else images.labels
    is_predicted = images.predictions is not None and (stated[rows] == NO_LABEL).all()
    labels = np.asarray(images.predictions) if is_predicted else stated
    times = (records["camera"].astype(np.int64) << 32 | records["second"])[rows]
    bursts, schemes = _time_series(times, _BURST_SECONDS), [_time_series(times, _SERIES_SECONDS)]
    if len(images.names):
        schemes += _name_schemes([images.names[row] for row in rows], stated[rows])

    def links_of(near: Neighbours, at: Indices, as_isolated: float = 0) -> Iterator[Links]:
        """The clusters, bursts and named sets that a search among `rows[at]` confirms."""
        yield rows[at][_isolated_clusters(near, labels[rows[at]], as_isolated)]
        yield rows[at][_similar_in_burst(near, bursts[at])]
        for sets in schemes:
            small, shares = _is_small(sets, labels[rows]), _class_shares(sets, labels[rows])
            if _sets_match_neighbours(near, sets[at], small[at], shares[at]):
                yield rows[_link_equal(sets)[:, small]]

    if len(patterned := np.flatnonzero(_has_pattern(records)[rows])) > 1:
        shown = rows[patterned]
        near = nearest(_copy_vectors(records, shown))
        yield _matching(shown[_copy_candidates(near)], records)
        yield _still_scenes(near, shown, records, labels)
        yield from links_of(near, patterned)
        del near
        yield from links_of(nearest(_shot_vectors(records, shown)), patterned)
    if images.features is not None:
        near = nearest(_feature_vectors(images.features, rows))
        if _intrinsic_dimension(near) >= _MIN_DIMENSION:
            yield from links_of(near, np.arange(len(rows)), _AS_ISOLATED)


def _links_within(near: Neighbours, reach: Vectors | float) -> Links:
    """Link each query to its neighbours that are closer than `reach`."""
    one, rank = np.nonzero(near.distances < reach)
    return np.stack([one, near.rows[one, rank]])


def _copy_candidates(near: Neighbours) -> Links:
    background = near.distances[:, -1:] if near.rows.shape[1] == NEIGHBOURS else 2**0.5
    return _links_within(
        near, np.maximum(_COPY_RATIO * np.minimum(background, 2**0.5), _COPY_DISTANCE)
    )


def _still_scenes(
    near: Neighbours, rows: Indices, records: NDArray[np.void], labels: NDArray[Any]
) -> Links:
    """Link the nearly equal images of a search among `rows`, unless they are most of a class."""
    still = _matching(rows[_links_within(near, _STILL_DISTANCE)], records, _STILL_CORRELATION)
    scenes = _connected_components(len(records), [still])[rows]
    return rows[_link_equal(scenes)[:, _class_shares(scenes, labels[rows]) <= 0.5]]


def _matching(
    links: Links, records: NDArray[np.void], correlation: float = _COPY_CORRELATION
) -> Links:
    """Keep the links whose thumbnails match in one of 8 orientations."""
    signs = np.stack([np.ones(_FREQUENCIES), (-1.0) ** np.arange(_FREQUENCIES)], dtype=np.float32)

    def matches(pairs: Links) -> NDArray[np.bool_]:
        these, those = records[pairs[:, 0]], records[pairs[:, 1]]
        a, b = _spectra(these["grey"], _WHOLE), _spectra(those["grey"], _WHOLE)
        correlations = signs @ np.stack([a * b, a * b.mT]) @ signs.T
        same: NDArray[np.bool_] = correlations.max((0, 2, 3)) >= correlation
        return same & _same_hue(these, those)

    return links[:, blockwise(matches, links.T)]


def _feature_vectors(features: NDArray[Any], rows: Indices) -> Vectors:
    """Centre and L2-normalise features. Wide ones are first reduced by a random projection."""
    width = features.shape[1]
    projection = np.eye(width, dtype=np.float32) if width <= 384 else _random_signs(width, 256)
    vectors: Vectors = blockwise(lambda at: features[at].astype(np.float32) @ projection, rows)
    vectors -= vectors.mean(0, np.float64)
    vectors /= np.sqrt(np.einsum("ni,ni->n", vectors, vectors))[:, None] + 1e-30
    return vectors


def _random_signs(*shape: int) -> Vectors:
    # A bit generator's raw stream, unlike `choice`, is the same in every NumPy release.
    return np.where(np.random.PCG64(0).random_raw(shape) % 2, 1, -1).astype(np.float32)


def _intrinsic_dimension(near: Neighbours) -> float:
    """Estimate d such that twice as many neighbours lie within 2^(1/d) times the distance."""
    inner, outer = near.distances[:, [near.rows.shape[1] // 2 - 1, -1]].T
    growth = np.median(np.log2(np.minimum(outer, 2) + 1e-3) - np.log2(np.minimum(inner, 2) + 1e-3))
    return 1 / float(growth) if growth > 0 else 0


def _isolated_clusters(near: Neighbours, labels: NDArray[Any], as_isolated: float = 0) -> Links:
    """Links within the single-linkage clusters that are far from all other images.

    If such clusters are common, the set evidently has several shots of each scene, and a looser
    threshold is used.
    """
    count = len(labels)
    # In d dimensions, two images are isolated at the ratio r by chance with probability r^d.
    strict = min(_STRICT, _CHANCE ** (1 / max(_intrinsic_dimension(near), _MIN_DIMENSION)))
    found = {limit: (np.arange(count), np.zeros(count)) for limit in (strict, _LIKELY, _LOOSE)}
    for rows, clusters, ratios in _single_linkage(near, labels):
        first, sizes = rows[_first_rows(clusters)], np.bincount(clusters)[clusters]
        strength = -np.log(ratios.clip(_STRICT, 1))
        for limit, (firsts, strengths) in found.items():
            inner = np.bincount(clusters, strengths[rows])[clusters] / sizes
            taken = (ratios < limit) & (strength >= as_isolated * inner)
            firsts[rows[taken]] = first[taken]
            strengths[rows[taken]] = np.maximum(strength, inner)[taken]
    is_common = (found[_LIKELY][1] > 0).mean() >= _COMMON
    return _link_equal(found[_LOOSE if is_common else strict][0])


def _single_linkage(
    near: Neighbours, labels: NDArray[Any]
) -> Iterator[tuple[Indices, Groups, NDArray[np.float64]]]:
    """At increasing link lengths, yield the rows in small clusters, their clusters and ratios.

    The isolation ratio is the link length over the shortest link out of the cluster.
    """
    count = len(labels)
    # Nothing is known of links beyond the last neighbour.
    horizon = near.distances[:, -1]
    one, rank = np.nonzero(near.distances < _LOOSE * horizon[:, None])
    links, lengths = np.stack([one, near.rows[one, rank]]), near.distances[one, rank]
    levels = np.geomspace(0.02, 1.05, 48)
    for length in levels[np.isin(np.arange(len(levels)), levels.searchsorted(lengths))]:
        clusters = _connected_components(count, [links[:, lengths <= length]])
        members = np.flatnonzero(_is_small(clusters, labels))
        leaving = clusters[near.rows[members]] != clusters[members, None]
        exits = np.where(leaving, near.distances[members], horizon[members, None]).min(1)
        gaps = np.full(count, np.inf)
        np.minimum.at(gaps, clusters[members], exits)
        yield members, clusters[members], length / np.maximum(gaps[clusters[members]], 1e-9)


def _is_small(sets: Groups, labels: NDArray[Any]) -> NDArray[np.bool_]:
    """For each image, whether its set has several images but is too small to be a class."""
    sizes = np.bincount(sets)[sets]
    most = min(NEIGHBOURS, max(2, len(sets) // 5))
    small: NDArray[np.bool_] = (sizes > 1) & (sizes <= most) & (_class_shares(sets, labels) <= 0.5)
    return small


def _class_shares(sets: Groups, labels: NDArray[Any]) -> NDArray[Any]:
    """For each image, the fraction of a class that its set covers, summed over classes."""
    _, classes, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    return np.bincount(sets, 1 / class_sizes[classes])[sets].round(6)


# Links from file names and EXIF times


def roboflow_photos(names: Sequence[str]) -> Indices:
    """Number the files so that NAME.rf.HASH.jpg with equal NAME and folder share a number."""
    matches = (_ROBOFLOW.search(name) if ".rf." in name else None for name in names)
    keys = _number_keys(match.groups() if match else row for row, match in enumerate(matches))
    is_generic = np.bincount(keys)[keys] > _MAX_AUGMENTED
    return np.where(is_generic, -1 - np.arange(len(keys)), keys)


def _name_schemes(names: Sequence[str], labels: NDArray[Any]) -> list[Groups]:
    """Candidate groupings of a class's files, one for each part of a name that may be an ID.

    Examples are leaf7_flip.jpg, aug2_leaf7.jpg, rotated/leaf7.jpg and leaf7/2.jpg.
    """
    parts: list[Callable[[str, str], object]] = [
        lambda folder, stem: _NUMBER.findall(stem)[:1],
        lambda folder, stem: _NUMBER.findall(stem)[-1:],
        lambda folder, stem: max(_NUMBER.findall(stem), key=len, default=""),
        lambda folder, stem: _WORD.findall(stem)[:1],
        lambda folder, stem: _WORD.findall(stem)[:-1],
        lambda folder, stem: stem,
        lambda folder, stem: folder,
    ]
    # Rows of an array, named as in photos.npz[7], have no names of their own.
    if all(name.endswith("]") for name in names):
        return []
    paths = (("", "") if name.endswith("]") else name.rpartition("/")[::2] for name in names)
    files = [(folder, file.rpartition(".")[0]) for folder, file in paths]
    if not any(stem for _, stem in files):
        return []
    _, classes = np.unique(labels, return_inverse=True)
    keys = (_number_keys(str(part(*file)) for file in files) for part in parts)
    return [np.unique(key * len(names) + classes, return_inverse=True)[1] for key in keys]


def _time_series(times: NDArray[np.int64], seconds: int) -> Groups:
    """Sets of photos that one camera took with at most `seconds` from one to the next.

    `times` have the camera in their upper 32 bits, and are 0 where unknown.
    """
    order = times.argsort(kind="stable")
    starts = (np.diff(times[order].view(np.uint64), prepend=np.uint64(0)) > seconds) | (
        times[order] == 0
    )
    series: Groups = starts.cumsum()[order.argsort()]
    return series


def _similar_in_burst(near: Neighbours, bursts: Groups) -> Links:
    """Link the photos of a short burst that are also among each other's nearest neighbours."""
    sizes = np.bincount(bursts)[bursts]
    rows = np.flatnonzero((sizes > 1) & (sizes <= NEIGHBOURS))
    same = bursts[near.rows[rows]] == bursts[rows, None]
    one, rank = np.nonzero(same & (np.arange(same.shape[1]) < sizes[rows, None]))
    return np.stack([rows[one], near.rows[rows[one], rank]])


def _sets_match_neighbours(
    near: Neighbours, sets: Groups, small: NDArray[np.bool_], shares: NDArray[Any]
) -> bool:
    """Whether most images of the small sets have a member of their own set as a neighbour.

    The number of neighbours is chosen so that one image in ten would pass by chance, given the
    `shares` of their class that the sets cover.
    """
    if len(np.unique(sets[small])) < _MIN_SETS:
        return False
    counted = np.arange(near.rows.shape[1]) < 0.1 / shares[small, None]
    return bool(((sets[near.rows[small]] == sets[small, None]) & counted).any(1).mean() > 0.5)


# Sets and links


def _number_keys(keys: Iterable[Hashable]) -> Groups:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)


def _first_rows(keys: NDArray[Any]) -> Indices:
    """For each row, the first row with the same key."""
    _, first, places = np.unique(keys, return_index=True, return_inverse=True)
    return first[places]


def _link_equal(keys: NDArray[Any]) -> Links:
    """Link each row to the first row with the same key."""
    return np.stack([np.arange(len(keys)), _first_rows(keys)])


def _connected_components(count: int, links: Sequence[Links]) -> Groups:
    """Number the connected components of the links, in order of first occurrence."""
    one, other = np.concatenate(links, axis=1)
    graph = coo_array((np.ones(len(one), bool), (one, other)), shape=(count, count))
    components: Groups = connected_components(graph, directed=False)[1].astype(np.int64)
    return components
