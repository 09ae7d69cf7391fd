"""From a parsed SOURCE to checked images: list, narrow, check."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from pipeline.data.array_files import map_idx, map_npy
from pipeline.data.arrays import open_idx, open_npy, open_npz
from pipeline.data.catalog import Catalog
from pipeline.data.encoded import SKIP_REMEDY, ImageFiles
from pipeline.data.folders import open_folder
from pipeline.data.generated import Generated, open_digits
from pipeline.data.kinds import Kind
from pipeline.data.labels import Labelling, labels_from_array
from pipeline.data.limits import MAX_LABEL_BYTES
from pipeline.data.narrowing import narrow
from pipeline.data.source import Indices, Pixels, Source
from pipeline.data.spec import SourceSpec
from store.errors import UserError, listed


def open_source(spec: SourceSpec, *, skip_unreadable: bool = False) -> Source:
    """Open a source, and refuse it now for every fault that is cheap to find.

    With `skip_unreadable`, every image is decoded once and the bad ones are left out.
    """
    where = str(spec.location)
    catalog = _catalog(spec, skip_unreadable)
    if isinstance(spec.options.labels, Path):
        catalog.labels, catalog.classes = _read_labels(spec.options.labels, len(catalog))
    elif spec.options.labels is not None:
        catalog.labels = catalog.classes = None
    chosen = narrow(catalog, spec.options, where)
    faults = catalog.check(chosen, decode=skip_unreadable)
    skipped = (*catalog.skipped, *((catalog.origin(i), why) for i, why in faults.items()))
    if faults:
        chosen = chosen[~np.isin(chosen, list(faults))]
    named = listed(f"{_printable(origin)} {why}" for origin, why in skipped)
    if not len(chosen):
        raise UserError(f"No image of {where} can be read: {named}. Mend or replace the files.")
    if skipped and not skip_unreadable:
        raise UserError(f"In {where}, {named}. {SKIP_REMEDY}")
    return _Chosen(_printable(spec.name), catalog, chosen, skipped)


def _catalog(spec: SourceSpec, skip_unreadable: bool) -> Catalog:
    location, options = spec.location, spec.options
    if isinstance(location, str):
        if spec.kind is Kind.DIGITS:
            return open_digits()
        return Generated(location, options)
    if spec.kind is Kind.FOLDER:
        return open_folder(location, options, skip_unreadable)
    if spec.kind is Kind.IMAGE:
        return ImageFiles(location.parent, [location.name])
    return {Kind.NPZ: open_npz, Kind.NPY: open_npy, Kind.IDX: open_idx}[spec.kind](
        location, options
    )


def _read_labels(path: Path, count: int) -> Labelling:
    read = map_npy if path.suffix.lower() == ".npy" else map_idx
    return labels_from_array(read(path, MAX_LABEL_BYTES), count, str(path))


def _printable(name: str) -> str:
    """A file's name with its bytes that are not UTF-8 spelled out, so that it can be stored."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


class _Chosen(Source):
    """Some samples of a catalog, numbered from 0."""

    def __init__(
        self, name: str, catalog: Catalog, chosen: Indices, skipped: tuple[tuple[str, str], ...]
    ) -> None:
        self._catalog, self._chosen = catalog, chosen
        self.name = name
        self.labels = None if catalog.labels is None else catalog.labels[chosen]
        self.classes = None if catalog.classes is None else tuple(map(_printable, catalog.classes))
        self.skipped = tuple((_printable(origin), why) for origin, why in skipped)

    def __len__(self) -> int:
        return len(self._chosen)

    @cached_property
    def _digest(self) -> str:
        return self._catalog.digest(self._chosen)

    @property
    def fingerprint(self) -> str:
        return self._digest

    def origin(self, index: int) -> str:
        return _printable(self._catalog.origin(int(self._chosen[index])))

    def pictures(self, indices: Indices) -> Iterator[Image]:
        return self._catalog.pictures(self._chosen[indices])

    def array(self, indices: Indices) -> Pixels | None:
        return self._catalog.array(self._chosen[indices])

    def inputs(self, indices: Indices, size: int) -> NDArray[np.float32] | None:
        return self._catalog.inputs(self._chosen[indices], size)
