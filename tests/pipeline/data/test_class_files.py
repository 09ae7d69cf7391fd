"""Files of class names, as spreadsheets save them."""

import pytest

from pipeline.data.classes import parse_class_names
from store.errors import UserError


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
    assert parse_class_names(str(tmp_path / name)) == ["café", "tench, a fish"]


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
        parse_class_names(str(tmp_path / name))
