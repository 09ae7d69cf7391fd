"""Small JPEGs of the samples, kept beside the database so that they outlive their source."""

from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

import pyarrow as pa

from store.db.files import (
    SHARD,
    DamagedFileError,
    raise_as_damaged,
    read_checked,
    read_unverified,
    write_checked,
)
from store.db.migrations import old_files

SCHEMA = pa.schema(
    [
        ("digest", pa.uint64()),
        ("width", pa.int32()),
        ("height", pa.int32()),
        ("jpeg", pa.binary()),
        ("signature", pa.binary()),
    ]
)
"""`signature` is used to find near-duplicate images. It is null where it is unknown."""


def shard_path(folder: Path, shard: int) -> Path:
    """Return the path of the Arrow file with one shard's thumbnails."""
    return folder / "pictures" / f"{shard:06d}.arrow"


def write_shard(folder: Path, shard: int, table: pa.Table) -> None:
    """Save one shard's thumbnails. `table` follows `SCHEMA`."""
    buffer = pa.BufferOutputStream()
    with pa.ipc.new_file(buffer, SCHEMA) as file:
        file.write_table(table)
    write_checked(shard_path(folder, shard), memoryview(buffer.getvalue()))


def read_shard(folder: Path, shard: int, samples: int) -> pa.Table:
    """Read one shard's thumbnails. `samples` is the size of the whole dataset."""
    path = shard_path(folder, shard)
    with raise_as_damaged(path):
        return _table(read_checked(path, _mapped), path, min(SHARD, samples - shard * SHARD))


def read(folder: Path, samples: Iterable[int], of: int) -> list[bytes | None]:
    """Return the JPEGs of some samples, with None for damaged files. `of` is the dataset's size."""
    places = [divmod(int(sample), SHARD) for sample in samples]
    found: dict[tuple[int, int], bytes | None] = {}
    for shard in {shard for shard, _ in places}:
        path = shard_path(folder, shard)
        try:
            with raise_as_damaged(path):
                status = path.stat()
                _verify_once(path, (status.st_ino, status.st_ctime_ns, status.st_size))
                content, _ = read_unverified(path, _mapped)
                table = _table(content, path, min(SHARD, of - shard * SHARD))
        except (DamagedFileError, PermissionError):
            continue
        found |= {at: table["jpeg"][at[1]].as_py() for at in places if at[0] == shard}
    return [found.get(place) for place in places]


def _mapped(path: Path) -> memoryview:
    with pa.memory_map(str(path)) as file:
        return memoryview(file.read_buffer())


def _table(content: memoryview, path: Path, rows: int) -> pa.Table:
    table = pa.ipc.open_file(pa.py_buffer(content)).read_all()
    # A bad offset would crash the process, and a store from someone else may have one.
    table.validate(full=True)
    if table.schema != SCHEMA:
        table = old_files.with_signatures(table)
    if table.schema != SCHEMA or len(table) != rows or table["digest"].null_count:
        raise DamagedFileError(path)
    return table


@lru_cache(maxsize=4096)
def _verify_once(path: Path, version: object) -> None:
    """Verify a shard's checksum, cached because each page redraw reads from many shards."""
    read_checked(path, _mapped)
