"""The two interfaces to a set of images.

A format implements `Catalog`, which lists every sample at a location. The rest of the pipeline
reads a `Source`: the samples that were selected from a catalog and checked.
"""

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
    """The min and max of one channel of a dataset's float tensors."""

    low: float
    high: float
    levels: tuple[float, ...]
    """Some of its distinct values, if they are evenly spaced as 8-bit pixels are."""


@dataclass(frozen=True)
class FixedInputs:
    """The shape and value ranges of float tensors that go to the network without preprocessing."""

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
    """The folder whose subfolders are a source's classes."""

    path: Path
    depth: int
    """How many wrapper folders, such as `images/`, precede the class in a sample's name."""


class Source(ABC):
    """An ordered, non-empty set of images. Several threads may read it at once."""

    name: str
    """The default dataset name."""

    labels: NDArray[np.int64] | None = None
    """A class index for each sample (`NO_LABEL` where unknown), or None for no labels."""

    classes: tuple[str, ...] | None = None
    """The names that `labels` index, or None where the labels are bare numbers."""

    skipped: tuple[tuple[str, str], ...] = ()
    """(name, reason) for each unreadable image that was left out."""

    notes: tuple[str, ...] = ()
    """Messages on what was left out or assumed. Jobs pass each to `Progress.note`."""

    warnings: tuple[str, ...] = ()
    """Problems with the data. Jobs pass each to `Progress.warn`, as a `DataWarning`."""

    independent = False
    """Whether `groups` is complete, as with `::together=none`, so no others are searched for."""

    extent: Extent | None = None
    """The min and max of images with over 8 bits, if the source gives no `range=`."""

    in_memory = False
    """Whether it was passed as a Python object, so that remedies must be worded as dict keys."""

    fixed_inputs: FixedInputs | None = None
    """Set if the samples are a torch dataset's float tensors."""

    original: Callable[[int], Image | None] | None = None
    """Returns a sample's image before a torch dataset's transform, if that is available."""

    hides_originals = False
    """Whether the samples may have been transformed and the originals are unavailable."""

    is_random = False
    """Whether a torch dataset gave different images when read twice (random augmentation)."""

    forkable = False
    """Whether a forked process can read it, because it needs only Pillow and NumPy."""

    label_error: str | None = None
    """Why the labels cannot be trusted. Only jobs that use labels raise it."""

    label_notes: tuple[str, ...] = ()
    """The `notes` that explain why labels are missing."""

    ood_marks = 0
    """How many samples have a negative (OOD) label, in a source that also has class labels."""

    class_folder: ClassFolder | None = None
    """Set if the classes were taken from subfolders by default."""

    group_column: str | None = None
    """The table column that `group_names` come from."""

    labels_file: str | None = None
    """The metadata file that gave a folder's labels, if it was used by default."""

    @property
    def input_shape(self) -> tuple[int, int, int] | None:
        """The height, width and channels of `fixed_inputs`."""
        fixed = self.fixed_inputs
        return None if fixed is None else (*fixed.shape, fixed.channels)

    @property
    def groups(self) -> NDArray[np.int64] | None:
        """A group number for each sample. Dependent ones, such as a video's frames, share it."""
        return None

    @property
    def group_names(self) -> Sequence[str] | None:
        """Each sample's group key ('' for none), which can be compared between sources.

        It is the value of a group column such as `patient_id`, or a digest of the sample's video.
        """
        return None

    @property
    def metadata(self) -> Metadata:
        """Other columns that describe the samples, from a table or from subfolder names."""
        return {}

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A hash of the images' content and order. Paths, times and labels don't affect it."""

    @abstractmethod
    def origin(self, index: int) -> str:
        """A sample's name, as the `source` column shows it."""

    @abstractmethod
    def pictures(self, indices: Indices) -> Iterator[Image]:
        """Decode samples one at a time, as upright 8-bit RGB images at their original size."""

    @abstractmethod
    def previews(self, indices: Indices) -> Iterator[Image]:
        """Like `pictures`, but possibly downscaled where that is faster to decode."""

    @abstractmethod
    def subset(self, indices: Indices) -> "Source":
        """A source of some of the samples. They are not checked again."""

    def with_groups(self, groups: NDArray[np.int64]) -> "Source":
        """The same samples with these groups. No further groups are searched for."""
        raise NotImplementedError

    def array(self, indices: Indices) -> Pixels | None:
        """The images as one (N, H, W, 3) array if the source stores them so, else None."""
        return None

    def inputs(self, indices: Indices, shape: Shape) -> NDArray[np.float32] | None:
        """(N, H, W, 3) network inputs that skip preprocessing: generated sets and float tensors."""
        return None


def printable(name: str) -> str:
    """Escape the bytes of a file name that are not UTF-8, so that it can be stored."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


class Catalog(ABC):
    """Every sample at a location, listed but not yet checked. Each format implements it.

    A subclass needs `__len__`, `origin`, `pictures` and `digest`. Attributes and methods that
    `Source` also has mean the same here.
    """

    labels: NDArray[np.int64] | None = None
    """Unlike `Source.labels`, these distinguish `OOD_MARK` from `NO_LABEL`."""

    classes: tuple[str, ...] | None = None

    skipped: tuple[tuple[str, str], ...] = ()
    """(name, reason) for each unreadable file whose samples could not even be counted."""

    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    """Notes and warnings are complete only after `check` has run."""

    label_notes: tuple[str, ...] = ()
    """Notes on labels that seem to be there and were not read."""

    origins: Sequence[str] | None = None
    """Sample names that override `origin`."""

    fixed_inputs: FixedInputs | None = None
    original: Callable[[int], Image | None] | None = None
    hides_originals = False
    is_random = False
    forkable = True
    label_error: str | None = None
    class_folder: ClassFolder | None = None
    labels_file: str | None = None

    extent: Extent | None = None
    """The min and max of the checked samples that have over 8 bits, if any do."""

    metadata: Metadata = MappingProxyType({})

    group_column: str | None = None
    group_keys: Sequence[object] | None = None
    """Each sample's value in a column such as `video_id`, or the one that `together=` names."""

    listed_groups: Groups | None = None
    """The groups listed in an `only=` file. They replace all others."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def origin(self, index: int) -> str: ...

    def name_of(self, index: int) -> str:
        """A sample's name in the `source` column and in messages."""
        return self.origin(index) if self.origins is None else self.origins[index]

    def groups(self, indices: Indices, together: str | None) -> Groups | None:
        """Group numbers for these samples, from a column or else from their names."""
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
        """Hash the content of samples that passed `check`. It becomes `Source.fingerprint`."""

    def check(self, indices: Indices, decode: bool) -> dict[int, str]:
        """Map each unreadable sample to the reason. Unless `decode`, only cheap checks run."""
        return {}

    def previews(self, indices: Indices) -> Iterator[Image]:
        return self.pictures(indices)

    def array(self, indices: Indices) -> Pixels | None:
        return None

    def inputs(self, indices: Indices, shape: Shape) -> NDArray[np.float32] | None:
        return None
