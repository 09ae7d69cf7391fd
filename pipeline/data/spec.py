"""`SourceSpec`: a parsed SOURCE, `LOCATION[::option=value]...`. Parsing reads no image."""

import difflib
import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from pipeline.data.array_files import map_idx, map_npy
from pipeline.data.concatenation import Concatenation
from pipeline.data.formats import Format, all_formats
from pipeline.data.formats.folders import DIRECTORY
from pipeline.data.labels import Labelling, labels_from_array
from pipeline.data.marks import check_mark_option, open_marks
from pipeline.data.options import (
    OPTION_NAMES,
    NotFoundError,
    Options,
    absolute,
    parse_options,
    typed_path,
)
from pipeline.data.selection import select_and_check
from pipeline.data.source import Source
from pipeline.data.text_files import read_json, read_lines
from pipeline.runtime.limits import MAX_LABEL_BYTES
from pipeline.runtime.pixel_range import PixelRange
from store.db import marks
from store.db.files import atomic_write, key
from store.errors import UserError, unknown

T = TypeVar("T")

BUILT_IN = "builtin:"
"""The prefix that selects a built-in set even if a file of that name exists."""
BUILT_INS = {name: each for each in all_formats() for name in each.built_ins}


@dataclass(frozen=True)
class SourceSpec:
    """A parsed SOURCE, ready to open. Its `str` parses to an equal spec in any directory."""

    format: Format
    location: Path | str
    """An absolute path, or the name of a built-in set."""
    options: Options

    in_memory = False

    def __str__(self) -> str:
        prefix = "" if isinstance(self.location, Path) else BUILT_IN
        return "::".join([f"{prefix}{self.location}", *self.options.texts()])

    @property
    def group(self) -> str | None:
        return self.options.group

    @property
    def name(self) -> str:
        """The default dataset name."""
        if isinstance(self.location, str):
            return self.location
        if self.format == DIRECTORY:
            return self.location.name or "root"
        return Path(self.location.name.removesuffix(".gz")).stem

    def open(
        self, *, skip_unreadable: bool = False, default_range: PixelRange | None = None
    ) -> Source:
        """List the samples, select those that the options ask for, and check them.

        With `skip_unreadable`, every image is decoded once and the unreadable ones are left out.
        Otherwise only cheap checks run, and any fault raises. `default_range` applies if the
        options give no pixel range.
        """
        pixel_range = self.options.range or (default_range and default_range.as_default())
        whole = self.format.open(self.location, replace(self.options, range=pixel_range))
        if (labels := self.options.labels) is not None:
            whole.labels, whole.classes = (
                _read_labels(labels, len(whole)) if isinstance(labels, Path) else (None, None)
            )
            whole.labels_file = whole.label_error = whole.class_folder = None
        return select_and_check(whole, self.name, str(self.location), self.options, skip_unreadable)

    def only(self, names: Path) -> "SourceSpec":
        """The samples that a JSON file names, replacing every other selection option."""
        unset: dict[str, Any] = dict.fromkeys(("rows", "part", "classes", "exclude", "sample"))
        return replace(self, options=replace(self.options, only=names, **unset))


def parse_source(text: str, base: Path | None = None) -> SourceSpec:
    """Parse a SOURCE. Relative paths start at `base`, by default the working directory."""
    pieces = text.split("::")
    # The longest path that exists wins, so that `::` may be part of a file's name.
    cut = next((n for n in range(len(pieces), 1, -1) if _exists("::".join(pieces[:n]), base)), 1)
    typed = "::".join(pieces[:cut])
    given = _split_options(pieces[cut:], typed)
    location = _locate(typed, given, base)
    format_ = _format_of(location) if isinstance(location, Path) else BUILT_INS[location]
    for name in given:
        if name not in format_.all_options:
            raise UserError(
                f"The option {name}= does not apply to {typed}, which is {format_.description}. "
                f"Its options are: {', '.join(format_.all_options)}."
            )
    options = parse_options(given, typed, base)
    if format_.check_options:
        format_.check_options(location, options)
    if options.root and not options.download and not os.path.isdir(options.root):  # noqa: PTH112
        raise NotFoundError(
            options.root,
            f"There is no folder {options.root}, the root= of {typed}. Check the path.",
        )
    return SourceSpec(format_, location, options)


def split_named(text: str, parse: Callable[[str], T]) -> tuple[str | None, T]:
    """Split `[NAME=]VALUE`, where both may hold `=`. `parse` raises UserError for a bad value."""
    readings: list[tuple[str | None, str]] = [(None, text)]
    for sign in re.finditer("=", text):
        name = text[: sign.start()]
        # Never split at an option's `=`, or the typo `mnsit::root=data` would open `data`.
        if name and not re.search(r"::\s*[\w-]+\s*$", name):
            readings.append((name, text[sign.end() :]))
    failures = []
    for order, (title, value) in enumerate(readings):
        try:
            return title, parse(value)
        except UserError as error:
            location = value.split("::")[0]
            if _exists(location, None):
                raise
            failures.append(((_existing_depth(location), title is not None, -order), error))
    raise max(failures, key=lambda failure: failure[0])[1]


def _exists(text: str, base: Path | None) -> bool:
    return bool(text) and "\0" not in text and os.path.lexists(typed_path(text, base))


def _existing_depth(text: str) -> int:
    """Count the parent folders of a missing path that exist, to rank the ways to split a text."""
    return sum(_exists(str(parent), None) for parent in Path(text).parents if parent.name)


