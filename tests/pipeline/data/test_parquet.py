import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import UserError
from tests.pipeline.data.making import opened, origins, plain, save, shades


def hub_file(path, tones, labels, names=("zebra", "ant")):
    images = [{"bytes": plain(tone), "path": None} for tone in tones]
    features = {"img": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table({"img": images, "label": labels}, metadata=metadata), path, 20)
    return path


def test_a_hub_file_across_row_groups(tmp_path):
    path = hub_file(tmp_path / "d.parquet", range(50), [0] * 37 + [1] * 12 + [-1])
    source = opened(path)
    assert (source.classes, source.labels[-2:].tolist()) == (("zebra", "ant"), [1, -1])
    assert shades(source) == list(range(50))
    assert [each.getpixel((0, 0))[0] for each in source.pictures(np.array([45, 2]))] == [45, 2]
    ants = opened(f"{path}::classes=ant")
    assert (shades(ants), ants.origin(0)) == (list(range(37, 49)), "d.parquet[37]")


def test_shards_of_one_split(tmp_path):
    hub_file(tmp_path / "test-00001-of-00002.parquet", [20], [0])
    hub_file(tmp_path / "test-00000-of-00002.parquet", [0, 10], [1, 1])
    hub_file(tmp_path / "train-00000-of-00001.parquet", [99], [0], names=["other"])
    with pytest.raises(UserError, match="splits test, train"):
        opened(tmp_path)
    with pytest.raises(UserError, match="differ in their labels"):
        opened(f"{tmp_path}::split=all")
    source = opened(f"{tmp_path}::split=test")
    assert (shades(source), source.labels.tolist()) == ([0, 10, 20], [1, 1, 0])
    assert origins(source)[2] == "test-00001-of-00002.parquet[0]"
    assert source.fingerprint == opened(save(tmp_path / "f", "a.png", "b.png", "c.png")).fingerprint


def test_plain_bytes_names_and_gaps(tmp_path):
    kinds = pa.array(["dog", "cat", None]).dictionary_encode()
    table = pa.table({"x": [plain(1), None, plain(3)], "kind": kinds, "label": [4, 5, None]})
    pq.write_table(table, path := tmp_path / "d.parquet")
    with pytest.raises(UserError, match=r"d\.parquet\[1\] is empty"):
        opened(path)
    assert opened(path, skip_unreadable=True).labels.tolist() == [4, -1]
    source = opened(f"{path}::label-column=kind", skip_unreadable=True)
    assert (shades(source), source.classes, source.labels.tolist()) == (
        [1, 3],
        ("cat", "dog"),
        [1, -1],
    )


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"path": ["a.png"]}, "no column of encoded images"),
        ({"a": [b"1"], "b": [b"2"]}, "::column=NAME"),
        ({"a": pa.array([], pa.binary())}, "0 rows"),
        ({"a": [plain(0)], "label": [[1, 2]]}, "neither whole numbers nor names"),
    ],
)
def test_unusable_files(tmp_path, columns, message):
    pq.write_table(pa.table(columns), tmp_path / "d.parquet")
    with pytest.raises(UserError, match=message):
        opened(tmp_path / "d.parquet")


def test_a_truncated_file(tmp_path):
    path = hub_file(tmp_path / "d.parquet", [0], [0])
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match=r"Cannot read .*d\.parquet"):
        opened(path)
