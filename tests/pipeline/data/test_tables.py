import csv
import io
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pipeline import UserError
from pipeline.data.tables import CsvFile
from pipeline.data.text_files import read_text
from store.stats.numbers import parse_numbers

quick = settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def table_of(folder, text, known=("score",)):
    (folder / "t.csv").write_bytes(text.encode())
    file = CsvFile(folder / "t.csv")
    return file.read(file.find_header(known) or file.guess_header())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_in_any_usual_encoding(tmp_path, encoding, newline):
    (tmp_path / "t").write_bytes(f"café €{newline}b".encode(encoding))
    assert read_text(tmp_path / "t") == "café €\nb"


def test_what_is_not_text(tmp_path):
    (tmp_path / "t").write_bytes(b"PK\3\4\0\0")
    for path, message in [("t", "not text"), ("gone", "No such file"), (".", "directory")]:
        with pytest.raises(UserError, match=message):
            read_text(tmp_path / path)


@pytest.mark.parametrize("known", [("score",), ()])
@pytest.mark.parametrize(
    "text",
    [
        "name,score\na b,0.5\nc,-1250",
        "Name;SCORE\r\na b;0,5\r\nc;-1.250,0\r\n",
        "name\tscore\na b\t0,5\nc\t−1 250\n",
        "sep=|\nname|score\na b|5e-1\nc|-1250\n",
        'Results,,\n\n name , score ,\n"a b" , "0,5",\n,,\nc,-1250,\n\n',
        "name,score\na b,.5\nname,score\nc,-1.25E+03\n",
        ",name,score\n0,a b,0.5\n1,c,-1250.\n",
    ],
)
def test_every_saved_form_gives_the_same_values(tmp_path, text, known):
    table = table_of(tmp_path, text, known)
    assert table.texts("name") == ["a b", "c"]
    assert table.numbers("score").tolist() == [0.5, -1250]


def test_one_column_of_decimal_commas(tmp_path):
    assert table_of(tmp_path, "score\n0,5\n1,234\n").numbers("score").tolist() == [0.5, 1.234]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n;score\na;1,234\nb;7", "line 2, column 'score': '1,234' may be"),
        ("n;score\na;1.234\nb;7", "'1.234' may be"),
        ("n;score\na;0,5\n\nb;1.234", "line 4.*'1.234' may be"),
        ("n;score\na;0,5\nb;0.5", "not a number with the decimal mark ','"),
        ("n,score\na,0,5", "line 2, has more cells than the header's 2"),
        ("n,score\na,1\nb", "line 3.*empty"),
        ("n,score\na,nan", "'nan' is not a number"),
        ("n,score\na,1_0", "'1_0' is not a number"),
        ("n,score\na,1e999", "too large"),
        ('score,n\n1,"a\n2,b\n', "Close every quote"),
        ('n,score\n"a\nb",1\nc,x', "line 4, column 'score'"),
        ("n,score\n" + "a,1\n" * 60 + "a,0,5", "Expected 2 fields in line 62, saw 3"),
        ("SCORE,Score \n1,2", "2 columns"),
        ("n,score\na,1\nb,2\nTotal:,3", "line 4, looks like a summary"),
        ("n,score\n", "no rows"),
        ("1,2\n3,4", "no header"),
        ("\n", "no table"),
    ],
)
def test_doubtful_tables_are_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        table_of(tmp_path, text).numbers("score")


def test_a_stated_decimal_mark_settles_the_doubt(tmp_path):
    table = table_of(tmp_path, "n;score\na;1,234")
    assert [table.numbers("score", mark)[0] for mark in ",."] == [1.234, 1234]


@quick
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=4))
def test_numbers_survive_either_mark_exactly(values):
    texts = [repr(value) for value in values]
    assert parse_numbers(texts, str).tolist() == values
    commas = [text.replace(".", ",") for text in texts]
    assert parse_numbers([*commas, "0,5"], str).tolist() == [*values, 0.5]


cells = st.text("ab1 ,;\t|\"'\né", min_size=1, max_size=6).map(lambda text: f"x{text}x")


@quick
@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_what_csv_writes_is_read_back(tmp_path, rows, delimiter):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([("name", "score"), *rows])
    table = table_of(tmp_path, file.getvalue())
    assert list(zip(table.texts("name"), table.texts("score"), strict=True)) == rows


@quick
@given(st.text('sep=,;"\n\r1.-e ', max_size=20), st.sampled_from(["", "score\n", "a,score\n"]))
def test_any_text_gives_numbers_or_a_message(tmp_path, text, header):
    with suppress(UserError):
        table = table_of(tmp_path, header + text)
        assert len(table.numbers("score")) == len(table)


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na.png,good\nb.png,average\n",
        "grade;path;score\ngood;a.png;0,1\npoor;b.png;0,3\nAverage;c.png;0,2\n",
        "id,class\n1,partial\n2,none\n3,total\n",
        "dataset,label,score\nid,kind,0.1\nid,kind,0.3\nid,mean,0.9\n",
    ],
)
def test_a_class_may_be_named_like_a_summary(tmp_path, text):
    assert len(table_of(tmp_path, text, ())) == text.count("\n") - 1


@pytest.mark.parametrize(
    "text",
    [
        "path,label,score\na.png,cat,1\nb.png,dog,2\n,Total,3\n",
        "label,score\ncat,0.1\ndog,0.3\naverage,0.2\n",
        "dataset,path,score\nid,a.png,0.1\nid,b.png,0.3\nid,mean,0.2\n",
        "dataset,score\nid,0.1\nfar,0.3\nMean,0.7\n",
    ],
)
def test_a_summary_row_is_never_a_sample(tmp_path, text):
    with pytest.raises(UserError, match="line 4, looks like a summary"):
        table_of(tmp_path, text)
