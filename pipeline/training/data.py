"""A training's images: opened, with their labels matched to the run's classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pipeline.data.classes import Labels, adopted_names, match_labels, training_classes
from pipeline.data.references import DataRef, RunRange, stored_ref
from pipeline.data.source import Source
from pipeline.training.settings import TrainSettings
from store.errors import UserError
from store.records import NO_LABEL, RunRecord
from store.wording import option


@dataclass(frozen=True)
class Validation:
    """Labelled images that a training is measured on, and does not learn from."""

    ref: DataRef
    source: Source
    labels: Labels


@dataclass(frozen=True)
class TrainingData:
    """The images that a training reads."""

    refs: Mapping[str, DataRef]
    sources: Mapping[str, Source]
    """Like `refs`, by the setting that names them."""
    classes: Sequence[str]
    labels: Labels
    validation: Validation | None = None
    pixel_range: str | None = None

    @property
    def labelled(self) -> Source:
        return self.sources["data"]

    @property
    def outliers(self) -> Source | None:
        return self.sources.get("outliers")


def open_training_data(
    settings: TrainSettings,
    given: Mapping[str, DataRef],
    parent: RunRecord | None = None,
    skip_unreadable: bool = False,
    recorded_range: str | None = None,
) -> TrainingData:
    """Open each source that the method uses: the `given` one, else the one its setting names."""
    refs = {name: given.get(name) or _named(name, text) for name, text in settings.sources.items()}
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
        classes = list(adopted_names(data, parent))
    labels = _labels(data, classes, "A warm start keeps its run's classes.")
    validation = None
    if settings.validation is not None:
        ref = given.get("validation") or _named("validation", settings.validation)
        source = pixel_range.open(ref, skip_unreadable)
        if source.fingerprint == data.fingerprint:
            raise UserError(
                f"{option('validation')} are the same images as {option('data')}. Give others: "
                "SOURCE::part=0-80% and SOURCE::part=80-100% split a source."
            )
        validation = Validation(
            ref, source, _labels(source, classes, "Leave them out with ::exclude=.")
        )
    return TrainingData(refs, sources, classes, labels, validation, pixel_range.text)


def _labels(source: Source, classes: Sequence[str], remedy: str) -> Labels:
    labels = match_labels(source, classes, remedy)
    if labels is None:
        raise UserError(f"{source.name} has no labels. Put each class in a subfolder.")
    if (labels == NO_LABEL).any():
        first = source.origin(int((labels == NO_LABEL).argmax()))
        raise UserError(f"{first} of {source.name} has no label. Label it, or leave it out.")
    return labels


def _named(setting: str, text: str) -> DataRef:
    if (ref := stored_ref(text)) is None:
        raise UserError(
            f"The run was trained on images in memory, of which the store keeps no copy. Give the "
            f"same ones again, with {option(setting)}."
        )
    return ref
