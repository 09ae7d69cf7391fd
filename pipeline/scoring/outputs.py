"""The files of a dataset's logits and features: one folder a member, one file a shard."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.arrays import save_array
from store.db import thumbnails
from store.db.files import SHARD, key, shard_count
from store.errors import UserError
from store.records import Member

Array = NDArray[Any]


def member_key(member: Member, precision: str) -> str:
    """What names a member's outputs. An imported member is known only by its number."""
    return key(member.digest or member.member, precision)


def backbone_key(member: Member, precision: str) -> str:
    """What names a member's features. It is the same for members that share a backbone."""
    backbone = member.network.get("backbone")
    return key("backbone", backbone, precision) if backbone else member_key(member, precision)


def by_backbone(members: Sequence[Member]) -> list[list[Member]]:
    """The members in groups that have the same features, in order."""
    groups: dict[str, list[Member]] = {}
    for member in members:
        groups.setdefault(backbone_key(member, ""), []).append(member)
    return list(groups.values())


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

    def of_backbone(self, member: Member) -> Path:
        """The folder of a member's features, and of what is fitted on them alone."""
        return self.folder / backbone_key(member, self.precision)

    def _path(self, member: Member, shard: int, kind: str) -> Path:
        folder = self.of_backbone(member) if kind == "features" else self.of(member)
        return folder / f"{shard:06d}.{kind}.npy"

    def has(self, member: Member, shard: int) -> bool:
        return self._path(member, shard, "logits").exists()

    def has_pictures(self, shard: int) -> bool:
        return thumbnails.shard_path(self.folder, shard).exists()

    def complete(self, members: Sequence[Member]) -> bool:
        return all(self.has(member, shard) for member in members for shard in self.shards)

    def need_images(self, members: Sequence[Member]) -> bool:
        """Whether a network has yet to run on some of the images."""
        return not self.complete(members)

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
