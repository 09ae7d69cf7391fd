"""One chosen score, from the raw outputs of the members that it uses."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from pipeline.data.source import Indices
from pipeline.scores.ensemble_scores import ensemble_scores
from pipeline.scoring.member_scores import MemberScorer, prepared
from pipeline.scoring.outputs import Outputs
from store.analysis.detection_score import DetectionScore
from store.analysis.run_results import RunResults, Values
from store.db.files import SHARD
from store.display import AVERAGE, ENSEMBLE_SCORES
from store.errors import UserError

Raw = tuple[Tensor, Tensor | None]
"""One member's logits and features."""


class DetectionScorer:
    """The prediction and the score of a member, of a subset or of the whole ensemble."""

    def __init__(self, run: RunResults, choice: DetectionScore) -> None:
        self._run, self._score = run, choice.score
        self.members = [each for each in run.record.members if each.member in choice.used(run)]
        self._scorers = [MemberScorer(run.store.files, run.record, each) for each in self.members]
        self.settings = self._scorers[0].settings
        self._single = (
            None if choice.score in ENSEMBLE_SCORES else self._score.removeprefix(AVERAGE)
        )

    def __call__(self, outputs: Sequence[Raw]) -> tuple[Tensor, Tensor]:
        def of_members(name: str) -> Tensor:
            pairs = zip(self._scorers, outputs, strict=True)
            return torch.stack([scorer.score(name, *raw) for scorer, raw in pairs])

        logits = torch.stack([logits for logits, _ in outputs])
        mean = prepared(logits, self.settings.temperature).softmax(-1).mean(0)
        if self._single:
            return mean.argmax(-1), of_members(self._single).mean(0)
        joint = ensemble_scores(mean, of_members("entropy"), of_members("undef_logit"))
        return mean.argmax(-1), joint[self._score]

    def of_dataset(self, dataset: str) -> Values:
        """Every sample's score, from the stored outputs."""
        everything = np.arange(self._run.datasets[dataset].samples)
        return torch.cat([self(raw)[1] for raw in self._shards(dataset, everything)]).numpy()

    def stored(self, dataset: str, samples: Indices) -> list[Raw]:
        """Each member's stored outputs for some samples, given in ascending order."""
        return [
            (torch.cat(logits), None if features[0] is None else torch.cat(features))
            for parts in zip(*self._shards(dataset, samples), strict=True)
            for logits, features in [zip(*parts, strict=True)]
        ]

    def _shards(self, dataset: str, samples: Indices) -> Iterator[list[Raw]]:
        files, record = self._run.store.files, self._run.datasets[dataset]
        outputs = Outputs(
            files.root / (record.folder or ""), record.samples, self.settings.precision
        )
        if not outputs.complete(self.members):
            raise UserError(
                f"{files.root} lacks some members' logits of {dataset!r}. Keep that folder "
                "beside the database, or compute them with `ood-pipeline score RUN`."
            )
        featured = self._single and "features" in self._scorers[0].scores[self._single].needs
        for shard in np.unique(samples // SHARD).tolist():
            rows = samples[slice(*samples.searchsorted(outputs.span(shard)))] % SHARD
            yield [
                (
                    torch.from_numpy(outputs.read(member, shard, "logits")[rows]),
                    torch.from_numpy(outputs.read(member, shard, "features")[rows])
                    if featured
                    else None,
                )
                for member in self.members
            ]
