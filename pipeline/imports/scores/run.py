"""Making a run of scores that were computed elsewhere, or adding to one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from pipeline.data.labels import whole_number
from pipeline.imports.scores.classes import Classes
from pipeline.imports.scores.doubts import about_metrics, about_sets
from pipeline.imports.scores.files import read_pieces
from pipeline.imports.scores.job import Higher, ImportJob
from pipeline.imports.scores.pieces import Piece
from pipeline.imports.scores.roles import dataset_name, with_roles
from pipeline.imports.scores.sets import OtherSamplesError, ScoreSet, describe
from pipeline.imports.scores.tables import member_name
from pipeline.progress import Progress
from pipeline.runs import check_name, owning, publishing
from pipeline.training.settings import MAX_MEMBERS
from pipeline.versions import versions
from store.db.files import Files
from store.db.reader import Store, find_run
from store.display import AVERAGE
from store.errors import UserError, listed
from store.records import ID, NO_LABEL, Dataset, Member, Role, RunRecord, ScoreInfo, Series

METHOD = "imported-scores"


def import_scores(job: ImportJob, files: Files, progress: Progress) -> list[str]:
    """Add datasets and scores to an imported run, or make one. Returns the changed datasets."""
    check_name("run", job.run)
    _existing(files, job.run)
    pieces = read_pieces(job, progress)
    with owning(files, job.run, progress):
        old, datasets, sets = _existing(files, job.run), list[Dataset](), {}
        if old:
            with Store.open(files.database) as store:
                datasets = store.datasets(job.run)
                sets = {d.dataset: ScoreSet.stored(store, job.run, d) for d in datasets}
        plan = _Plan(job, old or RunRecord(job.run, METHOD, [], []), sets, pieces, progress)
        run = plan.run()
        ready = [each.to_store(len(run.members)) for each in plan.sets.values()]
        changed = [(dataset, rows) for dataset, rows in ready if dataset not in datasets]
        if not changed and run == old:
            return []
        with publishing(files, job.run) as writer:
            writer.put_run(run)
            for dataset, rows in changed:
                writer.put_dataset(job.run, dataset, rows)
            writer.put_score_info(job.run, _score_info(run.config["higher"]))
        with Store.open(files.database) as store:
            doubts = about_metrics(store.metrics(job.run), plan.imported)
    plan.tell()
    for warning in [*about_sets(list(plan.sets.values()), len(run.members)), *doubts]:
        progress.warn(warning)
    if dropped := writer.dropped_thresholds:
        progress.warn(
            f"The scores behind the thresholds of {listed(dropped)} changed: recalibrate."
        )
    return [dataset.dataset for dataset, _ in changed]


def _existing(files: Files, name: str) -> RunRecord | None:
    run = find_run(files.database, name)
    if run is not None and run.method != METHOD:
        raise UserError(
            f"The run {name!r} has the method {run.method}, and computes its own scores. Import "
            "these under another name, or first drop it with `ood-pipeline remove`."
        )
    return run


def _score_info(higher: Mapping[str, Higher]) -> list[ScoreInfo]:
    # An average takes its words from its members' score.
    own = [s for s in higher if not s.startswith(AVERAGE) or s.removeprefix(AVERAGE) not in higher]
    return [ScoreInfo(s, f"{s} (negated)" if higher[s] == "id" else s) for s in own]


class _Plan:
    """The run as it should stand: its stored datasets, joined with the files'."""

    def __init__(
        self,
        job: ImportJob,
        old: RunRecord,
        stored: Mapping[str, ScoreSet],
        pieces: Sequence[Piece],
        progress: Progress,
    ) -> None:
        self._job, self._old, self._progress = job, old, progress
        self._roles: dict[str, Role] = {name: each.role for name, each in stored.items()}
        self._aliases = {n: d for n, d in old.config.get("aliases", {}).items() if d in stored}
        id_scores = {score for score, _ in stored[ID].scores} if ID in stored else set()
        self._pieces = with_roles(pieces, job, self._roles | self._aliases, id_scores)
        self._members = self._numbered_members()
        self._classes = self._known_classes()
        self._notes: list[str] = []
        new: dict[str, ScoreSet] = {}
        for each in map(self._as_set, self._pieces):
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
        found = {member_name(m) for piece in self._pieces for _, m in piece.scores if m} - {""}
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
                "Leave out --classes, or import under another name."
            )
        fixed = given is not None or config.get("classes_given", False)
        return Classes(given or names, fixed, config.get("class_numbers", False))

    def _as_set(self, piece: Piece) -> ScoreSet:
        assert piece.role is not None
        where, labels, predictions = f"{piece.name!r} in {piece.path}", None, {}
        if piece.labels and piece.role != "ood":
            labels = self._classes.indices(piece.labels, "label", where)
            if any((whole_number(text) or 0) < 0 for text in piece.labels.texts):
                self._progress.warn(
                    f"Negative labels of {where} count as unknown, and their rows as "
                    f"{piece.role}. If they mark OOD rows, add --column ood-if-negative=HEADING."
                )
        for member, cells in piece.predictions.items():
            found = self._classes.indices(cells, "prediction", where)
            if found is not None and (found == NO_LABEL).any():
                raise UserError(
                    f"Sample {found.argmin()} of {where} has no prediction, and others have one. "
                    "Fill it in, or drop them with --column prediction=."
                )
            if found is not None:
                predictions[self._number(member)] = found
        scores = {Series(s, self._number(m)): values for (s, m), values in piece.scores.items()}
        source = str(piece.path).encode(errors="surrogateescape").decode(errors="backslashreplace")
        name = dataset_name(piece)
        return ScoreSet(name, piece.role, source, scores, piece.names, labels, predictions)

    def _number(self, member: str | None) -> int | None:
        return self._members.get(member_name(member or ""))

    def _join(self, old: ScoreSet, new: ScoreSet, stored: bool) -> ScoreSet:
        replacing = stored and self._job.overwrite
        both = f"{new.name!r} is in {'the run, from ' * stored}{old.source} and in {new.source}"
        remedy = "add --overwrite to replace it" if stored else "leave one file out"
        if old.role != new.role and not replacing:
            raise UserError(f"{both}, as {old.role} and as {new.role}. Rename it, or {remedy}.")
        if replacing:
            old = replace(old, scores={s: v for s, v in old.scores.items() if not new.displaces(s)})
            if not old.scores:
                return new
        try:
            new = new.in_order_of(old)
        except OtherSamplesError as why:
            if not replacing:
                raise UserError(
                    f"{both}, with other samples: {why}. Name them apart with NAME=FILE, or "
                    f"{remedy}."
                ) from why
            lost = listed(map(describe, old.scores))
            self._progress.warn(f"{new.name!r} has other samples now, and so loses {lost}.")
            return new
        if clashes := old.clashes(new):
            raise UserError(
                f"{both}, with other values for {listed(map(describe, clashes))}. Tell them apart "
                f"with NAME=FILE, --score NAME=HEADING or --member NAME, or {remedy}."
            )
        if not (old.names and new.names) and new.scores.keys() - old.scores.keys():
            self._notes.append("Files without sample names are matched by the order of their rows.")
        shared = [member for member in new.predictions if member in old.predictions]
        if not replacing:
            if any((old.predictions[m] != new.predictions[m]).any() for m in shared):
                self._progress.warn(f"{both}, with other predictions. The first are kept.")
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
        for piece in self._pieces:
            for score in dict.fromkeys(score for score, _ in piece.scores):
                if higher.setdefault(score, piece.higher[score]) != piece.higher[score]:
                    raise UserError(
                        f"{score!r} was imported with --higher {higher[score]}, and {piece.path} "
                        f"would join it with --higher {piece.higher[score]}. Mend the flag, or "
                        "import every dataset again with --overwrite."
                    )
        return higher

    def _check_kinds(self) -> None:
        """A score is of members or of the whole run, never both."""
        every = {series for each in self.sets.values() for series in each.scores}
        if mixed := sorted({score for score, m in every if m and Series(score) in every}):
            raise UserError(
                f"{listed(map(repr, mixed))} would be both a score of members and one without a "
                "member. Give every row its member; to make stored scores those of a member, "
                "import them all again with --member 1 --overwrite."
            )

    def run(self) -> RunRecord:
        renamed = {p.name: p.role for p in self._pieces if dataset_name(p) != p.name}
        named = {piece.name for piece in self._pieces}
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
        for piece in self._pieces:
            by_role.setdefault(str(piece.role), {})[f"{piece.name} ({piece.samples:,})"] = None
        notes = ["; ".join(f"{role}: {listed(names, 20)}" for role, names in by_role.items()) + "."]
        for way, words in (("ood", "Scores"), ("id", "Negated, so that higher means more OOD")):
            if scores := [s for s in self._higher if s in self.imported and self._higher[s] == way]:
                notes.append(f"{words}: {listed(scores, 20)}.")
        if moved := [f"{n!r} is {m}" for n, m in self._members.items() if n != str(m)]:
            notes.append(f"Members count from 1: {listed(moved, 10)}.")
        for note in dict.fromkeys([*notes, *self._notes]):
            self._progress.note(note)
