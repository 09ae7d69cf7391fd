"""Keywords that take one value or several, as a flag that may be repeated does."""

from collections.abc import Iterable
from numbers import Integral

from pipeline.api.base import RunBase
from store.errors import UserError

Names = str | Iterable[str] | None
Numbers = int | Iterable[int] | None
Runs = str | RunBase | Iterable[str | RunBase]


def names(given: Names) -> list[str]:
    """One name or several, as a list."""
    if given is None:
        return []
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return [str(each) for each in (given if several else [given])]


def member_numbers(given: Numbers) -> list[int]:
    """One member's number or several, as a list."""
    if given is None:
        return []
    found = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for each in found:
        if not (isinstance(each, Integral) or str(each).isdecimal()):
            raise UserError(f"A member is named by its number, counted from 1, not by {each!r}.")
    return [int(each) for each in found]


def run_names(given: Iterable[Runs]) -> list[str]:
    """The names of some runs, each once."""
    found = []
    for each in given:
        if isinstance(each, RunBase):
            found.append(each.name)
        elif isinstance(each, str):
            found.append(each)
        else:
            found += run_names(each)
    return list(dict.fromkeys(found))
