"""From a dataset's stored logits and features to its scores. No network runs here."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.data.classes import Labels
from pipeline.scores.ensemble_scores import ensemble_scores
from pipeline.scores.fit import InapplicableError
from pipeline.scoring.classification import Tally
from pipeline.scoring.columns import (
    Values,
    read_columns,
    read_json,
    write_columns,
    write_json,
)
from pipeline.scoring.member_scores import MemberScorer, prepared
from pipeline.scoring.outputs import Outputs
from store.db import subsets
from store.db.evaluation import average
from store.display import AVERAGE
from store.records import Classification, DatasetRows, Member, Series

_CHUNK_VALUES = 1 << 17
_FITTED_ROWS = 256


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

    def has_member(self, member: Member) -> bool:
        return self._of(member).exists()

    def score_member(self, scorer: MemberScorer) -> None:
        """Every score of one member that applies to it."""
        member = scorer.member
        left_out = {n: why for n, score in scorer.scores.items() if (why := scorer.obstacle(score))}
        wanted = [name for name in scorer.scores if name not in left_out]
        needs = {need for name in wanted for need in scorer.scores[name].needs}
        kinds = ["logits", "features"] if "features" in needs else ["logits"]
        with write_columns(self._of(member), self.outputs.samples) as columns:
            for _, arrays in self._chunks([(member, kind) for kind in kinds], "fit" in needs):
                features, chunk = arrays[1] if len(arrays) > 1 else None, {}
                for name in [name for name in wanted if name not in left_out]:
                    try:
                        chunk[name] = scorer.score(name, arrays[0], features).numpy()
                    except InapplicableError as why:
                        left_out[name] = f"For member {member.member}: {why}"
                columns.append(chunk)
            write_json(self._of(member).with_suffix(".left-out"), left_out)

    def score_ensemble(self, members: Sequence[Member], temperature: float) -> None:
        """The ensemble's scores, those of its subsets, the predictions, and their errors."""
        target, samples = self.scratch / "ensemble.npy", self.outputs.samples
        if target.exists() and self.subsets.exists():
            return
        singles = [read_columns(self._of(member)) for member in members]
        shared = [name for name in singles[0] if all(name in each for each in singles)]
        owners = [*(member.member for member in members), None]
        tallies = [Tally(owner) for owner in owners]
        chosen = subsets.choose(len(members))
        with write_columns(target, samples) as whole, write_columns(self.subsets, samples) as parts:
            for rows, arrays in self._chunks([(member, "logits") for member in members]):
                logits = prepared(torch.stack(arrays), temperature)
                p = logits.softmax(-1)
                own = {name: [each[name][rows] for each in singles] for name in shared}
                found = _of_subsets(p, own, chosen)
                chunk = {AVERAGE + name: average(values) for name, values in own.items()}
                chunk |= found.pop(chosen[-1])
                everyone = [*p, p.mean(0)]
                for owner, probabilities in zip(owners, everyone, strict=True):
                    confidence, prediction = probabilities.max(-1)
                    chunk[f"prediction {owner}"] = prediction.numpy()
                    chunk[f"confidence {owner}"] = confidence.numpy()
                whole.append(chunk)
                parts.append({(n, s): v for s, scores in found.items() for n, v in scores.items()})
                if self.labels is not None:
                    _count(tallies, logits, everyone, torch.tensor(self.labels[rows]).long())
            results = [asdict(result) for tally in tallies if (result := tally.result())]
            write_json(self.scratch / "classification.json", results)

    def left_out(self, members: Sequence[Member]) -> dict[str, str]:
        """The scores that some member lacks, with the first such member's reason."""
        reasons: dict[str, str] = {}
        for member in reversed(members):
            reasons |= read_json(self._of(member).with_suffix(".left-out"))
        return reasons

    def rows(self, members: Sequence[Member]) -> DatasetRows:
        """The finished results, mapped from their files, without the samples."""
        singles = {member.member: read_columns(self._of(member)) for member in members}
        joint: dict[str, Any] = read_columns(self.scratch / "ensemble.npy")
        owners = [*singles, None]
        predictions = {owner: joint.pop(f"prediction {owner}") for owner in owners}
        confidences = {owner: joint.pop(f"confidence {owner}") for owner in owners}
        names = [name for name in singles[members[0].member] if AVERAGE + name in joint]
        scores = {Series(n, m): columns[n] for n in names for m, columns in singles.items()}
        scores |= {Series(name): values for name, values in joint.items()}
        errors = [Classification(**row) for row in read_json(self.scratch / "classification.json")]
        return DatasetRows(None, scores, predictions, confidences, errors)

    def _chunks(
        self, wanted: list[tuple[Member, str]], fitted: bool = False
    ) -> Iterator[tuple[slice, list[Tensor]]]:
        """Rows of the outputs, few enough that the arithmetic on them stays in the cache."""
        for shard in self.outputs.shards:
            start, stop = self.outputs.span(shard)
            arrays = [torch.from_numpy(self.outputs.read(m, shard, kind)) for m, kind in wanted]
            size = max(16, _CHUNK_VALUES // arrays[0].shape[1])
            size = min(size, _FITTED_ROWS) if fitted else size
            for first in range(0, stop - start, size):
                rows = slice(start + first, min(start + first + size, stop))
                yield rows, [array[first : first + size] for array in arrays]


def _of_subsets(
    p: Tensor, own: dict[str, list[Values]], chosen: list[subsets.Subset]
) -> dict[subsets.Subset, dict[str, NDArray[Any]]]:
    entropies, undef = (torch.from_numpy(np.stack(own[n])) for n in ("entropy", "undef_logit"))
    sums: dict[subsets.Subset, Tensor] = {}
    found = {}
    for subset in chosen:
        rows = [member - 1 for member in subset]
        # Smaller subsets come first, so most sums are one addition away from an earlier one.
        earlier = sums.get(subset[:-1])
        sums[subset] = p[rows].sum(0) if earlier is None else earlier + p[rows[-1]]
        scores = ensemble_scores(sums[subset] / len(rows), entropies[rows], undef[rows])
        found[subset] = {name: values.numpy() for name, values in scores.items()}
    return found


def _count(tallies: list[Tally], logits: Tensor, everyone: list[Tensor], labels: Tensor) -> None:
    at_label = labels.clamp(min=0).expand(len(logits), -1)[..., None]
    log_p = logits.log_softmax(-1).gather(-1, at_label)[..., 0]
    of_ensemble = log_p.logsumexp(0) - math.log(len(logits))
    for tally, p, log_p_label in zip(tallies, everyone, [*log_p, of_ensemble], strict=True):
        tally.add(p, log_p_label, labels)
