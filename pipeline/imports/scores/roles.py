"""Deciding each dataset's role: from what the user or the files state, never from the scores."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from pipeline.imports.scores.job import ImportJob
from pipeline.imports.scores.pieces import Piece
from pipeline.runs import check_name
from store.errors import UserError, listed, unknown
from store.records import CALIBRATION, ID, Role

_RESERVED: dict[str, Role] = {ID: "id", CALIBRATION: "calibration"}
_OF_KNOWN_CLASSES = re.compile(
    r"(train|training|val|valid|validation|test|dev|calib|in|ind|inliers?)"
    r"|(.*[\W_])?(cs)?id([\W_].*)?|.*[\W_]train|in[\W_]?dist.*",
    re.IGNORECASE,
)


def dataset_name(piece: Piece) -> str:
    """The name in the store of a piece that has its role."""
    return piece.role if piece.role in (ID, CALIBRATION) else piece.name


def with_roles(
    pieces: Sequence[Piece], job: ImportJob, known: Mapping[str, Role], id_scores: Collection[str]
) -> list[Piece]:
    """The pieces that are not skipped, each with its role.

    `known` has the roles of earlier imports, by the names in their files, and `id_scores` the
    scores of the stored ID set.
    """
    names = list(dict.fromkeys(piece.name for piece in pieces))
    for name in [*job.roles, *job.skipped]:
        if name not in names:
            raise unknown("dataset in the files:", name, names)
    pieces = [piece for piece in pieces if piece.name not in job.skipped]
    if not pieces:
        raise UserError("--skip leaves nothing to import. Skip fewer datasets.")
    stated = [job.roles.get(p.name) or p.role or _RESERVED.get(p.name.lower()) for p in pieces]
    roles = {**known, **{p.name: role for p, role in zip(pieces, stated, strict=True) if role}}
    inside = list({p.name: p for p in pieces if p.side == "in" and p.name not in roles})
    if len(inside) == 1 and ID not in roles.values():
        roles[inside.pop()] = "id"
    if inside:
        raise UserError(
            f"The files mark {listed(map(repr, inside))} as of known classes, and a run has one ID "
            "set. Name it with --id NAME, and give each other one --shift, --calibration, --ood "
            "or --skip NAME."
        )
    pieces = [
        replace(p, role=role or roles.get(p.name) or ("ood" if p.side == "out" else None))
        for p, role in zip(pieces, stated, strict=True)
    ]
    of_id = {*id_scores, *(score for p in pieces if p.role == ID for score, _ in p.scores)}
    _check_rest_are_ood([piece for piece in pieces if piece.role is None], of_id)
    pieces = [replace(piece, role=piece.role or "ood") for piece in pieces]
    _check(pieces)
    return pieces


def _check_rest_are_ood(rest: Sequence[Piece], id_scores: set[str]) -> None:
    """A dataset of no stated role is OOD only beside an ID set that has some score of it."""
    alone = {p.name: p for p in rest if not id_scores & {score for score, _ in p.scores}}
    if alone:
        first = next(iter(alone.values()))
        scores = listed(dict.fromkeys(repr(score) for score, _ in first.scores))
        raise UserError(
            f"Nothing says which rows are ID for {scores} in {first.path}. The datasets without a "
            f"role are {listed(map(repr, alone), 12)}. Name the ID one with --id NAME, or give its "
            "file as id=FILE. If a column marks the rows, add --column dataset=HEADING, "
            "is-ood=HEADING or ood-if-negative=HEADING."
        )
    if doubtful := {piece.name for piece in rest if _OF_KNOWN_CLASSES.fullmatch(piece.name)}:
        raise UserError(
            f"By name, {listed(map(repr, sorted(doubtful)))} may be of known classes, and would "
            "count as OOD. Give each --ood, --shift, --calibration or --skip NAME."
        )


def _check(pieces: Sequence[Piece]) -> None:
    roles: dict[str, Role | None] = {}
    for piece in pieces:
        name = dataset_name(piece)
        check_name("dataset", name)
        if name in _RESERVED and piece.role != name:
            raise UserError(
                f"The name {name!r} belongs to --{name}. Give {piece.path} another with NAME=FILE."
            )
        if roles.setdefault(name, piece.role) != piece.role:
            raise UserError(
                f"{name!r} is both {roles[name]} and {piece.role}. Name them apart with NAME=FILE."
            )
        if piece.side == "out" and piece.role != "ood":
            raise UserError(
                f"{piece.path} marks {piece.name!r} as OOD, so it cannot be the {piece.role} set. "
                "Name the right dataset, or mend the marks."
            )
