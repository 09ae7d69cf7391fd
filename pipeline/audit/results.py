"""The result of one check."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

EXAMPLES = 3


class Status(StrEnum):
    """A check that could not run is never clean."""

    FINDING = "finding"
    UNCHECKED = "not checked"
    CLEAN = "clean"
    INAPPLICABLE = "not applicable"


@dataclass(frozen=True)
class CheckResult:
    """One check of one subject: a set of images, a pair of sets, or members."""

    check: str
    status: Status
    subject: str
    detail: str
    count: int | None = None
    auroc: float | None = None
    examples: Sequence[str] = ()
