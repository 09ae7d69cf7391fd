"""The result of an audit check. Kept apart from `checks`, so that importing it is quick."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

EXAMPLES = 3


class Status(StrEnum):
    """The outcome of a check. One that could not run is UNCHECKED, never CLEAN."""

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
