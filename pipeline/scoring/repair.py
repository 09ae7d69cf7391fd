"""Recomputing the missing or damaged files that need a run's images or networks.

A repair changes files only, never the database. Rebuilt outputs can differ from the originals by
rounding, as can those of another processor, and any change to a score would invalidate its
thresholds. So `with_published_scores` keeps the published values where the new ones are that close.

Commands that only read do not repair: `outputs.with_repair_hint` names the command that does.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

import numpy as np

from pipeline.data.references import stored_ref
from pipeline.data.source import Source
from pipeline.device import Compute, choose_device, own_torch_settings
from pipeline.distributed import ProcessGroup
from pipeline.models.members import member_damage
from pipeline.progress import Progress
from pipeline.scoring.custom_code import custom_damage
from pipeline.scoring.datasets import PlannedDataset, stored_dataset
from pipeline.scoring.derive import derivation_of, derive_all
from pipeline.scoring.forward import Pass, forward
from pipeline.scoring.member_scores import (
    fit_labels_path,
    fit_set_outputs,
    read_fit_labels,
    stored_head,
)
from pipeline.scoring.outputs import Outputs, resupply_hint, same_forward_pass
from pipeline.scoring.plan import run_labels
from store.analysis.thresholds import saved_thresholds
from store.db.array_files import save_array
from store.db.evaluation import read_rounding
from store.db.files import DamagedFileError, Files, array_key, delete, is_intact
from store.db.reader import Store
from store.errors import StoreWarning, UserError, comma_list
from store.records import Dataset, DatasetRows, FitSet, RunRecord

Result = TypeVar("Result")
_RELATIVE_TOLERANCE = 1e-5
"""How much another batch size or processor changes a score, relative to its size and range."""


class Repair:
    """Verifies and rebuilds the files of a locked run, in a single process.

    Args:
        files: The store's files.
        run: The run, with the settings that it will have after the job.
        datasets: Its datasets, as they will be after the job.
        progress: Receives a note for each rebuilt file.
        compute: How networks run. Default: on the best device.
        sources: Sources that are already open.
    """

    def __init__(
        self,
        files: Files,
        run: RunRecord,
        datasets: Sequence[PlannedDataset],
        progress: Progress,
        compute: Compute | None = None,
        sources: Collection[Source] = (),
    ) -> None:
        self._files, self._run, self._datasets, self._progress = files, run, datasets, progress
        self._compute, self._sources = compute, {each.fingerprint: each for each in sources}
        with Store.open(files.database) as store:
            self._before = store.run(run.run)
            self._stored = {each.dataset: each for each in store.datasets(run.run)}
            self._had_skipped = {name for name in self._stored if store.skipped(run.run, name)}
        self._checked: set[str | None] = set()
        self.rebuilt = False
        self.lost: list[str] = []
        """An error message, with its remedy, for each thing that could not be rebuilt."""

    @classmethod
    def of_stored(cls, files: Files, run: str, progress: Progress) -> Self:
        """Create the repair of a run as it is published."""
        with Store.open(files.database) as store:
            datasets = [stored_dataset(store, run, each) for each in store.datasets(run)]
            return cls(files, store.run(run), datasets, progress)

    def raise_lost(self) -> None:
        if self.lost:
            raise UserError("\n".join(self.lost))

    def warn_of_lost(self) -> None:
        while self.lost:
            self._progress.warn(self.lost.pop(0), StoreWarning)

    def code_and_weights(self) -> None:
        """Verify the stored code and weights. They cannot be rebuilt, so damage goes to `lost`."""
        run, folder = self._run, self._files.run_folder(self._run.run)
        found = [
            member_damage(self._files, run.run, each) for each in run.members if each.has_network
        ]
        found += [custom_damage(name, each, folder) for name, each in run.scoring.custom.items()]
        self.lost += [each for each in found if each]
        try:
            for member in run.members if run.fitting.imported_heads else ():
                stored_head(self._files, run, member)
        except UserError as error:
            self.lost.append(str(error))

    def outputs(self, only: Collection[str] | None = None, fit: bool = True) -> None:
        """Repair the outputs of the datasets in `only`, or of all, and of the fit sets if `fit`."""
        with own_torch_settings():
            if fit and self._run.scoring.use_fit and None not in self._checked:
                self._checked.add(None)
                for each in self._run.fit_sets:
                    self._repair_fit_set(each)
            for dataset in self._datasets:
                if (only is None or dataset.name in only) and dataset.name not in self._checked:
                    self._checked.add(dataset.name)
                    self._repair_dataset(dataset)

    def _repair_dataset(self, dataset: PlannedDataset) -> None:
        run, title, stored = self._run, repr(dataset.name), self._stored.get(dataset.name)
        if stored and stored.fingerprint != dataset.fingerprint:
            stored = None
        outputs = dataset.outputs(self._files, run)
        skip = dataset.name in self._had_skipped
        reopen = partial(self._open, dataset.source, dataset.fingerprint, skip)
        published, remedy = (stored.members, resupply_hint(run, stored)) if stored else (0, "")
        self._repair_outputs(Pass(dataset.name, None, outputs), title, published, reopen, remedy)

        with Store.open(self._files.database) as store:
            derivation = derivation_of(self._files, run, dataset, store)
        is_published = stored and stored.recipe == derivation.recipe
        if is_published and not is_intact(derivation.verify_subsets):
            with self._rebuilding(f"the scores of member subsets of {title}", derivation.folder):
                delete(derivation.folder)
                derive_all(self._files, run, [derivation], ProcessGroup(), self._progress)
                delete(derivation.scratch)

    def _repair_fit_set(self, images: FitSet) -> None:
        files, run, title, fit = self._files, self._run, images.title, images.data
        before = [each.data for each in self._before.fit_sets if self._before.scoring.use_fit]
        published = 0
        if any(each.fingerprint == fit.fingerprint for each in before):
            published = max((each.members for each in self._stored.values()), default=0)
        outputs, remedy = fit_set_outputs(files, run, fit), resupply_hint(run, images)
        reopen = partial(self._open, fit.source, fit.fingerprint, bool(fit.skipped))
        target = Pass(title, None, outputs, thumbnails=False)
        self._repair_outputs(target, title, published, reopen, remedy)

        if fit in before and fit.labels and not is_intact(read_fit_labels, files, fit):
            with self._rebuilding(f"the labels of {title}", outputs.folder, remedy):
                labels = run_labels(reopen(), run)
                if labels is None or array_key(labels) != fit.labels:
                    raise UserError(f"The labels of {fit.source} have changed.")
                save_array(fit_labels_path(files, fit), labels)

    def _repair_outputs(
        self, target: Pass, title: str, published: int, reopen: Callable[[], Source], remedy: str
    ) -> None:
        """Rebuild damaged outputs. Those of the first `published` members must also exist."""
        run, outputs = self._run, target.outputs
        if not same_forward_pass(self._before, run):
            published = 0
        if not (damaged := outputs.damaged(run, published)):
            return
        kinds = comma_list(dict.fromkeys(each.kind for each in damaged))
        with self._rebuilding(f"the {kinds} of {title}", outputs.folder, remedy):
            # Open the images first, so that nothing is deleted unless it can be rebuilt.
            source = reopen() if any(each.needs_images for each in damaged) else None
            for each in damaged:
                delete(each.path)
            compute = self._compute or Compute(choose_device("auto", self._progress))
            passes = [replace(target, source=source)]
            forward(self._files, run, passes, compute, ProcessGroup(), self._progress)

    def _open(self, text: str, fingerprint: str, skip: bool) -> Source:
        if not self._run.has_networks:
            raise UserError("They were imported.")
        if fingerprint not in self._sources:
            if (ref := stored_ref(text)) is None:
                raise UserError("The images were given in memory, and the store keeps no copy.")
            source = ref.open(skip_unreadable=skip)
            if source.fingerprint != fingerprint:
                raise UserError(f"{text} has changed since.")
            self._sources[fingerprint] = source
        return self._sources[fingerprint]

    @contextmanager
    def _rebuilding(self, what: str, folder: Path, remedy: str = "") -> Iterator[None]:
        """Report that the block has rebuilt `what`. If it raises, add the cause to `lost`."""
        try:
            yield
        except UserError as error:
            # A file that depends on one already reported needs no message of its own.
            if not (self.lost and isinstance(error, DamagedFileError)):
                cause = f"Missing or damaged files in {folder} cannot be rebuilt: {what}."
                self.lost.append(f"{cause} {error} {remedy}".strip())
        else:
            self.rebuilt = True
            self._progress.note(f"Rebuilt missing or damaged files: {what}.")


def with_repair(
    files: Files,
    run: str,
    progress: Progress,
    work: Callable[[], Result],
    ranks: int = 1,
    repair: Repair | None = None,
) -> Result:
    """Call `work` on a locked run. If it hits a damaged file, repair the run and retry once.

    `repair` defaults to that of the run as it is published.
    """
    try:
        return work()
    except DamagedFileError as error:
        if ranks > 1:  # the other ranks are in mid-job, and cannot restart
            raise error.of_run(run) from error

    repair = repair or Repair.of_stored(files, run, progress)
    repair.outputs()
    try:
        result = work()
    except DamagedFileError as error:
        repair.raise_lost()
        raise error.of_run(run) from error
    repair.warn_of_lost()
    return result


def discard_damaged(run: RunRecord, outputs: Outputs) -> None:
    """Delete damaged output files, so that the next forward pass rewrites them."""
    for each in outputs.damaged(run):
        delete(each.path)


def with_published_scores(
    store: Store, run: RunRecord, dataset: Dataset, rows: DatasetRows
) -> DatasetRows:
    """Keep a score's published values if a threshold uses them and the new ones are close."""
    name, title = run.run, dataset.dataset
    saved = [each.detection for each in saved_thresholds(store, name) if each.dataset == title]
    if not saved or store.dataset(name, title).fingerprint != dataset.fingerprint:
        return rows
    assert dataset.subsets is not None
    rounding, scores = read_rounding(store.files.root / dataset.subsets), dict(rows.scores)
    for series in set(store.series(name, title)) & scores.keys():
        is_used = any(series == e.series or series.member in (e.members or ()) for e in saved)
        if is_used:
            old = store.scores(name, title, *series)
            slack = max(_RELATIVE_TOLERANCE * float(np.ptp(old)), rounding.get(series, 0))
            if np.allclose(scores[series], old, _RELATIVE_TOLERANCE, slack):
                scores[series] = old
    return replace(rows, scores=scores)
