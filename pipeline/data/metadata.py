"""What is known of images besides their labels, by which results can be split."""

from collections.abc import Mapping, Sequence
from typing import Any

from store.errors import UserError

_MOST_LEVELS = 4


def folder_key(level: int) -> str:
    """The metadata key for a level of subfolders, counted from 0."""
    return f"folder_{level + 1}" if level else "folder"


def level_of(key: str | None) -> int | None:
    """The level of subfolders that a key such as `folder_2` stands for, if it does."""
    return next((level for level in range(_MOST_LEVELS) if folder_key(level) == key), None)


def of_subfolders(paths: Sequence[str]) -> dict[str, list[str]]:
    """The keys `folder`, `folder_2`, … for the levels of subfolders that some paths lie in."""
    levels = [path.split("/", _MOST_LEVELS)[:-1] for path in paths]
    depth = max(map(len, levels), default=0)
    return {
        folder_key(level): [each[level] if level < len(each) else "" for each in levels]
        for level in range(depth)
    }


def of_columns(given: Any, images: int, name: str) -> dict[str, list[str]]:
    """The columns of a DataFrame or of a dict, as text. A missing value is empty."""
    import pandas as pd

    if not isinstance(given, Mapping | pd.DataFrame):
        raise UserError(f"The metadata of {name} must be a DataFrame, or a dict of columns.")
    found = {}
    for key, column in given.items():
        values = column.tolist() if hasattr(column, "tolist") else column
        if not isinstance(values, list | tuple | range) or len(values) != images:
            raise UserError(
                f"The metadata {key!r} of {name} must have a value for each of {images:,} images."
            )
        found[str(key)] = ["" if pd.isna(each) is True else str(each) for each in values]
    return found
