"""References to images that are not yet opened, and their stored text form.

Jobs hold a `DataRef`: a `SourceSpec` for files, or an `InMemory` for the caller's objects.
"""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from pipeline.data.classes import Labels
from pipeline.data.concatenation import Concatenation
from pipeline.data.corruptions import Corrupted
from pipeline.data.in_memory import MemorySpec, open_in_memory, parse_in_memory
from pipeline.data.options import Options
from pipeline.data.source import Indices, Source
from pipeline.data.spec import SourceSpec, parse_source, save_concatenation
from pipeline.runtime.pixel_range import PixelRange
from store.corruptions import Corruption, split_source
from store.stats.groups import Groups

IN_MEMORY = "memory:"
"""The prefix of the stored text of in-memory images. Others have `/`, `builtin:` or `corrupt:`."""


class DataRef(Protocol):
    """A reference to images that can be opened. `str()` gives the SOURCE string to store."""

    @property
    def name(self) -> str:
        """The default dataset name."""

    @property
    def group(self) -> str | None:
        """The value of `group=`, such as "near" or "far"."""

    @property
    def in_memory(self) -> bool:
        """Whether the images exist only in this process, so the stored text cannot be reopened."""

    def open(
        self, *, skip_unreadable: bool = False, default_range: PixelRange | None = None
    ) -> Source:
        """Read and check the images. `default_range` applies if they give no pixel range."""


def data_ref(
    given: Any, *, name: str | None = None, layout: str | None = None, originals: bool = True
) -> DataRef:
    """Make a reference from a SOURCE text, a path, or in-memory images. Nothing is read yet.

    In-memory images are an array or tensor, a Pillow image, a list of images or paths, a pair
    (images, labels), a torch Dataset or DataLoader, or a dict with any of these as `images` (see
    `parse_in_memory`). The keywords apply only to them.
    """
    if isinstance(given, SourceSpec | InMemory):
        return given
    if isinstance(given, str | os.PathLike):
        return parse_source(os.fspath(given))
    return InMemory(parse_in_memory(given, name, layout, originals))


class InMemory:
    """A reference to the caller's own images. They are read once, however often it is opened."""

    in_memory = True

    def __init__(self, given: MemorySpec, opened: Source | None = None) -> None:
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
            self._opened = open_in_memory(self._given, skip_unreadable, default_range)
        return self._opened

    def subset(self, indices: Indices, title: str) -> "InMemory":
        """A reference to some of the samples, with `title` appended to the name."""
        given = replace(self._given, name=f"{self.name} ({title})")
        return InMemory(given, self.open().subset(indices))

    def with_groups(self, groups: Groups) -> "InMemory":
        """The same samples with these groups. No further groups are searched for."""
        return InMemory(self._given, self.open().with_groups(groups))

    def __str__(self) -> str:
        return "::".join([f"{IN_MEMORY}{self.name}", *self._given.options.texts()])


@dataclass(frozen=True)
class CorruptedRef:
    """A reference to a corrupted view of other images."""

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


def concatenate(
    refs: Sequence[DataRef], labels: Labels, classes: Sequence[str], folder: Path
) -> DataRef:
    """Join sources in order, with `labels` (indices into `classes`) in place of their own.

    Unless a part is in memory, a file in `folder` describes the result, so that it can be reopened.
    """
    on_disk = [ref for ref in refs if isinstance(ref, SourceSpec)]
    if len(on_disk) == len(refs):
        return save_concatenation(on_disk, labels.tolist(), list(classes), folder)
    run_range = RunRange(None, map(str, refs))
    options = Options(range=run_range.range)
    source = Concatenation([run_range.open(ref, False) for ref in refs], labels.tolist(), classes)
    source.name = refs[0].name
    return InMemory(MemorySpec(None, source.name, options), source)


# Stored texts


def source_text(ref: DataRef, source: Source) -> str:
    """Return the SOURCE string to store for `ref`, with `range=` if reopening it needs that."""
    if source.extent and source.extent.needs_range:
        return f"{ref}::range={source.extent.read_as}"
    return str(ref)


def stored_ref(text: str) -> DataRef | None:
    """Parse a SOURCE string from the store into a `DataRef`.

    Returns None if the images were in memory. Raises if their files no longer exist.
    """
    corruption, text = split_source(text)
    if text.startswith(IN_MEMORY):
        return None
    ref = parse_source(text)
    return CorruptedRef(ref, corruption) if corruption else ref


def stored_range(text: str) -> PixelRange | None:
    """Return the `range=` option of a stored SOURCE string, or None. No file is opened."""
    stated = re.findall("::range=(.+?)(?=::|$)", text)
    return PixelRange.parse(stated[-1]) if stated else None


class RunRange:
    """Tracks a run's default pixel range while its sources are opened.

    The range is `recorded` if given, else the first `range=` in the stored references `texts`, else
    the first range inferred from an ID source.
    """

    def __init__(self, recorded: str | None, texts: Iterable[str | None]) -> None:
        stated = filter(None, (stored_range(text) for text in texts if text))
        self.range = PixelRange.parse(recorded) if recorded else next(stated, None)

    @property
    def text(self) -> str | None:
        return None if self.range is None else str(self.range)

    def open(self, ref: DataRef, skip_unreadable: bool, is_id: bool = True) -> Source:
        """Open a source with this range as its default. An ID source sets the range if unset."""
        source = ref.open(skip_unreadable=skip_unreadable, default_range=self.range)
        if self.range is None and is_id and source.extent:
            self.range = source.extent.lasting_range
        return source
