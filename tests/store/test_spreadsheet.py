import csv
import io

import pytest

from store.spreadsheet import safe_text, to_csv


@pytest.mark.parametrize("text", ["=1+1", "+1", "-x", "@sum", "\t=1", "\r=1", "  =1"])
def test_a_formula_becomes_text(text):
    assert safe_text(text) == f"'{text}"


@pytest.mark.parametrize("text", ["", "cifar-100", "a=b", "<b>", "it's"])
def test_other_text_is_unchanged(text):
    assert safe_text(text) == text


def test_csv_guards_text_and_keeps_numbers_whole():
    written = to_csv(["=a", "b", "c"], [('=x,"y"', -1 / 3, None)])
    rows = list(csv.reader(io.StringIO(written)))
    assert rows == [["'=a", "b", "c"], ['\'=x,"y"', repr(-1 / 3), ""]]
