"""Recording the images that a training learns from, and keeping them out of its validation."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.data.batches import in_batches
from pipeline.data.source import Indices, Source
from pipeline.distributed import ProcessGroup
from pipeline.progress import Progress, Task
from pipeline.scoring.seen_images import Digests, ImageSet, decode_digests, distinct, training_set
from pipeline.training.data import TrainingData
from pipeline.training.loaders import Loaders
from pipeline.training.plan import TrainingPlan
from store.errors import UserError, plural
from store.wording import option


class SeenImages(NamedTuple):
    """What follows from the hashes of all of a training's images."""

    sets: list[ImageSet]
    """All that the run learns from."""
    validation_rows: Indices | None
    """The validation images that are not training images."""


class LeakCheck:
    """Finds a training's `SeenImages`: at once if its loaders have all hashes, else in `finish`.

    Every rank must create it, and call `finish` before it saves anything.
    """

    def __init__(
        self,
        plan: TrainingPlan,
        earlier: list[ImageSet],
        loaders: Loaders,
        ranks: ProcessGroup,
        progress: Progress,
    ) -> None:
        self._plan, self._earlier, self._loaders = plan, earlier, loaders.training
        self._ranks, self._progress = ranks, progress
        self._validation = loaders.validation.digests if loaders.validation else None
        self._found: SeenImages | None = None
        if all(each.digests is not None for each in self._loaders.values()):
            self.finish(Task())
        else:
            ranks.broadcast(self._check_files)

    def finish(self, task: Task) -> SeenImages:
        """Return the result. The first call hashes the images that no epoch has drawn."""
        if self._found is None:
            own = {n: each.complete_digests(self._ranks, task) for n, each in self._loaders.items()}
            self._found = self._ranks.broadcast(
                lambda: find_seen(self._plan, self._earlier, own, self._validation, self._progress)
            )
        return self._found

    def _check_files(self) -> None:
        """Refuse validation images before the first epoch, if the files' bytes show the overlap."""
        data = self._plan.data
        if data.validation and self._validation is not None:
            files = {each for source in data.sources.values() for each in _file_digests(source)}
            copied = np.array([each in files for each in _file_digests(data.validation.source)])
            _refuse_large_overlap(copied | _is_trained_on(self._validation, self._earlier))


def known_digests(data: TrainingData, earlier: Iterable[ImageSet]) -> dict[str, Digests]:
    """Return the hashes of the training sets that the run has trained on `earlier`, by setting."""
    known = {each.fingerprint: each.digests for each in earlier if each.used_for == "weights"}
    found = {name: known.get(source.fingerprint) for name, source in data.sources.items()}
    return {name: digests for name, digests in found.items() if digests is not None}


def find_seen(
    plan: TrainingPlan,
    earlier: list[ImageSet],
    decoded: Mapping[str, Digests],
    validation: Digests | None,
    progress: Progress,
) -> SeenImages:
    """Add the plan's sets to the `earlier` ones, and compare the validation images with them all.

    `decoded` has the hashes at hand, by setting. Any others that are unknown are computed here.
    """
    at_hand, own = known_digests(plan.data, earlier) | dict(decoded), []
    for setting, text in plan.settings.stored().sources.items():
        source = plan.data.sources[setting]
        if (digests := at_hand.get(setting)) is None:
            digests = decode_digests(source, plan.spec.preprocess, progress)
        own.append(training_set(setting, source, text, digests))
    sets = distinct([*own, *earlier])
    if validation is None:
        return SeenImages(sets, None)
    trained_on = _is_trained_on(validation, sets)
    _refuse_large_overlap(trained_on)
    if shared := int(trained_on.sum()):
        progress.note(f"Validation leaves out {plural(shared, 'training image')}.")
    return SeenImages(sets, np.flatnonzero(~trained_on))


def _file_digests(source: Source) -> Iterable[str]:
    return map(source.digest, in_batches(0, len(source), 1))


def _is_trained_on(digests: Digests, sets: Iterable[ImageSet]) -> NDArray[np.bool_]:
    known = [e.digests for e in sets if e.used_for != "scores" and e.digests is not None]
    return np.isin(digests, np.concatenate([np.empty(0, np.uint64), *known]))


def _refuse_large_overlap(trained_on: NDArray[np.bool_]) -> None:
    if (shared := int(trained_on.sum())) > len(trained_on) / 2:
        raise UserError(
            f"{shared:,} of the {len(trained_on):,} images of {option('validation')} are training "
            "images, so their accuracy would be too high. Give others: SOURCE::part=0-80% and "
            "SOURCE::part=80-100% split a source."
        )
