"""Linear probing: an ensemble of logistic-regression heads on a frozen backbone.

The backbone runs through scoring's forward pass, which stores its features for reuse. A head
minimises Σ wᵢ · cross-entropyᵢ + penalty · ‖W‖²/2. The features are centred and divided by one
common scale, which keeps their geometry.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_softmax

from pipeline.data.source import Indices
from pipeline.device import Compute
from pipeline.distributed import ProcessGroup
from pipeline.models.checkpoints import Weights
from pipeline.models.members import save_head, save_member
from pipeline.progress import Progress
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.forward import Pass, forward
from pipeline.scoring.member_scores import fit_labels_path, fit_outputs
from pipeline.scoring.outputs import FEATURES, Outputs
from pipeline.scoring.repair import discard_damaged
from pipeline.training.loop import TrainCompute
from pipeline.training.plan import TrainingPlan
from pipeline.training.transfer import PretrainedNetwork
from store.db.array_files import save_array
from store.db.files import Files, array_key, delete, key
from store.errors import UserError
from store.records import Epoch, Member, RunRecord
from store.run_config import FitData, ScoringSettings

Array = NDArray[Any]

MAX_FEATURE_BYTES = 4 << 30
"""The limit on the training features, since heads are fitted in memory."""

_PENALTIES = (1.0, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4)
_DEFAULT_PENALTY = 0.01
_FOLDS = 5
_ENOUGH_HELD_OUT = 1000
"""Cross-validation stops adding folds at this many samples: more would not change the choice."""
_MIN_FEATURES = 64


@dataclass(frozen=True)
class BackboneFeatures:
    """A backbone's stored features of the training and validation images."""

    backbone: Member
    """A member that has the backbone. Its head does not matter."""
    training: Outputs
    validation: Outputs | None
    scoring: ScoringSettings
    fit: FitData
    """With these two in a new run's record, scoring reuses the features."""


def compute_features(
    run: str,
    plan: TrainingPlan,
    existing: RunRecord | None,
    compute: TrainCompute,
    files: Files,
    ranks: ProcessGroup,
    progress: Progress,
) -> BackboneFeatures:
    """Run the backbone on the images whose features are not stored yet."""
    pretrained, data = plan.pretrained, plan.data
    assert pretrained is not None
    row = pretrained.weights[f"{plan.spec.head}.weight"][0]
    if len(data.labelled) * row.nbytes > MAX_FEATURE_BYTES:
        raise UserError(
            f"The features of {len(data.labelled):,} images would take over "
            f"{MAX_FEATURE_BYTES >> 30} GiB of memory. Train on a sample: SOURCE::sample=N."
        )

    def backbone_member() -> Member:
        if existing:
            return existing.members[0]
        network = pretrained.architecture, pretrained.spec, pretrained.weights
        return pretrained.saved or save_member(files, run, *network)

    backbone = ranks.broadcast(backbone_member)
    asked = plan.settings.precision
    precision = asked if asked in ("bfloat16", "int8") else "float32"
    fit = FitData(
        source=str(data.refs["data"]),
        fingerprint=data.labelled.fingerprint,
        samples=len(data.labelled),
        labels=array_key(data.labels),
        folder=files.relative(files.run_folder(run) / "fit" / key(data.labelled.fingerprint)),
        skipped=len(data.labelled.skipped),
    )
    training, validation = fit_outputs(files, fit, precision), None
    passes = [Pass("the training data", data.labelled, training, thumbnails=False)]
    if data.validation:
        source = data.validation.source
        # Scoring reuses this folder if the images later become one of the run's datasets.
        folder = files.run_folder(run) / "data" / key(source.fingerprint)
        validation = Outputs(folder, len(source), precision)
        passes.append(Pass("the validation data", source, validation))
    backbone_run = RunRecord(run, plan.settings.method, data.classes, [backbone])
    pass_compute = Compute(compute.device, compiled=compute.compile)
    for each in passes:
        ranks.broadcast(partial(discard_damaged, backbone_run, each.outputs))
    forward(files, backbone_run, passes, pass_compute, ranks, progress)
    if ranks.is_main:
        save_array(fit_labels_path(files, fit), data.labels)
        if existing is None:
            for each in passes:
                delete(each.outputs.member_folder(backbone))
    scoring = ScoreSettings.newest(precision=precision).stored()
    return BackboneFeatures(backbone, training, validation, scoring, fit)


