"""`import-scores`: creating or extending a run from scores that were computed elsewhere."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from pipeline.data.classes import Labels
from pipeline.data.labels import labels_from_texts, whole_number
from pipeline.data.tables import Categorical
from pipeline.imports.inputs import HEADING, MAX_CLASSES, Higher, ScoreImport, column_option
from pipeline.imports.score_files import FileDataset, member_name, read_inputs
from pipeline.imports.score_sets import SampleMismatchError, ScoreSet, describe
from pipeline.progress import Progress
from pipeline.runs import (
    MAX_MEMBERS,
    check_name,
    lock_run,
    publishing,
    replace_damaged_store,
    warn_of_lost_thresholds,
)
from pipeline.versions import versions
from store.analysis.thresholds import saved_thresholds
from store.db.files import Files
from store.db.reader import Store, find_run
from store.display import average_info
from store.errors import DataWarning, StoreWarning, UserError, comma_list, unknown
from store.records import (
    CALIBRATION,
    ID,
    NO_LABEL,
    Dataset,
    Member,
    Metrics,
    Role,
    RunRecord,
    ScoreInfo,
    Series,
)
from store.run_config import RunFindings, RunSettings
from store.wording import FILE, NAME, command, option

_RESERVED: dict[str, Role] = {ID: "id", CALIBRATION: "calibration"}
_ID_LIKE_NAME = re.compile(
    r"(train|training|val|valid|validation|test|dev|calib|in|ind|inliers?)"
    r"|(.*[\W_])?(cs)?id([\W_].*)?|.*[\W_]train|in[\W_]?dist.*",
    re.IGNORECASE,
)
_MAX_CHANGED_PREDICTIONS = 0.2
"""The fraction of predictions that may differ for one network, as ReAct and ASH change a few."""
METHOD = "imported-scores"


def import_scores(job: ScoreImport, files: Files, progress: Progress) -> list[str]:
    """Add datasets and scores to an imported run, or make one. Returns the changed datasets."""
    check_name("run", job.run)
    replace_damaged_store(files, job.overwrite, progress)
    _existing_run(files, job.run)
    read = read_inputs(job, progress)
    with lock_run(files, job.run, progress):
        old, datasets, sets = _existing_run(files, job.run), list[Dataset](), {}
        if old:
            with Store.open(files.database) as store:
                datasets = store.datasets(job.run)
                sets = {d.dataset: ScoreSet.stored(store, job.run, d) for d in datasets}
        merge = _Merge(job, old or RunRecord(job.run, METHOD, [], []), sets, read, progress)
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
            writer.put_score_info(job.run, list(_score_info(series, run.settings.higher)))
        with Store.open(files.database) as store:
            metrics = store.metrics(job.run)
    merge.report()
    if ID not in merge.sets:
        progress.note(
            f"The run has no ID set yet, and so no metrics. Import one with {option('id')}."
        )
    for warning in _missing_score_warnings(list(merge.sets.values()), len(run.members)):
        progress.warn(warning, DataWarning)
    if inverted := _worse_than_chance(metrics, merge.imported):
        progress.warn(
            f"The AUROC of {comma_list(inverted)} is under 50% on every OOD set. If "
            f"{option('higher')} or {option('id')} was wrong, import again with "
            f"{option('overwrite', True)}.",
            DataWarning,
        )
    warn_of_lost_thresholds(files, job.run, thresholds, progress)
    return [dataset.dataset for dataset, _ in changed]


def _existing_run(files: Files, name: str) -> RunRecord | None:
    run = find_run(files.database, name)
    if run is not None and run.method != METHOD:
        raise UserError(
            f"The run {name!r} has the method {run.method}, and computes its own scores. Import "
            f"these under another name, or first drop it with `{command('remove', name)}`."
        )
    return run


def _score_info(series: Sequence[Series], higher: Mapping[str, Higher]) -> Iterator[ScoreInfo]:
    """Describe each imported score by its own name, even if a built-in score has that name."""
    labels = {s: f"{s} (negated)" if way == "id" else s for s, way in higher.items()}
    members = {score: ScoreInfo(score, labels[score]) for score, member in series if member}
    known = {info.score: info for info in map(average_info, members.values())} | members
    against = {f"ens_{score}": score for score in members}
    for score in dict.fromkeys(score for score, _ in series):
        yield known.get(score) or ScoreInfo(
            score, labels[score], None, "ensemble", against.get(score)
        )


def _missing_score_warnings(sets: Sequence[ScoreSet], members: int) -> Iterator[str]:
    """Yield a warning for each missing score that prevents a metric or an average."""
    id_set = next((each for each in sets if each.role == ID), None)
    short: dict[str, list[str]] = {}
    for each in sets:
        for score, present in each.members().items():
            if len(present) < members:
                short.setdefault(score, []).append(each.name)
        if id_set and each.role == "ood" and (lone := each.scores.keys() ^ id_set.scores.keys()):
            words = comma_list(sorted(map(describe, lone)))
            yield f"{each.name!r} has no metrics for {words}: it or 'id' lacks them."
    for score, names in short.items():
        lacking = comma_list(names)
        yield f"{score!r} has no average on {lacking} until all {members} members have it."


def _refuse_copies(sets: Sequence[ScoreSet], imported: Collection[str]) -> None:
    """Raise if datasets with different roles have identical, non-constant values of a score."""
    for one, other in combinations(sets, 2):
        if one.samples != other.samples or one.role == other.role:
            continue
        same = (one.scores.keys() & other.scores.keys()) - set(one.conflicts(other))
        if copied := [s for s in same if s.score in imported and len(np.unique(one.scores[s])) > 2]:
            raise UserError(
                f"{one.name!r} ({one.source}) and {other.name!r} ({other.source}) have the very "
                f"same values of {describe(copied[0])}, so they seem to be the same images. Check "
                "which file is which, and leave one out."
            )


def _worse_than_chance(
    metrics: Mapping[tuple[str, Series], Metrics], among: Collection[str]
) -> list[str]:
    """The scores that do worse than chance on every OOD set."""
    best: dict[str, float] = {}
    for (_, series), found in metrics.items():
        best[series.score] = max(best.get(series.score, 0.0), found.auroc)
    return [repr(score) for score, auroc in best.items() if auroc < 0.5 and score in among]


# Merging with the stored run


class _ClassNames:
    """A run's class names. Unless the user gave them, new ones are added as files use them."""

    def __init__(self, names: Sequence[str], given: bool, has_numbers: bool) -> None:
        self.names, self.given = list(names), given
        self.has_numbers = has_numbers
        """Whether some file gave classes as bare numbers."""

    def indices(self, cells: Categorical, part: str, where: str) -> Labels | None:
        """Convert a `label` or `prediction` column to class indices. None if it is empty."""
        drop = f"drop them with {column_option(part, '')}"
        try:
            found, names = labels_from_texts(cells.texts, where)
        except UserError as error:
            raise UserError(str(error).replace("add ::labels=none", drop)) from error
        if found is None:
            return None
        found = np.maximum(found, NO_LABEL)
        self.has_numbers |= names is None
        # Without the user's list, no order of the names is known to match the numbers.
        if self.has_numbers and (names or self.names) and not self.given:
            raise UserError(
                f"With the {part}s of {where}, some classes are names and some numbers. Give the "
                f"names in the numbers' order with {option('classes')}, or {drop}."
            )
        if names is not None:
            found = np.array([*self._positions(names, where, drop), NO_LABEL])[found]
        most = len(self.names) if self.given else MAX_CLASSES
        if found.max() >= most:
            raise UserError(
                f"{where} has the {part} {found.max()}, past the last of {most:,} classes. "
                f"Classes count from 0: correct them, or {drop}."
            )
        return found[cells.codes]

    def _positions(self, names: Sequence[str], where: str, drop: str) -> list[int]:
        spelled = {name.casefold(): name for name in self.names}
        known = set(self.names)
        new = [name for name in names if name not in known]
        if new and self.given:
            raise UserError(
                f"{where} has classes that {option('classes')} lacks: "
                f"{comma_list(map(repr, new))}. Add them, or {drop}."
            )
        for name in new:
            if len(name) > 1 and name.casefold() in spelled:
                raise UserError(
                    f"{where} has the class {name!r}, which is elsewhere "
                    f"{spelled[name.casefold()]!r}. Spell it in one way."
                )
        self.names += new
        index = {name: position for position, name in enumerate(self.names)}
        return [index[name] for name in names]


