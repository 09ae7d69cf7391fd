"""What a job holds of its images: where they are, or the caller's own object, not yet read."""

import os
from dataclasses import dataclass
from typing import Any, Protocol

from pipeline.data.opening import open_source
from pipeline.data.source import Source
from pipeline.data.spec import SourceSpec, parse_source
from store.errors import UserError


class DataRef(Protocol):
    """Images that can be opened. `str()` gives the text that the store keeps of them."""

    @property
    def name(self) -> str:
        """The name that a dataset gets when the user gives none."""

    @property
    def group(self) -> str | None: ...

    @property
    def in_memory(self) -> bool:
        """Whether only this process has them, so that their text cannot be opened again."""

    def open(self, *, skip_unreadable: bool = False) -> Source: ...


@dataclass(frozen=True)
class OnDisk:
    """The images that a SOURCE names."""

    spec: SourceSpec
    in_memory = False

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def group(self) -> str | None:
        return self.spec.group

    def open(self, *, skip_unreadable: bool = False) -> Source:
        return open_source(self.spec, skip_unreadable=skip_unreadable)

    def __str__(self) -> str:
        return str(self.spec)


def data_ref(given: Any) -> DataRef:
    """A reference to a SOURCE's text or path."""
    if isinstance(given, SourceSpec):
        return OnDisk(given)
    if isinstance(given, str | os.PathLike):
        return OnDisk(parse_source(os.fspath(given)))
    raise UserError(f"Images cannot be read from a {type(given).__name__}.")


def stored_ref(text: str) -> DataRef | None:
    """The images behind a stored text; None if they were in memory. Raises if they are gone."""
    return OnDisk(parse_source(text))
