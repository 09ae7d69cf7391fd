"""Tables from labelling tools: Label Studio's paths and cells, and several rows for one image."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pipeline.data.formats.columns import LabelTexts
from pipeline.data.formats.encoded import find_file
from pipeline.data.formats.folder_files import walk
from store.errors import UserError, listed

PER_ANNOTATION = ("annotation_id", "annotator", "xmin", "bbox", "bbox_x")
"""Headings of tables with a row for each annotation or box, and so several for one image."""

LABEL_STUDIO_COLUMNS = (
    *("id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement"),
)

_SERVER_PATH = re.compile(
    r"(?:https?://[^/]+)?/data/(?:upload/(?P<upload>.+)|local-files/?\?d=(?P<local>.+))|"
    r"(?:s3|gs|azure-blob|https?)://[^/]+/(?P<remote>[^?]+).*"
)


def local_paths(names: Sequence[str], root: Path) -> list[str]:
    """Replace Label Studio's server paths and storage URLs by the matching files under `root`."""
    matches = filter(None, map(_SERVER_PATH.fullmatch, names))
    on_server = {match[0]: match for match in matches if not find_file(root, match[0])}
    if not on_server:
        return list(names)
    files = defaultdict(list)
    for path in walk(root):
        files[_as_uploaded(path)].append(path)
    local: dict[str, str] = {}
    owners: dict[str, str] = {}
    for name, match in on_server.items():
        stated = unquote(match[match.lastgroup or 0])
        base = _as_uploaded(stated)
        if match["upload"]:  # an upload loses its folder, and gains a random prefix
            found = files[base] or files[re.sub("^[0-9a-f]{8}-", "", base)]
        else:
            found = [each for each in files[base] if _share_an_end(each, stated)]
        if len(found) > 1:
            raise UserError(
                f"{name} fits {listed(sorted(found))} in {root}. Add ::root=FOLDER with a folder "
                "that holds only one of them."
            )
        if found and owners.setdefault(found[0], name) != name:
            raise UserError(
                f"Both {owners[found[0]]} and {name} fit {root / found[0]}. Add ::root=FOLDER with "
                "the images as the labelling tool stores them."
            )
        local[name] = found[0] if found else name
    return [local.get(name, name) for name in names]


def _as_uploaded(path: str) -> str:
    """A file's name as Label Studio's upload form would store it."""
    name = unicodedata.normalize("NFC", path.rpartition("/")[2])
    return re.sub(r"[^-\w.]", "", name.replace(" ", "_"))


def _share_an_end(one: str, other: str) -> bool:
    one, other = (unicodedata.normalize("NFC", f"/{each}") for each in (one, other))
    return one.endswith(other) or other.endswith(one)


def labels_of_cells(cells: Sequence[str], where: Path) -> LabelTexts:
    """A column of labels, in which cells may be JSON such as `{"choices": ["cat"]}`."""
    chosen: dict[str, str] = {}
    for cell in dict.fromkeys(cells):
        if not cell.startswith(("{", "[")):
            continue
        try:
            classes = sorted(set(_classes_in(json.loads(cell))))
        except (ValueError, RecursionError):
            continue  # a name in brackets
        if len(classes) > 1:
            return _several_labels(where, "one image", classes)
        chosen[cell] = "".join(classes)
    return LabelTexts([chosen.get(cell, cell) for cell in cells])


def _several_labels(where: Path, image: str, labels: Iterable[str]) -> LabelTexts:
    return LabelTexts(
        error=f"{where} gives {image} several labels: {listed(sorted(labels))}. Keep one for each "
        "image, or add ::labels=none."
    )


def _classes_in(value: Any) -> list[str]:
    if isinstance(value, list) and len(value) > 1 and all(each in (0, 1) for each in value):
        return [str(index) for index, flag in enumerate(value) if flag]
    if isinstance(value, list):
        return [name for each in value for name in _classes_in(each)]
    if not isinstance(value, dict):
        return [] if value is None else [str(value)]
    if "taxonomy" in value:
        return [str(path[-1]) for path in value["taxonomy"] if isinstance(path, list) and path]
    # Regions have their classes under `rectanglelabels`, `polygonlabels` and so on.
    return _classes_in([value[key] for key in value if key.endswith(("choices", "labels"))])


def merge_annotations(
    paths: Sequence[str], labels: LabelTexts, where: Path
) -> tuple[list[int], LabelTexts]:
    """The first row of each image, and the label on which its rows agree."""
    rows = defaultdict(list)
    for row, path in enumerate(paths):
        rows[path].append(row)
    firsts = [own[0] for own in rows.values()]
    if labels.texts is None:
        return firsts, labels
    given = {path: {labels.texts[row] for row in own} - {""} for path, own in rows.items()}
    for path, texts in given.items():
        if len(texts) > 1:
            return firsts, _several_labels(where, path, texts)
    return firsts, replace(labels, texts=["".join(each) for each in given.values()])