class _Merge:
    """The result of merging newly read datasets into a run's stored ones."""

    def __init__(
        self,
        job: ScoreImport,
        old: RunRecord,
        stored: Mapping[str, ScoreSet],
        read: Sequence[FileDataset],
        progress: Progress,
    ) -> None:
        self._job, self._old, self._progress = job, old, progress
        self._roles: dict[str, Role] = {name: each.role for name, each in stored.items()}
        self._aliases = {n: d for n, d in old.findings.aliases.items() if d in stored}
        id_scores = {score for score, _ in stored[ID].scores} if ID in stored else set()
        self._read = _assign_roles(read, job, self._roles | self._aliases, id_scores)
        self._members = self._numbered_members()
        self._classes = self._known_classes()
        self._notes: list[str] = []
        new: dict[str, ScoreSet] = {}
        for each in map(self._as_set, self._read):
            new[each.name] = self._join(new[each.name], each, False) if each.name in new else each
        self.imported = {score for each in new.values() for score, _ in each.scores}
        self.sets = dict(stored)
        for name, each in new.items():
            self.sets[name] = self._join(stored[name], each, True) if name in stored else each
        self._higher = self._directions(new)
        self._check_kinds()

    def _numbered_members(self) -> dict[str, int]:
        """Map member names to numbers from 1: the run's members first, then new ones sorted."""
        known = self._old.findings.member_names
        found = {member_name(m) for given in self._read for _, m in given.scores if m} - {""}
        new = sorted(found - set(known), key=lambda name: (whole_number(name) or 0, name))
        if len(known) + len(new) > MAX_MEMBERS:
            raise UserError(
                f"The files name more than the limit of {MAX_MEMBERS} members. Check the column "
                "that names them."
            )
        return {name: number for number, name in enumerate([*known, *new], start=1)}

    def _known_classes(self) -> _ClassNames:
        names, given, found = list(self._old.class_names), self._job.classes, self._old.findings
        if given is not None and names and list(given) != names:
            raise UserError(
                f"The run {self._job.run!r} has the classes {comma_list(names, 10)}, in that "
                f"order. Leave out {option('classes')}, or import under another name."
            )
        fixed = given is not None or found.classes_given
        return _ClassNames(given or names, fixed, found.class_numbers)

    def _as_set(self, given: FileDataset) -> ScoreSet:
        assert given.role is not None
        where, labels, predictions = f"{given.name!r} in {given.where}", None, {}
        if given.labels and given.role != "ood":
            labels = self._classes.indices(given.labels, "label", where)
            if labels is not None and any((whole_number(t) or 0) < 0 for t in given.labels.texts):
                raise UserError(
                    f"{where} has negative labels among others, as OpenOOD marks OOD rows. If they "
                    f"do, add {column_option('ood-if-negative')}. If they are in-distribution rows "
                    "of unknown class, leave their labels empty."
                )
        for member, cells in given.predictions.items():
            found = self._classes.indices(cells, "prediction", where)
            if found is not None and (found == NO_LABEL).any():
                raise UserError(
                    f"Sample {found.argmin()} of {where} has no prediction, and others have one. "
                    f"Fill it in, or drop them with {column_option('prediction', '')}."
                )
            if found is not None:
                predictions[self._number(member)] = found
        scores = {Series(s, self._number(m)): values for (s, m), values in given.scores.items()}
        name = _stored_name(given)
        return ScoreSet(name, given.role, given.where, scores, given.names, labels, predictions)

    def _number(self, member: str | None) -> int | None:
        return self._members.get(member_name(member or ""))

    def _join(self, old: ScoreSet, new: ScoreSet, stored: bool) -> ScoreSet:
        replacing = stored and self._job.overwrite
        first = f"the run, from {old.source}" if stored else old.source
        both = f"{new.name!r} is in {first} and in {new.source}"
        remedy = f"add {option('overwrite', True)} to replace it" if stored else "leave one out"
        renamed = option("ood", {NAME: FILE})
        if old.role != new.role and not replacing:
            raise UserError(f"{both}, as {old.role} and as {new.role}. Rename it, or {remedy}.")
        if replacing:
            old = replace(
                old, scores={s: v for s, v in old.scores.items() if not new.overwrites(s)}
            )
            if not old.scores:
                return new
        try:
            new = new.in_order_of(old)
        except SampleMismatchError as why:
            lost = comma_list(
                (describe(each) for each in old.scores if not new.overwrites(each)), 100
            )
            if not replacing:
                remedy += f", which also deletes its {lost}" if stored and lost else ""
                raise UserError(
                    f"{both}, with other samples: {why}. Rename it ({renamed}), or {remedy}."
                ) from why
            text = f"{new.name!r} has other samples now, and so loses {lost}."
            self._progress.warn(text, StoreWarning)
            return new
        if conflicts := old.conflicts(new):
            raise UserError(
                f"{both}, with other values for {comma_list(map(describe, conflicts))}. Tell them "
                f"apart with {renamed}, {option('score', {NAME: HEADING})} or "
                f"{option('member', NAME)}, or {remedy}."
            )
        if not (old.names and new.names) and new.scores.keys() - old.scores.keys():
            self._notes.append("Files without sample names are matched by the order of their rows.")
        shared = [member for member in new.predictions if member in old.predictions]
        if not replacing:
            share = max(
                ((old.predictions[m] != new.predictions[m]).mean() for m in shared), default=0
            )
            if share > _MAX_CHANGED_PREDICTIONS:
                raise UserError(
                    f"{both}, and {share:.0%} of the predictions differ, as for another network or "
                    "another order of rows. Import each network under its own run name."
                )
            if share:
                self._notes.append(
                    f"{both}. {share:.1%} of the predictions differ; the first are kept."
                )
            new = replace(new, predictions={**new.predictions, **old.predictions})
        return old.joined(new)

    def _directions(self, new: Mapping[str, ScoreSet]) -> dict[str, Higher]:
        """Return each score's `higher` setting, and raise if it differs between datasets.

        Negating a score for the ID set alone could make any score look perfect.
        """
        kept = {
            series.score
            for name, each in self.sets.items()
            for series in each.scores
            if name not in new or series not in new[name].scores
        }
        higher = {s: way for s, way in self._old.settings.higher.items() if s in kept}
        for given in self._read:
            for score in dict.fromkeys(score for score, _ in given.scores):
                if higher.setdefault(score, given.higher[score]) != given.higher[score]:
                    raise UserError(
                        f"{score!r} was imported with {option('higher', higher[score])}, and "
                        f"{given.where} would join it the other way. Correct that, or import "
                        f"every dataset again with {option('overwrite', True)}."
                    )
        return higher

    def _check_kinds(self) -> None:
        """Raise if a score is both member-level and ensemble-level."""
        every = {series for each in self.sets.values() for series in each.scores}
        if mixed := sorted({score for score, m in every if m and Series(score) in every}):
            raise UserError(
                f"{comma_list(map(repr, mixed))} would be both a score of members and one without "
                "a member. Give every row its member; to make stored scores those of a member, "
                f"import them all again with {option('member', 1)} {option('overwrite', True)}."
            )

    def run(self) -> RunRecord:
        """The updated run record."""
        renamed = {p.name: p.role for p in self._read if p.role and _stored_name(p) != p.name}
        named = {given.name for given in self._read}
        findings = RunFindings(
            versions=self._old.findings.versions or versions(),
            aliases={n: d for n, d in self._aliases.items() if n not in named} | renamed,
            member_names=tuple(self._members),
            classes_given=self._classes.given,
            class_numbers=self._classes.has_numbers,
        )
        members = [Member(number) for number in self._members.values()] or [Member(1)]
        return replace(
            self._old,
            class_names=self._classes.names,
            members=members,
            settings=RunSettings(higher=self._higher),
            findings=findings,
        )

    def report(self) -> None:
        """Tell the user how the files were interpreted."""
        by_role: dict[str, dict[str, None]] = {}
        for given in self._read:
            by_role.setdefault(str(given.role), {})[f"{given.name} ({given.samples:,})"] = None
        notes = [
            "; ".join(f"{role}: {comma_list(names, 20)}" for role, names in by_role.items()) + "."
        ]
        for way, words in (("ood", "Scores"), ("id", "Negated, so that higher means more OOD")):
            if scores := [s for s in self._higher if s in self.imported and self._higher[s] == way]:
                notes.append(f"{words}: {comma_list(scores, 20)}.")
        if moved := [f"{n!r} is {m}" for n, m in self._members.items() if n != str(m)]:
            notes.append(f"Members count from 1: {comma_list(moved, 10)}.")
        for note in dict.fromkeys([*notes, *self._notes]):
            self._progress.note(note)