def _split_options(pieces: list[str], location: str) -> dict[str, str]:
    given: dict[str, str] = {}
    last = ""
    for piece in pieces:
        typed, sign, value = piece.partition("=")
        name = typed.strip().lower().replace("_", "-")
        if last and not sign and ("/" in piece or "/" in given[last]) and name not in OPTION_NAMES:
            given[last] += f"::{piece}"  # part of a path
            continue
        if name not in OPTION_NAMES:
            raise unknown(f"option of {location}:", typed, OPTION_NAMES)
        if name in given:
            raise UserError(f"The option {name}= is given twice for {location}. Give it once.")
        given[last := name] = value
    return given


def _locate(typed: str, given: dict[str, str], base: Path | None) -> Path | str:
    """Resolve a location to an absolute path or to the name of a built-in set."""
    name = _built_in_name(typed.removeprefix(BUILT_IN))
    exists = _exists(typed, base)
    if name and (typed.startswith(BUILT_IN) or not exists):
        return name
    if name and not set(given) <= set(DIRECTORY.all_options):
        return name  # as in `cifar10::root=cifar10`, which cannot mean the folder
    if name:
        raise UserError(
            f"{typed!r} is both a built-in set and {absolute(typed, base)}. "
            f"Write ./{typed} for your own, or {BUILT_IN}{name} for the built-in set."
        )
    if exists:
        return absolute(typed, base)
    if typed.startswith(BUILT_IN):
        raise unknown("built-in set", typed.removeprefix(BUILT_IN), BUILT_INS)
    raise _not_found_error(typed, base)


def _built_in_name(typed: str) -> str | None:
    """The built-in set that a name such as `CIFAR-10` or `FashionMNIST` refers to, if any."""
    plain = re.sub("[-_]", "", typed.lower())
    return next((name for name in BUILT_INS if name.replace("-", "") == plain), None)


def _not_found_error(typed: str, base: Path | None) -> UserError:
    if not typed.strip() or "\0" in typed:
        return UserError("The source has no location. Give a file, a folder or a built-in set.")
    path = absolute(typed, base)
    bare = Path(typed).name == typed and not path.suffix
    near = {name: name for name in BUILT_INS} if bare else {}
    with suppress(OSError):
        near |= {each.name: str(Path(typed).parent / each.name) for each in path.parent.iterdir()}
    parts = [f"There is no file or folder {path}."]
    if nearest := difflib.get_close_matches(path.name, near, n=1):
        parts.append(f"Did you mean {near[nearest[0]]!r}?")
    parts.append(f"The built-in sets are: {', '.join(BUILT_INS)}." if bare else "Check the path.")
    return NotFoundError(path, " ".join(parts))


def _read_labels(path: Path, count: int) -> Labelling:
    """Read the file of a `labels=` option."""
    if path.suffix.lower() in (".txt", ".csv"):
        values = np.array([line for _, line in read_lines(path)], np.dtypes.StringDType())
    else:
        values = (map_npy if path.suffix.lower() == ".npy" else map_idx)(path, MAX_LABEL_BYTES)
    return labels_from_array(values, count, str(path))


def _format_of(path: Path) -> Format:
    """The format of an existing file or folder, by its name."""
    if path.is_dir():
        return DIRECTORY
    if not path.is_file():
        raise UserError(f"{path} is a broken link, a pipe or a device. Give a file or a folder.")
    if found := _BY_SUFFIX.get(path.suffix.lower()):
        return found
    for each in all_formats():
        if each.name_pattern and re.search(each.name_pattern, path.name.lower()):
            return each
    # Images and videos have too many suffixes to list.
    suffixes = [end for each in all_formats() if len(each.suffixes) < 5 for end in each.suffixes]
    raise UserError(
        f"Cannot tell from its name what {path} holds. A source is a folder, an image, a video, "
        f"or an {', '.join(suffixes)} or IDX (*-ubyte, *.idx) file. Unpack an archive first."
    )


# The formats that refer to other sources. They are declared here, since they parse those.


def save_concatenation(
    parts: Sequence[SourceSpec], labels: Sequence[int], classes: Sequence[str], folder: Path
) -> SourceSpec:
    """Describe a `Concatenation` in a file in `folder`, and return that file as a SOURCE."""
    # Relative paths keep working after the folder has moved.
    texts = [str(part).replace(f"::only={folder}{os.sep}", "::only=") for part in parts]
    content = {"parts": texts, "labels": labels, "classes": classes}
    path = folder / f"combined-{key(content)}{_CONCATENATION.suffixes[0]}"
    with atomic_write(path) as unfinished:
        unfinished.write_text(json.dumps(content), encoding="utf-8")
    stated = next((part.options.range for part in parts if part.options.range), None)
    return SourceSpec(_CONCATENATION, path, Options(range=stated))


def _open_concatenation(path: Path, options: Options) -> Source:
    saved, parts = read_json(path), []
    for text in saved["parts"]:
        part = parse_source(text, path.parent)
        if part.options.range == options.range:  # so that the whole is checked against it, once
            part = replace(part, options=replace(part.options, range=None))
        parts.append(part.open(default_range=options.range))
    return Concatenation(parts, saved["labels"], saved["classes"])


def _open_marked_source(text: str) -> Source | None:
    spec = parse_source(text)
    if spec.format is _MARKS:
        return None
    return spec.format.open(spec.location, replace(spec.options, download=False))


_CONCATENATION = Format("several sources", _open_concatenation, (".sources",))
_MARKS = Format(
    "a file of review marks",
    partial(open_marks, open_source=_open_marked_source),
    (marks.SUFFIX,),
    options=("mark",),
    check_options=check_mark_option,
)
_BY_SUFFIX = {
    suffix: each for each in (*all_formats(), _CONCATENATION, _MARKS) for suffix in each.suffixes
}
