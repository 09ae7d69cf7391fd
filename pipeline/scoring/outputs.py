"""The files of a dataset's logits and features: one folder a member, one file a shard."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from store.db import thumbnails
from store.db.files import SHARD, key, shard_count, whole_file
from store.errors import UserError
from store.records import Member

Array = NDArray[Any]


def member_key(member: Member, precision: str) -> str:
    """What names a member's outputs. An imported member is known only by its number."""
    return key(member.digest or member.member, precision)


def save_array(path: Path, array: Array) -> None:
    """Write a .npy file, whole or not at all."""
    # Through memory, since NumPy's own writer hides that the disk is full.
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    with whole_file(path) as partial:
        partial.write_bytes(buffer.getbuffer())


def check_logits(logits: Array, member: int, first: int, dataset: str) -> None:
    """Refuse NaN and +inf. −inf is a masked class, provided that some class is left."""
    bad = ~np.isfinite(logits.max(-1))
    if bad.any():
        sample = int(bad.argmax())
        found = "NaN" if np.isnan(logits[sample]).any() else "infinite"
        raise UserError(
            f"Member {member} has {found} logits for sample {first + sample} of {dataset}. "
            "It has diverged or overflowed: leave it out, or compute it in float32."
        )


@dataclass(frozen=True)
class Outputs:
    """What the members made of one set of images."""

    folder: Path
    samples: int
    precision: str

    @property
    def shards(self) -> range:
        return range(shard_count(self.samples))

    def span(self, shard: int) -> tuple[int, int]:
        return shard * SHARD, min((shard + 1) * SHARD, self.samples)

    def of(self, member: Member) -> Path:
        return self.folder / member_key(member, self.precision)

    def _path(self, member: Member, shard: int, kind: str) -> Path:
        return self.of(member) / f"{shard:06d}.{kind}.npy"

    def has(self, member: Member, shard: int) -> bool:
        return self._path(member, shard, "logits").exists()

    def has_pictures(self, shard: int) -> bool:
        return thumbnails.shard_path(self.folder, shard).exists()

    def complete(self, members: list[Member]) -> bool:
        return all(self.has(member, shard) for member in members for shard in self.shards)

    def write(self, member: Member, shard: int, logits: Array, features: Array | None) -> None:
        # The logits go last: they mark the shard as finished.
        if features is not None and features.size:
            save_array(self._path(member, shard, "features"), features)
        save_array(self._path(member, shard, "logits"), logits)

    def read(self, member: Member, shard: int, kind: str) -> Array:
        """One shard of a member's "logits" or "features"."""
        array: Array = np.load(self._path(member, shard, kind))
        return array

    def pictures(self) -> Iterator[Any]:
        """Each shard's table of pixel digests and original sizes."""
        for shard in self.shards:
            table = thumbnails.read_shard(self.folder, shard)
            if table is None:
                raise FileNotFoundError(f"{thumbnails.shard_path(self.folder, shard)} is missing")
            yield table.drop_columns("jpeg")

    def digests(self) -> NDArray[np.uint64]:
        return np.concatenate([table["digest"].to_numpy().copy() for table in self.pictures()])
