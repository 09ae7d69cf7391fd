"""The stored values of perturbations: a small file for each member and shard, beside the logits."""

from pathlib import Path

import numpy as np

from pipeline.data.source import Indices
from pipeline.scores.declaration import Perturbation
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.fitted_files import state_key
from pipeline.scoring.outputs import Outputs
from store.analysis.calibration_request import CalibrationSplit
from store.db.array_files import load_array
from store.records import Member
from store.stats.metrics import Values

FIT_IMAGES = 1000
"""How many of the fit images are perturbed."""


def seeded_rows(samples: int, most: int) -> Indices:
    """Some rows, in order. A smaller choice is part of a larger one."""
    return np.flatnonzero(CalibrationSplit(most).mask(samples))


def perturbed_paths(
    outputs: Outputs, member: Member, step: Perturbation, settings: ScoreSettings, of_fit: bool
) -> dict[Path, Indices]:
    """The files of a dataset's values, or the one of the fit data's, each with its rows."""
    folder, name = outputs.of(member), f"{step.name}-{state_key(step, settings)}.npy"
    if of_fit:
        return {folder / f"sample.{name}": seeded_rows(outputs.samples, FIT_IMAGES)}
    return {folder / f"{n:06d}.{name}": np.arange(*outputs.span(n)) for n in outputs.shards}


def read_values(path: Path, rows: Indices) -> Values:
    """One of those files."""
    return load_array(path, (len(rows),), ("<f8",))


def read_perturbed(
    outputs: Outputs,
    member: Member,
    step: Perturbation,
    settings: ScoreSettings,
    of_fit: bool = False,
) -> Values:
    """A perturbation's values on all of a dataset, or on the sample of the fit data."""
    paths = perturbed_paths(outputs, member, step, settings, of_fit)
    return np.concatenate([read_values(*each) for each in paths.items()])
