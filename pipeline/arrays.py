"""Arrays in files."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from store.db.files import whole_file


def save_array(path: Path, array: NDArray[Any]) -> None:
    """Write a .npy file, whole or not at all."""
    # Through memory, since NumPy's own writer hides that the disk is full.
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    with whole_file(path) as partial:
        partial.write_bytes(buffer.getbuffer())
