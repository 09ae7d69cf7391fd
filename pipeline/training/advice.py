"""What a user is told of a training: what it starts from, and signs that it won't serve."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from pipeline.progress import Progress
from pipeline.training.recipe import Recipe
from pipeline.training.transfer import SUGGESTED_BACKBONE
from store.errors import TrainingWarning, counted, listed
from store.records import Epoch
from store.wording import option

_STEPS_FROM_SCRATCH, _STEPS_FROM_WEIGHTS = 300, 50
"""Below these, networks seldom fit their training images."""
_SMALL_BATCH = 32
_FITTED = 0.8


def advise_before(recipe: Recipe, progress: Progress) -> None:
    """Say what the training starts from and in which form, and warn if it is too short."""
    settings = recipe.settings
    if settings.frozen:
        if recipe.start and len(recipe.start.parent.members) > 1:
            progress.note(f"The backbone is that of member 1 of {settings.init!r}.")
        return
    if recipe.architecture.published and not (settings.pretrained or settings.init):
        progress.note(
            f"{settings.arch} starts from random weights: its published ones are not used. "
            f"{option('pretrained', True)} fine-tunes those, and {option('frozen', True)} trains "
            "only heads on them."
        )
    if settings.scaled_output:
        progress.note("bayes-oe trains in the scaled form: a temperature of 1 is untempered.")
    elif settings.method == "bayes-oe":
        progress.note(
            f"bayes-oe trains in the unscaled form: a temperature of 1/{settings.annotators} is "
            "untempered."
        )
    _warn_of_few_steps(recipe, progress)


def _warn_of_few_steps(recipe: Recipe, progress: Progress) -> None:
    settings, samples = recipe.settings, len(recipe.data.labelled)
    batch = min(settings.batch_size, samples)
    steps = settings.epochs * (samples // batch)
    enough = _STEPS_FROM_WEIGHTS if recipe.starts_trained else _STEPS_FROM_SCRATCH
    if steps >= enough:
        return
    smaller = min(batch, _SMALL_BATCH)
    epochs = max(settings.epochs, math.ceil(2 * enough / (samples // smaller)))
    remedy = f"{option('batch_size', smaller)} and {option('epochs', epochs)}"
    warning = (
        f"This training makes only {counted(steps, 'step')} ({counted(settings.epochs, 'epoch')} "
        f"of {samples:,} images in batches of {batch}), and a network seldom fits in under "
        f"{enough}. Train with {remedy}, under another name."
    )
    if not recipe.starts_trained:
        backbone = f"{option('arch', SUGGESTED_BACKBONE)} and {option('frozen', True)}"
        warning += f" For a few photos, {backbone} usually do far better."
    progress.warn(warning, TrainingWarning)


def advise_after(
    recipe: Recipe, histories: Mapping[int, Sequence[Epoch]], progress: Progress
) -> None:
    """Report the validation accuracy, and warn of chains that end far from fitting."""
    settings = recipe.settings
    kind = "chain" if settings.samples_posterior else "member"
    last = {chain: history[-1] for chain, history in histories.items() if history}
    validated = {
        c: e.validation_accuracy for c, e in last.items() if e.validation_accuracy is not None
    }
    if validated:
        found = listed((f"{value:.1%} ({kind} {c})" for c, value in validated.items()), 10)
        progress.note(f"Validation accuracy at the end: {found}.")
    # A first epoch's accuracy is mostly that of the untrained network.
    ends = {c: e.accuracy for c, e in last.items() if e.epoch > 1 or settings.frozen}
    # Always naming the commonest class is guessing too, however accurate.
    commonest = np.bincount(recipe.data.labels).max() / len(recipe.data.labels)
    chance = commonest + 0.15 * min(commonest, 1 - commonest)
    guessing = [c for c, value in ends.items() if value < chance]
    unfitted = [c for c, value in ends.items() if value < _FITTED and c not in guessing]
    slower = f"Lower {option('learning_rate')}, or train for longer."
    longer = f"Raise {option('epochs')} from {settings.epochs}, or take a larger {option('arch')}."
    if settings.frozen:
        slower = longer = (
            "The backbone's features don't tell these classes apart. Check the labels, or "
            f"fine-tune it with {option('pretrained', True)} instead."
        )
    if guessing:
        progress.warn(
            f"Training ends no better than guessing for {kind} {listed(guessing)}. {slower}",
            TrainingWarning,
        )
    if unfitted:
        progress.warn(
            f"Training ends far from fitting for {kind} {listed(unfitted)}, with up to "
            f"{1 - min(ends[c] for c in unfitted):.0%} error on the training images. {longer}",
            TrainingWarning,
        )