# Roles


def _stored_name(each: FileDataset) -> str:
    """A dataset's name in the store. ID and calibration sets are named after their role."""
    return each.role if each.role in (ID, CALIBRATION) else each.name


def _assign_roles(
    datasets: Sequence[FileDataset],
    job: ScoreImport,
    known: Mapping[str, Role],
    id_scores: Collection[str],
) -> list[FileDataset]:
    """Drop skipped datasets and give each other one its role, never inferring it from scores.

    `known` has the roles of earlier imports, by the names in their files, and `id_scores` the
    scores of the stored ID set.
    """
    names = list(dict.fromkeys(each.name for each in datasets))
    for name in [*job.roles, *job.skipped]:
        if name not in names:
            raise unknown("dataset in the files:", name, names)
    datasets = [each for each in datasets if each.name not in job.skipped]
    if not datasets:
        raise UserError(f"{option('skip')} leaves nothing to import. Skip fewer datasets.")
    stated = [job.roles.get(d.name) or d.role or _RESERVED.get(d.name.lower()) for d in datasets]
    roles = {**known, **{d.name: role for d, role in zip(datasets, stated, strict=True) if role}}
    inside = list({d.name: d for d in datasets if d.marked_ood is False and d.name not in roles})
    if len(inside) == 1 and ID not in roles.values():
        roles[inside.pop()] = "id"
    if inside:
        raise UserError(
            f"The files mark {comma_list(map(repr, inside))} as of known classes, and a run has "
            f"one ID set. Name it with {option('id', NAME)}, and give each other one "
            f"{_role_options()}."
        )
    datasets = [
        replace(d, role=role or roles.get(d.name) or ("ood" if d.marked_ood else None))
        for d, role in zip(datasets, stated, strict=True)
    ]
    of_id = {*id_scores, *(score for d in datasets if d.role == ID for score, _ in d.scores)}
    _check_rest_are_ood([each for each in datasets if each.role is None], of_id)
    datasets = [replace(each, role=each.role or "ood") for each in datasets]
    _check_roles(datasets)
    return datasets


