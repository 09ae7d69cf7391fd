"""A Hugging Face image processor as our own preprocessing, checked against the processor itself."""

import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import ValidationError

from pipeline.data.preprocess import Preprocess
from pipeline.models.hub_access import fetching, quietly
from store.errors import UserError
from store.wording import option

_INTERPOLATIONS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_PICTURES = ((331, 250), (243, 402))
"""Widths and heights that leave odd margins around the usual crops."""
_ROUNDING = 1e-3
"""The mean difference of pixels from 0 to 1 that rounding explains: a quarter of a grey level."""


def processor_preprocess(
    place: str, name: str, revision: str | None = None
) -> dict[str, Any] | None:
    """The fields of a `Preprocess` for the model in a folder or on the hub.

    None if a folder has no image processor.
    """
    if Path(place).is_absolute():
        if (folder := _folder_with_processor(Path(place))) is None:
            return None
        place = str(folder)
    with quietly(name) as transformers:
        with fetching(place, "image processor"):
            processor = transformers.AutoImageProcessor.from_pretrained(
                place, backend="pil", trust_remote_code=False, revision=revision
            )
        return as_preprocess(processor, name)


def _folder_with_processor(folder: Path) -> Path | None:
    """A Trainer may save the processor only in its output folder, above each checkpoint-N."""
    is_checkpoint = re.fullmatch(r"checkpoint-\w+", folder.name)
    places = [folder, folder.parent] if is_checkpoint else [folder]
    return next((each for each in places if any(each.glob("*processor_config.json"))), None)


def as_preprocess(processor: Any, name: str) -> dict[str, Any]:
    """The fields of the `Preprocess` that does what a processor does."""
    pictures = [_picture(*size) for size in _PICTURES]
    flat = [Image.new("RGB", _PICTURES[0], colour) for colour in ("black", "white")]
    try:
        black, white, *wanted = (_processed(processor, each) for each in (*flat, *pictures))
    except Exception as error:  # each processor fails in its own way
        raise _inexpressible(name, f"fails on a colour picture ({error})") from error
    if any(each.shape != (*black.shape[:2], 3) for each in wanted):
        raise _inexpressible(name, "gives no colour pictures of one fixed size")
    height, width, _ = black.shape
    # Measured, since processors rescale and normalise under many names.
    std = 1 / (white - black)[height // 2, width // 2]
    mean = -black[height // 2, width // 2] * std
    colours = {"mean": mean.round(6).tolist(), "std": [float(f"{each:.6g}") for each in std]}
    best, least = None, _ROUNDING
    for geometry in _geometries(processor, (height, width)):
        try:
            steps = Preprocess.model_validate(geometry | colours)
        except ValidationError:
            continue
        pairs = zip(pictures, wanted, strict=True)
        gap = max(np.abs(steps.crop(a) / 255 - (b * std + mean)).mean() for a, b in pairs)
        if gap < least:
            best, least = steps, gap
    if best is None:
        raise _inexpressible(name, "does more than resize, crop, reorder channels and normalise")
    return best.model_dump()


def _geometries(processor: Any, shape: tuple[int, int]) -> Iterator[dict[str, Any]]:
    """The ways in which processors get to pictures of that shape."""
    size = dict(getattr(processor, "size", None) or {})
    stated = size.get("shortest_edge") or (size.get("height"), size.get("width"))
    resizes = [shape, stated]
    # ConvNeXt's and LeViT's state the crop, and resize to a little more.
    share = getattr(processor, "crop_pct", None) or 224 / 256
    resizes.append(tuple(int(side / share) for side in shape))
    interpolation = _INTERPOLATIONS.get(getattr(processor, "resample", 2), "bilinear")
    for resize, squash, bgr in product(resizes, (True, False), (False, True)):
        yield {
            "size": shape,
            "resize": resize,
            "squash": squash,
            "interpolation": interpolation,
            "floor_margins": not (squash and resize == shape),
            "bgr": bgr,
        }


def _picture(width: int, height: int) -> Image.Image:
    coarse = np.random.default_rng(0).integers(256, size=(9, 9, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def _processed(processor: Any, picture: Image.Image) -> NDArray[np.float64]:
    pixels = processor(picture, return_tensors="np")["pixel_values"][0]
    return np.asarray(pixels, np.float64).transpose(1, 2, 0)


def _inexpressible(name: str, fault: str) -> UserError:
    return UserError(
        f"The image processor of {name} {fault}, so its logits would be wrong here. In Python, "
        f"give a module that does the further steps itself, with its {option('size')}, "
        f"{option('mean')} and {option('std')}."
    )
