"""Labels wherever data sets keep them."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import UserError
from pipeline.data.classes import training_classes
from tests.pipeline.data.making import opened, origins, plain, random_pixels, save, shades

NAMES = ["a.png", "b.1.jpg", "c.png"]
LABELS = ["dog", "cat", "dog"]


def named(source):
    return [source.classes[label] if label >= 0 else None for label in source.labels]


def write_metadata(folder, suffix, rows):
    path = folder / f"metadata.{suffix}"
    if suffix == "jsonl":
        path.write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)))
    elif suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        lines = [rows[0], *(row.values() for row in rows)]
        path.write_text("\n".join(";".join(map(str, line)) for line in lines), "utf-16")


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("wrapper", ["", "images/"])
def test_a_folders_metadata(tmp_path, suffix, wrapper):
    before = opened(save(tmp_path, *(wrapper + name for name in NAMES))).fingerprint
    rows = [{"file_name": wrapper + n, "label": x} for n, x in zip(NAMES, LABELS, strict=True)]
    write_metadata(tmp_path, suffix, rows[::-1])
    source = opened(tmp_path)
    assert (named(source), source.notes, source.fingerprint) == (LABELS, (), before)
    assert opened(f"{tmp_path}::labels=none").labels is None


def test_metadata_that_fits_in_part_or_not_at_all(tmp_path):
    save(tmp_path, *NAMES)
    write_metadata(
        tmp_path, "jsonl", [{"file_name": n, "breed": "pug"} for n in ("a.png", "z.png")]
    )
    assert "::label-column=breed" in opened(tmp_path).notes[0]
    source = opened(f"{tmp_path}::label-column=breed")
    assert named(source) == ["pug", None, None]
    assert "no row for 2 images" in source.notes[0]
    assert "z.png" in source.notes[1]
    (tmp_path / "metadata.jsonl").write_text("{")
    assert "line 1, is not valid JSON" in opened(tmp_path).label_error


def test_subfolders_and_metadata_that_disagree_are_refused(tmp_path):
    paths = ["day/a.png", "day/b.png", "night/c.png"]
    rows = [{"file_name": n, "label": x} for n, x in zip(paths, LABELS, strict=True)]
    write_metadata(save(tmp_path, *paths), "csv", rows)
    with pytest.raises(UserError, match=r"::label-column=folder for.*::label-column=label for"):
        training_classes(opened(tmp_path))
    assert training_classes(opened(f"{tmp_path}::label-column=folder")) == ["day", "night"]
    assert named(opened(f"{tmp_path}::label-column=label")) == LABELS


@pytest.mark.parametrize("table", ["train/_classes.csv", "train.csv"])
def test_another_table_of_labels_is_pointed_out(tmp_path, table):
    folder = save(tmp_path / "train", *NAMES)
    (tmp_path / table).write_text("filename, dog, cat\na.png, 1, 0\nb.1.jpg, 0, 1\nc.png, 1, 0\n")
    remedy = opened(folder).notes[0].split("give ")[1].split(" as the source")[0]
    assert named(opened(remedy)) == LABELS


@pytest.mark.parametrize(
    "text",
    [
        "image,dog,cat,UNK\na,1.0,0.0,0.0\nb.1,0.0,1.0,0.0\nc,1.0,0.0,0.0",
        "Id;age;dog;cat\na;3;TRUE;FALSE\nb.1;4;FALSE;TRUE\nc;5;TRUE;FALSE",
        "lesion_id,image_id,label\nx,a,dog\ny,b.1,cat\nz,c,dog",
        "a dog\nb.1 cat\nc dog",
    ],
)
def test_ids_without_extensions_and_a_column_for_each_class(tmp_path, text):
    (save(tmp_path, *NAMES) / "m.csv").write_text(text)
    source = opened(tmp_path / "m.csv")
    assert (origins(source), named(source), source.notes) == (NAMES, LABELS, ())


def test_what_cannot_be_told_is_said(tmp_path):
    table = save(tmp_path, *NAMES) / "m.csv"
    table.write_text("id,dog,cat,blurred\na,1,0,1\nb.1,0,1,0\nc,1,0,0")
    assert "marks several in 1 row" in opened(table).notes[0]
    assert named(opened(f"{table}::label-column=dog,cat")) == LABELS
    table.write_text("id_code,diagnosis\na,2\nc,0")
    assert "::label-column=diagnosis" in opened(table).notes[0]
    save(tmp_path, "a.jpg")
    with pytest.raises(UserError, match=r"fits a\.jpg, a\.png"):
        opened(table)
    np.savez(tmp_path / "x.npz", images=random_pixels(2, 4, 4, 3), fine_labels=[0, 1])
    assert "fine_labels" in opened(tmp_path / "x.npz").notes[0]


def test_parquet_with_a_column_for_each_class(tmp_path):
    columns = {"image": [plain(0)] * 3, "dog": [True, False, True], "cat": [0, 1, 0]}
    pq.write_table(pa.table(columns), tmp_path / "x.parquet")
    assert named(opened(tmp_path / "x.parquet")) == LABELS


def save_arrow(path, values, labels):
    features = {"label": {"names": ["dog", "cat"], "_type": "ClassLabel"}}
    cells = [{"bytes": plain(shade), "path": "x.png"} for shade in values]
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table({"image": cells, "label": labels}, metadata=metadata)
    path.parent.mkdir(exist_ok=True)
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table, 1)


def test_a_folder_saved_by_the_datasets_library(tmp_path):
    save_arrow(tmp_path / "test/data-00000-of-00002.arrow", [10, 20], [0, 1])
    save_arrow(tmp_path / "test/data-00001-of-00002.arrow", [30], [0])
    save_arrow(tmp_path / "test/cache-1f2e.arrow", [99], [1])
    save_arrow(tmp_path / "train/data-00000-of-00001.arrow", [40], [1])
    for text in (tmp_path / "test", f"{tmp_path}::split=test"):
        assert (shades(opened(text)), named(opened(text))) == ([10, 20, 30], LABELS)
    assert shades(opened(f"{tmp_path}::split=all::classes=cat")) == [20, 40]
    with pytest.raises(UserError, match="holds the splits test, train"):
        opened(tmp_path)
    (tmp_path / "test/data-00000-of-00002.arrow").unlink()
    with pytest.raises(UserError, match="lacks data-00000-of-00002"):
        opened(tmp_path / "test")
