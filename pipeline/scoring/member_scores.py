"""One member's scores, with everything that they need bound to them."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.models.checkpoints import read_checkpoint, save_weights
from pipeline.models.members import load_network
from pipeline.scores.fit import Fit, Head, InapplicableError, gather
from pipeline.scores.registry import SCORES, Score
from pipeline.scores.settings import FitData, ScoreSettings
from pipeline.scoring.custom import load_custom
from pipeline.scoring.outputs import Outputs
from store.db.files import Files, key
from store.errors import UserError
from store.records import Member, RunRecord

_FLOOR = -1e30


def run_scores(files: Files, run: RunRecord) -> dict[str, Score]:
    """The built-in scores and the run's custom ones."""
    custom = ScoreSettings.model_validate(run.scoring).custom
    folder = files.run_folder(run.run)
    return SCORES | {name: load_custom(name, each, folder) for name, each in custom.items()}


def prepared(logits: Tensor, temperature: float) -> Tensor:
    """Logits as scores take them: float64, over the temperature, with −inf made finite."""
    return logits.double().clamp(min=_FLOOR) / temperature


def fit_outputs(files: Files, fit: FitData, precision: str) -> Outputs:
    """The members' features of the fit data."""
    return Outputs(files.root / fit.folder, fit.samples, precision)


def fit_labels_path(files: Files, fit: FitData) -> Path:
    """Where the fit data's labels are kept, for fitting again without the source."""
    return files.root / fit.folder / f"labels-{fit.labels}.npy"


class MemberScorer:
    """Turns one member's logits and features into scores, on the CPU in float64."""

    def __init__(self, files: Files, run: RunRecord, member: Member) -> None:
        self._files, self._run, self.member = files, run, member
        self.settings = ScoreSettings.model_validate(run.scoring)
        self.scores = run_scores(files, run)

    def score(self, name: str, logits: Tensor, features: Tensor | None) -> Tensor:
        """One score of a batch of raw outputs. Raises InapplicableError where it has none."""
        score = self.scores[name]
        if reason := self.obstacle(score):
            raise InapplicableError(reason)
        inputs: dict[str, Any] = {}
        for need in score.needs:
            if need == "logits":
                inputs[need] = prepared(logits, self.settings.temperature)
            elif need == "features" and features is not None:
                inputs[need] = features.double()
            else:
                inputs[need] = getattr(self, need)
        values: Tensor = score.function(**inputs)
        return values

    def obstacle(self, score: Score) -> str | None:
        """Why a score can't be computed, as far as that is known without fitting it."""
        network, needs = self.member.network, set(score.needs)
        if score.needs_raw_logits and self.settings.from_probabilities:
            return "They need logits, and probabilities were imported."
        if not needs & {"features", "head", "fit"}:
            return None
        if not network:
            return "They need features, and only logits were imported."
        if network["head"] is None:
            return f"Member {self.member.member} has no linear layer whose input are its features."
        if "fit" in needs and self.settings.active_fit is None:
            return "They are fitted on the training images: give --fit SOURCE to `score`."
        if "head" in needs and not network["head_gives_logits"]:
            return f"The logits of member {self.member.member} are not its linear layer's output."
        return None

    @cached_property
    def head(self) -> Head | None:
        weights = load_network(self._files, self._run.run, self.member).head_weights()
        return Head(weights[0].double(), weights[1].double()) if weights else None

    @cached_property
    def fit(self) -> Fit:
        data, settings = self.settings.fit, self.settings
        assert data is not None
        outputs = fit_outputs(self._files, data, settings.precision)
        bank_size = min(settings.bank_size, data.samples)
        path = outputs.of(self.member) / f"fit-{key(data.labels, bank_size)}.safetensors"
        if not path.exists():
            if not outputs.complete([self.member]):
                raise UserError(
                    f"The features of the fit data are missing from {outputs.folder}. "
                    "`ood-pipeline score RUN` computes them again."
                )
            labels = torch.zeros(data.samples, dtype=torch.int64)
            if data.labels:
                labels = torch.from_numpy(np.load(fit_labels_path(self._files, data)))
            shards = (
                (torch.from_numpy(features), labels[slice(*outputs.span(shard))])
                for shard in outputs.shards
                for features in [outputs.read(self.member, shard, "features")]
            )
            save_weights(gather(shards, data.samples, len(self._run.class_names), bank_size), path)
        return Fit(read_checkpoint(path), data.labels is not None, self.head, settings)
