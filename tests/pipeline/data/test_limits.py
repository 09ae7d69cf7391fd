"""The stated limits, tried in a process whose memory is capped well below the files' claims."""

import gzip
import io
import json
import os
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.pipeline.data.making import plain, random_pixels

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's RLIMIT_DATA")

MIB = 2**20
CHILD = """
import json, resource, sys
import numpy, pyarrow.parquet
from pipeline.data.spec import parse_source
from pipeline import UserError

status = dict(line.split(":") for line in open("/proc/self/status"))
cap = int(status["VmData"].split()[0]) * 1024 + 96 * 2**20
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
results = {}
for text in sys.argv[1:]:
    try:
        source = parse_source(text).open()
        last = next(source.pictures(numpy.array([len(source) - 1])))
        results[text] = f"{len(source)} samples, the last of shade {last.getpixel((0, 0))[0]}"
    except (UserError, MemoryError) as error:
        results[text] = repr(error)
print(json.dumps(results))
"""
EXPECTED = {
    "huge.png": "limit of 80,000,000 pixels",
    "vast.png": "limit of 80,000,000 pixels",
    "heavy.jpg": "limit of 512.0 MiB",
    "liar.npy": "header promises",
    "liar.npz": "header promises",
    "header.npy": "Cannot read",
    "wide.npy": "80,000,000 pixels an image",
    "many.npy": "limit of 20,000,000 samples",
    "bomb.npz": "limit of 200 times its size",
    "labels.npz": "limit of 256.0 MiB for labels",
    "vast.idx.gz": "limit of 64.0 GiB",
    "long.txt": "limit for this kind of text file",
    "cells.csv": "limit of 20,000,000 cells",
    "group.parquet": "row group",
    "rows.parquet": "limit is 20,000,000",
    "repeats.parquet": "limit of 200 times its size",
    "million.npy": "1000000 samples, the last of shade 0",
    "packed.npz": "50000 samples, the last of shade 0",
}


def npy_header(*shape):
    file = io.BytesIO()
    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue()


def sparse(path, start, zeros):
    path.write_bytes(start)
    os.truncate(path, len(start) + zeros)


def png_claiming(side):
    data = plain(0)
    chunk = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:]


def archive(path, key, shape, zeros, claim=False):
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        file.writestr(f"{key}.npy", npy_header(*shape) + bytes(zeros))
        if claim:  # the directory agrees with the header, as a real bomb's does
            file.getinfo(f"{key}.npy").file_size = len(npy_header(*shape)) + int(np.prod(shape))


def write_cases(folder):
    (folder / "huge.png").write_bytes(png_claiming(10_000))
    (folder / "vast.png").write_bytes(png_claiming(100_000))
    sparse(folder / "heavy.jpg", plain(0, "JPEG"), 600 * MIB)
    sparse(folder / "liar.npy", npy_header(10**9, 32, 32, 3), 100)
    sparse(folder / "header.npy", b"\x93NUMPY\2\0" + struct.pack("<I", 2**31), 300 * MIB)
    sparse(folder / "wide.npy", npy_header(1, 10_000, 10_000), 10**8)
    sparse(folder / "many.npy", npy_header(10**8, 2, 2), 4 * 10**8)
    sparse(folder / "million.npy", npy_header(10**6, 32, 32, 3), 3072 * 10**6)
    sparse(folder / "long.txt", b"a.png 0\n", 200 * MIB)
    archive(folder / "liar.npz", "images", (10**9, 32, 32, 3), 100)
    archive(folder / "bomb.npz", "images", (10**6, 32, 32, 3), MIB, claim=True)
    archive(folder / "labels.npz", "images", (2, 5, 5), 50)
    archive(folder / "labels.npz", "labels", (10**9,), MIB, claim=True)
    archive(folder / "packed.npz", "images", (50_000, 32, 32, 3), 50_000 * 3072)
    (folder / "vast.idx.gz").write_bytes(gzip.compress(struct.pack(">4I", 0x803, 2**31, 28, 28)))
    (folder / "cells.csv").write_text("path" + ",x" * 5000 + "\n" + "a.png\n" * 5000)

    def parquet(name, column, **options):
        pq.write_table(pa.table({"image": column}), folder / name, store_schema=False, **options)

    zeros = pa.chunked_array([pa.array([bytes(MIB)])] * 300)
    parquet(
        "group.parquet", zeros, compression="zstd", use_dictionary=False, write_statistics=False
    )
    parquet("rows.parquet", pa.chunked_array([pa.nulls(10**6, pa.binary())] * 21))
    once = [random_pixels(100_000).tobytes()]
    parquet("repeats.parquet", pa.DictionaryArray.from_arrays(np.zeros(10**5, np.int32), once))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    write_cases(folder := tmp_path_factory.mktemp("limits"))
    done = subprocess.run(
        [sys.executable, "-c", CHILD, *EXPECTED],
        cwd=folder,
        env=os.environ
        | {"PYTHONPATH": str(Path(__file__).parents[3]), "ARROW_DEFAULT_MEMORY_POOL": "system"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", EXPECTED)
def test_in_little_memory(results, name):
    assert EXPECTED[name] in results[name]
