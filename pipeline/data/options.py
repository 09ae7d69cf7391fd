"""The `::option=value` options of a SOURCE: parsing them, and formatting them back to text."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from decimal import Decimal
from pathlib import Path
from typing import Any

from pipeline.runtime.limits import MAX_SAMPLES
from pipeline.runtime.pixel_range import PixelRange
from store.errors import UserError


class NotFoundError(UserError):
    """A SOURCE is valid, but its files do not exist."""

    def __init__(self, path: Path, message: str) -> None:
        super().__init__(message)
        self.path = path


@dataclass(frozen=True)
class Part:
    """A range of samples, as counts or percentages: the value of `part=` or `rows=`."""

    start: Decimal
    stop: Decimal | None
    percent: bool

    def __str__(self) -> str:
        stop = "" if self.stop is None else f"{self.stop:f}"
        return f"{self.start:f}-{stop}{'%' if self.percent else ''}"

    def bounds(self, total: int) -> tuple[int, int]:
        """Return the (start, stop) indices in `total` samples. Adjacent parts never overlap."""
        scale = Decimal(total) / 100 if self.percent else 1
        return int(self.start * scale), total if self.stop is None else int(self.stop * scale)


@dataclass(frozen=True)
class Options:
    """The parsed options of a SOURCE. None means that an option was not given.

    The order of the fields is that of the stored text, so add new ones at the end.
    """

    split: str | None = None
    root: Path | None = None
    download: bool = False
    key: str | None = None
    layout: str | None = None
    column: str | None = None
    label_column: str | None = None
    labels: Path | str | None = None
    """A file of labels, or "none" to ignore the source's own."""
    media: str | None = None
    every: int | None = None
    count: int | None = None
    classes: tuple[str, ...] | Path | None = None
    exclude: tuple[str, ...] | Path | None = None
    part: Part | None = None
    sample: int | None = None
    seed: int = 0
    group: str | None = None
    rows: Part | None = None
    range: PixelRange | None = None
    """From `range=` or `bits=`."""
    together: str | None = None
    """How samples are grouped: "video", "folder", "none" or the name of a column."""
    only: Path | None = None
    """A JSON list of the names of the samples to keep."""
    keep_masks: bool = False
    cut_groups: bool = False
    """Whether `part` shuffles single samples, even where they form groups."""
    mark: str | None = None
    """Which images of a marks file to take: "ood" or "normal"."""

    def texts(self) -> Iterator[str]:
        """`name=value` for each option that differs from its default, in a fixed order."""
        for field in fields(self):
            name, value = field.name.replace("_", "-"), getattr(self, field.name)
            if value == field.default:
                continue
            if name in ("classes", "exclude"):
                value = f"@{value}" if isinstance(value, Path) else ",".join(value)
            yield f"{name}={'yes' if value is True else value}"


def parse_options(given: dict[str, str], location: str, base: Path | None = None) -> Options:
    """Parse the values of known options. Relative paths start at `base`."""
    if "bits" in given and "range" in given:
        raise UserError(f"Both bits= and range= are given for {location}. Give one of them.")
    values = {}
    for name, typed in given.items():
        text = typed.strip()
        try:
            if not text:
                raise ValueError(f"Give a value, as in ::{name}=VALUE")
            value = _PARSERS[name](text) if name in _PARSERS else _PATH_PARSERS[name](text, base)
        except ValueError as error:
            raise UserError(f"Cannot use {name}={typed} for {location}. {error}.") from error
        values["range" if name == "bits" else name.replace("-", "_")] = value
    return Options(**values)


def typed_path(text: str, base: Path | None = None) -> Path:
    """Resolve a path typed by the user against `base`. `~` is expanded unless it names a file."""
    path = base / text if base else Path(text)
    if text.startswith("~") and not os.path.lexists(path):
        return Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib's raises for ~nobody)
    return path


def absolute(text: str, base: Path | None = None) -> Path:
    """Make a typed path absolute. A final symlink is kept, since its suffix gives the format."""
    path = typed_path(text, base).absolute()
    if path.name in ("", ".."):
        return Path(os.path.realpath(path))
    return Path(os.path.realpath(path.parent)) / path.name


# Parsers of values, which raise ValueError with a remedy


def _integer_parser(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,20}", text) or not least <= int(text) <= most:
            raise ValueError(f"Give a whole number from {least} to {most}")
        return int(text)

    return parse


def _choice_parser(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"Choose from: {', '.join(choices)}")
        return text.lower()

    return parse


def _parse_switch(text: str) -> bool:
    return _choice_parser("yes", "no", "true", "false")(text) in ("yes", "true")


def _parse_part(text: str) -> Part:
    number = r"([0-9]{1,12}(?:\.[0-9]{1,9})?)?"
    match = re.fullmatch(rf"{number}(%?)-{number}(%?)", text)
    if not match or not (match[1] or match[3]):
        raise ValueError("Write a range such as 0-70%, 70-100%, 0-2000 or 2000-")
    percent = bool(match[2] or match[4])
    start, stop = Decimal(match[1] or 0), Decimal(match[3]) if match[3] else None
    if percent and stop is None:
        stop = Decimal(100)
    if not percent and "." in text:
        raise ValueError("Counts are whole numbers; write a share in percent, such as 0-70%")
    if stop is not None and (start >= stop or (percent and stop > 100)):
        raise ValueError("The range must rise, and a percentage is at most 100")
    return Part(start.normalize(), None if stop is None else stop.normalize(), percent)


def _parse_file(text: str, base: Path | None) -> Path:
    path = absolute(text, base)
    if not os.path.isfile(path):  # noqa: PTH113 (pathlib's raises for a name that is too long)
        raise NotFoundError(path, f"There is no file {path}. Check the path.")
    return path


def _parse_classes(text: str, base: Path | None) -> tuple[str, ...] | Path:
    if text.startswith("@"):
        return _parse_file(text[1:], base)
    names = tuple(name.strip() for name in text.split(","))
    if not all(names):
        raise ValueError("Give names or numbers between commas, a range such as 0-5, or @FILE")
    return names


_PARSERS: dict[str, Callable[[str], Any]] = {
    "sample": _integer_parser(1, MAX_SAMPLES),
    "count": _integer_parser(1, MAX_SAMPLES),
    "every": _integer_parser(1, MAX_SAMPLES),
    "seed": _integer_parser(0, 2**63 - 1),
    "part": _parse_part,
    "rows": _parse_part,
    "range": PixelRange.parse,
    "bits": lambda text: PixelRange.of_bits(_integer_parser(1, 32)(text)),
    **dict.fromkeys(("download", "keep-masks", "cut-groups"), _parse_switch),
    "layout": _choice_parser("nhwc", "nchw", "nhw", "hwc", "chw"),
    "mark": _choice_parser("ood", "normal"),
    "media": _choice_parser("images", "videos", "parquet", "arrow"),
    **dict.fromkeys(("group", "split", "key", "column", "label-column", "together"), str),
}


_PATH_PARSERS: dict[str, Callable[[str, Path | None], Any]] = {
    "classes": _parse_classes,
    "exclude": _parse_classes,
    "root": absolute,
    "only": _parse_file,
    "labels": lambda text, base: "none" if text.lower() == "none" else _parse_file(text, base),
}


OPTION_NAMES = (*_PATH_PARSERS, *_PARSERS)
