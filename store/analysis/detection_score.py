"""What a detector is made of: a score, and whose it is."""

from collections.abc import Sequence
from dataclasses import dataclass

from store.analysis.run_results import RunResults, Values
from store.db import subsets
from store.db.evaluation import average
from store.display import AVERAGE, ENSEMBLE_SCORES
from store.errors import UserError, listed, unknown
from store.records import Series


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
            return f"member{'s' * (len(self.members) > 1)} {', '.join(map(str, self.members))}"
        return f"member {self.member}" if self.member else "the ensemble"

    @property
    def flags(self) -> list[str]:
        """The words that name it on the command line."""
        words = ["--score", self.score]
        if self.members:
            return [*words, "--members", ",".join(map(str, self.members))]
        return [*words, "--member", str(self.member)] if self.member else words

    def used(self, run: RunResults) -> list[int]:
        """The members that must run."""
        everyone = [each.member for each in run.record.members]
        return [self.member] if self.member else list(self.members or everyone)


def choose(
    run: RunResults, score: str, member: int | None = None, members: Sequence[int] = ()
) -> DetectionScore:
    """A choice in its one canonical form, if the run has that score."""
    _check_score(run, score)
    if member is not None and members:
        raise UserError("Give --member for one member's score, or --members for a subset's.")
    count, singles = len(run.record.members), run.members(score)
    asked = sorted(members) if member is None else [member]
    if len(set(asked)) < len(asked):
        raise UserError(f"--members names a member twice: {listed(members, 20)}. Name each once.")
    if beyond := [each for each in asked if not 1 <= each <= count]:
        raise UserError(f"{run.name!r} has no member {beyond[0]}. Name one from 1 to {count}.")
    if singles and len(asked) == 1:
        choice = DetectionScore(score, asked[0])
    elif run.of_ensemble(score):
        choice = DetectionScore(score, None, tuple(asked) if 0 < len(asked) < count else None)
    elif count == 1:
        choice = DetectionScore(score, singles[0])
    else:
        mean = f", or take their mean with --score {AVERAGE}{score}"
        raise UserError(
            f"{score!r} is a score of single members. Name one with --member (1 to {count})"
            f"{mean * run.of_ensemble(AVERAGE + score)}."
        )
    if score == "mutual_information" and choice.members and len(choice.members) == 1:
        raise UserError("Mutual information needs at least two members. Name more with --members.")
    return choice


def _check_score(run: RunResults, score: str) -> None:
    if not run.labels:
        raise UserError(f"The run {run.name!r} has no scores yet. `ood-pipeline score` adds them.")
    if score not in run.labels:
        reasons = {info.score: info.left_out for info in run.store.score_info(run.name)}
        if reason := reasons.get(score.removeprefix(AVERAGE)):
            raise UserError(f"{score!r} is among the scores left out of {run.name!r}. {reason}")
        raise unknown("score", score, run.labels)


def check_scored(run: RunResults, choice: DetectionScore, dataset: str) -> None:
    """Refuse a dataset that some of the chosen members have yet to score."""
    scored = run.datasets[dataset].members
    if run.record.method != "imported-scores" and scored < max(choice.used(run)):
        raise UserError(
            f"Only {scored} of the {len(run.record.members)} members of {run.name!r} have scored "
            f"{dataset!r}. `ood-pipeline score RUN` adds the others."
        )


def stored_values(run: RunResults, choice: DetectionScore, dataset: str) -> Values | None:
    """The choice's score of every sample; None where only the logits could give a subset's."""
    check_scored(run, choice, dataset)
    if choice.members is None:
        return run.store.scores(run.name, dataset, *choice.series)
    parts = [Series(choice.score.removeprefix(AVERAGE), member) for member in choice.members]
    if choice.score.startswith(AVERAGE) and run.has(dataset, *parts):
        return average([run.store.scores(run.name, dataset, *part) for part in parts])
    if choice.score not in ENSEMBLE_SCORES or run.record.method == "imported-scores":
        raise UserError(
            f"{choice.score!r} cannot be worked out for {choice.owner} alone. Drop --members."
        )
    path = run.datasets[dataset].subsets
    kept = subsets.read(run.store.files.root / path) if path else {}
    return kept.get((choice.score, choice.members))