def fit_heads(
    run: str,
    plan: TrainingPlan,
    features: BackboneFeatures,
    validation_rows: Indices | None,
    numbers: Sequence[int],
    penalty: float | None,
    files: Files,
    progress: Progress,
) -> tuple[list[Member], list[Epoch], float]:
    """Fit and save the members with those `numbers`.

    Returns the members, their losses and accuracies, and the L2 penalty, which is cross-validated
    unless it is given.
    """
    pretrained, data, backbone = plan.pretrained, plan.data, features.backbone
    assert pretrained is not None
    inputs = features.training.read_all(backbone, FEATURES)
    held_out = (
        features.validation.read_all(backbone, FEATURES)[validation_rows]
        if features.validation
        else None
    )
    members, epochs = [], []
    with progress.task(f"Heads of {run}", len(numbers)) as task:
        penalty = penalty or choose_penalty(inputs, data.labels, data.labelled.groups)
        for number in numbers:
            started, seed = time.perf_counter(), plan.seed(number)
            head = fit_head(inputs, data.labels, penalty, None if number == 1 else seed)
            loss, accuracy = head.loss(inputs, data.labels), head.accuracy(inputs, data.labels)
            epoch = Epoch(number, 1, loss, accuracy, 0.0, time.perf_counter() - started)
            if data.validation and held_out is not None:
                validation_accuracy = head.accuracy(
                    held_out, data.validation.labels[validation_rows]
                )
                epoch = replace(epoch, validation_accuracy=validation_accuracy)
            weights = _with_head(pretrained, head)
            member = save_head(files, run, pretrained.architecture, backbone, weights)
            members.append(replace(member, member=number, seed=seed, chain=number, epoch=1))
            epochs.append(epoch)
            task.advance()
    return members, epochs, penalty


class LinearHead(NamedTuple):
    """A linear classifier, whose logits are features · weightᵀ + bias."""

    weight: NDArray[np.float32]
    bias: NDArray[np.float32]

    def logits(self, features: Array) -> Array:
        logits: Array = features @ self.weight.T + self.bias
        return logits

    def loss(self, features: Array, labels: Array) -> float:
        """The mean cross-entropy."""
        return float(-log_softmax(self.logits(features), 1)[np.arange(len(labels)), labels].mean())

    def accuracy(self, features: Array, labels: Array) -> float:
        return float((self.logits(features).argmax(1) == labels).mean())


def choose_penalty(features: Array, labels: Array, groups: Array | None = None) -> float:
    """Choose the L2 penalty with the lowest cross-validated cross-entropy.

    Args:
        features: (samples, width).
        labels: Class indices from 0.
        groups: A number for each sample. Those that share one are held out together.
    """
    inputs, _, _ = _standardise(features)
    classes, folds = int(labels.max()) + 1, _assign_folds(labels, groups)
    splits: list[tuple[Array, Array]] = []
    for fold in range(_FOLDS):
        kept = folds != fold
        # A class that is missing from the training folds cannot be predicted.
        held = ~kept & np.isin(labels, labels[kept])
        if held.any() and sum(each.sum() for _, each in splits) < _ENOUGH_HELD_OUT:
            splits.append((kept, held))
    if not splits:
        return _DEFAULT_PENALTY
    solutions = [np.zeros((classes, inputs.shape[1])) for _ in splits]
    best, best_loss = _DEFAULT_PENALTY, np.inf
    for penalty in _PENALTIES:
        loss = 0.0
        for index, (kept, held) in enumerate(splits):
            weights = np.ones(kept.sum())
            solutions[index] = _solve(
                inputs[kept], labels[kept], weights, penalty, solutions[index]
            )
            log_p = log_softmax(inputs[held] @ solutions[index].T, 1)
            loss -= log_p[np.arange(len(log_p)), labels[held]].sum()
        if loss >= best_loss:
            break
        best, best_loss = penalty, loss
    return best


