"""The heat maps of a stream of verdicts: as arrays, as pictures, and as a folder of files."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self, overload

from numpy.typing import NDArray
from PIL import Image

from .errors import UserError, plural
from .files import HEATMAP_SUFFIX
from .framing import Shape
from .heatmaps import Heat, colour_key, draw, heatmap
from .inputs import Input
from .manifest import Manifest
from .verdicts import Judged, Verdicts
from .wording import command, option

_MAX_SIDE = 2048
_KEY = f"key{HEATMAP_SUFFIX}"
_NAME_LENGTH = 50
"""At four bytes a character, a file's name stays under the usual limit of 255."""


class ImageMap(NamedTuple):
    """One image's patch distances, with what is needed to enlarge and draw them."""

    manifest: Manifest
    distances: list[NDArray[Any]]
    size: Shape | None
    input: Input
    sample: int

    @classmethod
    def of(cls, verdicts: Verdicts, judged: Judged) -> Self:
        manifest = verdicts.bundle.manifest
        distances = [judged.outputs[name] for name in manifest.patch_outputs]
        return cls(manifest, distances, judged.size, verdicts.inputs[judged.input], judged.sample)

    def heat(self, shape: Shape | None = None) -> Heat:
        """Return the heat of each pixel, by default at the image's own size."""
        shape = shape or self.size or self.manifest.inputs[0].shape
        return heatmap(self.manifest.heatmaps, self.distances, self.size, shape)

    def overlay(self, max_side: int = _MAX_SIDE) -> Image.Image:
        """Read the image again, shrink it to at most `max_side` pixels, and draw the map on it."""
        picture = self.input.picture(self.sample).copy()
        picture.thumbnail((max_side, max_side))
        return draw(picture, self.heat((picture.height, picture.width)))


class Heatmaps(Sequence[Heat]):
    """Each image's heat map: a float32 array with the upright image's height and width.

    0 is a typical patch of the calibration images, and 1 in 20 of those images reaches 1 anywhere.
    Parts that a centre crop left out are NaN. Only the patches' values are kept, about 1 KB an
    image, and a map is enlarged each time that it is read.
    """

    def __init__(self, verdicts: Verdicts) -> None:
        _require_patches(verdicts.bundle.manifest)
        maps: list[ImageMap] = []
        verdicts.listeners.append(lambda judged: maps.append(ImageMap.of(verdicts, judged)))
        self._maps = maps

    def __len__(self) -> int:
        return len(self._maps)

    @overload
    def __getitem__(self, index: int) -> Heat: ...
    @overload
    def __getitem__(self, index: slice) -> list[Heat]: ...
    def __getitem__(self, index: int | slice) -> Heat | list[Heat]:
        if isinstance(index, slice):
            return [each.heat() for each in self._maps[index]]
        return self._maps[index].heat()

    def overlay(self, index: int, max_side: int = _MAX_SIDE) -> Image.Image:
        """Return an image with its map drawn over it, shrunk to at most `max_side` pixels."""
        return self._maps[index].overlay(max_side)

    def key(self) -> Image.Image:
        """Return the key to the colours of `overlay`."""
        return colour_key()

    def __repr__(self) -> str:
        return f"<Heatmaps of {plural(len(self), 'image')}>"


class HeatmapFiles:
    """Writes each image's overlay into a new or empty folder, as its verdict comes.

    A file's name starts with the image's row, from 0, so that equal names stay distinct.
    """

    def __init__(self, verdicts: Verdicts, folder: str | os.PathLike[str]) -> None:
        _require_patches(verdicts.bundle.manifest)
        self._verdicts, self._folder, self._count = verdicts, Path(folder).expanduser(), 0
        remedy = f"Give {option('heatmaps')} a new or empty folder."
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            is_used = any(not each.name.startswith(".") for each in self._folder.iterdir())
        except OSError as error:
            raise UserError(f"Cannot write to {folder}: {error.strerror}. {remedy}") from error
        if is_used:
            raise UserError(f"{folder} is not empty, and heat maps replace no files. {remedy}")
        verdicts.listeners.append(self._add)

    def _add(self, judged: Judged) -> None:
        if not self._count:
            self._write(_KEY, colour_key())
        name = re.sub(r"[^\w.-]+", "_", judged.verdict.source)[-_NAME_LENGTH:].strip("._")
        overlay = ImageMap.of(self._verdicts, judged).overlay()
        self._write(f"{self._count:06d}-{name}{HEATMAP_SUFFIX}", overlay)
        self._count += 1

    def _write(self, name: str, picture: Image.Image) -> None:
        path = self._folder / name
        try:
            with path.open("xb") as file:
                picture.save(file, "PNG", compress_level=1)
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error.strerror}.") from error

    def __str__(self) -> str:
        return f"Wrote {plural(self._count, 'heat map')} to {self._folder}. {_KEY} has the colours."


def _require_patches(manifest: Manifest) -> None:
    if manifest.heatmaps:
        return
    run, score = manifest.run, "avg_patch_knn"
    raise UserError(
        f"This detector has no heat maps, since its score, {manifest.score}, uses no patches. "
        f"Leave out {option('heatmaps')}, or export one that does, where the store is: "
        f"`{command('score', run, with_='patch_knn')}`, `{command('calibrate', run, score=score)}` "
        f"and `{command('export', run, 'patch-detector', score=score)}`."
    )
