"""What a detector is made of: a score, and whose it is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from store.analysis.next_steps import adding
from store.analysis.run_results import RunResults
from store.db.checksums import DamagedFileError
from store.display import with_remedy
from store.errors import UserError, listed, unknown
from store.records import Series
from store.wording import option

if TYPE_CHECKING:
    from store.stats.metrics import Values


@dataclass(frozen=True)
class DetectionScore:
    """A score of one member, of a subset of the members, or of them all."""

    score: str
    member: int | None = None
    members: tuple[int, ...] | None = None

    @property
    def series(self) -> Series:
        return Series(self.score, self.member)

    @property
    def owner(self) -> str:
        """Whose score it is, in words."""
        if self.members:
            noun = "members" if len(self.members) > 1 else "member"
            return f"{noun} {', '.join(map(str, self.members))}"
        return f"member {self.member}" if self.member else "the ensemble"

    def used(self, run: RunResults) -> list[int]:
        """The members that must run."""
        everyone = [each.member for each in run.record.members]
        return [self.member] if self.member else list(self.members or everyone)


def resolve_score(
    run: RunResults, score: str, member: int | None = None, members: Sequence[int] = ()
) -> DetectionScore:
    """The one canonical form of a score and its members, if the run has that score."""
    _check_score(run, score)
    if member is not None and members:
        raise UserError(
            f"Give {option('member')} for one member or {option('members')} for a subset, not both."
        )
    count, singles = len(run.record.members), run.members(score)
    asked = sorted(members) if member is None else [member]
    if len(set(asked)) < len(asked):
        raise UserError(
            f"{option('members')} names a member twice: {listed(members, 20)}. Name each once."
        )
    if beyond := [each for each in asked if not 1 <= each <= count]:
        raise UserError(f"{run.name!r} has no member {beyond[0]}. Name one from 1 to {count}.")
    if singles and len(asked) == 1:
        detection = DetectionScore(score, asked[0])
    elif run.of_ensemble(score):
        detection = DetectionScore(score, None, tuple(asked) if 0 < len(asked) < count else None)
    elif count == 1:
        detection = DetectionScore(score, singles[0])
    else:
        remedy = f"Name one with {option('member')} (1 to {count})"
        if mean := run.average_of(score):
            remedy += f", or take their mean with {option('score', mean)}"
        raise UserError(f"{score!r} is a score of single members. {remedy}.")
    return detection


def _check_score(run: RunResults, score: str) -> None:
    if not run.labels:
        raise UserError(
            f"The run {run.name!r} has no scores yet. `{adding(run.record, 'id')}` adds them."
        )
    if score not in run.labels:
        info = run.info.get(run.averaged(score) or score)
        if info and info.left_out:
            reason = with_remedy(info.left_out)
            raise UserError(f"{score!r} is among the scores left out of {run.name!r}. {reason}")
        raise unknown("score", score, run.labels)


def check_scored(run: RunResults, detection: DetectionScore, dataset: str) -> None:
    """Refuse a dataset that some of the chosen members have yet to score."""
    scored = run.datasets[dataset].members
    if run.record.method != "imported-scores" and scored < max(detection.used(run)):
        raise UserError(
            f"Only {scored} of the {len(run.record.members)} members of {run.name!r} have scored "
            f"{dataset!r}. `{adding(run.record)}` adds the others."
        )


def stored_values(run: RunResults, detection: DetectionScore, dataset: str) -> "Values | None":
    """Every sample's score; None where only the logits could give a subset's."""
    from store.db.evaluation import average
    from store.db.subsets import SubsetScores

    check_scored(run, detection, dataset)
    if detection.members is None:
        return run.store.scores(run.name, dataset, *detection.series)
    averaged = run.averaged(detection.score)
    parts = [Series(averaged or "", member) for member in detection.members]
    if averaged and run.has(dataset, *parts):
        return average([run.store.scores(run.name, dataset, *part) for part in parts])
    if averaged or run.record.method == "imported-scores":
        raise UserError(
            f"{detection.score!r} cannot be worked out for {detection.owner} alone. "
            f"Drop {option('members')}."
        )
    stored = run.datasets[dataset]
    if stored.subsets is None:
        return None
    try:
        kept = SubsetScores(run.store.files.root / stored.subsets, stored.samples, stored.members)
        return kept.get(detection.score, detection.members)
    except DamagedFileError as error:
        raise error.of_run(run.name) from error
