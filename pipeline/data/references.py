"""What a job holds of its images: where they are, or the caller's own object, not yet read."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from pipeline.data.corruptions import Corrupted
from pipeline.data.in_memory import Given, describe, open_given
from pipeline.data.pixel_range import PixelRange
from pipeline.data.source import Indices, Source
from pipeline.data.spec import SourceSpec, parse_source
from store.corruptions import Corruption, split_source
from store.stats.groups import Groups

IN_MEMORY = "memory:"
"""How the text of images in memory starts. Others start with `/`, `builtin:` or `corrupt:`."""

_HIDDEN = "originals=unknown"


class DataRef(Protocol):
    """Images that can be opened. `str()` gives the text that the store keeps of them."""

    @property
    def name(self) -> str:
        """The name that a dataset gets when the user gives none."""

    @property
    def group(self) -> str | None: ...

    @property
    def in_memory(self) -> bool:
        """Whether only this process has them, so that their text cannot be opened again."""

    def open(
        self, *, skip_unreadable: bool = False, default_range: PixelRange | None = None
    ) -> Source:
        """Read and check them. `default_range` serves where they state no pixel range."""


class InMemory:
    """The caller's own images. They are read once, however often they are opened."""

    in_memory = True

    def __init__(self, given: Given, opened: Source | None = None) -> None:
        self._given, self._opened = given, opened

    @property
    def name(self) -> str:
        return self._given.name

    @property
    def group(self) -> str | None:
        return self._given.options.group

    def open(
        self, *, skip_unreadable: bool = False, default_range: PixelRange | None = None
    ) -> Source:
        if self._opened is None:
            self._opened = open_given(self._given, skip_unreadable, default_range)
        return self._opened

    def subset(self, indices: Indices, title: str) -> "InMemory":
        """Some of the samples, under a name that ends in `title`."""
        given = replace(self._given, name=f"{self.name} ({title})")
        return InMemory(given, self.open().subset(indices))

    def with_groups(self, groups: Groups) -> "InMemory":
        """The same samples, in these groups and independent otherwise."""
        return InMemory(self._given, self.open().with_groups(groups))

    def __str__(self) -> str:
        parts = [f"{IN_MEMORY}{self.name}", *self._given.options.texts()]
        if self._opened is not None and self._opened.hides_originals:
            parts.append(_HIDDEN)
        return "::".join(parts)


def data_ref(
    given: Any, *, name: str | None = None, layout: str | None = None, originals: bool = True
) -> DataRef:
    """A reference to a SOURCE's text or path, or to images in memory. Nothing is read yet.

    In memory they may be an array or tensor, a Pillow image, a list of images or paths, a pair
    (images, labels), a torch Dataset or DataLoader, or a dictionary with any of these as `images`
    (see `in_memory.describe`). The keywords are for such images.
    """
    if isinstance(given, SourceSpec | InMemory):
        return given
    if isinstance(given, str | os.PathLike):
        return parse_source(os.fspath(given))
    return InMemory(describe(given, name, layout, originals))


def stored_ref(text: str) -> DataRef | None:
    """The images behind a stored text; None if they were in memory. Raises if they are gone."""
    corruption, text = split_source(text)
    if text.startswith(IN_MEMORY):
        return None
    ref = parse_source(text)
    return CorruptedRef(ref, corruption) if corruption else ref


def hid_originals(text: str) -> bool:
    """Whether a stored text is of samples that may have been transformed, from unknown pictures."""
    return text.startswith(IN_MEMORY) and _HIDDEN in text.split("::")


def _stored_option(text: str, name: str) -> str | None:
    found = re.findall(rf"::{name}=(.+?)(?=::|$)", text)
    return found[-1] if found else None


def stored_range(text: str) -> PixelRange | None:
    """The pixel range that a stored text states. Its files need not exist."""
    stated = _stored_option(text, "range")
    return None if stated is None else PixelRange.parse(stated)


class RunRange:
    """A run's one pixel range: `recorded`, stated in one of its ID `texts`, or first inferred."""

    def __init__(self, recorded: str | None, texts: Iterable[str | None]) -> None:
        stated = filter(None, (stored_range(text) for text in texts if text))
        self._range = PixelRange.parse(recorded) if recorded else next(stated, None)

    @property
    def text(self) -> str | None:
        return None if self._range is None else str(self._range)

    def open(self, ref: DataRef, skip_unreadable: bool, is_id: bool = True) -> Source:
        """Open a source, by this range unless it states its own. ID images can set the range."""
        source = ref.open(skip_unreadable=skip_unreadable, default_range=self._range)
        if self._range is None and is_id and source.extent:
            self._range = source.extent.lasting_range
        return source


def source_text(ref: DataRef, source: Source) -> str:
    """The text to store of an opened source, which opens it again as it was read."""
    if source.extent and source.extent.needs_range:
        return f"{ref}::range={source.extent.read_as}"
    return str(ref)


@dataclass(frozen=True)
class CorruptedRef:
    """The images behind a corrupted dataset's stored text."""

    original: DataRef
    corruption: Corruption
    group = None
    in_memory = False

    @property
    def name(self) -> str:
        return self.corruption.dataset

    def open(
        self, *, skip_unreadable: bool = False, default_range: PixelRange | None = None
    ) -> Source:
        source = self.original.open(skip_unreadable=skip_unreadable, default_range=default_range)
        return Corrupted(source, self.corruption)

    def __str__(self) -> str:
        return self.corruption.source(str(self.original))
