"""From a dataset's stored logits and features to its scores. No network runs here."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.data.classes import Labels
from pipeline.device import CPU
from pipeline.scores.declaration import InapplicableError, Score, Step
from pipeline.scores.scorer import EnsembleScorer, members_used, prepared
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring import rounding
from pipeline.scoring.classification import Tally
from pipeline.scoring.member_scores import MemberScorer, ensemble_obstacle, ensemble_scores
from pipeline.scoring.outputs import Outputs
from pipeline.scoring.perturbed_files import read_perturbed
from store.db import subsets
from store.db.array_files import ColumnFile, write_columns
from store.db.checksums import DamagedFileError, is_intact, read_json, write_json
from store.db.evaluation import average, read_rounding, rounding_path
from store.db.files import delete
from store.display import average_name
from store.records import Classification, DatasetRows, Member, Series
from store.stats.metrics import Values

_CHUNK_VALUES = 1 << 17
_FITTED_ROWS = 256


@dataclass(frozen=True)
class MemberFindings:
    """What scoring one member found, by score."""

    left_out: dict[str, str]
    details: dict[str, str]
    disturbed: dict[str, list[float]]
    """The first samples' values, from inputs that are off by a rounding error."""


@dataclass(frozen=True)
class Derivation:
    """One dataset's scores under one recipe. Each step leaves a file, and is done only once."""

    outputs: Outputs
    labels: Labels | None
    recipe: str

    @property
    def folder(self) -> Path:
        return self.outputs.folder / "scores" / self.recipe

    @property
    def subsets(self) -> Path:
        return self.folder / "subsets.npy"

    @property
    def scratch(self) -> Path:
        """What the database will hold, and so can go once it is published."""
        return self.folder / "pending"

    def _of(self, member: Member) -> Path:
        return self.scratch / f"member-{member.member}.npy"

    def _findings(self, member: Member) -> MemberFindings:
        return MemberFindings(**read_json(self._of(member).with_suffix(".findings")))

    def _columns(self, path: Path) -> dict[str, Values]:
        """Pending scores, which this command has written or else has checked."""
        columns = ColumnFile(path, self.outputs.samples)
        return dict(zip(columns.names, columns.unverified, strict=True))

    def has_subsets(self, members: int) -> bool:
        """Whether the files that outlast publishing are whole."""
        try:
            columns = subsets.SubsetScores(self.subsets, self.outputs.samples, members).columns
            columns.verify()
        except DamagedFileError:
            return False
        return not columns.has_checksums or is_intact(read_rounding, self.subsets)

    def discard_damaged(self, members: Sequence[Member]) -> None:
        """Check what a killed command left pending, so that only whole steps count as done."""

        def verify(columns: Path, notes: Path) -> None:
            ColumnFile(columns, self.outputs.samples).verify()
            read_json(notes)

        joint = self.scratch / "ensemble.npy"
        steps = {self._of(each): self._of(each).with_suffix(".findings") for each in members}
        for columns, notes in (steps | {joint: self.scratch / "classification.json"}).items():
            if not is_intact(verify, columns, notes):
                delete(columns)
        if joint.exists() and not self.has_subsets(len(members)):
            delete(joint)

    def has_member(self, member: Member) -> bool:
        return self._of(member).exists()

    def score_member(self, scorer: MemberScorer) -> None:
        """Every score of one member that applies to it."""
        member, device = scorer.member, scorer.device
        left_out = {n: why for n, score in scorer.scores.items() if (why := scorer.obstacle(score))}
        wanted = {name: score for name, score in scorer.scores.items() if name not in left_out}
        needs = {need for score in wanted.values() for need in score.needs}
        outputs = [(member, kind) for kind in ("logits", "features") if kind in needs | {"logits"}]
        perturbed: dict[Step, Values] = {
            step: read_perturbed(self.outputs, member, step, scorer.settings)
            for score in wanted.values()
            for step in score.perturbations
        }
        given = perturbed | self._of_same_features(scorer)
        with write_columns(self._of(member), self.outputs.samples) as columns:
            for rows, (logits, *features) in self._chunks(outputs, "fit" in needs, device):
                known = {step: torch.tensor(v[rows], device=device) for step, v in given.items()}
                batch, chunk = scorer.batch(logits, features[0] if features else None, known), {}
                for name, score in list(wanted.items()):
                    try:
                        chunk[name] = batch(score).cpu().numpy()
                    except InapplicableError as why:
                        left_out[name] = f"For member {member.member}: {why}"
                        del wanted[name]
                columns.append(chunk)
            _, first = next(self._chunks(outputs))
            logits, moved = rounding.disturbed(member, *first)
            known = {
                step: torch.tensor(v[: len(logits)], device=device) for step, v in perturbed.items()
            }
            batch = scorer.batch(
                logits.to(device), None if moved is None else moved.to(device), known
            )
            findings = MemberFindings(
                left_out,
                {name: text for name, score in wanted.items() if (text := scorer.detail(score))},
                {name: batch(score).tolist() for name, score in wanted.items()},
            )
            write_json(self._of(member).with_suffix(".findings"), vars(findings))

    def _of_same_features(self, scorer: MemberScorer) -> dict[Step, Values]:
        """The scores of the features alone, if a member on the same backbone has them already."""
        if scorer.sibling is None:
            return {}
        return {
            scorer.scores[name]: values
            for name, values in self._columns(self._of(scorer.sibling)).items()
            if not scorer.scores[name].needs & {"logits", "head", "member", "images"}
        }

    def score_ensemble(self, members: Sequence[Member], settings: ScoreSettings) -> None:
        """The ensemble's scores, those of its subsets, the predictions, and their errors."""
        target, samples = self.scratch / "ensemble.npy", self.outputs.samples
        if target.exists() and rounding_path(self.subsets).exists():
            return
        singles = [self._columns(self._of(member)) for member in members]
        shared = [name for name in singles[0] if all(name in each for each in singles)]
        left_out = self.left_out(members)
        scores = [
            score
            for score in ensemble_scores(settings, len(members))
            if not ensemble_obstacle(score, settings, left_out)
        ]
        owners = [*(member.member for member in members), None]
        tallies = [Tally(owner) for owner in owners]
        chosen = subsets.choose(len(members), settings.nested_subsets)
        with write_columns(target, samples) as whole, write_columns(self.subsets, samples) as parts:
            for rows, arrays in self._chunks([(member, "logits") for member in members]):
                logits = prepared(torch.stack(arrays), settings.temperature)
                p = logits.softmax(-1)
                own = {name: [each[name][rows] for each in singles] for name in shared}
                found = _of_subsets(scores, settings, logits, p, own, chosen)
                chunk = {average_name(name): average(values) for name, values in own.items()}
                chunk |= found.pop(chosen[-1])
                if not rows.start:
                    self._measure_rounding(members, scores, settings, arrays, own, chunk)
                everyone = [*p, p.mean(0)]
                for owner, probabilities in zip(owners, everyone, strict=True):
                    confidence, prediction = probabilities.max(-1)
                    chunk[f"prediction {owner}"] = prediction.numpy()
                    chunk[f"confidence {owner}"] = confidence.numpy()
                whole.append(chunk)
                parts.append({(n, s): v for s, values in found.items() for n, v in values.items()})
                if self.labels is not None:
                    _count(tallies, logits, everyone, torch.tensor(self.labels[rows]).long())
            results = [asdict(result) for tally in tallies if (result := tally.result())]
            write_json(self.scratch / "classification.json", results)

    def _measure_rounding(
        self,
        members: Sequence[Member],
        scores: list[Score],
        settings: ScoreSettings,
        logits: list[Tensor],
        own: dict[str, list[Values]],
        joint: dict[str, Values],
    ) -> None:
        """Keep how far each score of the first samples moves when its inputs are disturbed."""
        findings = [self._findings(member).disturbed for member in members]
        moved = {name: [np.array(each[name]) for each in findings] for name in own}
        rows: list[tuple[str, int | None, float]] = []
        for name, values in own.items():
            errors = list(map(rounding.error, values, moved[name]))
            rows += [(name, m.member, error) for m, error in zip(members, errors, strict=True)]
            rows.append((average_name(name), None, sum(errors) / len(errors)))
        disturbed = [rounding.disturbed(*each)[0] for each in zip(members, logits, strict=True)]
        z = prepared(torch.stack(disturbed), settings.temperature)
        subset = tuple(range(1, len(members) + 1))
        found = _of_subsets(scores, settings, z, z.softmax(-1), moved, [subset])[subset]
        rows += [(name, None, rounding.error(joint[name], v)) for name, v in found.items()]
        write_json(rounding_path(self.subsets), rows)

    def left_out(self, members: Sequence[Member]) -> dict[str, str]:
        """The member scores that some member lacks, with the first such member's reason."""
        return {n: why for m in reversed(members) for n, why in self._findings(m).left_out.items()}

    def details(self, members: Sequence[Member]) -> dict[str, str]:
        """What fitting chose for some scores, for the first member."""
        return self._findings(members[0]).details

    def rows(self, members: Sequence[Member]) -> DatasetRows:
        """The finished results, mapped from their files, without the samples."""
        singles = {member.member: self._columns(self._of(member)) for member in members}
        joint: dict[str, Any] = self._columns(self.scratch / "ensemble.npy")
        owners = [*singles, None]
        predictions = {owner: joint.pop(f"prediction {owner}") for owner in owners}
        confidences = {owner: joint.pop(f"confidence {owner}") for owner in owners}
        names = [name for name in singles[members[0].member] if average_name(name) in joint]
        scores = {Series(n, m): columns[n] for n in names for m, columns in singles.items()}
        scores |= {Series(name): values for name, values in joint.items()}
        errors = [Classification(**row) for row in read_json(self.scratch / "classification.json")]
        return DatasetRows(None, scores, predictions, confidences, errors)

    def _chunks(
        self, wanted: Sequence[tuple[Member, str]], fitted: bool = False, device: torch.device = CPU
    ) -> Iterator[tuple[slice, list[Tensor]]]:
        """Rows of the outputs, on a device. For the CPU, few enough to stay in its cache."""
        for shard in self.outputs.shards:
            start, stop = self.outputs.span(shard)
            arrays = [torch.from_numpy(self.outputs.read(m, shard, kind)) for m, kind in wanted]
            size = max(16, _CHUNK_VALUES // arrays[0].shape[1])
            size = min(size, _FITTED_ROWS) if fitted else size
            if device.type != "cpu":
                arrays, size = [array.to(device) for array in arrays], stop - start
            for first in range(0, stop - start, size):
                rows = slice(start + first, min(start + first + size, stop))
                yield rows, [array[first : first + size] for array in arrays]


def _of_subsets(
    scores: list[Score],
    settings: ScoreSettings,
    logits: Tensor,
    p: Tensor,
    own: dict[str, list[Values]],
    chosen: list[subsets.Subset],
) -> dict[subsets.Subset, dict[str, Values]]:
    used = {name for score in scores for name in members_used(score)}
    of_members = {name: torch.from_numpy(np.stack(own[name])) for name in used}
    needs = {need for score in scores for need in score.needs}
    stacked = {n: v for n, v in {"logits": logits, "probabilities": p}.items() if n in needs}
    sums: dict[subsets.Subset, Tensor] = {}
    found = {}
    for subset in chosen:
        rows = [member - 1 for member in subset]
        # Smaller subsets come first, so most sums are one addition away from an earlier one.
        earlier = sums.get(subset[:-1])
        sums[subset] = p[rows].sum(0) if earlier is None else earlier + p[rows[-1]]
        inputs = {name: values[rows] for name, values in stacked.items()}
        inputs["mean_probabilities"] = sums[subset] / len(rows)
        scorer = EnsembleScorer(settings, inputs, {n: v[rows] for n, v in of_members.items()})
        found[subset] = {s.name: scorer(s).numpy() for s in scores if len(rows) >= s.least_members}
    return found


def _count(tallies: list[Tally], logits: Tensor, everyone: list[Tensor], labels: Tensor) -> None:
    at_label = labels.clamp(min=0).expand(len(logits), -1)[..., None]
    log_p = logits.log_softmax(-1).gather(-1, at_label)[..., 0]
    of_ensemble = log_p.logsumexp(0) - math.log(len(logits))
    for tally, p, log_p_label in zip(tallies, everyone, [*log_p, of_ensemble], strict=True):
        tally.add(p, log_p_label, labels)
