"""Deciding each dataset's role: from what the user or the files state, never from the scores."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from pipeline.imports.scores.datasets import FileDataset
from pipeline.imports.scores.job import ScoreImport, column_option
from pipeline.runs import check_name
from store.errors import UserError, listed, unknown
from store.records import CALIBRATION, ID, Role
from store.wording import FILE, NAME, option

_RESERVED: dict[str, Role] = {ID: "id", CALIBRATION: "calibration"}
_OF_KNOWN_CLASSES = re.compile(
    r"(train|training|val|valid|validation|test|dev|calib|in|ind|inliers?)"
    r"|(.*[\W_])?(cs)?id([\W_].*)?|.*[\W_]train|in[\W_]?dist.*",
    re.IGNORECASE,
)


def dataset_name(each: FileDataset) -> str:
    """The name in the store of a dataset that has its role."""
    return each.role if each.role in (ID, CALIBRATION) else each.name


def with_roles(
    datasets: Sequence[FileDataset],
    job: ScoreImport,
    known: Mapping[str, Role],
    id_scores: Collection[str],
) -> list[FileDataset]:
    """The datasets that are not skipped, each with its role.

    `known` has the roles of earlier imports, by the names in their files, and `id_scores` the
    scores of the stored ID set.
    """
    names = list(dict.fromkeys(each.name for each in datasets))
    for name in [*job.roles, *job.skipped]:
        if name not in names:
            raise unknown("dataset in the files:", name, names)
    datasets = [each for each in datasets if each.name not in job.skipped]
    if not datasets:
        raise UserError(f"{option('skip')} leaves nothing to import. Skip fewer datasets.")
    stated = [job.roles.get(d.name) or d.role or _RESERVED.get(d.name.lower()) for d in datasets]
    roles = {**known, **{d.name: role for d, role in zip(datasets, stated, strict=True) if role}}
    inside = list({d.name: d for d in datasets if d.marked_ood is False and d.name not in roles})
    if len(inside) == 1 and ID not in roles.values():
        roles[inside.pop()] = "id"
    if inside:
        raise UserError(
            f"The files mark {listed(map(repr, inside))} as of known classes, and a run has one ID "
            f"set. Name it with {option('id', NAME)}, and give each other one {_other_roles()}."
        )
    datasets = [
        replace(d, role=role or roles.get(d.name) or ("ood" if d.marked_ood else None))
        for d, role in zip(datasets, stated, strict=True)
    ]
    of_id = {*id_scores, *(score for d in datasets if d.role == ID for score, _ in d.scores)}
    _check_rest_are_ood([each for each in datasets if each.role is None], of_id)
    datasets = [replace(each, role=each.role or "ood") for each in datasets]
    _check(datasets)
    return datasets


def _check_rest_are_ood(rest: Sequence[FileDataset], id_scores: set[str]) -> None:
    """A dataset of no stated role is OOD only beside an ID set that has some score of it."""
    alone = {d.name: d for d in rest if not id_scores & {score for score, _ in d.scores}}
    if alone:
        first = next(iter(alone.values()))
        scores = listed(dict.fromkeys(repr(score) for score, _ in first.scores))
        raise UserError(
            f"Nothing says which rows are ID for {scores} in {first.where}. The datasets without a "
            f"role are {listed(map(repr, alone), 12)}. Name the ID one with {option('id', NAME)}"
            f" or {option('id', FILE)}. If a column marks the rows, add {column_option('dataset')},"
            f" {column_option('is-ood')} or {column_option('ood-if-negative')}."
        )
    if doubtful := {each.name for each in rest if _OF_KNOWN_CLASSES.fullmatch(each.name)}:
        raise UserError(
            f"By name, {listed(map(repr, sorted(doubtful)))} may be of known classes, and would "
            f"count as OOD. Give each {_other_roles()}."
        )


def _other_roles() -> str:
    return f"{listed(map(option, ('ood', 'shift', 'calibration')))} or {option('skip', NAME)}"


def _check(datasets: Sequence[FileDataset]) -> None:
    roles: dict[str, Role | None] = {}
    renamed = option("ood", {NAME: FILE})
    for each in datasets:
        name = dataset_name(each)
        check_name("dataset", name)
        if name in _RESERVED and each.role != name:
            raise UserError(
                f"The name {name!r} is the {name} set's. Give {each.where} another: {renamed}."
            )
        if roles.setdefault(name, each.role) != each.role:
            raise UserError(
                f"{name!r} is both {roles[name]} and {each.role}. Name them apart: {renamed}."
            )
        if each.marked_ood and each.role != "ood":
            raise UserError(
                f"{each.where} marks {each.name!r} as OOD, so it cannot be the {each.role} set. "
                "Name the right dataset, or mend the marks."
            )
