"""Training only heads. The backbone runs in scoring's forward pass, which keeps its features."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from pipeline.data.source import Indices
from pipeline.device import Compute
from pipeline.distributed import ProcessGroup
from pipeline.models.checkpoints import Weights
from pipeline.models.members import keep_head, keep_member
from pipeline.progress import Progress
from pipeline.scores.settings import FitData, ScoreSettings
from pipeline.scoring.forward import Pass, forward
from pipeline.scoring.member_scores import fit_labels_path, fit_outputs
from pipeline.scoring.outputs import FEATURES, Array, Outputs
from pipeline.scoring.repair import discard_damaged
from pipeline.scoring.training_images import save_digests
from pipeline.training.chains import TrainCompute
from pipeline.training.linear_heads import FittedHead, choose_penalty, fit_head
from pipeline.training.recipe import Recipe
from pipeline.training.transfer import Transfer
from store.db.array_files import save_array
from store.db.files import Files, array_key, delete, key
from store.errors import UserError
from store.records import Epoch, Member, RunRecord

MAX_FEATURE_BYTES = 4 << 30
"""Of the training images' features, which are fitted in memory."""


@dataclass(frozen=True)
class Features:
    """What a backbone made of a training's images."""

    backbone: Member
    """A member with any head on it."""
    training: Outputs
    validation: Outputs | None
    scoring: dict[str, Any]
    """A new run's settings, under which scoring finds these features."""


def compute_features(
    run: str,
    recipe: Recipe,
    grown: RunRecord | None,
    compute: TrainCompute,
    files: Files,
    ranks: ProcessGroup,
    progress: Progress,
) -> Features:
    """Run the backbone over those of the images that it has yet to see."""
    transfer, data = recipe.transfer, recipe.data
    assert transfer is not None
    row = transfer.weights[f"{recipe.spec.head}.weight"][0]
    if len(data.labelled) * row.nbytes > MAX_FEATURE_BYTES:
        raise UserError(
            f"The features of {len(data.labelled):,} images would take over "
            f"{MAX_FEATURE_BYTES >> 30} GiB of memory. Train on a sample: SOURCE::sample=N."
        )

    def kept() -> Member:
        if grown:
            return grown.members[0]
        return keep_member(files, run, transfer.architecture, transfer.spec, transfer.weights)

    backbone = ranks.broadcast(kept)
    precision = "bfloat16" if recipe.settings.precision == "bfloat16" else "float32"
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
        # Where scoring looks, should these images become one of the run's datasets.
        folder = files.run_folder(run) / "data" / key(source.fingerprint)
        validation = Outputs(folder, len(source), precision)
        passes.append(Pass("the validation data", source, validation))
    alone = RunRecord(run, recipe.settings.method, data.classes, [backbone])
    how = Compute(compute.device, compiled=compute.compile)
    for each in passes:
        ranks.broadcast(partial(discard_damaged, files, alone, each.outputs))
    forward(files, alone, passes, how, ranks, progress)
    if ranks.is_main:
        save_array(fit_labels_path(files, fit), data.labels)
        save_digests(files, run, fit.fingerprint, training.digests())
        if grown is None:
            for each in passes:
                delete(each.outputs.of(backbone))
    scoring = ScoreSettings.newest(precision=precision, fit=fit).model_dump(mode="json")
    return Features(backbone, training, validation, scoring)


def fit_heads(
    run: str,
    recipe: Recipe,
    features: Features,
    validation_rows: Indices | None,
    numbers: Sequence[int],
    penalty: float | None,
    files: Files,
    progress: Progress,
) -> tuple[list[Member], list[Epoch], float]:
    """The members of those numbers, what each measured, and the penalty, chosen unless given."""
    transfer, data, backbone = recipe.transfer, recipe.data, features.backbone
    assert transfer is not None
    inputs = _whole(features.training, backbone)
    held_out = (
        _whole(features.validation, backbone)[validation_rows] if features.validation else None
    )
    members, epochs = [], []
    with progress.task(f"Heads of {run}", len(numbers)) as task:
        penalty = penalty or choose_penalty(inputs, data.labels, data.labelled.groups)
        for number in numbers:
            started, seed = time.perf_counter(), recipe.seed(number)
            head = fit_head(inputs, data.labels, penalty, None if number == 1 else seed)
            loss, accuracy = head.loss(inputs, data.labels), head.accuracy(inputs, data.labels)
            epoch = Epoch(number, 1, loss, accuracy, 0.0, time.perf_counter() - started)
            if data.validation and held_out is not None:
                right = head.accuracy(held_out, data.validation.labels[validation_rows])
                epoch = replace(epoch, validation_accuracy=right)
            weights = _with_head(transfer, head)
            member = keep_head(files, run, transfer.architecture, backbone, weights)
            members.append(replace(member, member=number, seed=seed, chain=number, epoch=1))
            epochs.append(epoch)
            task.advance()
    return members, epochs, penalty


def _whole(outputs: Outputs, backbone: Member) -> Array:
    return np.concatenate([outputs.read(backbone, shard, FEATURES) for shard in outputs.shards])


def _with_head(transfer: Transfer, head: FittedHead) -> Weights:
    """A distilled network averages two heads, and gets this one for both."""
    weights = dict(transfer.weights)
    for layer in filter(None, [transfer.spec.head, transfer.spec.second_head]):
        for part, values in head._asdict().items():
            name = f"{layer}.{part}"
            weights[name] = torch.tensor(values).reshape(weights[name].shape)
    return weights
