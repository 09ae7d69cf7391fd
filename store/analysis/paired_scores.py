"""Several scores of the same samples, and their paired tests, which a run keeps for its reports.

What is kept can be computed again, so a file that is damaged, or is of other results, is ignored.
Reading it needs no NumPy, whose import would add a quarter to the time of `report`.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

from store.analysis.pairing import Pairing
from store.db.checksums import DamagedFileError, parsing, read_json, write_json
from store.db.files import Files, key
from store.records import ID, Metrics, Series

if TYPE_CHECKING:
    from store.stats.delong import Ranked
    from store.stats.ranking import PairedTests

_VERSION = 1
"""Of the file, and of the arithmetic behind it."""


def kept_path(files: Files, run: str) -> Path:
    """Where a run keeps its paired tests."""
    return files.run_folder(run) / "paired_tests.json"


class PairedScores:
    """Some series, each of a named run, on the datasets of a pairing. They are read on demand."""

    def __init__(self, pairing: Pairing, chosen: Sequence[tuple[str, Series]]) -> None:
        self._pairing, self._chosen = pairing, chosen
        self._runs = {run.name: run for run in pairing.runs}
        self._path = kept_path(pairing.runs[0].store.files, pairing.runs[0].name)
        stored = {run.name: run.store.metrics(run.name) for run in pairing.runs}
        self.metrics: list[list[Metrics]] = [
            [stored[run][name, series] for name in pairing.datasets[run]] for run, series in chosen
        ]
        """Each series' stored metrics on each OOD dataset."""

    @cached_property
    def ranked(self) -> "list[list[Ranked]]":
        """Each series on the ID dataset, and then on each OOD dataset."""
        import numpy as np

        from store.stats.delong import Ranked
        from store.stats.sampling import effective_size

        # A sample that one run leaves out is left out of all, to keep the tests paired.
        rows: dict[tuple[str, str], Any] = {}
        sizes = []
        for names in zip(*map(self._datasets, self._runs), strict=True):
            own = list(zip(self._runs.values(), names, strict=True))
            shared = reduce(np.intersect1d, [run.samples(name) for run, name in own])
            rows |= {(run.name, name): run.samples(name).searchsorted(shared) for run, name in own}
            sizes.append(min(effective_size(run.groups(n)[rows[run.name, n]]) for run, n in own))
        found = []
        for run, series in self._chosen:
            values = self._runs[run].values(series, self._datasets(run))
            paired = [each[rows[run, name]] for name, each in values.items()]
            found.append(list(map(Ranked, paired, sizes)))
        return found

    def tests(self) -> "PairedTests":
        """The series in order of their mean AUROC, each tested against the best."""
        return self._kept() or self._computed()

    def keep(self) -> None:
        """Write the tests beside the store, unless they are there."""
        if not self._kept():
            write_json(self._path, {"key": self._key(), "tests": self._computed()})

    def _datasets(self, run: str) -> list[str]:
        return [ID, *self._pairing.datasets[run]]

    def _computed(self) -> "PairedTests":
        from store.stats.delong import paired_aurocs
        from store.stats.ranking import paired_tests

        on_id, *on_ood = map(list, zip(*self.ranked, strict=True))
        return paired_tests(*paired_aurocs(on_id, on_ood))

    def _kept(self) -> "PairedTests | None":
        with suppress(DamagedFileError, OSError), parsing(self._path):
            kept = read_json(self._path)
            if kept["key"] == self._key():
                tests: PairedTests = kept["tests"]
                return tests
        return None

    def _key(self) -> str:
        """Changes with the samples, with how their scores were made, and with any one AUROC."""
        datasets = [
            (run.datasets[name].fingerprint, run.datasets[name].recipe)
            for run in self._pairing.runs
            for name in self._datasets(run.name)
        ]
        aurocs = [(m.auroc, m.auroc_low, m.auroc_high) for own in self.metrics for m in own]
        return key(_VERSION, self._chosen, datasets, aurocs)
