"""`Concatenation`: several sources read one after another, as torch's `ConcatDataset`."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from pipeline.data.source import Indices, Shape, Source
from pipeline.runtime.pixel_range import combine_extents
from store.db.files import key
from store.errors import UserError, comma_list


def check_alike(parts: Sequence[Source]) -> None:
    """Raise unless the sources can be concatenated."""
    if len({part.input_shape for part in parts}) > 1:
        raise UserError(
            f"{comma_list(part.name for part in parts)} cannot be combined, since not all are "
            "float tensors of one shape. Give them all as files, Pillow images or uint8."
        )


class Concatenation(Source):
    """The samples of some checked sources, with new labels. No group spans two parts."""

    def __init__(
        self, parts: Sequence[Source], labels: Sequence[int], classes: Sequence[str]
    ) -> None:
        self._parts, self._starts = parts, np.cumsum([0, *map(len, parts)])
        names = comma_list(part.name for part in parts)
        if len(self) != len(labels):
            raise UserError(
                f"{names} now have {len(self):,} images, and had {len(labels):,} when they were "
                "combined. Restore the missing files, or make the run again."
            )
        check_alike(parts)
        self.labels, self.classes = np.array(labels, np.int64), tuple(classes)
        self.listed_groups = np.arange(len(self))
        for part, start in zip(parts, self._starts, strict=False):
            if (groups := part.groups) is not None:
                self.listed_groups[start : start + len(part)] = start + groups
        self.fixed_inputs = parts[0].fixed_inputs
        self.extent = combine_extents(part.extent for part in parts if part.extent)
        self.forkable = all(part.forkable for part in parts)
        self.in_memory = any(part.in_memory for part in parts)
        self.hides_originals = any(part.hides_originals for part in parts)
        if any(part.original for part in parts):
            self.original = self._original

    def __len__(self) -> int:
        return int(self._starts[-1])

    def origin(self, index: int) -> str:
        [(part, rows)] = self._by_part(np.array([index]))
        return part.origin(int(rows[0]))

    def pictures(self, indices: Indices) -> Iterator[Image]:
        for part, rows in self._by_part(indices):
            yield from part.pictures(rows)

    def digest(self, indices: Indices) -> str:
        return key([part.digest(rows) for part, rows in self._by_part(indices)])

    def inputs(self, indices: Indices, shape: Shape) -> NDArray[np.float32] | None:
        if self.fixed_inputs is None:
            return None
        found = (part.inputs(rows, shape) for part, rows in self._by_part(indices))
        return np.concatenate([each for each in found if each is not None])

    @property
    def group_names(self) -> list[str] | None:
        names = [name for part in self._parts for name in part.group_names or [""] * len(part)]
        return names if any(names) else None

    def _original(self, index: int) -> Image | None:
        [(part, rows)] = self._by_part(np.array([index]))
        return part.original(int(rows[0])) if part.original else None

    def _by_part(self, indices: Indices) -> Iterator[tuple[Source, Indices]]:
        """Split indices into runs that lie in one part, and count each from its part's start."""
        owners = self._starts.searchsorted(indices, "right") - 1
        for owner, run in groupby(range(len(indices)), owners.__getitem__):
            yield self._parts[owner], indices[list(run)] - self._starts[owner]
