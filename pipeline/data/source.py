"""`Source`: an ordered set of images with their labels, groups and metadata.

Each format implements it for all the samples at a location. Jobs read a `Subset` of those, which
`selection.select_and_check` returns.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from pipeline.runtime.files import printable
from pipeline.runtime.pixel_range import Extent
from store.records import Metadata
from store.stats.groups import NONE, Groups, groups_of_names, numbered_groups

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
    """An ordered, non-empty set of images. Several threads may read it at once.

    A subclass implements `__len__`, `origin`, `pictures` and `digest`, and sets the attributes that
    apply to it.
    """

    name: str = ""
    """The default dataset name."""

    # One value for each sample

    labels: NDArray[np.int64] | None = None
    """Class indices, with `NO_LABEL` where unknown. Before selection, also `OOD_MARK`."""

    metadata: Metadata = MappingProxyType({})
    """Other columns that describe the samples, from a table or from subfolder names."""

    group_keys: Sequence[object] | None = None
    """The values of `group_column`, such as `video_id`."""

    listed_groups: Groups | None = None
    """Groups that replace all others, as from an `only=` file."""

    origins: Sequence[str] | None = None
    """Sample names that replace those of `origin` in subsets."""

    original: Callable[[int], Image | None] | None = None
    """Returns a sample's image before a torch dataset's transform, if that is available."""

    # Labels

    classes: tuple[str, ...] | None = None
    """The names that `labels` index, or None where the labels are bare numbers."""

    class_folder: ClassFolder | None = None
    """Set if the classes were taken from subfolders by default."""

    labels_file: str | None = None
    """The metadata file that gave a folder's labels, if it was used by default."""

    label_error: str | None = None
    """Why the labels cannot be trusted. Only jobs that use labels raise it."""

    label_notes: tuple[str, ...] = ()
    """Notes on labels that seem to be there and were not read. Selection adds them to `notes`."""

    ood_marks: int = 0
    """How many selected samples have a negative (OOD) label among class labels."""

    # Groups

    group_column: str | None = None

    together: str | None = None
    """The value of `together=`."""

    # Pixels

    extent: Extent | None = None
    """The min and max of checked images with over 8 bits. Selection clears it under `range=`."""

    fixed_inputs: FixedInputs | None = None
    """Set if the samples are a torch dataset's float tensors."""

    hides_originals: bool = False
    """Whether the samples may have been transformed and the originals are unavailable."""

    is_random: bool = False
    """Whether a torch dataset gave different images when read twice (random augmentation)."""

    forkable: bool = True
    """Whether a forked process can read it, because it needs only Pillow and NumPy."""

    # Messages

    skipped: tuple[tuple[str, str], ...] = ()
    """(name, reason) for each unreadable image that was left out."""

    notes: tuple[str, ...] = ()
    """Messages on what was left out or assumed. Jobs pass each to `Progress.note`."""

    warnings: tuple[str, ...] = ()
    """Problems with the data. Jobs pass each to `Progress.warn`, as a `DataWarning`."""

    in_memory: bool = False
    """Whether it was passed as a Python object, so that remedies must be worded as dict keys."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def origin(self, index: int) -> str:
        """A sample's name, as the `source` column shows it."""

    @abstractmethod
    def pictures(self, indices: Indices) -> Iterator[Image]:
        """Decode samples one at a time, as upright 8-bit RGB images at their original size."""

    @abstractmethod
    def digest(self, indices: Indices) -> str:
        """Hash the content and order of checked samples, but not their paths, times or labels."""

    def check(self, indices: Indices, decode: bool) -> dict[int, str]:
        """Map each unreadable sample to the reason. Unless `decode`, only cheap checks run."""
        return {}

    def previews(self, indices: Indices) -> Iterator[Image]:
        """Like `pictures`, but possibly downscaled where that is faster to decode."""
        return self.pictures(indices)

    def array(self, indices: Indices) -> Pixels | None:
        """The images as one (N, H, W, 3) array if the source stores them so, else None."""
        return None

    def inputs(self, indices: Indices, shape: Shape) -> NDArray[np.float32] | None:
        """(N, H, W, 3) network inputs that skip preprocessing: generated sets and float tensors."""
        return None

    @cached_property
    def fingerprint(self) -> str:
        """The `digest` of all the samples."""
        return self.digest(np.arange(len(self)))

    @property
    def input_shape(self) -> tuple[int, int, int] | None:
        """The height, width and channels of `fixed_inputs`."""
        fixed = self.fixed_inputs
        return None if fixed is None else (*fixed.shape, fixed.channels)

    @property
    def groups(self) -> Groups | None:
        """A group number for each sample. Dependent ones, such as a video's frames, share it."""
        if self.listed_groups is not None:
            return numbered_groups(self.listed_groups.tolist())
        if self.group_keys is not None:
            return numbered_groups(self.group_keys)
        return groups_of_names(list(map(self.origin, range(len(self)))), self.together)

    @property
    def group_names(self) -> Sequence[str] | None:
        """Each sample's group key ('' for none), which can be compared between sources."""
        if self.group_keys is None:
            return None
        return ["" if key is None else printable(str(key)) for key in self.group_keys]

    @property
    def independent(self) -> bool:
        """Whether `groups` is complete, so that no others are searched for."""
        return self.together == NONE or self.listed_groups is not None

    def name_of(self, index: int) -> str:
        """The `origin` that a sample has in a subset."""
        return printable(self.origin(index) if self.origins is None else self.origins[index])

    def subset(self, indices: Indices) -> "Source":
        """A source of some of the samples. They are not checked again."""
        return Subset(self, indices)

    def with_groups(self, groups: Groups) -> "Source":
        """The same samples with these groups. No further groups are searched for."""
        grouped = copy(self)
        grouped.listed_groups = groups
        return grouped


class Subset(Source):
    """Some samples of another source, renumbered from 0."""

    def __init__(self, whole: Source, indices: Indices) -> None:
        for attribute in Source.__annotations__:
            setattr(self, attribute, getattr(whole, attribute))
        self._whole, self._indices = whole, indices
        self.skipped, self.origins = (), None
        rows = indices.tolist()
        columns = {key: [texts[row] for row in rows] for key, texts in whole.metadata.items()}
        self.metadata = {key: texts for key, texts in columns.items() if any(texts)}
        if whole.labels is not None:
            self.labels = whole.labels[indices]
        if whole.group_keys is not None:
            self.group_keys = [whole.group_keys[row] for row in rows]
        if whole.listed_groups is not None:
            self.listed_groups = whole.listed_groups[indices]
        if (original := whole.original) is not None:
            self.original, self.forkable = lambda index: original(rows[index]), False

    def __len__(self) -> int:
        return len(self._indices)

    def origin(self, index: int) -> str:
        return self._whole.name_of(int(self._indices[index]))

    def pictures(self, indices: Indices) -> Iterator[Image]:
        return self._whole.pictures(self._indices[indices])

    def digest(self, indices: Indices) -> str:
        return self._whole.digest(self._indices[indices])

    def previews(self, indices: Indices) -> Iterator[Image]:
        return self._whole.previews(self._indices[indices])

    def array(self, indices: Indices) -> Pixels | None:
        return self._whole.array(self._indices[indices])

    def inputs(self, indices: Indices, shape: Shape) -> NDArray[np.float32] | None:
        return self._whole.inputs(self._indices[indices], shape)

    @property
    def group_names(self) -> list[str] | None:
        names = None if self.together == NONE else self._whole.group_names
        return None if names is None else [names[row] for row in self._indices.tolist()]
