"""Opening a training's images, and choosing their preprocessing and augmentation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from pipeline.data.batches import in_batches, load_pixels
from pipeline.data.classes import Labels, match_labels, resolve_class_names, training_classes
from pipeline.data.normalisation import check_inputs, summarise
from pipeline.data.preprocess import DECODING, Preprocess, parse_sides
from pipeline.data.references import DataRef, RunRange, stored_ref
from pipeline.data.source import Indices, Source
from pipeline.models.architectures.base import Architecture
from pipeline.models.members import member_spec
from pipeline.models.preprocessing import trained_preprocess, with_overrides
from pipeline.models.spec import NetworkSpec
from pipeline.progress import Progress
from pipeline.runtime.prefetching import prefetch
from pipeline.runtime.transform import Sides
from pipeline.settings import validated
from pipeline.training.hyperparameters import Augment
from pipeline.training.settings import TrainSettings
from store.errors import DataWarning, UserError
from store.records import NO_LABEL, RunRecord
from store.wording import option

_UNNORMALISED = {"mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)}
_MIN_MEASURED, _MAX_MEASURED = 128, 2000
"""How many images give the default mean and std. With 128, the error is about 0.01."""


@dataclass(frozen=True)
class ValidationData:
    """Labelled images on which accuracy is measured, but which are not trained on."""

    ref: DataRef
    source: Source
    labels: Labels


@dataclass(frozen=True)
class TrainingData:
    """A training's open sources, and their labels as indices into `classes`."""

    refs: Mapping[str, DataRef]
    sources: Mapping[str, Source]
    """Both are keyed by setting: `data`, and `outliers` if the method uses them."""
    classes: Sequence[str]
    labels: Labels
    validation: ValidationData | None = None
    pixel_range: str | None = None

    @property
    def labelled(self) -> Source:
        return self.sources["data"]

    @property
    def outliers(self) -> Source | None:
        return self.sources.get("outliers")

    @property
    def all_sources(self) -> list[Source]:
        """The training sources, and the validation source if there is one."""
        return [*self.sources.values(), *([self.validation.source] if self.validation else [])]


def open_training_data(
    settings: TrainSettings,
    given: Mapping[str, DataRef],
    parent: RunRecord | None = None,
    skip_unreadable: bool = False,
    recorded_range: str | None = None,
) -> TrainingData:
    """Open the method's sources: those in `given`, else those that the settings name."""
    refs = {
        name: given.get(name) or _stored_source(name, text)
        for name, text in settings.sources.items()
    }
    pixel_range = RunRange(recorded_range, [str(refs["data"])])
    sources = {
        name: pixel_range.open(ref, skip_unreadable, is_id=name == "data")
        for name, ref in refs.items()
    }
    data, outliers = sources["data"], sources.get("outliers")
    if outliers and outliers.fingerprint == data.fingerprint:
        raise UserError(
            f"{option('outliers')} are the same images as {option('data')}. "
            "Give images of other classes."
        )
    classes = training_classes(data)
    if parent:
        classes = list(resolve_class_names(data, parent))
    labels = _required_labels(data, classes, "A warm start keeps its run's classes.")
    validation = None
    if settings.validation is not None:
        ref = given.get("validation") or _stored_source("validation", settings.validation)
        source = pixel_range.open(ref, skip_unreadable)
        if source.fingerprint == data.fingerprint:
            raise UserError(
                f"{option('validation')} are the same images as {option('data')}. Give others: "
                "SOURCE::part=0-80% and SOURCE::part=80-100% split a source."
            )
        validation = ValidationData(
            ref, source, _required_labels(source, classes, "Leave them out with ::exclude=.")
        )
    return TrainingData(refs, sources, classes, labels, validation, pixel_range.text)


def preprocess_from_scratch(
    settings: TrainSettings,
    architecture: Architecture,
    grey: bool,
    data: TrainingData,
) -> Preprocess:
    """Choose the preprocessing of a network that has no trained weights.

    The user's settings come first, then what is measured on the images, then the architecture's
    defaults.
    """
    default, source = architecture.preprocess(), data.labelled
    size = settings.size or _native_size(source, architecture) or default["size"]
    resize = settings.resize or (default["resize"] if size == default["size"] else size)
    if source.input_shape and not settings.resize:
        resize = size
    fields = default | DECODING | {"size": size, "resize": resize, "grey": grey, "unknown": ()}
    if settings.squash:
        fields |= {"squash": True, "resize": size}
    given = settings.model_dump(include={"mean", "std"}, exclude_none=True)
    if given.keys() == {"mean", "std"}:
        return validated(Preprocess, fields | given)
    if source.input_shape:
        return _preprocess_for_tensors(validated(Preprocess, fields), given, data)
    fields |= _channel_statistics(source, validated(Preprocess, fields))
    preprocess = validated(Preprocess, fields | given)
    if data.outliers and data.outliers.input_shape:
        raise _mixed_normalisation_error()
    return preprocess


def preprocess_of_pretrained(
    settings: TrainSettings,
    architecture: Architecture,
    pretrained: nn.Module,
    data: TrainingData,
) -> Preprocess:
    """Return the preprocessing of pretrained weights, with the user's settings applied."""
    given = settings.model_dump(include={"size", "resize", "mean", "std"}, exclude_none=True)
    if tensors := data.labelled.input_shape:
        given.setdefault("size", parse_sides(tensors[:2]))
    preprocess = trained_preprocess(architecture, pretrained, True, given)
    whole = {"squash": True, "resize": preprocess.size}
    return with_overrides(preprocess, whole) if settings.squash else preprocess


