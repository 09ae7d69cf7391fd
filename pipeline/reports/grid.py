"""A table ready to print, whatever the format."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Number:
    """A number as text, with what follows its ± sign."""

    value: str
    spread: str | None = None
    best: bool = False


@dataclass(frozen=True)
class Grid:
    """Rows of names (plain text) and entries. None is an empty place."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str | Number | None]]
    caption: str = ""

    @property
    def name_columns(self) -> list[bool]:
        """For each column, whether it holds only names, and so is aligned left."""
        return [all(isinstance(row[i], str) for row in self.rows) for i in range(len(self.header))]


@dataclass(frozen=True)
class Section:
    """The tables of one run or experiment."""

    title: str
    grids: Sequence[Grid]
    notes: Sequence[str] = field(default_factory=list)
    verdict: Sequence[str] = ()
    """What the tables come to, in a few sentences that go before them."""


def percent(value: float, spread: float | None = None, best: bool = False) -> Number:
    """A fraction as a percentage."""
    return Number(f"{100 * value:.2f}", None if spread is None else f"{100 * spread:.2f}", best)


def plain(value: float, spread: float | None = None) -> Number:
    """A number to three decimals."""
    return Number(f"{value:.3f}", None if spread is None else f"{spread:.3f}")


def with_interval(value: float, low: float | None, high: float | None) -> Number:
    """A fraction as a percentage, and its interval if it has one."""
    ends = "" if low is None or high is None else f" [{100 * low:.2f}, {100 * high:.2f}]"
    return Number(f"{100 * value:.2f}{ends}")


def p_value(value: float) -> Number:
    """A p-value to three decimals."""
    return Number("<0.001" if value < 0.001 else f"{value:.3f}")
