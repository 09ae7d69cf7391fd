"""Rebuilding those of a run's files that are missing or damaged.

Only files change, never the database: rebuilt outputs may differ from the first ones by rounding,
and the published scores, with the thresholds that were set on them, stay as they are.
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
from pipeline.scores.settings import FitData, ScoreSettings
from pipeline.scoring.custom_code import custom_damage
from pipeline.scoring.datasets import PlannedDataset, stored_dataset
from pipeline.scoring.derive import Derivation, derive_all, recipe
from pipeline.scoring.forward import Pass, forward
from pipeline.scoring.member_scores import (
    damaged_state,
    fit_again,
    fit_labels_path,
    fit_outputs,
    read_fit_labels,
    stored_head,
)
from pipeline.scoring.outputs import Outputs, resupply_hint
from pipeline.scoring.plan import run_labels
from pipeline.scoring.training_images import (
    Digests,
    Inherited,
    decode_digests,
    images_learned_from,
    load_digests,
    save_digests,
    sources_of,
)
from store.analysis.thresholds import saved_thresholds
from store.db.array_files import save_array
from store.db.evaluation import read_rounding
from store.db.files import DamagedFileError, Files, array_key, delete, is_intact
from store.db.reader import Store
from store.display import average_name
from store.errors import StoreWarning, UserError, listed
from store.records import Dataset, DatasetRows, RunRecord
from store.wording import FILE, SOURCE, command, option


class Repair:
    """Checks of an owned run's files, by one process. Each rebuilds what it can, and says so.

    Args:
        files: The store's files.
        run: The run, with the settings that it is about to have.
        datasets: Its datasets, likewise.
        progress: Where the news goes.
        compute: How networks run. Default: on the best device.
        sources: Images that are open already.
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
        self._settings = ScoreSettings.model_validate(run.scoring)
        with Store.open(files.database) as store:
            self._before = ScoreSettings.model_validate(store.run(run.run).scoring)
            self._stored = {each.dataset: each for each in store.datasets(run.run)}
            self._had_skipped = {name for name in self._stored if store.skipped(run.run, name)}
        self._checked: set[str | None] = set()
        self.rebuilt = False
        self.lost: list[str] = []
        """What could not be rebuilt, each with its remedy."""

    @classmethod
    def of_stored(cls, files: Files, run: str, progress: Progress) -> Self:
        """The repair of a run as it is published."""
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
        """Neither can be rebuilt, so damage is only named."""
        run, folder = self._run, self._files.run_folder(self._run.run)
        found = [
            member_damage(self._files, run.run, each) for each in run.members if each.has_network
        ]
        found += [custom_damage(name, each, folder) for name, each in self._settings.custom.items()]
        self.lost += [each for each in found if each]
        try:
            for member in run.members if self._settings.imported_heads else ():
                stored_head(self._files, run, member)
        except UserError as error:
            self.lost.append(str(error))

    def outputs(self, only: Collection[str] | None = None, fit: bool = True) -> None:
        """The files of the fit data, and those of all datasets or of some."""
        with own_torch_settings():
            if fit and self._settings.active_fit and None not in self._checked:
                self._checked.add(None)
                self._fit_data(self._settings.active_fit)
            for dataset in self._datasets:
                if (only is None or dataset.name in only) and dataset.name not in self._checked:
                    self._checked.add(dataset.name)
                    self._dataset(dataset)

    def training_digests(self) -> list[Inherited]:
        """The digests of the images that the weights learned from. Returns those that are lost."""
        files, run, lost = self._files, self._run, []
        for images in images_learned_from(files, run):
            if load_digests(files, run.run, images.fingerprint) is not None:
                continue
            reopen = partial(self._open, fingerprint=images.fingerprint, skip=True)
            try:
                digests = digests_again(files, run, images, reopen, self._progress)
            except UserError as error:
                lost.append(images)
                self.lost.append(str(error))
                continue
            save_digests(files, run.run, images.fingerprint, digests)
            # A warm start of store format 1 never had its own copy of its parent's.
            if images.run == run.run or "ancestors" in run.config or images.digests is None:
                self._say("digests", images.title)
        return lost

    def _dataset(self, dataset: PlannedDataset) -> None:
        run, title, stored = self._run, repr(dataset.name), self._stored.get(dataset.name)
        if stored and stored.fingerprint != dataset.fingerprint:
            stored = None
        outputs = dataset.outputs(self._files, run)
        remedy = resupply_hint(run, stored) if stored else ""
        skip = dataset.name in self._had_skipped
        with self._trying(f"Outputs of {title} in {outputs.folder}", remedy):
            self._fill(
                Pass(dataset.name, None, outputs),
                title,
                stored.members if stored else 0,
                lambda: self._open(dataset.source, dataset.fingerprint, skip),
            )
        derivation = Derivation(
            outputs, dataset.counted_labels, recipe(run, dataset.counted_labels)
        )
        if (
            stored
            and stored.recipe == derivation.recipe
            and not derivation.has_subsets(stored.members)
        ):
            with self._trying(f"The scores of member subsets of {title}"):
                delete(derivation.folder)
                derive_all(self._files, run, [derivation], ProcessGroup(), self._progress)
                delete(derivation.scratch)
                self._say("scores of member subsets", title)

    def _fit_data(self, fit: FitData) -> None:
        files, run, title = self._files, self._run, "the fit data"
        outputs, before = fit_outputs(files, fit, self._settings.precision), self._before.active_fit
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
        with self._trying(f"Files of {title} in {outputs.folder}", remedy):
            self._fill(Pass(title, None, outputs, thumbnails=False), title, members, source)
            if before == fit and fit.labels and not is_intact(read_fit_labels, files, fit):
                labels = run_labels(source(), run)
                if labels is None or array_key(labels) != fit.labels:
                    raise UserError(f"The labels of {fit.source} have changed.")
                save_array(fit_labels_path(files, fit), labels)
                self._say("labels", title)
        damaged = damaged_state(outputs.folder)
        for path in damaged:
            path.unlink()
        if damaged and before == fit and members == len(run.members):
            with self._trying("The fitted state"):
                fit_again(files, run)
                mark_rebuilt(files, run.run)
                self._say("fitted state", "the feature scores")

    def _fill(self, target: Pass, title: str, members: int, source: Callable[[], Source]) -> None:
        """Rebuild a set's outputs. Those of its first `members` are published, so must exist."""
        run, outputs = self._run, target.outputs
        if self._before.precision != self._settings.precision:
            members = 0
        faults = _faults(outputs, run, members)
        if not faults:
            return
        if not run.has_networks:
            raise UserError("They were imported.")
        # Nothing is deleted before its replacement is sure to be at hand.
        images = source() if any(needs for _, needs in faults.values()) else None
        for path in faults:
            path.unlink(missing_ok=True)
        mark_rebuilt(self._files, run.run)
        compute = self._compute or Compute(choose_device("auto", self._progress))
        passes = [Pass(target.name, images, outputs, target.thumbnails)]
        forward(self._files, run, passes, compute, ProcessGroup(), self._progress)
        self._say(listed(dict.fromkeys(kind for kind, _ in faults.values())), title)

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
    def _trying(self, what: str, remedy: str = "") -> Iterator[None]:
        try:
            yield
        except UserError as error:
            # What rests on something lost is rebuilt once that is.
            if not (self.lost and isinstance(error, DamagedFileError)):
                text = f"{what}: missing or damaged, and cannot be rebuilt. {error} {remedy}"
                self.lost.append(text.strip())

    def _say(self, what: str, title: str) -> None:
        self.rebuilt = True
        self._progress.note(f"Rebuilt missing or damaged files: the {what} of {title}.")


