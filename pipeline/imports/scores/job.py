"""What a user asks `import-scores` to do, parsed from its arguments."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pipeline.data.spec import split_named
from pipeline.data.tables.delimited import heading
from pipeline.data.tables.numbers import DecimalMark
from pipeline.runs import check_name
from store.display import AVERAGE
from store.errors import UserError, listed, unknown
from store.records import Role

Higher = Literal["ood", "id"]

SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".npz", ".npy")
PARTS = (
    *("dataset", "role", "is-ood", "is-id", "ood-if-negative"),
    *("sample", "source", "member", "label", "prediction", "score", "value"),
)
"""The parts that a column can play, other than being a score."""


@dataclass(frozen=True)
class Input:
    """A file, with the name and the role that the user gave its dataset."""

    path: Path
    name: str | None = None
    role: Role | None = None


@dataclass(frozen=True)
class Reading:
    """How to read the files."""

    higher: Mapping[str | None, Higher] = field(default_factory=dict)
    """What a higher value means: by score, and under None for all the others."""
    scores: Mapping[str, str] = field(default_factory=dict)
    """The only scores to take, as the file names them, each with its name in the store."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """The heading that plays each part; empty where none does."""
    ignored: Sequence[str] = ()
    member: str | None = None
    decimal: DecimalMark | None = None

    def stored_name(self, found: str) -> str | None:
        """The name under which a file's score is stored, or None if it is not wanted."""
        if not self.scores:
            return found
        written = same_name(found, list(self.scores))
        if written is None:
            return None
        return found if self.scores[written] == written else self.scores[written]

    def only_name(self, usual: str) -> str:
        """The name for a file's one unnamed score, which a lone `--score NAME` gives too."""
        if (name := self.stored_name(usual)) is None and len(self.scores) > 1:
            raise UserError(f"Name the one score of a file with --score NAME={usual}.")
        return name or next(iter(self.scores.values()))

    def direction(self, *names: str) -> Higher | None:
        """What was stated for a score that goes by these names. An average follows its members."""
        stated = [name for name in self.higher if name is not None]
        for name in [*names, *(name.removeprefix(AVERAGE) for name in names)]:
            if (written := same_name(name, stated)) is not None:
                return self.higher[written]
        return self.higher.get(None)


@dataclass(frozen=True)
class ImportJob:
    """A request to import scores."""

    run: str
    inputs: Sequence[Input]
    reading: Reading = field(default_factory=Reading)
    roles: Mapping[str, Role] = field(default_factory=dict)
    """By the name that a dataset has in the files."""
    skipped: Sequence[str] = ()
    classes: Sequence[str] | None = None
    overwrite: bool = False


def same_name(name: str, among: Sequence[str]) -> str | None:
    """The name itself, or else one that differs from it only in case and punctuation."""
    if name in among:
        return name
    return next((each for each in among if heading(each) == heading(name) != ""), None)


def parse_inputs(
    texts: Sequence[str], flags: Mapping[Role, Sequence[str]]
) -> tuple[list[Input], dict[str, Role]]:
    """The files, and the roles by name. A role's flag takes a dataset's name, or a file."""
    inputs = [each for text in texts for each in _inputs(text, None)]
    roles: dict[str, Role] = {}
    for role, values in flags.items():
        for value in values:
            if value.lower().endswith(SUFFIXES):
                given = _inputs(value, role)
                inputs = [each for each in inputs if each.role or each.path != given[0].path]
                inputs += given
            elif roles.setdefault(value, role) != role:
                raise UserError(f"{value!r} is given to --{roles[value]} and --{role}. Choose one.")
    if not inputs:
        raise UserError("There is nothing to import. Give a score table, or OpenOOD's folder.")
    seen: dict[Path, Input] = {}
    for each in inputs:
        if seen.setdefault(each.path.resolve(), each) != each:
            raise UserError(
                f"{each.path} is given twice, so two datasets would be the same samples. Give "
                "each file once."
            )
    return list(seen.values()), roles


def _inputs(text: str, role: Role | None) -> list[Input]:
    name, path = split_named(text, _existing)
    if not path.is_dir():
        return [Input(path, name, role)]
    if name is not None:
        raise UserError(f"{path} is a folder, and NAME= names one dataset. Give the folder alone.")
    # OpenOOD keeps a table of its metrics beside `scores`.
    folder = path / "scores" if (path / "scores").is_dir() else path
    found = [
        Input(each)
        for each in sorted(folder.iterdir())
        if each.suffix.lower() in set(SUFFIXES) - {".txt"}
        and not each.name.startswith((".", "~$"))
        and each.is_file()
    ]
    if not found:
        raise UserError(f"{folder} holds no .npz, .npy, .csv, .tsv or .parquet. Check the path.")
    return found


def _existing(text: str) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(text)))  # noqa: PTH100, PTH111 (keeps link names)
    if not text or not (os.path.isfile(path) or os.path.isdir(path)):  # noqa: PTH112, PTH113
        raise UserError(f"There is no file or folder {path}. Check the path.")
    return path


def parse_reading(
    higher: Sequence[str] = (),
    scores: Sequence[str] = (),
    columns: Sequence[str] = (),
    ignored: Sequence[str] = (),
    member: str | None = None,
    decimal: str | None = None,
) -> Reading:
    """A `Reading` from the values of the flags."""
    marks: dict[str | None, DecimalMark | None] = {None: None, "point": ".", "comma": ","}
    marks |= {".": ".", ",": ","}
    if decimal not in marks:
        raise UserError(f"--decimal is point or comma, not {decimal!r}.")
    if member is not None:
        check_name("member", member)
    return Reading(
        _directions(higher), _names(scores), _parts(columns), ignored, member, marks[decimal]
    )


def _directions(texts: Sequence[str]) -> dict[str | None, Higher]:
    meanings: dict[str, Higher] = {"ood": "ood", "id": "id"}
    found: dict[str | None, Higher] = {}
    for text in texts:
        score, _, word = text.rpartition("=")
        if (meaning := meanings.get(word.lower())) is None:
            raise UserError(f"--higher takes ood, id, SCORE=ood or SCORE=id; not {text!r}.")
        if found.setdefault(score or None, meaning) != meaning:
            raise UserError(f"--higher {text} contradicts another --higher. Give one of them.")
    return found


def _names(texts: Sequence[str]) -> dict[str, str]:
    pairs = [text.split("=", 1) if "=" in text[1:] else [text, text] for text in texts]
    names = {written: name for name, written in pairs}
    if len(set(names.values())) < len(set(texts)):
        raise UserError(f"--score names a score twice: {listed(texts)}. Give each one once.")
    return names


def _parts(texts: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in texts:
        typed, sign, column = text.partition("=")
        if not sign:
            raise UserError(f"--column takes PART=HEADING, as in dataset=origin; not {text!r}.")
        if (part := same_name(typed, PARTS)) is None:
            raise unknown("part for --column:", typed, PARTS)
        if found.setdefault(part, column) != column:
            raise UserError(f"--column gives {part} twice. Give it once.")
    return found
