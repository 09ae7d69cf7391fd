"""What every source of images offers, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from pipeline.data.pixel_range import Extent
from store.records import Metadata
from store.stats.groups import Groups, groups_of_names, numbered_groups

Indices = NDArray[np.int64]
Pixels = NDArray[np.uint8]
Shape = tuple[int, int]
"""A height and a width."""


@dataclass(frozen=True)
class Channel:
    """The values in one channel of some float tensors."""

    low: float
    high: float
    levels: tuple[float, ...]
    """Some of its distinct values, if they are evenly spaced as 8-bit pixels are."""


@dataclass(frozen=True)
class FixedInputs:
    """What is known of float tensors that are the network's input as they stand."""

    shape: Shape
    by_channel: tuple[Channel, ...]

    @property
    def channels(self) -> int:
        return len(self.by_channel)

    @property
    def low(self) -> float:
        return min(each.low for each in self.by_channel)

    @property
    def high(self) -> float:
        return max(each.high for each in self.by_channel)


class ClassFolder(NamedTuple):
    """The folder that holds a source's class folders."""

    path: Path
    depth: int
    """How many wrappers, such as `images/`, come before the class in a sample's name."""


class Source(ABC):
    """An ordered, non-empty set of images. Several threads may read it at once."""

    name: str
    """The name that a dataset gets when the user gives none."""

    labels: NDArray[np.int64] | None = None
    """A class index for each sample (`NO_LABEL` where unknown), or None for no labels."""

    classes: tuple[str, ...] | None = None
    """The names that `labels` index, or None where the labels are bare numbers."""

    skipped: tuple[tuple[str, str], ...] = ()
    """The origin and the reason of each unreadable image that was left out."""

    notes: tuple[str, ...] = ()
    """One line for each thing that was left out or chosen. Jobs pass each to `Progress.note`."""

    warnings: tuple[str, ...] = ()
    """What limits the data. Jobs pass each to `Progress.warn`, as a `DataWarning`."""

    independent = False
    """Whether the user stated, with `::together=none`, that no samples are related."""

    extent: Extent | None = None
    """Set where it has values of over 8 bits, and states no pixel range for them."""

    in_memory = False
    """Whether it is the caller's own object, whose options are the keys of a dictionary."""

    fixed_inputs: FixedInputs | None = None
    """Set where the samples are a torch dataset's float tensors."""

    original: Callable[[int], Image | None] | None = None
    """Gives a sample's picture before a torch dataset's transform, where the dataset shows it."""

    hides_originals = False
    """Whether the samples may have been transformed, from pictures that cannot be had."""

    is_random = False
    """Whether a torch dataset gave other images at a second reading, as random transforms do."""

    forkable = False
    """Whether a forked process can read it, since that takes only Pillow and NumPy."""

    label_error: str | None = None
    """Why the labels are in doubt. It is raised only by jobs that use them."""

    label_notes: tuple[str, ...] = ()
    """Those of the `notes` that say why labels are missing."""

    ood_marks = 0
    """How many samples have a negative label, beside others that have a class."""

    class_folder: ClassFolder | None = None
    """Set where subfolders were taken as the classes by default."""

    group_column: str | None = None
    """The table column that `group_names` come from."""

    labels_file: str | None = None
    """The table among a folder's images that gave the labels, though nobody asked for it."""

    @property
    def input_shape(self) -> tuple[int, int, int] | None:
        """The height, width and channels of `fixed_inputs`."""
        fixed = self.fixed_inputs
        return None if fixed is None else (*fixed.shape, fixed.channels)

    @property
    def groups(self) -> NDArray[np.int64] | None:
        """A number for each sample, shared by dependent ones such as a video's frames."""
        return None

    @property
    def group_names(self) -> Sequence[str] | None:
        """Each sample's group key ('' for none), which can be compared between sources.

        It is the value of a group column such as `patient_id`, or a digest of the sample's video.
        """
        return None

    @property
    def metadata(self) -> Metadata:
        """What a table's other columns, or subfolders, say of the samples."""
        return {}

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A hex digest of the images' content and order: not of paths, times or labels."""

    @abstractmethod
    def origin(self, index: int) -> str:
        """Where a sample comes from, as the `source` column shows it."""

    @abstractmethod
    def pictures(self, indices: Indices) -> Iterator[Image]:
        """The samples as upright 8-bit RGB pictures at their own size, decoded one at a time."""

    @abstractmethod
    def previews(self, indices: Indices) -> Iterator[Image]:
        """The same pictures, but perhaps reduced, where that is quicker to decode."""

    @abstractmethod
    def subset(self, indices: Indices) -> "Source":
        """Some of the samples, which are not checked again."""

    def with_groups(self, groups: NDArray[np.int64]) -> "Source":
        """The same samples, in these groups and independent otherwise."""
        raise NotImplementedError

    def array(self, indices: Indices) -> Pixels | None:
        """The same pictures as one (N, H, W, 3) array, from sources that hold them that way."""
        return None

    def inputs(self, indices: Indices, shape: Shape) -> NDArray[np.float32] | None:
        """(N, H, W, 3) network inputs that skip preprocessing: generated sets and float tensors."""
        return None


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
