"""Any SOURCE, or images in memory, as an `Input` of a detector.

Plain image files and folders need none of this, nor its imports: see `ImageFileInput`.
"""

import io
import os
from typing import Any

import numpy as np
from PIL import Image

from pipeline.data.batches import load_unhashed
from pipeline.data.normalisation import check_inputs
from pipeline.data.preprocess import Preprocess
from pipeline.data.references import data_ref
from pipeline.data.source import Indices
from pipeline.runtime.inputs import Crops, Input, skipped_warnings
from pipeline.runtime.manifest import Manifest
from store.errors import UserError


class SourceInput(Input):
    """A source that is opened and checked with the bundle's pixel range."""

    def __init__(
        self,
        given: Any,
        name: str | None,
        manifest: Manifest,
        layout: str | None,
        skip_unreadable: bool,
    ) -> None:
        """`name` and `layout` apply only to images in memory."""
        reference = data_ref(given, name=name, layout=layout, originals=False)
        source = reference.open(
            skip_unreadable=skip_unreadable, default_range=manifest.default_range
        )
        self.name = os.fspath(given) if isinstance(given, str | os.PathLike) else reference.name
        if source.is_random:
            raise UserError(
                f"{self.name} gives different images each time it is read, so the guarantee does "
                "not cover its verdicts. Remove the random augmentation from its transform."
            )
        self.source, self._in_memory = source, reference.in_memory
        self._preprocesses = list(map(Preprocess.of, manifest.inputs))
        self.groups, self.notes, self.forkable = source.groups, source.notes, source.forkable
        self.independent = source.independent
        self.warnings = [
            *source.warnings,
            *check_inputs(source, self._preprocesses),
            *skipped_warnings(self.name, source.skipped),
        ]

    def __len__(self) -> int:
        return len(self.source)

    def origin(self, index: int) -> str:
        """A sample's name. A single image in memory gets no index."""
        return self.name if self._in_memory and len(self) == 1 else self.source.origin(index)

    def crops(self, indices: Indices) -> Crops:
        batch = load_unhashed(self.source, indices, self._preprocesses)
        if batch.pixels[0].dtype != np.uint8:
            return Crops(batch.pixels, [None] * len(indices))
        return Crops(batch.pixels, [(height, width) for width, height in batch.sizes.tolist()])

    def picture(self, index: int) -> Image.Image:
        """A sample that skips preprocessing is shown as its thumbnail."""
        indices, first = np.array([index]), self._preprocesses[0]
        if (inputs := self.source.inputs(indices, first.shape)) is None:
            return next(self.source.pictures(indices))
        from pipeline.scoring.outputs import make_thumbnails

        return Image.open(io.BytesIO(*make_thumbnails(inputs, self.source, first)))