def discard_damaged(files: Files, run: RunRecord, outputs: Outputs) -> None:
    """Delete the damaged files of some outputs, ahead of a forward pass over their images."""
    for path in _faults(outputs, run, published=0):
        mark_rebuilt(files, run.run)
        path.unlink()


def _faults(outputs: Outputs, run: RunRecord, published: int) -> dict[Path, tuple[str, bool]]:
    """Each file that is lost, with its kind and whether only the images can give it again."""
    found: dict[Path, tuple[str, bool]] = {}
    seen = set()
    for shard in outputs.shards:
        path = outputs.pictures_path(shard)
        has_pictures = run.has_networks and (published or path.exists())
        if has_pictures and not is_intact(outputs.read_pictures, shard):
            found[path] = "thumbnails", True
        for member in run.members:
            for name, path in outputs.paths(member, shard).items():
                expected = member.member <= published or path.exists()
                if expected and path not in seen:
                    seen.add(path)
                    if not is_intact(outputs.read, member, shard, name):
                        found[path] = name, name != "logits" or not member.network.get("backbone")
    return found


Result = TypeVar("Result")


def with_repair(
    files: Files,
    run: str,
    progress: Progress,
    work: Callable[[], Result],
    ranks: int = 1,
    repair: "Repair | None" = None,
) -> Result:
    """Do some work on an owned run. If it meets damage, repair the run and do it again.

    The default `repair` is that of the run as it is published.
    """
    try:
        return work()
    except DamagedFileError as error:
        if ranks > 1:  # the others are elsewhere, and cannot start again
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


def digests_again(
    files: Files,
    run: RunRecord,
    images: Inherited,
    open_source: Callable[[str], Source],
    progress: Progress,
) -> Digests:
    """From another copy in the store, or else from any run's source of these very images."""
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


_RELATIVE = 1e-5
"""How far another batch size or processor moves a score, as a share of its size and its range."""


def _marker(files: Files, run: str) -> Path:
    return files.run_folder(run) / "rebuilt"


def mark_rebuilt(files: Files, run: str) -> None:
    """Remember that a run's files may no longer give its published scores bit for bit."""
    _marker(files, run).touch()


def with_published_scores(
    store: Store, run: RunRecord, dataset: Dataset, rows: DatasetRows
) -> DatasetRows:
    """New rows, with the published values where a threshold rests on them and they round alike."""
    name, title = run.run, dataset.dataset
    if not _marker(store.files, name).exists():
        return rows
    saved = [each.detection for each in saved_thresholds(store, name) if each.dataset == title]
    if not saved or store.dataset(name, title).fingerprint != dataset.fingerprint:
        return rows
    assert dataset.subsets is not None
    rounding, scores = read_rounding(store.files.root / dataset.subsets), dict(rows.scores)
    moved = _of_another_version(store, run)
    for series in set(store.series(name, title)) & scores.keys():
        is_used = any(series == e.series or series.member in (e.members or ()) for e in saved)
        if is_used and series.score not in moved:
            old = store.scores(name, title, *series)
            slack = max(_RELATIVE * float(np.ptp(old)), rounding.get(series, 0))
            if np.allclose(scores[series], old, _RELATIVE, slack):
                scores[series] = old
    return replace(rows, scores=scores)


def _of_another_version(store: Store, run: RunRecord) -> set[str]:
    """The scores that the run is about to move. However little they change, none stays behind."""
    versions = {n: s.version for n, s in ScoreSettings.model_validate(run.scoring).built_in.items()}
    versions |= {average_name(name): version for name, version in versions.items()}
    published = [each for each in store.score_info(run.run) if each.version]
    return {each.score for each in published if each.version != versions.get(each.score)}
