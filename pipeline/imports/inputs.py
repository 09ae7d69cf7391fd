"""What both importers take: files, or arrays and tables that are in memory."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from store.errors import UserError
from store.records import Role

MAX_CLASSES = 100_000


@dataclass(frozen=True, eq=False)
class Input:
    """A file's path or an object in memory, with the name and role that the user gave it."""

    data: Any
    name: str | None = None
    role: Role | None = None

    @property
    def path(self) -> Path | None:
        return self.data if isinstance(self.data, Path) else None

    @property
    def dataset(self) -> str:
        """The name of its dataset, if it holds only one."""
        return self.name or (self.path.stem if self.path else self.role or "data")

    def __str__(self) -> str:
        """How messages and the store name it."""
        text = str(self.path or f"<{self.dataset}>")
        return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def as_array(values: Any, where: object) -> NDArray[Any]:
    """An array of a tensor on any device, a pandas column, or a list of numbers or arrays."""
    if isinstance(values, list | tuple) and values and hasattr(values[0], "detach"):
        values = [as_array(each, where) for each in values]
    elif hasattr(values, "detach"):
        values = values.detach().cpu()
        if values.is_floating_point() and values.element_size() < 4:
            values = values.float()  # NumPy has no bfloat16
    try:
        return np.asarray(values)
    except ValueError as error:
        raise UserError(f"The parts of {where} differ in shape. Give one array.") from error