def _check_rest_are_ood(rest: Sequence[FileDataset], id_scores: set[str]) -> None:
    """Raise unless it is safe to treat the datasets without a role as OOD."""
    alone = {d.name: d for d in rest if not id_scores & {score for score, _ in d.scores}}
    if alone:
        first = next(iter(alone.values()))
        scores = comma_list(dict.fromkeys(repr(score) for score, _ in first.scores))
        raise UserError(
            f"Nothing says which rows are ID for {scores} in {first.where}. The datasets without a "
            f"role are {comma_list(map(repr, alone), 12)}. Name the ID one with "
            f"{option('id', NAME)} or {option('id', FILE)}. If a column marks the rows, add "
            f"{column_option('dataset')}, {column_option('is-ood')} or "
            f"{column_option('ood-if-negative')}."
        )
    if doubtful := {each.name for each in rest if _ID_LIKE_NAME.fullmatch(each.name)}:
        raise UserError(
            f"By name, {comma_list(map(repr, sorted(doubtful)))} may be of known classes, and "
            f"would count as OOD. Give each {_role_options()}."
        )


def _role_options() -> str:
    return f"{comma_list(map(option, ('ood', 'shift', 'calibration')))} or {option('skip', NAME)}"


def _check_roles(datasets: Sequence[FileDataset]) -> None:
    roles: dict[str, Role | None] = {}
    renamed = option("ood", {NAME: FILE})
    for each in datasets:
        name = _stored_name(each)
        check_name("dataset", name)
        if name in _RESERVED and each.role != name:
            raise UserError(
                f"The name {name!r} is the {name} set's. Give {each.where} another: {renamed}."
            )
        if roles.setdefault(name, each.role) != each.role:
            raise UserError(
                f"{name!r} is both {roles[name]} and {each.role}. Name them apart: {renamed}."
            )
        if each.marked_ood and each.role != "ood":
            raise UserError(
                f"{each.where} marks {each.name!r} as OOD, so it cannot be the {each.role} set. "
                "Name the right dataset, or correct the marks."
            )
