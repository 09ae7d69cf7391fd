"""The stated limits, in a process that has little memory and no torch."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.samples import ENVIRONMENT

CHILD = """
import json, resource, sys
from pathlib import Path
sys.modules["torch"] = None
import pipeline.api.import_arguments, pipeline.imports.scores
from pipeline import Project, UserError

status = dict(line.split(":") for line in open("/proc/self/status"))
cap = int(status["VmData"].split()[0]) * 1024 + 384 * 2**20
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
results = {}
for path in map(Path, sys.argv[1:]):
    try:
        Project("ood.duckdb", quiet=True).import_scores("r", path, higher="id")
        results[path.name] = "imported"
    except (UserError, MemoryError) as error:
        results[path.name] = repr(error)
print(json.dumps(results))
"""
EXPECTED = {
    "long.csv": "larger than 128.0 MiB",
    "cells.csv": "limit of 20,000,000 cells",
    "rows.parquet": "limit of 20,000,000 cells",
    "many.npy": "the limit is 20,000,000",
    "bomb.npz": "past the limit",
    "datasets.csv": "limit of 1,000 datasets",
    "members.csv": "limit of 999 members",
    "series.csv": "limit of 20,000 pairs",
    "repeats.parquet": "imported",
}


def write_files(folder):
    with (folder / "long.csv").open("wb") as file:
        file.truncate(2**31)
    header = ",".join(["dataset", *(f"s{at}" for at in range(2000))])
    (folder / "cells.csv").write_text(header + "\nid,0.5" * 10_001)
    pq.write_table(pa.table({"s": pa.nulls(20_000_001, pa.bool_())}), folder / "rows.parquet")
    np.lib.format.open_memmap(folder / "many.npy", "w+", "f4", (2**28,))
    # A directory entry and a header that agree on 8 GiB, which is never to be unpacked.
    with zipfile.ZipFile(folder / "bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        with archive.open("conf.npy", "w") as member:
            header = {"descr": "<f8", "fortran_order": False, "shape": (2**30,)}
            np.lib.format.write_array_header_1_0(member, header)
            member.write(bytes(2**16))
        archive.infolist()[0].file_size += 2**33 - 2**16
    for name, header, row, count in (
        ("datasets", "dataset,s", "d{},0.5", 1001),
        ("members", "dataset,member,s", "id,{},0.5", 1000),
        ("series", "dataset,score,value", "id,s{},0.5", 20_001),
    ):
        (folder / f"{name}.csv").write_text("\n".join([header, *map(row.format, range(count))]))
    # As plain text, these notes would take 1 GB.
    notes = pa.DictionaryArray.from_arrays(np.zeros(100_000, "i4"), ["x" * 10_000])
    columns = {"dataset": ["id", "far"] * 50_000, "s": np.arange(100_000) / 7, "notes": notes}
    pq.write_table(pa.table(columns), folder / "repeats.parquet", store_schema=False)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's RLIMIT_DATA")
def test_limits_hold_under_a_memory_cap(tmp_path):
    write_files(tmp_path)
    command = [sys.executable, "-c", CHILD, *EXPECTED]
    done = subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert {name: text for name, text in found.items() if EXPECTED[name] not in text} == {}
