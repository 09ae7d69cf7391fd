"""Reviewed images: those of a marks file that are marked as OOD, or those marked as normal.

A mark belongs to an image's pixels. The image is read from the copy beside the marks, else from the
source in which it was marked, else from any other source in which the store has since scored it.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, groupby
from pathlib import Path

import numpy as np
from PIL.Image import Image

from pipeline.data.formats.images import ImageFiles
from pipeline.data.labels import labels_from_names
from pipeline.data.options import Options
from pipeline.data.source import Indices, Source
from pipeline.runtime.decoding import stored_values
from store.db.marks import Mark, MarksFile, Place, scored_places
from store.db.originals import pixel_digest
from store.db.reader import Store
from store.errors import UserError, comma_list, plural

_Found = dict[int, tuple[Source, int]]
"""A source and a row in it, by pixel digest."""
_OpenSource = Callable[[str], Source | None]
"""Opens all the samples of a stored SOURCE, or returns None if it has no images of its own."""


class MarkedImages(Source):
    """Marked images, each read from the source in which it was found."""

    def __init__(self, marks: Mapping[int, Mark], found: _Found) -> None:
        self._names = _distinct_names(marks)
        self._digests = sorted(found, key=self._names.__getitem__)
        self._marks = [marks[digest] for digest in self._digests]
        self._rows = [found[digest] for digest in self._digests]
        self.labels, self.classes = labels_from_names([each.label or "" for each in self._marks])
        self.forkable = all(source.forkable for source, _ in self._rows)
        if any(each.group for each in self._marks):
            self.group_keys = [each.group for each in self._marks]

    def __len__(self) -> int:
        return len(self._marks)

    def origin(self, index: int) -> str:
        return self._names[self._digests[index]]

    def pictures(self, indices: Indices) -> Iterator[Image]:
        wanted = (self._rows[index] for index in indices.tolist())
        for source, own in groupby(wanted, lambda each: each[0]):
            yield from source.pictures(np.array([row for _, row in own], np.int64))

    def digest(self, indices: Indices) -> str:
        digests = np.array(self._digests, "<u8")[indices]
        return hashlib.sha1(digests.tobytes(), usedforsecurity=False).hexdigest()


def _distinct_names(marks: Mapping[int, Mark]) -> dict[int, str]:
    """Name each image DATASET/NAME. An inbox reuses names, so later ones also get their digest."""
    digests: dict[str, int] = {}
    for digest, mark in marks.items():
        name = f"{mark.dataset}/{mark.name}"
        digests[f"{mark.dataset}-{digest:x}/{mark.name}" if name in digests else name] = digest
    return {digest: name for name, digest in digests.items()}


def check_mark_option(path: Path, options: Options) -> None:
    """Raise unless the options say which marks to take."""
    if options.mark is None:
        raise UserError(f"Choose the images of {path} with ::mark=ood or ::mark=normal.")


def open_marks(path: Path, options: Options, open_source: _OpenSource) -> Source:
    """Open the images of a marks file that have the mark `options.mark`."""
    file = MarksFile(path)
    marks = {digest: mark for digest, mark in file.read().items() if mark.verdict == options.mark}
    if not marks:
        raise UserError(
            f"{path} has no image with mark={options.mark}. Mark some, or drop this source."
        )
    found = _find(file, marks, open_source)
    lost = [name for digest, name in _distinct_names(marks).items() if digest not in found]
    cause = (
        f"gone, changed or passed from Python: {comma_list(lost)}. Scoring the same images from "
        "files, as an unlabelled set, brings them back."
    )
    if not found:
        raise UserError(f"All images of {path} with mark={options.mark} were {cause}")
    source = MarkedImages(marks, found)
    if lost:
        source.notes = (f"Left out {plural(len(lost), 'image')} of {path}, {cause}",)
    return source


def _find(file: MarksFile, marks: Mapping[int, Mark], open_source: _OpenSource) -> _Found:
    """Find as many of the marked images as possible, trying the cheapest places first."""
    copies = [file.copy_path(digest).name for digest in marks]
    found = _decoded(ImageFiles(file.copies, copies), range(len(copies)))
    missing = marks.keys() - found.keys()
    marked_at = (Place(marks[each].source, marks[each].name) for each in missing)
    found = _found_at(marked_at, open_source) | found
    if (missing := marks.keys() - found.keys()) and file.database.is_file():
        with Store.open(file.database) as store:
            places = scored_places(store, missing).values()
        found = _found_at(chain.from_iterable(places), open_source) | found
    return {digest: row for digest, row in found.items() if digest in marks}


def _found_at(places: Iterable[Place], open_source: _OpenSource) -> _Found:
    """Return the images that are at these places now. Sources that are gone are passed over."""
    found: _Found = {}
    for text, own in groupby(sorted(places), lambda place: place.source):
        names = {place.name for place in own}
        with suppress(UserError):
            if (source := open_source(text)) is not None:
                rows = [n for n in range(len(source)) if source.name_of(n) in names]
                found |= _decoded(source, rows)
    return found


def _decoded(source: Source, rows: Iterable[int]) -> _Found:
    """Key the readable images among some rows by their pixel digests."""
    chosen = np.fromiter(rows, np.int64)
    chosen = chosen[~np.isin(chosen, list(source.check(chosen, decode=True)))]
    digests = (pixel_digest(np.asarray(stored_values(each))) for each in source.pictures(chosen))
    return {digest: (source, row) for digest, row in zip(digests, chosen.tolist(), strict=True)}
