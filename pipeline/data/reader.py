"""From a parsed SOURCE to checked images: list, narrow, check."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from pipeline.data.catalog import Catalog, printable
from pipeline.data.formats.array_files import map_idx, map_npy
from pipeline.data.formats.arrays import open_idx, open_npy, open_npz
from pipeline.data.formats.encoded import ImageFiles, skip_remedy
from pipeline.data.formats.folders import open_folder
from pipeline.data.formats.generated import Generated, open_digits
from pipeline.data.formats.listings import open_listing
from pipeline.data.formats.torchvision_sets import open_published
from pipeline.data.formats.video import VideoFrames
from pipeline.data.labels import OOD_MARK, Labelling, labels_from_array
from pipeline.data.limits import MAX_LABEL_BYTES
from pipeline.data.narrowing import narrow
from pipeline.data.options import Options
from pipeline.data.pixel_range import PixelRange, clipping_warnings
from pipeline.data.source import Indices, Pixels, Shape, Source
from pipeline.data.source_types import SourceType
from pipeline.data.spec import SourceSpec
from pipeline.data.tables.text import read_lines, unquoted
from store.errors import UserError, listed
from store.records import NO_LABEL, Metadata
from store.stats.groups import FOLDER, NONE, VIDEO, Groups


def open_source(
    spec: SourceSpec, *, skip_unreadable: bool = False, default_range: PixelRange | None = None
) -> Source:
    """Open a source, and refuse it now for every fault that is cheap to find.

    With `skip_unreadable`, every image is decoded once and the bad ones are left out.
    `default_range` serves where the source states no pixel range.
    """
    pixel_range = spec.options.range or (default_range and default_range.as_default())
    catalog = list_source(replace(spec, options=replace(spec.options, range=pixel_range)))
    return checked(catalog, spec.name, str(spec.location), spec.options, skip_unreadable)


def list_source(spec: SourceSpec) -> Catalog:
    """All the samples at a source's location, with their labels."""
    catalog = _catalog(spec)
    if isinstance(spec.options.labels, Path):
        catalog.labels, catalog.classes = _read_labels(spec.options.labels, len(catalog))
    elif spec.options.labels is not None:
        catalog.labels = catalog.classes = None
    if spec.options.labels is not None:
        catalog.labels_file = catalog.label_error = catalog.class_folder = None
    return catalog


def checked(
    catalog: Catalog, name: str, where: str, options: Options, skip_unreadable: bool
) -> Source:
    """The readable samples that the options choose from a catalog."""
    if options.together not in (None, VIDEO, FOLDER, NONE) and catalog.group_keys is None:
        raise UserError(
            f"{where} has no column {options.together!r} with a value for each image. Choose "
            "::together=video, ::together=folder or ::together=none."
        )
    chosen = narrow(catalog, options, where)
    faults = catalog.check(chosen, decode=skip_unreadable)
    skipped = (*catalog.skipped, *((catalog.name_of(i), why) for i, why in faults.items()))
    if faults:
        chosen = chosen[~np.isin(chosen, list(faults))]
    named = listed(f"{printable(origin)} {why}" for origin, why in skipped)
    if not len(chosen):
        raise UserError(f"No image of {where} can be read: {named}. Mend or replace the files.")
    if skipped and not skip_unreadable:
        raise UserError(f"In {where}, {named}. {skip_remedy()}")
    if options.range is not None and catalog.extent is None:
        catalog.notes += (f"{where} has only 8-bit images, which no pixel range applies to.",)
    catalog.warnings += tuple(clipping_warnings(where, catalog.extent, options.range))
    source = _Selection(printable(name), catalog, chosen, skipped, options.together)
    source.extent = catalog.extent if options.range is None else None
    return source


def _catalog(spec: SourceSpec) -> Catalog:
    location, options = spec.location, spec.options
    if isinstance(location, Path):
        return _OPENERS[spec.type](location, options)
    if spec.type is SourceType.TORCHVISION:
        return open_published(location, options)
    return open_digits() if spec.type is SourceType.DIGITS else Generated(location, options)


def _open_parquet(path: Path, options: Options) -> Catalog:
    from pipeline.data.formats.parquet import ParquetImages  # only these sources pay for the import

    return ParquetImages(path.parent, [path.name], options)


