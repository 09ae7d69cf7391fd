"""The package's error and warning classes, and small functions for building messages."""

import difflib
import textwrap
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in the user's input. The message gives the cause and the remedy."""


class ResultWarning(UserWarning):
    """Base class of this package's warnings. The result is valid, but has a caveat."""


class DataWarning(ResultWarning):
    """The data limits a result, as when a class has few images or a dataset is missing."""


class TrainingWarning(ResultWarning):
    """The networks are weak, as when training underfits or members are identical."""


class DetectorWarning(ResultWarning):
    """A detector meets its false-alarm guarantee but has a weakness, such as low OOD recall."""


class StoreWarning(ResultWarning):
    """Something stored, such as a threshold, no longer applies and was dropped or set aside."""


class PerformanceWarning(ResultWarning):
    """The job runs more slowly than it could, as on the CPU beside an unusable GPU."""


def visible(text: str) -> str:
    """Escape newlines and control characters, so that text is safe to print on one line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def wrapped(text: str, width: int) -> list[str]:
    """Break text into lines at spaces only, so that names and flags stay whole."""
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)


def unknown(kind: str, name: str, known: Iterable[str], remedy: str = "") -> UserError:
    """Build the error for an unknown name, with the closest match and the valid choices."""
    choices = list(known)
    parts = [f"Unknown {kind} {name!r}."]
    folded = {choice.casefold(): choice for choice in choices}
    if nearest := difflib.get_close_matches(name.casefold(), folded, n=1):
        parts.append(f"Did you mean {folded[nearest[0]]!r}?")
    if choices:
        parts.append(f"Choose from: {comma_list(choices, 20)}.")
    return UserError(" ".join([*parts, remedy]).strip())


def comma_list(items: Iterable[object], most: int = 5) -> str:
    """Join the first `most` items with commas, as in "a, b and 3 more"."""
    texts = [str(item) for item in items]
    more = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + more


def plural(count: int, noun: str) -> str:
    """Format a count with its noun, as in "1 image" or "1,200 images"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
