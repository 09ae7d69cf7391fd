"""Reading the TOML files that users write: settings, experiments and benchmarks."""

import tomllib
from pathlib import Path
from typing import Any

from pipeline.data.limits import MIB
from pipeline.data.tables.text import read_text
from store.errors import UserError


def read_toml(path: Path) -> dict[str, Any]:
    """A TOML file's contents."""
    try:
        return tomllib.loads(read_text(path, MIB))
    except tomllib.TOMLDecodeError as error:
        raise UserError(
            f"{path} is not valid TOML: {error}. Text needs quotes, and a path with "
            "backslashes needs 'single quotes'."
        ) from error
