"""Small JPEGs of the samples, kept beside the database so that they outlive their source."""

from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa

from store.db.files import SHARD, whole_file

SCHEMA = pa.schema(
    [("digest", pa.uint64()), ("width", pa.int32()), ("height", pa.int32()), ("jpeg", pa.binary())]
)


def shard_path(folder: Path, shard: int) -> Path:
    """The Arrow file that describes the pictures of one shard of a dataset's folder."""
    return folder / "pictures" / f"{shard:06d}.arrow"


def write_shard(folder: Path, shard: int, table: pa.Table) -> None:
    """Keep one shard's pictures; `table` follows `SCHEMA`."""
    with whole_file(shard_path(folder, shard)) as path, pa.ipc.new_file(path, SCHEMA) as file:
        file.write_table(table)


def read_shard(folder: Path, shard: int) -> pa.Table | None:
    """One shard's pictures, or None if the file is gone."""
    try:
        with pa.OSFile(str(shard_path(folder, shard))) as file:
            return pa.ipc.open_file(file).read_all()
    except (OSError, pa.ArrowInvalid):
        return None


def read(folder: Path, samples: Iterable[int]) -> list[bytes | None]:
    """The JPEG of each sample, or None where there is none."""
    places = [divmod(int(sample), SHARD) for sample in samples]
    found: dict[tuple[int, int], bytes | None] = {}
    for shard in {shard for shard, _ in places}:
        if (table := read_shard(folder, shard)) is not None:
            found |= {at: table["jpeg"][at[1]].as_py() for at in places if at[0] == shard}
    return [found.get(place) for place in places]
