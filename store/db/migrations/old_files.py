"""Reading the files beside a database that formats 1 and 2 wrote.

They are upgraded in memory as they are read. Rewriting them would fail on a read-only store, and
could not be published atomically with the database.
"""

import io
import zipfile
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyarrow as pa

_FOOTER_MARK = b"\x00oodCRC\n"
_SUFFIXES_OF_FORMAT_1 = (".npy", ".arrow", ".json", ".pt")


def content_and_checksums(path: Path, content: memoryview) -> tuple[memoryview, tuple[int, ...]]:
    """Upgrade a file that is missing or has no footer. Raises unless an old format explains that.

    Format 1 had no checksums, so only its files' parsers can notice damage.
    """
    if not path.exists():
        content = memoryview(_missing_content(path))
    if path.suffix == ".npz":  # format 2 relied on the archive's own checksums
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise ValueError("A member of the archive is damaged.")
    elif path.suffix not in _SUFFIXES_OF_FORMAT_1:
        raise ValueError("The footer is missing.")
    parts = _rows(content) if path.name == "subsets.npy" else [content]
    return content, tuple(map(zlib.crc32, parts))


def with_signatures(thumbnails: "pa.Table") -> "pa.Table":
    """Add the column `signature`, which formats 1 and 2 did not have, to a table of thumbnails."""
    import pyarrow as pa

    return thumbnails.append_column("signature", pa.nulls(len(thumbnails), pa.binary()))


def _missing_content(path: Path) -> bytes:
    # Format 1 did not measure the scores' rounding errors.
    if path.name == "rounding.json":
        with path.with_name("subsets.npy").open("rb") as subsets:
            subsets.seek(-len(_FOOTER_MARK), io.SEEK_END)
            if subsets.read() != _FOOTER_MARK:
                return b"[]"
    raise FileNotFoundError(path)


def _rows(content: memoryview) -> list[memoryview]:
    """Split a two-dimensional .npy file into its rows, each of which now has a checksum."""
    from numpy.lib import format as npy

    header = io.BytesIO(content[:4096])
    npy.read_magic(header)
    (rows, columns), _, dtype = npy.read_array_header_1_0(header)
    values, size = content[header.tell() :], columns * dtype.itemsize
    if len(values) != rows * size:
        raise ValueError("The array is truncated.")
    return [values[row * size : (row + 1) * size] for row in range(rows)]
