"""Files of class names, as spreadsheets save them."""

import pytest

from pipeline import UserError
from pipeline.data.classes import class_names_of


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.txt", "\ufeffcafe\u0301\r\n\r\ntench, a fish\r\n"),
        ("c.csv", 'café\n"tench, a fish"\n'),
        ("c.csv", 'Our classes\n\nName\ncafé\n"tench, a fish"\n'),
        ("c.csv", "sep=;\nlabel;class;remarks\n0;café;checked\n1;tench, a fish\n"),
    ],
)
def test_names_read_as_the_clean_list(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert class_names_of(str(tmp_path / name)) == ["café", "tench, a fish"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.txt", "", "no class names"),
        ("c.csv", "0,cat\n1,dog\n", "several columns"),
        ("c.csv", "index,name\n1,dog\n0,cat\n", "Sort them"),
        ("c.csv", "id,name\n2.0,dog\n1.0,cat\n3.0,rabbit\n", "Sort them"),
    ],
)
def test_doubtful_files_are_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        class_names_of(str(tmp_path / name))


def test_a_list_a_path_and_text_agree(tmp_path):
    path = tmp_path / "a,b.csv"
    path.write_text("index,name\n0,poor\n1,good\n2,great\n3,average\n")
    names = ["poor", "good", "great", "average"]
    for given in (names, tuple(names), path, str(path), f"@{path}", ", ".join(names)):
        assert class_names_of(given) == names
    with pytest.raises(UserError, match="as a list, in order"):
        class_names_of({"good": 1, "poor": 0})


@pytest.mark.parametrize(
    ("name", "text"), [("c.txt", "a\nb"), ("c.csv", "name\na\nb"), ("c.json", '["a", "b"]')]
)
def test_the_limit_is_four_mebibytes(tmp_path, name, text):
    (tmp_path / name).write_bytes(
        text.encode().ljust(4 * 2**20).replace(b" " * 999, b"\n" + b" " * 998)
    )
    assert class_names_of(tmp_path / name) == ["a", "b"]
    (tmp_path / name).write_bytes(text.encode().ljust(4 * 2**20 + 1))
    with pytest.raises(UserError, match=r"larger than 4\.0 MiB"):
        class_names_of(tmp_path / name)