def fit_head(
    features: Array, labels: Array, penalty: float = _DEFAULT_PENALTY, seed: int | None = None
) -> LinearHead:
    """Fit a logistic-regression head. With a seed, fit a randomised one for an ensemble.

    A seeded head weighs each class's samples by a Bayesian bootstrap (Rubin, 1981), and reads a
    random half of the features (Ho, 1998), but no fewer than 64. The seeds 2k and 2k + 1 read
    opposite halves, so that an ensemble makes equal use of all.

    Args:
        features: (samples, width).
        labels: Class indices from 0, each of which occurs.
        penalty: As `choose_penalty` gives it.
        seed: Decides the samples' weights and the features that are read.
    """
    classes, width = int(labels.max()) + 1, features.shape[1]
    weights, read = np.ones(len(labels)), np.arange(width)
    if seed is not None:
        weights = np.random.default_rng(seed).exponential(size=len(labels))
        weights *= np.bincount(labels)[labels] / np.bincount(labels, weights)[labels]
        order = np.random.default_rng([seed // 2, width]).permutation(width)
        read = (order[::-1] if seed % 2 else order)[: max(_MIN_FEATURES, (width + 1) // 2)]
    inputs, mean, scale = _standardise(features[:, read])
    solution = _solve(inputs, labels, weights, penalty, np.zeros((classes, len(read) + 1)))
    weight = np.zeros((classes, width))
    weight[:, read] = solution[:, :-1] / scale
    bias = solution[:, -1] - weight[:, read] @ mean
    return LinearHead(weight.astype(np.float32), bias.astype(np.float32))


def _with_head(pretrained: PretrainedNetwork, head: LinearHead) -> Weights:
    """Return the network's weights with this head, in both heads of a distilled network."""
    weights = dict(pretrained.weights)
    for layer in filter(None, [pretrained.spec.head, pretrained.spec.second_head]):
        for part, values in head._asdict().items():
            name = f"{layer}.{part}"
            weights[name] = torch.tensor(values).reshape(weights[name].shape)
    return weights


def _standardise(features: Array) -> tuple[Array, Array, float]:
    """Centre, scale to a mean squared norm of 1, and append ones. Also return mean and scale."""
    mean = features.mean(0, dtype=np.float64)
    inputs = np.ones((len(features), features.shape[1] + 1), np.float32)
    centred = np.subtract(features, mean, out=inputs[:, :-1], casting="same_kind")
    scale = float(np.sqrt(np.square(centred).sum(1).mean(dtype=np.float64))) or 1.0
    centred /= scale
    return inputs, mean, scale


def _assign_folds(labels: Array, groups: Array | None) -> Array:
    """Return each sample's fold, stratified by class and keeping each group together."""
    groups = np.arange(len(labels)) if groups is None else groups
    _, first, group_of = np.unique(groups, return_index=True, return_inverse=True)
    folds = np.empty(len(first), np.int64)
    folds[np.argsort(labels[first], kind="stable")] = np.arange(len(first)) % _FOLDS
    return folds[group_of]


def _solve(inputs: Array, labels: Array, weights: Array, penalty: float, start: Array) -> Array:
    """Minimise the loss by L-BFGS from `start`. The last column is the unpenalised bias."""
    rows, shares = np.arange(len(labels)), weights / weights.sum()
    decay = np.append(np.full(start.shape[1] - 1, penalty / len(labels)), 0)

    def objective(flat: Array) -> tuple[float, Array]:
        solution = flat.reshape(start.shape)
        log_p = log_softmax((inputs @ solution.T.astype(np.float32)).astype(np.float64), 1)
        errors = np.exp(log_p)
        errors[rows, labels] -= 1
        gradient = (errors * shares[:, None]).T.astype(np.float32) @ inputs + decay * solution
        return (decay * solution**2).sum() / 2 - shares @ log_p[rows, labels], gradient.ravel()

    options = {"maxiter": 500, "gtol": 1e-6, "ftol": 1e-8}
    found: Array = minimize(
        objective, start.ravel(), jac=True, method="L-BFGS-B", options=options
    ).x
    return found.reshape(start.shape)
