"""Training one rank's chains of a recipe."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from pipeline.data.source import Source
from pipeline.device import out_of_memory, warn_of_slow_bfloat16
from pipeline.distributed import Subgroup
from pipeline.models.network import takes_channels_last
from pipeline.progress import Progress
from pipeline.training.feeds import CropFeed, Feed, ResizedCropFeed
from pipeline.training.journal import ChainJournal
from pipeline.training.learner import Learner, mixed_precision
from pipeline.training.loop import Chain, Course, DivergedError, Stream
from pipeline.training.recipe import Recipe
from pipeline.training.validation import Validator
from store.errors import UserError
from store.wording import option


@dataclass(frozen=True)
class TrainCompute:
    """How a training is computed. None of it changes the result beyond rounding."""

    device: torch.device
    compile: bool = False
    cache_decoded: bool = False


def plan_course(recipe: Recipe, compute: TrainCompute, scratch: Path, progress: Progress) -> Course:
    """What the chains share: the labelled images and the outliers, ready to give batches."""
    settings, preprocess, data = recipe.settings, recipe.spec.preprocess, recipe.data
    scratch.mkdir(parents=True, exist_ok=True)

    def feed(source: Source) -> Feed:
        if settings.augment == "resized-crop":
            cache = scratch if compute.cache_decoded else None
            return ResizedCropFeed(source, preprocess, compute.device, cache)
        augment = settings.augment or "none"
        return CropFeed(source, preprocess, augment, compute.device, scratch, progress)

    samples = len(data.labelled)
    streams = {"data": Stream(feed(data.labelled), samples, min(settings.batch_size, samples))}
    if outliers := data.outliers:
        streams["outliers"] = Stream(
            feed(outliers), len(outliers), settings.outlier_batch_size, settings.outlier_jitter
        )
    validator = None
    if held_out := data.validation:
        images = CropFeed(held_out.source, preprocess, "none", compute.device, scratch, progress)
        rows = np.arange(len(held_out.labels))
        validator = Validator(images, held_out.labels, settings.batch_size, rows)
    head = recipe.spec.head
    return Course(settings, data.labels, streams, compute.device, compute.compile, head, validator)


def train_chains(
    run: str,
    recipe: Recipe,
    course: Course,
    journals: list[ChainJournal],
    subgroup: Subgroup,
    progress: Progress,
) -> list[str]:
    """Train the chains one after another, and return the messages of those that diverged."""
    settings, preprocess, device = recipe.settings, recipe.spec.preprocess, course.device
    bfloat16 = mixed_precision(settings, device)
    if bfloat16:
        warn_of_slow_bfloat16(device, progress)
    sizes = [stream.batch_size for stream in course.streams.values()]
    if sizes[0] < 2 * subgroup.size or min(sizes) < subgroup.size:
        raise UserError(
            f"Batches of {min(sizes)} are too small to share among {subgroup.size} ranks."
        )
    kind = "Chain" if settings.samples_posterior else "Member"
    faults = []
    for journal in journals:
        body = recipe.body(journal.chain)
        learner = Learner(body, preprocess, settings, bfloat16)
        learner.channels_last = takes_channels_last(body, preprocess)
        learner.logits_at = recipe.spec.logits_at
        try:
            chain = Chain(course, learner, recipe.seed(journal.chain), journal, subgroup)
            chain.train(f"{kind} {journal.chain} of {run}", progress)
        except DivergedError as error:
            faults.append(str(error))
        except RuntimeError as error:
            if not out_of_memory(error):
                raise
            raise UserError(
                f"A batch of {settings.batch_size} doesn't fit on {device}. Lower "
                f"{option('batch_size')}, or share each batch among more GPUs with torchrun."
            ) from error
    return faults
