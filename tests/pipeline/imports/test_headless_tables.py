"""Score files with no header, and labels that must not go missing unsaid."""

import numpy as np
import pytest

from pipeline.data.tables import CsvFile
from tests.pipeline.imports.score_files import make_scores, stored

SCORES = make_scores()


def write(folder, line):
    for name in ("id", "svhn"):
        lines = [line(at, value) for at, value in enumerate(SCORES[name].tolist())]
        (folder / f"{name}.txt").write_text("\n".join(lines))
    return [folder / "id.txt", folder / "svhn.txt", "--higher", "ood"]


@pytest.mark.parametrize(
    "line",
    [
        lambda at, value: f"1000, 0.0014, {value}",
        lambda at, value: f"{at:.18e} {value:.18e}",
        lambda at, value: f"{value};1000;0.0014".replace(".", ","),
        lambda at, value: f"1000\t0.0014\t{value}",
        lambda at, value: f"my images/{at}.png\t{value}",
        lambda at, value: ("" if at else "Scores of ODIN,,\n\n") + f"1000,0.0014,{value}",
    ],
    ids=["ODIN", "savetxt", "decimal commas", "tabs", "paths", "title"],
)
def test_the_varying_column_is_the_score_and_no_row_is_lost(cli, query, tmp_path, line):
    said = cli("import-scores", "r", *write(tmp_path, line), "--score", "odin").err
    assert "id.txt has no header row" in said
    assert stored(query, "id", "odin") == SCORES["id"].tolist()
    assert stored(query, "svhn", "odin") == SCORES["svhn"].tolist()


@pytest.mark.parametrize(
    ("title", "delimiter"),
    [("sep=;\n", ";"), ("ODIN, \n,,\n", ","), ("# Exported: 2025-05-25\n# Run 3\n", "\t")],
)
def test_a_title_is_not_taken_for_the_header(tmp_path, title, delimiter):
    rows = [["1000", "0.0014", value] for value in ("0.25", "-1.5")]
    (path := tmp_path / "id.csv").write_text(title + "\n".join(map(delimiter.join, rows)))
    table = (file := CsvFile(path)).read(file.guess_header())
    assert (table.texts("column3"), table.lines[0]) == (["0.25", "-1.5"], title.count("\n") + 1)


@pytest.mark.parametrize(
    "text", ["energy\n1,5\n2,5", "energy\nn/a\n1,5", "Title\nname,e\na,0.5", "# a,b\n0.5,0.6"]
)
def test_a_header_is_not_taken_for_a_title(tmp_path, text):
    (tmp_path / "id.csv").write_text(text)
    assert CsvFile(tmp_path / "id.csv").guess_header().in_file


@pytest.mark.parametrize("first", ["−1.5", "１．５", "(1.5)", "#N/A"])
def test_an_oddly_written_first_number_is_not_taken_for_the_header(tmp_path, first):
    (tmp_path / "id.csv").write_bytes(f"{first}\n0.5\n2.5\n".encode())
    assert not CsvFile(tmp_path / "id.csv").guess_header().in_file


def test_a_column_that_names_the_id_set_names_the_datasets(cli, query, tmp_path):
    (tmp_path / "t.csv").write_text("id,0.25\nid,0.5\nsvhn,2.5\n")
    cli("import-scores", "r", tmp_path / "t.csv", "--higher", "ood")
    assert stored(query, "id", "value") == [0.25, 0.5]


def test_columns_are_named_by_their_place(cli, query, tmp_path):
    files = write(tmp_path, lambda at, value: f"{at % 2},{at % 4 // 3},{value},{-value}")
    assert "--column label=column1" in cli("import-scores", "plain", *files, code=2).err
    cli("import-scores", "plain", *files, "--ignore", "column1", "--ignore", "column2")
    assert stored(query, "id", "column4", run="plain") == (-SCORES["id"]).tolist()
    parts = ["--column", "label=column1", "--column", "prediction=column2"]
    cli("import-scores", "r", *files, *parts, "--score", "e=column3")
    assert stored(query, "id", "e") == SCORES["id"].tolist()
    assert query("SELECT error FROM classification") == [(0.25,)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1000,0.0014,53\n1000,0.0014,54\n", "--score column3"),
        ("0,53\n0,61\n", "no header row"),
        ("1,234.5\n2,345.25\n", "no header row"),
        ("0,1\n0.5,0.6\n0.7,0.8\n", "no header row"),
        ("name;1;2\na;0.5;0.6\nb;0.7;0.8\n", "no header row"),
        ("0.5\nnan\n0.6\n0.7\n", "line 2, column 'value': 'nan'"),
        ("".join(f"0.00{at % 2 + 1},0.{at}1\n" for at in range(10)), "'column1' varies"),
    ],
)
def test_what_cannot_be_told_is_asked(cli, db, tmp_path, text, message):
    (tmp_path / "id.txt").write_text(text)
    assert message in cli("import-scores", "r", tmp_path / "id.txt", "--higher", "id", code=2).err
    assert not db.exists()


@pytest.mark.parametrize("name", ["average", "Total"])
def test_a_class_named_like_a_summary_counts(cli, query, tmp_path, name):
    (tmp_path / "id.csv").write_text(f"e,grade,pred\n0.1,ok,ok\n0.4,bad,ok\n0.9,{name},{name}\n")
    cli("import-scores", "r", tmp_path / "id.csv", "--higher", "ood", "--column", "label=grade")
    assert query("SELECT samples, error FROM classification") == [(3, pytest.approx(1 / 3))]


def test_labels_under_another_name_are_pointed_out(cli, tmp_path):
    (tmp_path / "id.csv").write_text("true_class,e\n0,0.5\n1,0.6\n")
    said = cli("import-scores", "a", tmp_path / "id.csv", "--higher", "ood", "--score", "e").err
    assert "--column label=true_class" in said
    np.savez(tmp_path / "id.npz", conf=[0.5, 0.6], logits=[[3.0, 1], [0, 4]], targets=[0, 1])
    assert "targets is not used" in cli("import-scores", "b", tmp_path / "id.npz").err
    assert "targets is not used" in cli("import-logits", "c", "--id", tmp_path / "id.npz").err
