"""Keywords that take one value or several, as a flag that may be repeated does."""

import re
from collections.abc import Iterable
from numbers import Integral

from pipeline.api.base import Handle, RunBase
from store.errors import UserError
from store.wording import option

Names = str | Iterable[str] | None
Numbers = int | Iterable[int] | None
Members = Iterable[int] | str | None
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
    given = given.tolist() if hasattr(given, "tolist") else given
    found = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for each in found:
        if not (isinstance(each, Integral) or str(each).isdecimal()):
            raise UserError(f"A member is named by its number, counted from 1, not by {each!r}.")
    return [int(each) for each in found]


def member_subset(given: Members) -> tuple[int, ...]:
    """Some members' numbers, which may also be a text such as `1,3`."""
    if not isinstance(given, str):
        return tuple(member_numbers(given))
    if not re.fullmatch(r" *[0-9]{1,9}( *, *[0-9]{1,9})* *", given):
        raise UserError(
            f"{option('members')} takes numbers with commas between, such as 1,3; not {given!r}."
        )
    return tuple(int(number) for number in given.split(","))


def run_name(handle: Handle, given: object) -> str:
    """The name of a run of the handle's store. A run of another store is refused."""
    if isinstance(given, str):
        return given
    if not isinstance(given, RunBase):
        raise UserError(f"Give a run or its name, not {given!r}.")
    if not handle._shares_store(given):
        raise UserError(
            f"The run {given.name!r} is of another project, {given._files.database}. Give a run "
            f"of this project, {handle._files.database}."
        )
    return given.name


def run_names(handle: Handle, given: Iterable[Runs]) -> list[str]:
    """The names of some runs of the handle's store, each once."""
    found = []
    for each in given:
        if isinstance(each, Iterable) and not isinstance(each, str | Handle):
            found += run_names(handle, each)
        else:
            found.append(run_name(handle, each))
    return list(dict.fromkeys(found))
