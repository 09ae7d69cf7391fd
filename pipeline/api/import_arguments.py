"""Parses the arguments of `import_logits` and `import_scores`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pipeline.api.arguments import PathLike
from pipeline.api.project_requests import ImportLogitsRequest, ImportScoresRequest
from pipeline.data.classes import class_names_of
from pipeline.data.spec import split_named
from pipeline.imports.inputs import HEADING, PARTS, Higher, Input, ScoreImport, as_array, same_name
from pipeline.imports.score_tables import HEADINGS
from pipeline.runs import check_name
from store.errors import UserError, comma_list, unknown
from store.records import CALIBRATION, ID, Role
from store.stats.numbers import DecimalMark
from store.wording import option

_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".npz", ".npy")
_MEANINGS: dict[str, Higher] = {"ood": "ood", "id": "id"}
_DECIMAL_MARKS: dict[str, DecimalMark] = {"point": ".", "comma": ",", ".": ".", ",": ","}


def score_import(request: ImportScoresRequest) -> ScoreImport:
    """Parse the request for `import_scores` into a job."""
    member = None if request.member is None else str(request.member)
    if member is not None:
        check_name("member", member)
    columns = _column_parts(request.column)
    inputs, roles = _score_inputs(request.files, roles_of(request), columns)
    return ScoreImport(
        request.run,
        inputs,
        higher=_directions(request.higher),
        scores=_score_names(request.score),
        columns=columns,
        ignored=list(map(str, _several(request.ignore))),
        member=member,
        decimal=_decimal_mark(request.decimal),
        roles=roles,
        skipped=list(map(str, _several(request.skip))),
        classes=class_names(request.classes),
        overwrite=request.overwrite,
    )


def roles_of(request: ImportLogitsRequest | ImportScoresRequest) -> dict[Role, Any]:
    """Return what was given for each dataset role."""
    return {
        "id": request.id,
        "calibration": request.calibration,
        "ood": request.ood,
        "shift": request.shift,
    }


def class_names(given: PathLike | Iterable[str] | None) -> list[str] | None:
    """Parse `classes`. An empty string counts as not given."""
    if given is None or (isinstance(given, str) and not given):
        return None
    return class_names_of(given)


def _several(given: Any) -> list[Any]:
    """Return one value or several as a list."""
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple | set) else [given]


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _existing(text: Any) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(text)))  # noqa: PTH100, PTH111 (keeps link names)
    if not text or not (os.path.isfile(path) or os.path.isdir(path)):  # noqa: PTH112, PTH113
        raise UserError(f"There is no file or folder {path}. Check the path.")
    return path


def _logit_file(text: Any) -> Path:
    if (path := _existing(text)).is_dir():
        raise UserError(f"{path} is a folder. Give an .npy or .npz file.")
    return Path(text).expanduser().resolve()


def logit_inputs(roles: Mapping[Role, Any]) -> Iterator[Input]:
    """Yield each dataset of logits. A list of arrays is one dataset, with an array per member."""
    for role, given in roles.items():
        named: list[tuple[str | None, Any]]
        if role in (ID, CALIBRATION):
            named = [(role, given)] if given is not None else []
        elif isinstance(given, Mapping) and "logits" not in given:
            named = [(str(name), data) for name, data in given.items()]
        elif all(map(_is_path, texts := _several(given))):
            named = [
                split_named(t, _logit_file) if isinstance(t, str) else (None, t) for t in texts
            ]
        else:
            named = [(None, given)]
        for name, data in named:
            yield Input(_logit_file(data) if _is_path(data) else data, name, role)


def fit_input(given: Any) -> Input | None:
    """Return the training features for `import_logits`, if any were given."""
    if given is None:
        return None
    return Input(_logit_file(given) if _is_path(given) else given, "fit")


def _score_inputs(
    files: Any, roles: Mapping[Role, Any], columns: Mapping[str, str]
) -> tuple[list[Input], dict[str, Role]]:
    """Return the inputs, and the role of each dataset that is named. A role takes either."""
    whole = isinstance(files, Mapping) and _is_one_table(files, columns)
    inputs = [Input(files)] if whole else list(_inputs(files, None))
    by_name: dict[str, Role] = {}
    for role, given in roles.items():
        for value in _items(str(given) if isinstance(given, int) else given):
            if not isinstance(value, str) or value.lower().endswith(_SUFFIXES):
                new = list(_inputs(value, role))
                paths = {each.path for each in new} - {None}
                inputs = [each for each in inputs if each.role or each.path not in paths] + new
            elif value and (other := by_name.setdefault(value, role)) != role:
                raise UserError(f"{value!r} is given to {option(other)} and {option(role)}.")
    if not inputs:
        raise UserError("There is nothing to import. Give a score table, or OpenOOD's folder.")
    seen: dict[object, Input] = {}
    for each in inputs:
        first = seen.setdefault(each.path.resolve() if each.path else each, each)
        if (first.path, first.name, first.role) != (each.path, each.name, each.role):
            raise UserError(
                f"{each} is given twice, so two datasets would be the same samples. Give each "
                "file once."
            )
    return list(seen.values()), by_name


def _items(given: Any) -> list[Any]:
    """Like `_several`, but a list of numbers is one vector."""
    items = _several(given)
    first = items[0] if items else ""
    is_number = isinstance(first, int | float) or getattr(first, "ndim", None) == 0
    return [items] if is_number and not isinstance(first, str) else items


def _is_one_table(data: Mapping[Any, Any], columns: Mapping[str, str]) -> bool:
    """Whether a dict is a single table: one of its columns says which dataset a row is of."""
    marks = [name for part in ("dataset", "role", "is-ood", "is-id") for name in HEADINGS[part]]
    for key, column in data.items():
        if _is_path(column) or isinstance(column, Mapping) or hasattr(column, "columns"):
            return False
        # A dataset may be named `ood` too, but its scores are not all true or false.
        if same_name(str(key), [*marks, *columns.values()]):
            values = as_array(column, key)
            if values.dtype.kind != "f" or ((values == 0) | (values == 1)).all():
                return True
    return False


def _inputs(given: Any, role: Role | None) -> Iterator[Input]:
    for item in _items(given):
        named: list[tuple[str | None, Any]] = [(None, item)]
        if isinstance(item, str):
            named = [split_named(item, _existing)]
        elif isinstance(item, Mapping) and role not in (ID, CALIBRATION):
            named = [(str(name), data) for name, data in item.items()]
        for name, data in named:
            path = _existing(data) if _is_path(data) else None
            if path is None or not path.is_dir():
                yield Input(path or data, name, role)
            elif name is None:
                yield from (Input(each, None, role) for each in _files_in(path))
            else:
                raise UserError(
                    f"{path} is a folder, and a name is for one dataset. Give it alone."
                )


def _files_in(folder: Path) -> list[Path]:
    # OpenOOD keeps a table of its metrics beside `scores`.
    folder = folder / "scores" if (folder / "scores").is_dir() else folder
    found = [
        each
        for each in sorted(folder.iterdir())
        if each.suffix.lower() in set(_SUFFIXES) - {".txt"}
        and not each.name.startswith((".", "~$"))
        and each.is_file()
    ]
    if not found:
        raise UserError(f"{folder} holds no .npz, .npy, .csv, .tsv or .parquet. Check the path.")
    return found


def _pairs(given: Any, from_right: bool = False) -> Iterator[tuple[str | None, str]]:
    """Yield (name, value) pairs from dicts and from `[NAME=]VALUE` strings."""
    for item in _several(given):
        if isinstance(item, Mapping):
            yield from ((name, "" if value is None else str(value)) for name, value in item.items())
        elif "=" in (text := str(item))[1:]:
            name, _, value = text.rpartition("=") if from_right else text.partition("=")
            yield name, value
        else:
            yield None, text


def _directions(given: Any) -> dict[str | None, Higher]:
    """Parse `higher` into a direction per score. The key None stands for all other scores."""
    found: dict[str | None, Higher] = {}
    for score, word in _pairs(given, from_right=True):
        if (meaning := _MEANINGS.get(word.lower())) is None:
            raise UserError(
                f"{option('higher')} takes ood or id, for all or by score; not {word!r}."
            )
        if found.setdefault(score, meaning) != meaning:
            raise UserError(f"{option('higher')} gives {score or 'all'} both ways. Give one.")
    return found


def _score_names(given: Any) -> dict[str, str]:
    """Parse `score` into a map from column heading to score name."""
    pairs = dict.fromkeys((written, name or written) for name, written in _pairs(given))
    names = dict(pairs.keys())
    if len(set(names.values())) < len(pairs):
        raise UserError(
            f"{option('score')} names a score twice, of {comma_list(names)}. Give it once."
        )
    return names


def _column_parts(given: Any) -> dict[str, str]:
    """Parse `column` into a map from part, such as `dataset`, to column heading."""
    found: dict[str, str] = {}
    for typed, column in _pairs(given):
        if typed is None:
            example = option("column", {"dataset": HEADING})
            raise UserError(f"Give the part that {column!r} plays, as in {example}.")
        if (part := same_name(typed, PARTS)) is None:
            raise unknown("part of a column:", typed, PARTS)
        if found.setdefault(part, column) != column:
            raise UserError(f"{option('column')} gives {part} twice. Give it once.")
    return found


def _decimal_mark(given: str | None) -> DecimalMark | None:
    """Parse `decimal` into a decimal mark."""
    if given is not None and given not in _DECIMAL_MARKS:
        raise UserError(f"{option('decimal')} is point or comma, not {given!r}.")
    return None if given is None else _DECIMAL_MARKS[given]
