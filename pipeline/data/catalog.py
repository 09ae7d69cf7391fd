"""What each format provides: all of its samples, listed but not yet checked.

Narrowing comes between listing and checking, so a small sample of a large folder reads only
its own files, and a split does not depend on which files are readable.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from pipeline.data.source import Indices, Pixels


class Catalog(ABC):
    """The samples at a location. Members that `Source` also has mean the same here."""

    labels: NDArray[np.int64] | None = None
    classes: tuple[str, ...] | None = None

    skipped: tuple[tuple[str, str], ...] = ()
    """Unreadable files whose samples could not even be counted, with the reasons."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def origin(self, index: int) -> str: ...

    @abstractmethod
    def pictures(self, indices: Indices) -> Iterator[Image]: ...

    @abstractmethod
    def digest(self, indices: Indices) -> str:
        """The fingerprint of samples that passed `check`."""

    def check(self, indices: Indices, decode: bool) -> dict[int, str]:
        """The reason for each unreadable sample: from cheap signs, or from decoding them all."""
        return {}

    def array(self, indices: Indices) -> Pixels | None:
        return None

    def inputs(self, indices: Indices, size: int) -> NDArray[np.float32] | None:
        return None
