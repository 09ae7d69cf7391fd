"""What each format provides: all of its samples, listed but not yet checked.

Narrowing comes between listing and checking, so a small sample of a large folder reads only
its own files, and a split does not depend on which files are readable.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from pipeline.data.pixel_range import Extent
from pipeline.data.source import ClassFolder, FixedInputs, Indices, Pixels, Shape
from store.records import Metadata
from store.stats.groups import Groups, groups_of_names, numbered_groups


def printable(name: str) -> str:
    """A file's name with its bytes that are not UTF-8 spelled out, so that it can be stored."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


class Catalog(ABC):
    """The samples at a location. Members that `Source` also has mean the same here."""

    labels: NDArray[np.int64] | None = None
    """Unlike a source's, these tell `OOD_MARK` from `NO_LABEL`."""

    classes: tuple[str, ...] | None = None

    skipped: tuple[tuple[str, str], ...] = ()
    """Unreadable files whose samples could not even be counted, with the reasons."""

    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    """Both are complete once `check` has run."""

    label_notes: tuple[str, ...] = ()
    """Notes on labels that seem to be there and were not read."""

    origins: Sequence[str] | None = None
    """Better names for the samples than `origin` gives."""

    fixed_inputs: FixedInputs | None = None
    original: Callable[[int], Image | None] | None = None
    hides_originals = False
    is_random = False
    forkable = True
    label_error: str | None = None
    class_folder: ClassFolder | None = None
    labels_file: str | None = None

    extent: Extent | None = None
    """Of the checked samples that have over 8 bits, if any do."""

    metadata: Metadata = MappingProxyType({})

    group_column: str | None = None
    group_keys: Sequence[object] | None = None
    """Each sample's value in a column such as `video_id`, or the one that `together=` names."""

    listed_groups: Groups | None = None
    """The complete groups that an `only=` file lists. They replace all others."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def origin(self, index: int) -> str: ...

    def name_of(self, index: int) -> str:
        """A sample's name in the `source` column and in messages."""
        return self.origin(index) if self.origins is None else self.origins[index]

    def groups(self, indices: Indices, together: str | None) -> Groups | None:
        """Which of these samples belong together, by a column or else by their names."""
        if self.listed_groups is not None:
            return numbered_groups(self.listed_groups[indices].tolist())
        if self.group_keys is not None:
            return numbered_groups([self.group_keys[index] for index in indices.tolist()])
        return groups_of_names([self.name_of(index) for index in indices.tolist()], together)

    def group_names(self, indices: Indices) -> list[str] | None:
        if self.group_keys is None:
            return None
        keys = (self.group_keys[index] for index in indices.tolist())
        return ["" if key is None else printable(str(key)) for key in keys]

    @abstractmethod
    def pictures(self, indices: Indices) -> Iterator[Image]: ...

    @abstractmethod
    def digest(self, indices: Indices) -> str:
        """The fingerprint of samples that passed `check`."""

    def check(self, indices: Indices, decode: bool) -> dict[int, str]:
        """The reason for each unreadable sample: from cheap signs, or from decoding them all."""
        return {}

    def previews(self, indices: Indices) -> Iterator[Image]:
        return self.pictures(indices)

    def array(self, indices: Indices) -> Pixels | None:
        return None

    def inputs(self, indices: Indices, shape: Shape) -> NDArray[np.float32] | None:
        return None
