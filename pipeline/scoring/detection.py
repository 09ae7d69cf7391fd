"""A detector's prediction and score, computed from its members' logits and features.

`JointScorer` is the one implementation, used by calibration and by `DetectorModule`.
`DetectionScorer` creates it from a stored run, and records which fitted state it reads.
`restored_scorer` creates it from that record, without a store.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.data.source import Indices
from pipeline.scores.declaration import Fitted
from pipeline.scores.fit import Fit, Head
from pipeline.scores.patch_knn import PatchBank, patch_bank
from pipeline.scores.scorer import EnsembleScorer, OutputScorer, members_used, with_patches
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.custom import load_custom
from pipeline.scoring.member_scores import member_scorers, state_key
from pipeline.scoring.outputs import FEATURES, LOGITS, PATCHES, Outputs, with_repair_hint
from store.analysis.run_results import RunResults
from store.analysis.thresholds import DetectionScore, check_scored
from store.db.files import SHARD
from store.db.outputs import patch_output
from store.errors import UserError
from store.records import NO_LABEL, Member
from store.stats.metrics import Values


class MemberOutputs(NamedTuple):
    """What one member's scores are computed from."""

    logits: Tensor
    """With no head, they have no columns."""
    features: Tensor | None
    patch_distances: Tensor | None = None


class JointScorer:
    """Computes the members' joint prediction, and an ensemble score or a mean member score.

    If the members have no head, each prediction is `NO_LABEL` and each confidence NaN.
    """

    def __init__(self, name: str, scorers: Sequence[OutputScorer]) -> None:
        self._scorers, self._settings = scorers, scorers[0].settings
        self.score = scorers[0].scores.get(name) or self._settings.built_in[name]

    def __call__(self, outputs: Sequence[MemberOutputs]) -> tuple[Tensor, Tensor]:
        if self.score.perturbations:
            raise UserError(
                f"The score {self.score.name!r} cannot be exported: it takes a gradient through "
                "the network for every image, and a bundle's program runs only forwards. "
                "Calibrate and export another score."
            )
        batches = [
            (scorer.scores, scorer.batch(logits, features, with_patches(distances)))
            for scorer, (logits, features, distances) in zip(self._scorers, outputs, strict=True)
        ]
        of_members = {
            name: torch.stack([batch(scores[name]) for scores, batch in batches])
            for name in members_used(self.score)
        }
        ensemble = EnsembleScorer.of_logits(self._settings, [e.logits for e in outputs], of_members)
        values, prediction = ensemble(self.score), _top_class(ensemble.inputs["mean_probabilities"])
        return prediction, values.mean(0) if self.score.level == "member" else values

    def patch_bank(self, place: int) -> PatchBank | None:
        """Return the bank of the member at `place`, or None if the score uses no patches."""
        return self._scorers[place].state(patch_bank) if "patches" in self.score.needs else None

    def predictions(self, outputs: Sequence[MemberOutputs]) -> Tensor:
        return _top_class(self._probabilities(outputs))

    def confidences(self, outputs: Sequence[MemberOutputs]) -> Tensor:
        p = self._probabilities(outputs)
        return p.amax(-1) if p.shape[1] else p.new_full(p.shape[:1], torch.nan)

    def _probabilities(self, outputs: Sequence[MemberOutputs]) -> Tensor:
        ensemble = EnsembleScorer.of_logits(self._settings, [e.logits for e in outputs], {})
        return ensemble.inputs["mean_probabilities"]


def _top_class(p: Tensor) -> Tensor:
    return p.argmax(-1) if p.shape[1] else p.new_full(p.shape[:1], NO_LABEL, dtype=torch.int64)


