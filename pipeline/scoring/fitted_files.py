"""Fitted state on disk. It can be derived again, so a damaged file counts as a missing one."""

import errno
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.scores.declaration import Step
from pipeline.scores.settings import ScoreSettings
from store.db.files import key, whole_file


def state_key(step: Step, settings: ScoreSettings) -> str:
    """A hash of what decides some fitted state, besides the fit data and the head."""
    return key(
        [
            (
                each.name,
                each.version,
                dict(each.constants),
                {setting.name: getattr(settings, setting.name) for setting in each.settings},
            )
            for each in step.steps
        ]
    )


def read_tensors(path: Path) -> dict[str, Tensor] | None:
    """The tensors of an .npz file, or None if it is absent or fails its checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                return None
        with np.load(path) as arrays:
            return {name: torch.from_numpy(arrays[name]) for name in arrays.files}
    except Exception:  # a damaged archive can raise almost anything
        return None


def keep_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Write an .npz file, which keeps each tensor's layout. A read-only store goes without."""
    arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in tensors.items()}
    try:
        with whole_file(path) as partial, partial.open("wb") as file:
            np.savez(file, **arrays)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
