"""The score that a detector uses, computed from its members' logits and features."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.data.source import Indices
from pipeline.scores.declaration import Fitted
from pipeline.scores.fit import Fit, Head
from pipeline.scores.scorer import EnsembleScorer, OutputScorer, members_used
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.custom import load_custom
from pipeline.scoring.member_scores import MemberScorer, state_key
from pipeline.scoring.outputs import Outputs, backbone_key, with_repair_hint
from store.analysis.run_results import RunResults
from store.analysis.thresholds import DetectionScore, check_scored
from store.db.files import SHARD
from store.errors import UserError
from store.records import Member
from store.stats.metrics import Values

Raw = tuple[Tensor, Tensor | None]
"""One member's logits and features."""

_OF_THE_RUN = {"fit", "in_training", "custom", "tuned_on", "tuned", "nested_subsets"}


class JointScorer:
    """Some members' prediction, and their ensemble score or their mean of a member score."""

    def __init__(self, name: str, scorers: Sequence[OutputScorer]) -> None:
        self._scorers, self._settings = scorers, scorers[0].settings
        self.score = scorers[0].scores.get(name) or self._settings.built_in[name]

    def __call__(self, outputs: Sequence[Raw]) -> tuple[Tensor, Tensor]:
        if self.score.perturbations:
            raise UserError(
                f"The score {self.score.name!r} cannot be exported: it takes a gradient through "
                "the network for every image, and a bundle's program runs only forwards. "
                "Calibrate and export another score."
            )
        pairs = list(zip(self._scorers, outputs, strict=True))
        of_members = {
            name: torch.stack([scorer.batch(*raw)(scorer.scores[name]) for scorer, raw in pairs])
            for name in members_used(self.score)
        }
        ensemble = EnsembleScorer.of_logits(self._settings, [z for z, _ in outputs], of_members)
        values, prediction = ensemble(self.score), ensemble.inputs["mean_probabilities"].argmax(-1)
        return prediction, values.mean(0) if self.score.level == "member" else values

    def predictions(self, outputs: Sequence[Raw]) -> Tensor:
        return self._probabilities(outputs).argmax(-1)

    def confidences(self, outputs: Sequence[Raw]) -> Tensor:
        return self._probabilities(outputs).amax(-1)

    def _probabilities(self, outputs: Sequence[Raw]) -> Tensor:
        ensemble = EnsembleScorer.of_logits(self._settings, [z for z, _ in outputs], {})
        return ensemble.inputs["mean_probabilities"]


class _Watched:
    """Stands for an object, and notes the attributes that are read."""

    def __init__(self, target: object, read: dict[str, Any]) -> None:
        self._target, self._read = target, read

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._target, name)
        if isinstance(value, Tensor | int | float):
            self._read[name] = value
        return value


class RecordingScorer(OutputScorer):
    """Another scorer, with a record of the fitted state that its scores have read."""

    def __init__(self, scorer: OutputScorer) -> None:
        super().__init__(scorer.settings, scorer.member)
        self._scorer, self.scores = scorer, scorer.scores
        self.read: dict[str, dict[str, Any]] = {}

    @property
    def fit(self) -> Fit:
        return cast(Fit, _Watched(self._scorer.fit, self.read.setdefault("fit", {})))

    @property
    def head(self) -> Head:
        self.read["head"] = vars(self._scorer.head)
        return self._scorer.head

    def _derive(self, step: Fitted) -> Any:
        state = self._scorer.state(step)
        self.read[state_key(step, self.settings)] = state._asdict()
        return state


class _RestoredScorer(OutputScorer):
    def __init__(
        self, settings: ScoreSettings, member: Member, read: Mapping[str, Mapping[str, Any]]
    ) -> None:
        super().__init__(settings, member)
        self._read = read

    @property
    def fit(self) -> Fit:
        return cast(Fit, SimpleNamespace(**self._read["fit"]))

    @property
    def head(self) -> Head:
        return Head(**self._read["head"])

    def _derive(self, step: Fitted) -> Any:
        return step.state(**self._read[state_key(step, self.settings)])


def saved_scorer(
    name: str, scorers: Sequence[RecordingScorer]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A JSON description, and the tensors that it names. One that members share is given once."""
    tensors: dict[str, Tensor] = {}
    names: dict[int, str] = {}

    def described(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        place = names.setdefault(id(value), f"score.{len(names)}")
        tensors[place] = value
        return place

    settings = scorers[0].settings
    description = {
        "score": name,
        "settings": settings.model_dump(mode="json", exclude=_OF_THE_RUN),
        "custom": settings.custom[name].model_dump() if name in settings.custom else None,
        "members": [
            {
                "member": scorer.member.member,
                "undef_bias": scorer.member.undef_bias,
                "annotators": scorer.member.annotators,
                "state": {
                    part: {field: described(value) for field, value in values.items()}
                    for part, values in scorer.read.items()
                },
            }
            for scorer in scorers
        ],
    }
    return description, tensors


def restored_scorer(
    description: Mapping[str, Any], tensors: Mapping[str, Tensor], code_folder: Path
) -> JointScorer:
    """The scorer that was saved. A custom score's file is relative to `code_folder`."""
    name, custom = description["score"], description["custom"]
    settings = ScoreSettings.model_validate(
        {**description["settings"], "custom": {name: custom} if custom else {}}
    )
    scorers = []
    for saved in description["members"]:
        read = {
            part: {field: tensors[v] if isinstance(v, str) else v for field, v in values.items()}
            for part, values in saved["state"].items()
        }
        member = Member(**{field: value for field, value in saved.items() if field != "state"})
        scorers.append(_RestoredScorer(settings, member, read))
        if custom:
            scorers[-1].scores[name] = load_custom(name, settings.custom[name], code_folder)
    return JointScorer(name, scorers)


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
        with with_repair_hint(self._run.record):  # which may have to fit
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
            with with_repair_hint(run, record):
                return torch.from_numpy(outputs.read(member, shard, name)[rows])

        features = "features" in self._joint.score.needs
        for shard in np.unique(samples // SHARD).tolist():
            yield [
                (read(each, shard, "logits"), read(each, shard, "features") if features else None)
                for each in self.members
            ]
