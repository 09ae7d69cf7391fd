"""Where a member's outputs for a set of images are stored, and how to read some of their rows."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from store.db.array_files import FLOATS, load_array
from store.db.files import SHARD, key
from store.records import Member, RunRecord
from store.run_config import PATCH_KNN


def member_key(member: Member, precision: str) -> str:
    """Return the folder name of a member's outputs. Imported members are keyed by number."""
    return key(member.digest or member.member, precision)


def backbone_key(member: Member, precision: str) -> str:
    """Return the folder name of a member's features, the same for all members on a backbone."""
    backbone = member.network.get("backbone")
    return key("backbone", backbone, precision) if backbone else member_key(member, precision)


def patch_output(run: RunRecord) -> str | None:
    """Return the name of the output with the patches' distances to the run's bank, if it has one.

    That output is in the backbone's folder, and each of its rows is shaped (rows, columns).
    """
    fit, scoring = run.active_fit, run.scoring
    if fit is None or PATCH_KNN not in scoring.versions:
        return None
    bank = scoring.versions[PATCH_KNN], scoring.values["patch_bank_size"], fit.fingerprint
    return f"patch_distances-{key(*bank)}"


def shard_path(folder: Path, shard: int, output: str) -> Path:
    """Return the file of one shard of an output, in a member's or a backbone's folder."""
    return folder / f"{shard:06d}.{output}.npy"


def read_rows(
    folder: Path,
    output: str,
    samples: int,
    rows: NDArray[np.int64],
    row_shape: tuple[int | None, ...] = (None,),
) -> NDArray[Any]:
    """Read some rows, in ascending order, of an output that has `samples` rows in all."""

    def read(shard: int) -> NDArray[Any]:
        shape = (min(SHARD, samples - shard * SHARD), *row_shape)
        return load_array(shard_path(folder, shard, output), shape, FLOATS)

    return gather_rows(read, rows)


def gather_rows(read: Callable[[int], NDArray[Any]], rows: NDArray[np.int64]) -> NDArray[Any]:
    """Gather some rows, in ascending order, from the shards that `read` returns by number."""
    shards = rows // SHARD
    return np.concatenate(
        [read(shard)[rows[shards == shard] % SHARD] for shard in np.unique(shards).tolist()]
    )