class DetectionScorer:
    """The prediction and score of one member, a subset or the whole ensemble of a stored run.

    It writes nothing: missing fitted state is computed in memory.
    """

    def __init__(self, run: RunResults, choice: DetectionScore) -> None:
        self._run, name = run, run.averaged(choice.score) or choice.score
        self._choice = choice
        self.members = [each for each in run.record.members if each.member in choice.used(run)]
        scorers = member_scorers(run.store.files, run.record, self.members, only=name)
        self._scorers = [_RecordingScorer(each) for each in scorers]
        self.settings = self._scorers[0].settings
        self.joint = JointScorer(name, self._scorers)

    def __call__(self, outputs: Sequence[MemberOutputs]) -> tuple[Tensor, Tensor]:
        with with_repair_hint(self._run.record):  # the first call may read the fit data
            return self.joint(outputs)

    def saved(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the description and tensors for `restored_scorer`. Call the scorer once first."""
        return _serialise(self.joint.score.name, self._scorers)

    def dataset_scores(self, dataset: str) -> Values:
        """Compute the score of every sample from the stored outputs."""
        return torch.cat([self(shard)[1] for shard in self._shards(dataset)]).numpy()

    def dataset_predictions(self, dataset: str) -> NDArray[np.int64]:
        """Compute the predicted class of every sample from the stored outputs."""
        shards = self._shards(dataset)
        return torch.cat([self.joint.predictions(shard) for shard in shards]).numpy()

    def stored(self, dataset: str, samples: Indices) -> list[MemberOutputs]:
        """Read each member's outputs for `samples`, which must be in ascending order."""
        run, record = self._run.record, self._run.datasets[dataset]
        check_scored(self._run, self._choice, dataset)
        folder = self._run.store.files.root / (record.folder or "")
        precision, needs = self.settings.precision, self.joint.score.needs
        outputs = Outputs(
            folder, record.samples, precision, len(run.class_names), patch_output(run)
        )

        def read(member: Member, name: str) -> Tensor:
            with with_repair_hint(run, record):
                return torch.from_numpy(outputs.read_rows(member, samples, name))

        return [
            MemberOutputs(
                read(each, LOGITS),
                read(each, FEATURES) if FEATURES in needs else None,
                read(each, PATCHES) if PATCHES in needs else None,
            )
            for each in self.members
        ]

    def _shards(self, dataset: str) -> Iterator[list[MemberOutputs]]:
        total = self._run.datasets[dataset].samples
        for start in range(0, total, SHARD):
            yield self.stored(dataset, np.arange(start, min(start + SHARD, total)))


# Saving and restoring fitted state


def restored_scorer(
    description: Mapping[str, Any], tensors: Mapping[str, Tensor], code_folder: Path
) -> JointScorer:
    """Restore a scorer from `DetectionScorer.saved`. Custom code is relative to `code_folder`."""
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


class _RecordingProxy:
    """Forwards attribute reads to an object, and records the tensors and numbers read."""

    def __init__(self, target: object, read: dict[str, Any]) -> None:
        self._target, self._read = target, read

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._target, name)
        if isinstance(value, Tensor | int | float):
            self._read[name] = value
        return value


class _RecordingScorer(OutputScorer):
    """Wraps a scorer, and records the fitted state that its scores read."""

    def __init__(self, scorer: OutputScorer) -> None:
        super().__init__(scorer.settings, scorer.member)
        self._scorer, self.scores = scorer, scorer.scores
        self.read: dict[str, dict[str, Any]] = {}

    @property
    def fit(self) -> Fit:
        return cast(Fit, _RecordingProxy(self._scorer.fit, self.read.setdefault("fit", {})))

    @property
    def head(self) -> Head:
        self.read["head"] = vars(self._scorer.head)
        return self._scorer.head

    def _derive(self, step: Fitted) -> Any:
        state = self._scorer.state(step)
        self.read[state_key(step, self.settings)] = state._asdict()
        return state


class _RestoredScorer(OutputScorer):
    """A scorer whose fitted state comes from a `_RecordingScorer`'s record."""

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


def _serialise(
    name: str, scorers: Sequence[_RecordingScorer]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return a JSON description and the tensors that it names. Shared tensors appear once."""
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
        "settings": settings.model_dump(mode="json", exclude={"custom"}, exclude_none=True),
        "custom": asdict(settings.custom[name]) if name in settings.custom else None,
        "members": [
            {
                "member": scorer.member.member,
                "undef_bias": scorer.member.undef_bias,
                "annotators": scorer.member.annotators,
                "network": {"has_logits": scorer.member.has_logits},
                "state": {
                    part: {field: described(value) for field, value in values.items()}
                    for part, values in scorer.read.items()
                },
            }
            for scorer in scorers
        ],
    }
    return description, tensors
