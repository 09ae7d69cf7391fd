"""The score that a detector uses, computed from its members' logits and features."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.data.source import Indices
from pipeline.scoring.damage.remedies import naming_the_remedy
from pipeline.scoring.member_scores import MemberScorer
from pipeline.scoring.outputs import Outputs, backbone_key
from pipeline.scoring.portable import JointScorer, Raw, RecordingScorer, saved_scorer
from store.analysis.detection_score import DetectionScore, check_scored
from store.analysis.run_results import RunResults
from store.db.files import SHARD
from store.records import Member
from store.stats.metrics import Values

__all__ = ["DetectionScorer", "Raw"]


class DetectionScorer:
    """The prediction and the score of a member, of a subset or of the whole ensemble.

    It writes nothing: fitted state that the store lacks is derived in memory.
    """

    def __init__(self, run: RunResults, choice: DetectionScore) -> None:
        self._run, name = run, run.averaged(choice.score) or choice.score
        self._choice = choice
        self.members = [each for each in run.record.members if each.member in choice.used(run)]
        firsts: dict[str, MemberScorer] = {}
        self._scorers = []
        for member in self.members:
            backbone = backbone_key(member, "")
            scorer = MemberScorer(
                run.store.files, run.record, member, firsts.get(backbone), only=name
            )
            firsts.setdefault(backbone, scorer)
            self._scorers.append(RecordingScorer(scorer))
        self.settings = self._scorers[0].settings
        self._joint = JointScorer(name, self._scorers)

    def __call__(self, outputs: Sequence[Raw]) -> tuple[Tensor, Tensor]:
        with naming_the_remedy(self._run.record):  # which may have to fit
            return self._joint(outputs)

    def saved(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The description and tensors for `restored_scorer`. Call the scorer once first."""
        return saved_scorer(self._joint.score.name, self._scorers)

    def of_dataset(self, dataset: str) -> Values:
        """Every sample's score, from the stored outputs."""
        return torch.cat([self(raw)[1] for raw in self._all_shards(dataset)]).numpy()

    def predictions_of(self, dataset: str) -> NDArray[np.int64]:
        """Every sample's predicted class, from the stored outputs."""
        shards = self._all_shards(dataset)
        return torch.cat([self._joint.predictions(raw) for raw in shards]).numpy()

    def stored(self, dataset: str, samples: Indices) -> list[Raw]:
        """Each member's stored outputs for some samples, given in ascending order."""
        found = []
        for shards in zip(*self._shards(dataset, samples), strict=True):
            logits, features = zip(*shards, strict=True)
            found.append((torch.cat(logits), None if features[0] is None else torch.cat(features)))
        return found

    def _all_shards(self, dataset: str) -> Iterator[list[Raw]]:
        return self._shards(dataset, np.arange(self._run.datasets[dataset].samples))

    def _shards(self, dataset: str, samples: Indices) -> Iterator[list[Raw]]:
        run, record = self._run.record, self._run.datasets[dataset]
        check_scored(self._run, self._choice, dataset)
        folder = self._run.store.files.root / (record.folder or "")
        outputs = Outputs(folder, record.samples, self.settings.precision, len(run.class_names))

        def read(member: Member, shard: int, name: str) -> Tensor:
            rows = samples[slice(*samples.searchsorted(outputs.span(shard)))] % SHARD
            with naming_the_remedy(run, record):
                return torch.from_numpy(outputs.read(member, shard, name)[rows])

        features = "features" in self._joint.score.needs
        for shard in np.unique(samples // SHARD).tolist():
            yield [
                (read(each, shard, "logits"), read(each, shard, "features") if features else None)
                for each in self.members
            ]
