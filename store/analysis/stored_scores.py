"""What calibration reads of each sample: its score, its predicted class, and its video."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from store.analysis.detection_score import DetectionScore, stored_values
from store.analysis.run_results import RunResults
from store.errors import UserError
from store.stats.decisions import Classes
from store.stats.metrics import Values
from store.wording import command, option


@dataclass(frozen=True, eq=False)
class Draws:
    """A dataset's samples as independent draws: each is a whole video or group, or one image."""

    of_sample: NDArray[np.int64]
    """Each sample's draw, numbered from 0."""

    def __len__(self) -> int:
        return int(self.of_sample.max()) + 1

    @property
    def dependent(self) -> bool:
        """Whether some draw has several samples."""
        return len(self) < len(self.of_sample)

    def one_of_each(self) -> NDArray[np.bool_]:
        """True for one sample of each draw, picked by a fixed seed and blind to the scores."""
        # A bit generator's raw stream, unlike `permutation`, is the same in every NumPy release.
        order = np.random.PCG64(0).random_raw(len(self.of_sample)).argsort(kind="stable")
        picked = np.zeros(len(order), np.bool_)
        picked[order[np.unique(self.of_sample[order], return_index=True)[1]]] = True
        return picked


class StoredScores:
    """One detection score of a run, as far as the store alone can give it."""

    def __init__(self, run: RunResults, detection: DetectionScore) -> None:
        self.run, self.detection = run, detection
        self._scores: dict[str, Values] = {}
        self._draws: dict[str, Draws] = {}

    def scores(self, dataset: str) -> Values:
        """Every sample's score."""
        if dataset not in self._scores:
            found = stored_values(self.run, self.detection, dataset)
            self._scores[dataset] = self.subset_scores(dataset) if found is None else found
        return self._scores[dataset]

    def predictions(self, dataset: str) -> Classes:
        """Every sample's predicted class."""
        found = self.known_predictions(dataset)
        if found is None or not 0 <= found.min() <= found.max() < len(self.run.record.class_names):
            raise UserError(
                f"Thresholds per class need each sample's predicted class, and {dataset!r} lacks "
                f"that of {self.detection.owner}. Import it, or drop {option('per_class', True)}."
            )
        return found

    def known_predictions(self, dataset: str) -> Classes | None:
        """The same, or None where the score's owner has none."""
        if self.detection.members is None:
            return self.run.predictions(self.detection.member, dataset)
        return self.subset_predictions(dataset)

    def draws(self, dataset: str) -> Draws:
        """Which samples depend on each other."""
        if dataset not in self._draws:
            names = list(self.run.store.sources(self.run.name, dataset))
            groups = self.groups(self.run.datasets[dataset].source, names)
            self._draws[dataset] = Draws(np.arange(len(names)) if groups is None else groups)
        return self._draws[dataset]

    def subset_scores(self, dataset: str) -> Values:
        """The scores of a subset of the members that the store does not keep."""
        raise self._beyond_the_store("the members' logits")

    def subset_predictions(self, dataset: str) -> Classes | None:
        """The predictions of a subset of the members."""
        return None

    def groups(self, source: str, names: list[str]) -> NDArray[np.int64] | None:
        """Each sample's group, from a dataset's source and its samples' names."""
        from store.stats.groups import FOLDER, NONE, VIDEO, groups_of_names

        together = [None, *re.findall(r"::together=(.+?)(?=::|$)", source)][-1]
        if together not in (None, VIDEO, FOLDER, NONE) and not source.startswith("memory:"):
            raise self._beyond_the_store(f"the column {together!r} of the images' table")
        return groups_of_names(names, together)

    def _beyond_the_store(self, what: str) -> UserError:
        line = command("calibrate", self.run.name, **vars(self.detection))
        return UserError(f"This threshold needs {what}, which only `{line}` reads.")