def spec_for_data(
    spec: NetworkSpec,
    data: TrainingData,
    stored: RunRecord | None,
    parent: str | None,
    progress: Progress,
) -> NetworkSpec:
    """Check that the images suit the network, and record their range and normalisation.

    A `stored` run that gets more members keeps its own preprocessing and decoding.
    """
    preprocess = spec.preprocess
    if stored and (own := member_spec(stored.members[0]).preprocess).shape == preprocess.shape:
        preprocess = own
    for source in data.all_sources:
        for warning in check_inputs(source, [preprocess], stored.run if stored else parent):
            progress.warn(warning, DataWarning)
    summary = summarise(data.labelled, preprocess)
    facts = {"pixel_range": data.pixel_range, "tensors": (summary,) if summary else ()}
    return spec.model_copy(update=facts | {"preprocess": preprocess})


def choose_augment(
    settings: TrainSettings, data: TrainingData, preprocess: Preprocess, progress: Progress
) -> Augment:
    """Choose the augmentation. Float tensors are already transformed, so by default get none."""
    if settings.frozen:
        return "none"
    if not any(source.input_shape for source in data.sources.values()):
        # `RandomResizedCrop`, which keeps as little as 8% of the area, only helps long trainings.
        shifts_suffice = settings.pretrained or max(preprocess.shape) <= 64
        return settings.augment or ("flip-crop" if shifts_suffice else "resized-crop")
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


def _required_labels(source: Source, classes: Sequence[str], remedy: str) -> Labels:
    labels = match_labels(source, classes, remedy)
    if labels is None:
        raise UserError(f"{source.name} has no labels. Put each class in a subfolder.")
    if (labels == NO_LABEL).any():
        first = source.origin(int((labels == NO_LABEL).argmax()))
        raise UserError(f"{first} of {source.name} has no label. Label it, or leave it out.")
    return labels


def _stored_source(setting: str, text: str) -> DataRef:
    if (ref := stored_ref(text)) is None:
        raise UserError(
            f"The run was trained on images in memory, of which the store keeps no copy. Give the "
            f"same ones again, with {option(setting)}."
        )
    return ref


def _native_size(data: Source, architecture: Architecture) -> Sides | None:
    """Return the size of float tensors, or of small square arrays for a built-in network."""
    if data.input_shape:
        return parse_sides(data.input_shape[:2])
    array = data.array(np.zeros(1, np.int64))
    if architecture.small and array is not None and 8 <= array.shape[1] == array.shape[2] <= 64:
        return int(array.shape[1])
    return None


def _channel_statistics(data: Source, preprocess: Preprocess) -> dict[str, Any]:
    """Measure each channel's mean and std on a sample of evenly spaced images."""
    # Files are decoded for this alone, which should cost a small part of an epoch.
    is_array = data.array(np.zeros(1, np.int64)) is not None
    count = _MAX_MEASURED if is_array else min(max(len(data) // 50, _MIN_MEASURED), _MAX_MEASURED)
    chosen = np.unique(np.linspace(0, len(data) - 1, count).astype(np.int64))

    def sums(part: Indices) -> NDArray[np.uint64]:
        # With a row for each channel, and in integers, NumPy sums several times as fast.
        pixels = load_pixels(data, chosen[part], [preprocess])[0]
        channels = np.ascontiguousarray(pixels.reshape(-1, 3).T, np.uint16)
        return np.array([each.sum(1, np.uint64) for each in (channels, np.square(channels))])

    totals = np.sum(list(prefetch(sums, in_batches(0, len(chosen), 8))), 0)
    mean, square = totals / (len(chosen) * math.prod(preprocess.shape)) / [[255], [255**2]]
    std = np.sqrt(np.maximum(square - mean**2, 1e-4))
    return {"mean": mean.round(4).tolist(), "std": std.round(4).tolist()}


def _preprocess_for_tensors(
    default: Preprocess, given: dict[str, Any], data: TrainingData
) -> Preprocess:
    """Treat float tensors in [0, 1] as unnormalised. For others, mean and std are unknown."""
    tensors = data.labelled.fixed_inputs
    if tensors is not None and tensors.low >= 0 and tensors.high <= 1:
        default, summary = with_overrides(default, _UNNORMALISED), summarise(data.labelled, default)
        if summary and summary.fits(default):
            return with_overrides(default, given)
    if data.outliers and _holds_pictures(data.outliers, default):
        raise _mixed_normalisation_error()
    return with_overrides(default.model_copy(update={"unknown": ("mean", "std")}), given)


def _holds_pictures(source: Source, preprocess: Preprocess) -> bool:
    return load_pixels(source, np.zeros(1, np.int64), [preprocess])[0].dtype == np.uint8


def _mixed_normalisation_error() -> UserError:
    return UserError(
        f"Of {option('data')} and {option('outliers')}, one holds normalised floats and the other "
        "pictures, so the network could tell them apart by their normalisation. Give the "
        f"{option('mean')} and {option('std')} of your transform."
    )
