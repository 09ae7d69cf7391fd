"""Unpacking into an anonymous temporary file, so that memory does not grow with the pixels."""

import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pipeline.data.limits import MAX_EXPANSION, MAX_UNPACKED_BYTES, SMALL_BYTES, in_units
from store.errors import UserError

_MOVE = "Free some space there, or set TMPDIR to a larger disk."


def check_room(path: Path | str, packed: int, size: int, remedy: str, written: int = 0) -> None:
    """Refuse to unpack `packed` bytes to `size`, of which `written` are done, if it is too much."""
    claim = f"{path} would unpack to {in_units(size)}"
    if size > MAX_UNPACKED_BYTES:
        raise UserError(f"{claim}, past the limit of {in_units(MAX_UNPACKED_BYTES)}. {remedy}")
    if size > max(SMALL_BYTES, MAX_EXPANSION * packed):
        raise UserError(f"{claim}, past the limit of {MAX_EXPANSION} times its size. {remedy}")
    folder = tempfile.gettempdir()
    if size - written > (free := shutil.disk_usage(folder).free):
        raise UserError(f"{claim}, but {folder} has only {in_units(free)} free. {_MOVE}")


def spool(blocks: Iterable[bytes], path: Path | str) -> NDArray[np.uint8]:
    """The blocks of `path`, joined and mapped. The space is freed with the last view of them."""
    with tempfile.TemporaryFile() as file:
        for block in blocks:
            try:
                file.write(block)
                file.flush()
            except OSError as error:
                raise UserError(
                    f"Cannot unpack {path} into {tempfile.gettempdir()}: {error.strerror}. {_MOVE}"
                ) from error
        if not file.tell():
            return np.empty(0, np.uint8)
        return np.asarray(np.memmap(file, np.uint8, "r"))
