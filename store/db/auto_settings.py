"""The arguments that `auto` made a run with, kept so that an update can repeat them."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from store.db.files import DamagedFileError, Files, read_json, write_json


@dataclass(frozen=True)
class AutoSettings:
    """The arguments of `auto`. Sources are stored texts, with absolute paths."""

    data: str
    inliers: list[str]
    outliers: list[str]
    export: str | None
    options: dict[str, Any]
    """The other keywords that differ from their defaults, such as `arch` and `confidence`."""
    inlier_digests: list[int]
    """The pixel digests of the inliers that joined the training images."""


def split_folder(files: Files, run: str) -> Path:
    """Return the folder in which a run made by `auto` keeps its split."""
    return files.run_folder(run) / "split"


def read_auto_settings(files: Files, run: str) -> AutoSettings | None:
    """Read a run's `auto` arguments. Returns None if it has none."""
    with suppress(DamagedFileError, TypeError):
        return AutoSettings(**read_json(split_folder(files, run) / "settings.json"))
    return None


def write_auto_settings(files: Files, run: str, settings: AutoSettings) -> None:
    """Save a run's `auto` arguments."""
    write_json(split_folder(files, run) / "settings.json", asdict(settings))
