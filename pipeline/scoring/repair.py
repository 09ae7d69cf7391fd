"""Rebuilding a run's missing or damaged files.

A repair changes files only, never the database. Rebuilt outputs can differ from the originals by
rounding, and any change to a score would invalidate its thresholds. So a repair leaves a marker
file, and `with_published_scores` then keeps the published values.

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
from pipeline.models.members import member_damage, member_spec
from pipeline.progress import Progress
from pipeline.scoring.custom_code import custom_damage
from pipeline.scoring.datasets import PlannedDataset, stored_dataset
from pipeline.scoring.derive import derivation_of, derive_all
from pipeline.scoring.forward import Pass, forward
from pipeline.scoring.member_scores import (
    damaged_state,
    fit_labels_path,
    fit_outputs,
    read_fit_labels,
    refit,
    stored_head,
)
from pipeline.scoring.outputs import Outputs, resupply_hint
from pipeline.scoring.plan import run_labels
from pipeline.scoring.training_images import (
    Digests,
    TrainingInput,
    decode_digests,
    load_digests,
    save_digests,
    sources_of,
    training_inputs,
)
from store.analysis.thresholds import saved_thresholds
from store.db.array_files import save_array
from store.db.evaluation import read_rounding
from store.db.files import DamagedFileError, Files, array_key, delete, is_intact
from store.db.reader import Store
from store.errors import StoreWarning, UserError, listed
from store.records import Dataset, DatasetRows, RunRecord
from store.run_config import FitData
from store.wording import FILE, SOURCE, command, option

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
        """Repair the outputs of the datasets in `only`, or of all, and of the fit data if `fit`."""
        with own_torch_settings():
            if fit and self._run.active_fit and None not in self._checked:
                self._checked.add(None)
                self._repair_fit_data(self._run.active_fit)
            for dataset in self._datasets:
                if (only is None or dataset.name in only) and dataset.name not in self._checked:
                    self._checked.add(dataset.name)
                    self._repair_dataset(dataset)

    def training_digests(self) -> list[TrainingInput]:
        """Repair the digests of the training images, and return the sets that remain lost."""
        files, run, lost = self._files, self._run, []
        for images in training_inputs(files, run):
            if load_digests(files, run.run, images.fingerprint) is not None:
                continue
            reopen = partial(self._open, fingerprint=images.fingerprint, skip=True)
            try:
                digests = _recompute_digests(files, run, images, reopen, self._progress)
            except UserError as error:
                lost.append(images)
                self.lost.append(str(error))
                continue
            save_digests(files, run.run, images.fingerprint, digests)
            self._report_rebuilt("digests", images.title)
        return lost

    def _repair_dataset(self, dataset: PlannedDataset) -> None:
        run, title, stored = self._run, repr(dataset.name), self._stored.get(dataset.name)
        if stored and stored.fingerprint != dataset.fingerprint:
            stored = None
        outputs = dataset.outputs(self._files, run)
        remedy = resupply_hint(run, stored) if stored else ""
        skip = dataset.name in self._had_skipped
        with self._recording_failure(f"Outputs of {title} in {outputs.folder}", remedy):
            self._rebuild_outputs(
                Pass(dataset.name, None, outputs),
                title,
                stored.members if stored else 0,
                lambda: self._open(dataset.source, dataset.fingerprint, skip),
            )
        with Store.open(self._files.database) as store:
            derivation = derivation_of(self._files, run, dataset, store)
        if stored and stored.recipe == derivation.recipe and not derivation.has_subsets():
            with self._recording_failure(f"The scores of member subsets of {title}"):
                delete(derivation.folder)
                derive_all(self._files, run, [derivation], ProcessGroup(), self._progress)
                delete(derivation.scratch)
                self._report_rebuilt("scores of member subsets", title)

    def _repair_fit_data(self, fit: FitData) -> None:
        files, run, title = self._files, self._run, "the fit data"
        outputs, before = (
            fit_outputs(files, fit, self._run.scoring.precision),
            self._before.active_fit,
        )
        is_stored = before is not None and before.fingerprint == fit.fingerprint
        members = max((each.members for each in self._stored.values() if is_stored), default=0)

        def source() -> Source:
            if not run.has_networks:
                raise UserError("They were imported.")
            return self._open(fit.source, fit.fingerprint, bool(fit.skipped))

        remedy = (
            f"Give its images again with `{command('score', run.run, fit=SOURCE)}`, or do without "
            f"the feature scores: `{command('score', run.run, no_fit=True)}`."
        )
        if not run.has_networks:
            remedy = f"Import them again with `{command('import_logits', run.run, fit=FILE)}`."
        with self._recording_failure(f"Files of {title} in {outputs.folder}", remedy):
            self._rebuild_outputs(
                Pass(title, None, outputs, thumbnails=False), title, members, source
            )
            if before == fit and fit.labels and not is_intact(read_fit_labels, files, fit):
                labels = run_labels(source(), run)
                if labels is None or array_key(labels) != fit.labels:
                    raise UserError(f"The labels of {fit.source} have changed.")
                save_array(fit_labels_path(files, fit), labels)
                self._report_rebuilt("labels", title)
        damaged = damaged_state(outputs.folder)
        for path in damaged:
            path.unlink()
        if damaged and before == fit and members == len(run.members):
            with self._recording_failure("The fitted state"):
                refit(files, run)
                mark_rebuilt(files, run.run)
                self._report_rebuilt("fitted state", "the feature scores")

    def _rebuild_outputs(
        self, target: Pass, title: str, members: int, source: Callable[[], Source]
    ) -> None:
        """Rebuild damaged outputs. Those of the first `members` are published, so must exist."""
        run, outputs = self._run, target.outputs
        if self._before.scoring.precision != self._run.scoring.precision:
            members = 0
        faults = _damaged_files(outputs, run, members)
        if not faults:
            return
        if not run.has_networks:
            raise UserError("They were imported.")
        # Open the images first, so that nothing is deleted unless it can be rebuilt.
        images = source() if any(needs for _, needs in faults.values()) else None
        for path in faults:
            path.unlink(missing_ok=True)
        mark_rebuilt(self._files, run.run)
        compute = self._compute or Compute(choose_device("auto", self._progress))
        passes = [Pass(target.name, images, outputs, target.thumbnails)]
        forward(self._files, run, passes, compute, ProcessGroup(), self._progress)
        self._report_rebuilt(listed(dict.fromkeys(kind for kind, _ in faults.values())), title)

    def _open(self, text: str, fingerprint: str, skip: bool) -> Source:
        if fingerprint not in self._sources:
            if (ref := stored_ref(text)) is None:
                raise UserError("The images were given in memory, and the store keeps no copy.")
            source = ref.open(skip_unreadable=skip)
            if source.fingerprint != fingerprint:
                raise UserError(f"{text} has changed since.")
            self._sources[fingerprint] = source
        return self._sources[fingerprint]

    @contextmanager
    def _recording_failure(self, what: str, remedy: str = "") -> Iterator[None]:
        try:
            yield
        except UserError as error:
            # A file that depends on one already reported needs no message of its own.
            if not (self.lost and isinstance(error, DamagedFileError)):
                text = f"{what}: missing or damaged, and cannot be rebuilt. {error} {remedy}"
                self.lost.append(text.strip())

    def _report_rebuilt(self, what: str, title: str) -> None:
        self.rebuilt = True
        self._progress.note(f"Rebuilt missing or damaged files: the {what} of {title}.")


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


def discard_damaged(files: Files, run: RunRecord, outputs: Outputs) -> None:
    """Delete damaged output files, so that the next forward pass rewrites them."""
    for path in _damaged_files(outputs, run, published=0):
        mark_rebuilt(files, run.run)
        path.unlink()


def _damaged_files(
    outputs: Outputs, run: RunRecord, published: int
) -> dict[Path, tuple[str, bool]]:
    """Map each missing or damaged file to its kind and whether rebuilding needs the images."""
    found: dict[Path, tuple[str, bool]] = {}
    seen = set()
    for shard in outputs.shards:
        path = outputs.thumbnails_path(shard)
        has_thumbnails = run.has_networks and (published or path.exists())
        if has_thumbnails and not is_intact(outputs.read_thumbnails, shard):
            found[path] = "thumbnails", True
        for member in run.members:
            for name, path in outputs.paths(member, shard).items():
                expected = member.member <= published or path.exists()
                if expected and path not in seen:
                    seen.add(path)
                    if not is_intact(outputs.read, member, shard, name):
                        found[path] = name, name != "logits" or not member.network.get("backbone")
    return found


def _recompute_digests(
    files: Files,
    run: RunRecord,
    images: TrainingInput,
    open_source: Callable[[str], Source],
    progress: Progress,
) -> Digests:
    """Take the digests from another copy in the store, or hash any source of the same images."""
    if images.digests is not None:
        return images.digests
    cause = "No run of the store has those images."
    for text in sources_of(files, images.fingerprint):
        try:
            source = open_source(text)
        except UserError as error:
            cause = str(error)
            continue
        return decode_digests(source, member_spec(run.members[0]).preprocess, progress)
    raise UserError(
        f"The digests of {images.title} are missing or damaged, so no new images can be checked "
        f"against it. {cause} Put the images back, or repeat the `train` of {run.run!r}, with "
        f"{option('overwrite', True)} if they have changed."
    )


# Keeping thresholds valid after a repair


def mark_rebuilt(files: Files, run: str) -> None:
    """Record that a run's files may no longer reproduce its published scores bit for bit."""
    _marker(files, run).touch()


def with_published_scores(
    store: Store, run: RunRecord, dataset: Dataset, rows: DatasetRows
) -> DatasetRows:
    """Keep a score's published values if a threshold uses them and the new ones are close."""
    name, title = run.run, dataset.dataset
    if not _marker(store.files, name).exists():
        return rows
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


def _marker(files: Files, run: str) -> Path:
    return files.run_folder(run) / "rebuilt"
