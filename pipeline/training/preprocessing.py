"""The preprocessing and the augmentation that a training's images get, where none is given."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.data.batches import decoded_ahead, in_batches, load_pixels
from pipeline.data.preprocess import Preprocess, Sides, parse_sides
from pipeline.data.source import Indices, Source
from pipeline.models.architectures import Architecture
from pipeline.progress import Progress
from pipeline.settings import validated
from pipeline.training.data import TrainingData
from pipeline.training.settings import Augment, TrainSettings
from store.errors import UserError
from store.wording import option

_UNNORMALISED = {"mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)}


def new_preprocess(
    settings: TrainSettings,
    architecture: Architecture,
    grey: bool,
    data: TrainingData,
    progress: Progress,
) -> Preprocess:
    """The given settings, above what the images show, above the architecture's usual ones."""
    usual, source = architecture.preprocess(), data.labelled
    size = settings.size or _native_size(source, architecture) or usual["size"]
    resize = settings.resize or (usual["resize"] if size == usual["size"] else size)
    if source.input_shape and not settings.resize:
        resize = size
    fields = usual | {"size": size, "resize": resize, "grey": grey}
    given = settings.model_dump(include={"mean", "std"}, exclude_none=True)
    if given.keys() == {"mean", "std"}:
        return validated(Preprocess, fields | given)
    if source.input_shape:
        return _assumed(validated(Preprocess, fields), given, data, progress)
    fields |= _statistics(source, validated(Preprocess, fields))
    preprocess = validated(Preprocess, fields | given)
    if data.outliers and data.outliers.input_shape:
        raise _normalised_apart()
    return preprocess


def own_preprocess(
    settings: TrainSettings,
    architecture: Architecture,
    grey: bool,
    data: TrainingData,
    progress: Progress,
) -> Preprocess:
    """The given settings, above the preprocessing that a network's weights were trained with."""
    usual, tensors = architecture.preprocess(pretrained=True), data.labelled.input_shape
    given = settings.model_dump(include={"size", "resize", "mean", "std"}, exclude_none=True)
    if tensors:
        given.setdefault("size", parse_sides(tensors[:2]))
    if given.get("size", usual["size"]) != usual["size"]:
        given.setdefault("resize", given["size"])
    assumed = [option(name, usual[name]) for name in ("size", "mean", "std") if name not in given]
    if assumed and not architecture.published:
        progress.warn(
            f"{architecture.name} is taken to have been trained with {' '.join(assumed)}. Give "
            "its own if they differ."
        )
    return validated(Preprocess, usual | given | {"grey": grey})


def _native_size(data: Source, architecture: Architecture) -> Sides | None:
    """Float tensors keep their size, and so do small square arrays in a built-in network."""
    if data.input_shape:
        return parse_sides(data.input_shape[:2])
    array = data.array(np.zeros(1, np.int64))
    if architecture.small and array is not None and 8 <= array.shape[1] == array.shape[2] <= 64:
        return int(array.shape[1])
    return None


def _statistics(data: Source, preprocess: Preprocess) -> dict[str, Any]:
    """Each channel's mean and deviation over up to 2,000 evenly spaced images."""
    chosen = np.unique(np.linspace(0, len(data) - 1, 2000).astype(np.int64))

    def moments(part: Indices) -> NDArray[np.float64]:
        # With a row for each channel, NumPy sums several times as fast.
        pixels = load_pixels(data, chosen[part], [preprocess])[0]
        channels = np.ascontiguousarray(pixels.reshape(-1, 3).T) / 255
        return np.array([len(part) * each.mean(1) for each in (channels, np.square(channels))])

    parts = decoded_ahead(moments, in_batches(0, len(chosen), 16), data)
    mean, square = np.sum(list(parts), 0) / len(chosen)
    std = np.sqrt(np.maximum(square - mean**2, 1e-4))
    return {"mean": mean.round(4).tolist(), "std": std.round(4).tolist()}


def _assumed(
    usual: Preprocess, given: dict[str, Any], data: TrainingData, progress: Progress
) -> Preprocess:
    """Float tensors don't show how they were normalised, unless they lie in [0, 1]."""
    tensors = data.labelled.fixed_inputs
    unnormalised = tensors is not None and tensors.low >= 0 and tensors.high <= 1
    if not unnormalised and data.outliers and _holds_pictures(data.outliers, usual):
        raise _normalised_apart()
    guess = _UNNORMALISED if unnormalised else {}
    preprocess = validated(Preprocess, usual.model_dump() | guess | given)
    progress.warn(
        "The float tensors are the network's input as they stand. Image files and uint8 pixels "
        f"that this run scores will be normalised with mean {preprocess.mean} and std "
        f"{preprocess.std}. If your transform differs, give its {option('mean')} and "
        f"{option('std')}."
    )
    return preprocess


def _holds_pictures(source: Source, preprocess: Preprocess) -> bool:
    return load_pixels(source, np.zeros(1, np.int64), [preprocess])[0].dtype == np.uint8


def _normalised_apart() -> UserError:
    return UserError(
        f"Of {option('data')} and {option('outliers')}, one holds normalised floats and the other "
        "pictures, so the network could tell them apart by their normalisation. Give the "
        f"{option('mean')} and {option('std')} of your transform."
    )


def choose_augment(
    settings: TrainSettings, data: TrainingData, preprocess: Preprocess, progress: Progress
) -> Augment:
    """Float tensors have been through the caller's transform, and get no more unless asked."""
    if settings.frozen:
        return "none"
    if not any(source.input_shape for source in data.sources.values()):
        # Crops down to 8% of the area pay only over a long training.
        is_mild = settings.pretrained or max(preprocess.shape) <= 64
        return settings.augment or ("flip-crop" if is_mild else "resized-crop")
    shifts = option("augment", "flip-crop")
    if settings.augment == "resized-crop":
        raise UserError(
            f"Float tensors are never resized, as resized-crop would. Use {shifts}, or give Pillow "
            "images."
        )
    if settings.augment is None:
        progress.note(
            "Float tensors are read once and not augmented, so a random transform of yours acts "
            f"only once. {shifts} shifts and flips them anew in each epoch."
        )
    return settings.augment or "none"
