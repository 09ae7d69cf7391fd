"""Making a run of scores that were computed elsewhere, or adding to one."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import combinations

import numpy as np

from pipeline.imports.scores.job import Higher, ScoreImport
from pipeline.imports.scores.merging import Merge
from pipeline.imports.scores.reading import read_inputs
from pipeline.imports.scores.score_sets import ScoreSet, describe
from pipeline.progress import Progress
from pipeline.runs import (
    check_name,
    owning,
    publishing,
    replace_damaged_store,
    warn_of_lost_thresholds,
)
from store.analysis.thresholds import saved_thresholds
from store.db.files import Files
from store.db.reader import Store, find_run
from store.display import average_info
from store.errors import DataWarning, UserError, listed
from store.records import ID, Dataset, Metrics, RunRecord, ScoreInfo, Series
from store.wording import command, option

METHOD = "imported-scores"


def import_scores(job: ScoreImport, files: Files, progress: Progress) -> list[str]:
    """Add datasets and scores to an imported run, or make one. Returns the changed datasets."""
    check_name("run", job.run)
    replace_damaged_store(files, job.overwrite, progress)
    _existing(files, job.run)
    read = read_inputs(job, progress)
    with owning(files, job.run, progress):
        old, datasets, sets = _existing(files, job.run), list[Dataset](), {}
        if old:
            with Store.open(files.database) as store:
                datasets = store.datasets(job.run)
                sets = {d.dataset: ScoreSet.stored(store, job.run, d) for d in datasets}
        merge = Merge(job, old or RunRecord(job.run, METHOD, [], []), sets, read, progress)
        run = merge.run()
        _refuse_copies(list(merge.sets.values()), merge.imported)
        ready = [each.to_store(len(run.members)) for each in merge.sets.values()]
        changed = [(dataset, rows) for dataset, rows in ready if dataset not in datasets]
        if not changed and run == old:
            return []
        with publishing(files, job.run) as writer:
            writer.put_run(run)
            thresholds = saved_thresholds(writer, job.run)
            for dataset, rows in changed:
                writer.put_dataset(job.run, dataset, rows)
            series = [each for _, rows in ready for each in rows.scores]
            writer.put_score_info(job.run, list(_score_info(series, run.config["higher"])))
        with Store.open(files.database) as store:
            metrics = store.metrics(job.run)
    merge.tell()
    if ID not in merge.sets:
        progress.note(
            f"The run has no ID set yet, and so no metrics. Import one with {option('id')}."
        )
    for warning in _gaps(list(merge.sets.values()), len(run.members)):
        progress.warn(warning, DataWarning)
    if backwards := _backwards(metrics, merge.imported):
        progress.warn(
            f"The AUROC of {listed(backwards)} is under 50% on every OOD set. If {option('higher')}"
            f" or {option('id')} was wrong, import again with {option('overwrite', True)}.",
            DataWarning,
        )
    warn_of_lost_thresholds(files, job.run, thresholds, progress)
    return [dataset.dataset for dataset, _ in changed]


def _existing(files: Files, name: str) -> RunRecord | None:
    run = find_run(files.database, name)
    if run is not None and run.method != METHOD:
        raise UserError(
            f"The run {name!r} has the method {run.method}, and computes its own scores. Import "
            f"these under another name, or first drop it with `{command('remove', name)}`."
        )
    return run


def _score_info(series: Sequence[Series], higher: Mapping[str, Higher]) -> Iterator[ScoreInfo]:
    """An imported score goes by its own name, whatever a built-in of that name means."""
    labels = {s: f"{s} (negated)" if way == "id" else s for s, way in higher.items()}
    members = {score: ScoreInfo(score, labels[score]) for score, member in series if member}
    known = {info.score: info for info in map(average_info, members.values())} | members
    against = {f"ens_{score}": score for score in members}
    for score in dict.fromkeys(score for score, _ in series):
        yield known.get(score) or ScoreInfo(
            score, labels[score], None, "ensemble", against.get(score)
        )


def _gaps(sets: Sequence[ScoreSet], members: int) -> Iterator[str]:
    """Gaps that leave metrics out."""
    id_set = next((each for each in sets if each.role == ID), None)
    short: dict[str, list[str]] = {}
    for each in sets:
        for score, present in each.members().items():
            if len(present) < members:
                short.setdefault(score, []).append(each.name)
        if id_set and each.role == "ood" and (lone := each.scores.keys() ^ id_set.scores.keys()):
            words = listed(sorted(map(describe, lone)))
            yield f"{each.name!r} has no metrics for {words}: it or 'id' lacks them."
    for score, names in short.items():
        yield f"{score!r} has no average on {listed(names)} until all {members} members have it."


def _refuse_copies(sets: Sequence[ScoreSet], imported: Collection[str]) -> None:
    """Two datasets with the same values of a score, other than a constant, are the same images."""
    for one, other in combinations(sets, 2):
        if one.samples != other.samples or one.role == other.role:
            continue
        same = (one.scores.keys() & other.scores.keys()) - set(one.clashes(other))
        if copied := [s for s in same if s.score in imported and len(np.unique(one.scores[s])) > 2]:
            raise UserError(
                f"{one.name!r} ({one.source}) and {other.name!r} ({other.source}) have the very "
                f"same values of {describe(copied[0])}, so they seem to be the same images. Check "
                "which file is which, and leave one out."
            )


def _backwards(metrics: Mapping[tuple[str, Series], Metrics], among: Collection[str]) -> list[str]:
    """The scores that do worse than chance on every OOD set."""
    best: dict[str, float] = {}
    for (_, series), found in metrics.items():
        best[series.score] = max(best.get(series.score, 0.0), found.auroc)
    return [repr(score) for score, auroc in best.items() if auroc < 0.5 and score in among]
