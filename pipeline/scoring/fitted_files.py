"""The on-disk cache of fitted state. A damaged file counts as a missing one."""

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
    """The cache key of a step: a hash of its and its dependencies' versions and settings."""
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


def damaged_state(fit_folder: Path) -> list[Path]:
    """The unreadable files of fitted state under a folder."""
    return [path for path in fit_folder.glob("*/*.npz") if read_tensors(path) is None]


def keep_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Write an .npz file, which keeps each tensor's layout. Does nothing in a read-only store."""
    arrays: dict[str, Any] = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
    try:
        with whole_file(path) as partial, partial.open("wb") as file:
            np.savez(file, **arrays)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
