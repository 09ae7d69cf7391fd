"""The sizes that a dataset's images had before they were resized."""

import numpy as np
from numpy.typing import NDArray

from store.db.reader import Store


def original_sizes(store: Store, run: str, dataset: str) -> NDArray[np.int32] | None:
    """(samples, 2): each width and height. None for imported results."""
    found = store.arrays(
        "SELECT width, height FROM _store.samples_data "
        f"WHERE dataset_id = {store.dataset_id(run, dataset)} AND width IS NOT NULL ORDER BY sample"
    )
    return np.stack([found["width"], found["height"]], axis=1) if len(found["width"]) else None
