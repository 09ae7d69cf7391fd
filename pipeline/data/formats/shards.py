"""One file of a columnar data set, in Parquet or as Hugging Face's `save_to_disk` writes Arrow."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from pipeline.data.limits import (
    MAX_CELLS,
    MAX_EXPANSION,
    MAX_ROW_GROUP_BYTES,
    MIB,
    SMALL_BYTES,
    in_units,
)
from store.errors import UserError


class Shard(Protocol):
    """An open file."""

    schema: Any
    rows: int

    def column(self, name: str) -> Any:
        """A whole column."""

    def slices(self, name: str, wanted: NDArray[np.bool_]) -> Iterator[tuple[int, Any]]:
        """Pieces of a column that cover the wanted rows, each after its first row's number."""


class _Parquet:
    def __init__(self, file: Any) -> None:
        self._file, self.schema, self.rows = file, file.schema_arrow, file.metadata.num_rows

    def column(self, name: str) -> Any:
        return self._file.read([name]).column(0)

    def slices(self, name: str, wanted: NDArray[np.bool_]) -> Iterator[tuple[int, Any]]:
        stop = 0
        for group in range(self._file.num_row_groups):
            first, stop = stop, stop + self._file.metadata.row_group(group).num_rows
            if wanted[first:stop].any():
                for batch in self._file.iter_batches(16, [group], [name], use_threads=False):
                    yield first, batch.column(0)
                    first += len(batch)


class _Arrow:
    def __init__(self, mapped: Any) -> None:
        is_stream = mapped.read(6) != b"ARROW1"
        mapped.seek(0)
        self._table = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(mapped).read_all()
        self._table.validate()
        self.schema, self.rows = self._table.schema, self._table.num_rows

    def column(self, name: str) -> Any:
        return self._table.column(name)

    def slices(self, name: str, wanted: NDArray[np.bool_]) -> Iterator[tuple[int, Any]]:
        yield 0, self.column(name)  # it is mapped, and takes no memory


@contextmanager
def open_shard(path: Path) -> Iterator[Shard]:
    """A file for the length of a block, in which faults of reading it become a UserError."""
    is_arrow = path.suffix.lower() == ".arrow"
    try:
        if is_arrow:
            with pa.memory_map(str(path)) as mapped:
                yield _Arrow(mapped)
        else:
            with pq.ParquetFile(path, buffer_size=MIB, pre_buffer=False) as file:
                _check_sizes(file.metadata, path)
                yield _Parquet(file)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise UserError(
            f"Cannot read {path} as {'Arrow' if is_arrow else 'Parquet'}: {error} If it is cut "
            "short, or only a Git LFS pointer, fetch it again."
        ) from error


def read_records(path: Path) -> list[dict[str, Any]]:
    """The rows of a small table."""
    with open_shard(path) as shard:
        if shard.rows * len(shard.schema.names) > MAX_CELLS:
            raise UserError(f"{path} is past the limit of {MAX_CELLS:,} cells. Split it.")
        return list(pa.table({n: shard.column(n) for n in shard.schema.names}).to_pylist())


def _check_sizes(metadata: Any, path: Path) -> None:
    limit = min(MAX_ROW_GROUP_BYTES, max(SMALL_BYTES, MAX_EXPANSION * path.stat().st_size))
    for number in range(metadata.num_row_groups):
        if (size := metadata.row_group(number).total_byte_size) > limit:
            raise UserError(
                f"A row group of {path} unpacks to {in_units(size)}, past the limit of "
                f"{in_units(limit)}. Write the file again with a smaller row_group_size."
            )
