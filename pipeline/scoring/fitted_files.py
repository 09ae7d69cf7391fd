"""Fitted state on disk. It can be derived again, so a damaged file counts as a missing one."""

import errno
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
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


def read_first_sums(path: Path) -> dict[str, Tensor] | None:
    """The fit data's sums as store format 1 kept them, or None unless size and header are right."""
    try:
        sums = safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError):
        return None
    squares = {f"{form}_{power}" for form in ("raw", "unit") for power in ("sums", "squares")}
    is_whole = sums.keys() >= {"counts", "bank", "least", *squares}
    return sums if is_whole and all(sums[each].is_floating_point() for each in squares) else None


def damaged_state(fit_folder: Path) -> list[Path]:
    """The files of fitted state under a folder that cannot be used."""
    readers = {"*/*.npz": read_tensors, "*/fit-*.safetensors": read_first_sums}
    return [
        path
        for pattern, read in readers.items()
        for path in fit_folder.glob(pattern)
        if read(path) is None
    ]


def keep_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Write an .npz file, which keeps each tensor's layout. A read-only store goes without."""
    arrays: dict[str, Any] = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
    try:
        with whole_file(path) as partial, partial.open("wb") as file:
            np.savez(file, **arrays)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