_OPENERS: dict[SourceType, Callable[[Path, Options], Catalog]] = {
    SourceType.FOLDER: open_folder,
    SourceType.IMAGE: lambda path, options: ImageFiles(
        path.parent, [path.name], stated=options.range
    ),
    SourceType.NPZ: open_npz,
    SourceType.NPY: open_npy,
    SourceType.IDX: open_idx,
    SourceType.LIST: open_listing,
    SourceType.MANIFEST: open_listing,
    SourceType.PARQUET: _open_parquet,
    SourceType.VIDEO: lambda path, options: VideoFrames(
        path.parent, [path.name], options.every, options.range
    ),
}


def _read_labels(path: Path, count: int) -> Labelling:
    if path.suffix.lower() in (".txt", ".csv"):
        values = np.array([unquoted(line) for _, line in read_lines(path)], np.dtypes.StringDType())
    else:
        values = (map_npy if path.suffix.lower() == ".npy" else map_idx)(path, MAX_LABEL_BYTES)
    return labels_from_array(values, count, str(path))


class _Selection(Source):
    """Some samples of a catalog, numbered from 0."""

    def __init__(
        self,
        name: str,
        catalog: Catalog,
        chosen: Indices,
        skipped: tuple[tuple[str, str], ...],
        together: str | None,
    ) -> None:
        self._catalog, self._chosen = catalog, chosen
        self.name, self._together = name, together
        self.independent = together == NONE or catalog.listed_groups is not None
        self.label_notes = tuple(map(printable, catalog.label_notes))
        self.notes = (*map(printable, catalog.notes), *self.label_notes)
        self.warnings = tuple(map(printable, catalog.warnings))
        self.fixed_inputs, self.labels_file = catalog.fixed_inputs, catalog.labels_file
        self.label_error, self.class_folder = catalog.label_error, catalog.class_folder
        self.group_column = catalog.group_column
        self.hides_originals, self.is_random = catalog.hides_originals, catalog.is_random
        self.forkable = catalog.forkable and catalog.original is None
        if (original := catalog.original) is not None:
            self.original = lambda index: original(int(chosen[index]))
        if catalog.labels is not None:
            self.labels = np.maximum(catalog.labels[chosen], NO_LABEL)
            self.ood_marks = int((catalog.labels[chosen] == OOD_MARK).sum())
        self.classes = None if catalog.classes is None else tuple(map(printable, catalog.classes))
        self.skipped = tuple((printable(origin), why) for origin, why in skipped)

    def __len__(self) -> int:
        return len(self._chosen)

    @cached_property
    def _digest(self) -> str:
        return self._catalog.digest(self._chosen)

    @property
    def fingerprint(self) -> str:
        return self._digest

    @property
    def groups(self) -> Groups | None:
        return self._catalog.groups(self._chosen, self._together)

    @property
    def group_names(self) -> list[str] | None:
        return None if self._together == NONE else self._catalog.group_names(self._chosen)

    @property
    def metadata(self) -> Metadata:
        rows = self._chosen.tolist()
        chosen = {
            printable(key): [printable(texts[row]) for row in rows]
            for key, texts in self._catalog.metadata.items()
        }
        return {key: texts for key, texts in chosen.items() if any(texts)}

    def origin(self, index: int) -> str:
        return printable(self._catalog.name_of(int(self._chosen[index])))

    def pictures(self, indices: Indices) -> Iterator[Image]:
        return self._catalog.pictures(self._chosen[indices])

    def previews(self, indices: Indices) -> Iterator[Image]:
        return self._catalog.previews(self._chosen[indices])

    def subset(self, indices: Indices) -> Source:
        part = _Selection(self.name, self._catalog, self._chosen[indices], (), self._together)
        part.extent, part.in_memory = self.extent, self.in_memory
        return part

    def with_groups(self, groups: Groups) -> Source:
        catalog = copy(self._catalog)
        catalog.listed_groups = np.full(len(catalog), -1, np.int64)
        catalog.listed_groups[self._chosen] = groups
        grouped = copy(self)
        grouped._catalog, grouped.independent = catalog, True
        return grouped

    def array(self, indices: Indices) -> Pixels | None:
        return self._catalog.array(self._chosen[indices])

    def inputs(self, indices: Indices, shape: Shape) -> NDArray[np.float32] | None:
        return self._catalog.inputs(self._chosen[indices], shape)
