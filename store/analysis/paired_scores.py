"""Several scores of the same samples, and their paired AUROCs, which a run keeps for its reports.

What is kept can be computed again, so a file that is damaged, or is of other results, is ignored.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from store.analysis.pairing import Pairing
from store.db.checksums import DamagedFileError, read_json, write_json
from store.db.files import Files, key
from store.records import ID, Metrics, Series
from store.stats.delong import Aurocs, Ranked, paired_aurocs

_VERSION = 1
"""Of the file, and of the arithmetic behind it."""


def kept_path(files: Files, run: str) -> Path:
    """Where a run keeps its paired AUROCs."""
    return files.run_folder(run) / "paired_aurocs.json"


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
    def ranked(self) -> list[list[Ranked]]:
        """Each series on the ID dataset, and then on each OOD dataset."""
        found = []
        for run, series in self._chosen:
            values = self._runs[run].values(series, self._datasets(run))
            found.append([Ranked(dataset) for dataset in values.values()])
        return found

    def aurocs(self) -> list[Aurocs]:
        """The mean over the OOD datasets, and then each of them."""
        return self._kept() or self._computed()

    def keep(self) -> None:
        """Write the AUROCs beside the store, unless they are there."""
        if not self._kept():
            found = [[each.values.tolist(), each.covariance.tolist()] for each in self._computed()]
            write_json(self._path, {"key": self._key(), "aurocs": found})

    def _datasets(self, run: str) -> list[str]:
        return [ID, *self._pairing.datasets[run]]

    def _computed(self) -> list[Aurocs]:
        on_id, *on_ood = map(list, zip(*self.ranked, strict=True))
        mean, by_dataset = paired_aurocs(on_id, on_ood)
        return [mean, *by_dataset]

    def _kept(self) -> list[Aurocs]:
        with suppress(DamagedFileError, PermissionError):
            kept = read_json(self._path)
            if kept["key"] == self._key():
                return [Aurocs(*map(np.array, each)) for each in kept["aurocs"]]
        return []

    def _key(self) -> str:
        """Changes with the samples, with how their scores were made, and with any one AUROC."""
        datasets = [
            (run.datasets[name].fingerprint, run.datasets[name].recipe)
            for run in self._pairing.runs
            for name in self._datasets(run.name)
        ]
        aurocs = [(m.auroc, m.auroc_low, m.auroc_high) for own in self.metrics for m in own]
        return key(_VERSION, self._chosen, datasets, aurocs)
