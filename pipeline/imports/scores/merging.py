"""Joining imported scores to those that a run already has."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from pipeline.data.labels import whole_number
from pipeline.imports.scores.alignment import member_name
from pipeline.imports.scores.classes import Classes
from pipeline.imports.scores.datasets import FileDataset
from pipeline.imports.scores.job import HEADING, Higher, ScoreImport, column_option
from pipeline.imports.scores.roles import dataset_name, with_roles
from pipeline.imports.scores.score_sets import OtherSamplesError, ScoreSet, describe
from pipeline.progress import Progress
from pipeline.runs import MAX_MEMBERS
from pipeline.versions import versions
from store.errors import StoreWarning, UserError, listed
from store.records import ID, NO_LABEL, Member, Role, RunRecord, Series
from store.wording import FILE, NAME, option

_MOST_OTHER_PREDICTIONS = 0.2
"""Methods such as ReAct and ASH change a few of the same network's predictions."""


class Merge:
    """The run as it should stand: its stored datasets, joined with the files'."""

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
        self._aliases = {n: d for n, d in old.config.get("aliases", {}).items() if d in stored}
        id_scores = {score for score, _ in stored[ID].scores} if ID in stored else set()
        self._read = with_roles(read, job, self._roles | self._aliases, id_scores)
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
        """Members are numbered from 1 in the order of their names, after the run's own."""
        known: list[str] = self._old.config.get("member_names", [])
        found = {member_name(m) for given in self._read for _, m in given.scores if m} - {""}
        new = sorted(found - set(known), key=lambda name: (whole_number(name) or 0, name))
        if len(known) + len(new) > MAX_MEMBERS:
            raise UserError(
                f"The files name more than the limit of {MAX_MEMBERS} members. Check the column "
                "that names them."
            )
        return {name: number for number, name in enumerate([*known, *new], start=1)}

    def _known_classes(self) -> Classes:
        names, given, config = list(self._old.class_names), self._job.classes, self._old.config
        if given is not None and names and list(given) != names:
            raise UserError(
                f"The run {self._job.run!r} has the classes {listed(names, 10)}, in that order. "
                f"Leave out {option('classes')}, or import under another name."
            )
        fixed = given is not None or config.get("classes_given", False)
        return Classes(given or names, fixed, config.get("class_numbers", False))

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
        name = dataset_name(given)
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
            old = replace(old, scores={s: v for s, v in old.scores.items() if not new.displaces(s)})
            if not old.scores:
                return new
        try:
            new = new.in_order_of(old)
        except OtherSamplesError as why:
            lost = listed((describe(each) for each in old.scores if not new.displaces(each)), 100)
            if not replacing:
                remedy += f", which also deletes its {lost}" if stored and lost else ""
                raise UserError(
                    f"{both}, with other samples: {why}. Rename it ({renamed}), or {remedy}."
                ) from why
            text = f"{new.name!r} has other samples now, and so loses {lost}."
            self._progress.warn(text, StoreWarning)
            return new
        if clashes := old.clashes(new):
            raise UserError(
                f"{both}, with other values for {listed(map(describe, clashes))}. Tell them apart "
                f"with {renamed}, {option('score', {NAME: HEADING})} or {option('member', NAME)}, "
                f"or {remedy}."
            )
        if not (old.names and new.names) and new.scores.keys() - old.scores.keys():
            self._notes.append("Files without sample names are matched by the order of their rows.")
        shared = [member for member in new.predictions if member in old.predictions]
        if not replacing:
            share = max(
                ((old.predictions[m] != new.predictions[m]).mean() for m in shared), default=0
            )
            if share > _MOST_OTHER_PREDICTIONS:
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
        """One direction a score: with ID negated and OOD not, any score would look perfect."""
        kept = {
            series.score
            for name, each in self.sets.items()
            for series in each.scores
            if name not in new or series not in new[name].scores
        }
        higher = {s: way for s, way in self._old.config.get("higher", {}).items() if s in kept}
        for given in self._read:
            for score in dict.fromkeys(score for score, _ in given.scores):
                if higher.setdefault(score, given.higher[score]) != given.higher[score]:
                    raise UserError(
                        f"{score!r} was imported with {option('higher', higher[score])}, and "
                        f"{given.where} would join it the other way. Mend that, or import every "
                        f"dataset again with {option('overwrite', True)}."
                    )
        return higher

    def _check_kinds(self) -> None:
        """A score is of members or of the whole run, never both."""
        every = {series for each in self.sets.values() for series in each.scores}
        if mixed := sorted({score for score, m in every if m and Series(score) in every}):
            raise UserError(
                f"{listed(map(repr, mixed))} would be both a score of members and one without a "
                "member. Give every row its member; to make stored scores those of a member, "
                f"import them all again with {option('member', 1)} {option('overwrite', True)}."
            )

    def run(self) -> RunRecord:
        renamed = {p.name: p.role for p in self._read if dataset_name(p) != p.name}
        named = {given.name for given in self._read}
        config = {
            "versions": self._old.config.get("versions") or versions(),
            "higher": self._higher,
            "aliases": {n: d for n, d in self._aliases.items() if n not in named} | renamed,
            "member_names": list(self._members),
            "classes_given": self._classes.given,
            "class_numbers": self._classes.has_numbers,
        }
        members = [Member(number) for number in self._members.values()] or [Member(1)]
        return replace(self._old, class_names=self._classes.names, members=members, config=config)

    def tell(self) -> None:
        """Say how the files were understood."""
        by_role: dict[str, dict[str, None]] = {}
        for given in self._read:
            by_role.setdefault(str(given.role), {})[f"{given.name} ({given.samples:,})"] = None
        notes = ["; ".join(f"{role}: {listed(names, 20)}" for role, names in by_role.items()) + "."]
        for way, words in (("ood", "Scores"), ("id", "Negated, so that higher means more OOD")):
            if scores := [s for s in self._higher if s in self.imported and self._higher[s] == way]:
                notes.append(f"{words}: {listed(scores, 20)}.")
        if moved := [f"{n!r} is {m}" for n, m in self._members.items() if n != str(m)]:
            notes.append(f"Members count from 1: {listed(moved, 10)}.")
        for note in dict.fromkeys([*notes, *self._notes]):
            self._progress.note(note)
