"""The shapes and spellings of score tables."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.imports.inputs import Input, ScoreImport
from pipeline.imports.score_files import read_inputs
from pipeline.progress import Progress
from tests.pipeline.imports.score_files import auroc, make_scores, stored, write_csv, write_wide

CLEAN = {"id": [0.5, 1234.25], "svhn": [-2.5]}


def energies(path, **options):
    read = read_inputs(ScoreImport("r", [Input(path)], {None: "ood"}, **options), Progress())
    assert all(list(each.scores) == [("energy", None)] for each in read)
    return {each.name: each.scores["energy", None].tolist() for each in read}


@pytest.mark.parametrize(
    "text",
    [
        "dataset,energy\nid,0.5\nid,1234.25\nsvhn,-2.5\n",
        "\ufeffMy scores\r\n\r\nDataSet;energy\r\nid;0,5\r\nsvhn;-2,5\r\nid;1.234,25\r\n;\r\n",
        'dataset,energy\nid,"0,5"\nid,"1234,25"\nsvhn,"-2,5"\n',
        "dataset\tenergy\tnotes\nid\t5e-1\tblurry\nid\t1234.25\nsvhn\t−2.5\n",
        ",Unnamed: 0,dataset,label,energy\n0,0,id,3,0.5\n1,1,id,4,1234.25\n2,2,svhn,-1,-2.5\n",
        "dataset,sample,score,value\nid,10,energy,1234.25\nid,9,energy,0.5\nsvhn,0,energy,-2.5\n",
        "split,method,score\nid,energy,0.5\nid,energy,1234.25\nsvhn,energy,-2.5\n",
    ],
)
def test_a_table_reads_as_its_clean_form(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    assert energies(tmp_path / "t.csv") == CLEAN


@pytest.mark.parametrize(
    "values", [pa.array([0.5, 1234.25, -2.5], "f4"), ["0,5", "1234,25", "-2,5"]]
)
def test_parquet_reads_as_the_clean_table(tmp_path, values):
    columns = {"dataset": ["id", "id", "svhn"], "energy": values, "__index_level_0__": [7, 8, 9]}
    columns |= {
        "embedding": [[0.5]] * 3,
        "label": [1.0, None, None],
        "is_ood": [False, False, True],
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet", row_group_size=2)
    assert energies(tmp_path / "t.parquet") == CLEAN


@pytest.mark.parametrize(("value", "fault"), [(None, "is empty"), (np.inf, "inf is not")])
def test_a_parquet_cell_is_named(cli, tmp_path, value, fault):
    pq.write_table(pa.table({"energy": [0.5, value]}), tmp_path / "id.parquet")
    error = cli("import-scores", "r", tmp_path / "id.parquet", "--higher", "ood", code=2).err
    assert "id.parquet, row 2, column 'energy'" in error
    assert fault in error


@pytest.mark.parametrize(
    ("heading", "marks", "columns"),
    [
        ("is_ood", ("FALSE", "TRUE"), {}),
        ("ood", ("0.0", "1.0"), {}),
        ("is_id", ("yes", "no"), {}),
        ("label", ("0", "1"), {"is-ood": "label"}),
        ("label", ("7", "-1"), {"ood-if-negative": "label"}),
    ],
)
def test_a_column_marks_the_ood_rows(tmp_path, heading, marks, columns):
    path = write_csv(tmp_path / "t.csv", f"{heading},energy", zip(marks, (0.5, 2.5), strict=True))
    assert energies(path, columns=columns) == {"id": [0.5], "ood": [2.5]}


def test_an_unnamed_index_and_split_accents(tmp_path):
    (tmp_path / "id.csv").write_text(",energy\n0,5\n1,7\n")
    assert energies(tmp_path / "id.csv") == {"id": [5, 7]}
    path = write_csv(tmp_path / "t.csv", "dataset,energy", [("\xe9", 0.5), ("e\u0301", 1.5)])
    assert energies(path) == {"\xe9": [0.5, 1.5]}


def test_each_column_has_its_direction(cli, query, tmp_path):
    energy, msp = make_scores(0), make_scores(1)
    rows = [(n, e, -m) for n in energy for e, m in zip(energy[n], msp[n], strict=True)]
    path = write_csv(tmp_path / "t.csv", "dataset,energy,msp", rows)
    assert "--higher ood" in cli("import-scores", "r", path, code=2).err
    assert "way 'energy'" in cli("import-scores", "r", path, "--higher", "msp=id", code=2).err
    typo = cli("import-scores", "r", path, "--higher", "ood", "--higher", "mps=id", code=2)
    assert "Unknown score in the files: 'mps'" in typo.err
    cli("import-scores", "r", path, "--higher", "ood", "--higher", "msp=id")
    found = query("SELECT score, member, auroc FROM metrics WHERE dataset = 'svhn' ORDER BY 1")
    assert found == [
        (name, None, pytest.approx(auroc(scores["id"], scores["svhn"])))
        for name, scores in (("energy", energy), ("msp", msp))
    ]


def test_one_file_a_dataset(cli, query, tmp_path):
    scores = make_scores()
    write_csv(tmp_path / "a.csv", "odin", [[value] for value in scores["id"]])
    np.savetxt(tmp_path / "b.txt", scores["svhn"])
    np.save(tmp_path / "textures.npy", scores["textures"])
    files = [f"id={tmp_path}/a.csv", f"svhn={tmp_path}/b.txt", tmp_path / "textures.npy"]
    cli("import-scores", "r", *files, "--score", "odin", "--higher", "ood")
    assert {name: stored(query, name, "odin") for name in scores} == {
        name: values.tolist() for name, values in scores.items()
    }


@pytest.mark.parametrize(("values", "expected"), [((98, 99, 100, 101), 1), ((7, 7, 7, 7), 0.5)])
def test_whole_and_constant_scores(cli, query, tmp_path, values, expected):
    path = write_wide(tmp_path / "t.csv", {"id": values[:2], "far": values[2:]}, "score")
    cli("import-scores", "r", path, "--higher", "ood")
    assert query("SELECT auroc FROM metrics") == [(expected,)]


def test_named_labels_give_the_error_rate(cli, query, tmp_path):
    rows = [("id", "cat", "cat", 0.1), ("id", "dog", "ant", 0.2), ("id", "", "dog", 0.3)]
    path = write_csv(tmp_path / "t.csv", "dataset,label,pred,s", [*rows, ("x", "car", "cat", 0.9)])
    cli("import-scores", "r", path, "--higher", "ood")
    assert query("SELECT samples, error FROM classification") == [(2, 0.5)]
    named = "SELECT class_names[prediction + 1] FROM predictions, runs ORDER BY dataset, sample"
    assert query(named) == [("cat",), ("ant",), ("dog",), ("cat",)]


LONG = "dataset,sample,member,score,value\nid,0,1,e,0.5\nid,1,1,e,0.6\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dataset,e\nid,0.5\nx,nan\n", "t.csv, line 3, column 'e': 'nan'"),
        ("dataset,e\nid,0.5\nx,-inf\n", "t.csv, line 3, column 'e': '-inf'"),
        ("dataset,e,f\nid,0.5,nan\nx,0.6,nan\n", "line 2, column 'f'"),
        ("dataset,e\nid,0.5\nx,\n", "line 3, column 'e': the cell is empty"),
        ("dataset,e\nid,0.5\n,0.6\n", "line 3, column 'dataset': the cell is empty"),
        ("dataset;e\nid;1,234\nx;2,345\n", "may be a fraction"),
        (LONG + "id,1,1,e,0.7\n", "line 4, repeats the sample '1' of 'id' for the score 'e'"),
        (LONG + "id,0,2,e,0.7\n", "on line 3, but no row of it for the score 'e' and the member"),
        (LONG + "id,0,,e,0.7\nid,1,,e,0.7\n", "both a score of members and one without"),
        (LONG + "id,0,,avg_e,0.7\nid,1,,avg_e,0.7\n", "is not the mean"),
        ("dataset,path,e\nid,a.png,0.5\nid,a.png,0.5\n", "line 3, repeats the source 'a.png'"),
        ("dataset,e\ncifar10,0.5\nsvhn,0.6\n", "--id NAME"),
        ("label,e\n0,0.5\n1,0.6\n", "is-ood=HEADING"),
        ("dataset,e\nid,0.5\nval,0.6\n", "'val' may be of known classes"),
        ("dataset,e\nid,0.5\nsvhn,0.6\nSVHN,0.7\n", "Spell it in one way"),
        ("dataset,is_ood,e\nid,0,0.5\nid,1,0.6\n", "on line 2 and in another on line 3"),
        ("dataset,frame,e\nid,1,0.5\nx,2,0.6\n", "'frame' of"),
        ("dataset,seed,e\nid,0,0.5\nid,1,0.6\n", "'seed' varies within 'id'"),
        ("run,dataset,e\na,id,0.5\nb,id,0.6\n", "'run' varies within 'id'"),
        ("dataset,e,e\nid,0.5,0.6\n", "two columns 'e'"),
        ("dataset,label,pred,e\nid,cat,0,0.5\n", "--classes"),
        ("dataset,label,pred,e\nid,0,0,0.5\nid,1,,0.6\n", "has no prediction"),
        ("dataset,0.5\nid,0.6\nsvhn,0.7\n", "where a heading should be"),
        ("0\n0.5\n0.6\n", "no header row"),
    ],
)
def test_a_doubtful_table_is_refused(cli, db, tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    assert message in cli("import-scores", "r", tmp_path / "t.csv", "--higher", "ood", code=2).err
    assert not db.exists()
