import csv
import io

import pytest

from pipeline import UserError
from pipeline.data.classes import match_labels
from tests.pipeline.data.making import opened, origins, save, shades

PATHS = ["z/my cat 1.png", "a/é.PNG", "b.png"]
LIST = "z/my cat 1.png 2\na/é.PNG 0\nb.png -1\n"
MANIFEST = "path,label\nz/my cat 1.png,2\na/é.PNG,0\nb.png,\n"


@pytest.fixture
def read(tmp_path):
    save(tmp_path, *PATHS)

    def write_and_open(text, options="", name="l.txt", encoding="utf-8", **flags):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return opened(f"{tmp_path / name}{options}", **flags)

    return write_and_open


CHANGES = {
    "clean": str,
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "backslashes": lambda text: text.replace("z/", ".\\z\\").replace("a/", "a\\"),
    "semicolons": lambda text: text.replace(",", ";").replace("g 2", "g;2"),
    "tabs": lambda text: text.replace(",", "\t").replace("g 2", "g\t2"),
    "blank lines": lambda text: "\n" + text.replace("\n", " \n\n"),
    "title": lambda text: "Test images, v2 (01/02/2024)\n\n" + text,
    "header case": lambda text: text.replace("path,label", "File Name,LABEL"),
    "no header": lambda text: text.replace("path,label\n", ""),
    "quotes": lambda text: text.replace(PATHS[0], f'"{PATHS[0]}"'),
    "floats": lambda text: text.replace("2\n", "2.0\n"),
    "savetxt": lambda text: text.replace("2\n", "2.000000000000000000e+00\n"),
    "full width": lambda text: text.replace("2\n", "２\n"),
    "gap": lambda text: text.replace(",\n", ",NA\n").replace(" -1", ""),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    ("name", "text"), [("l.txt", LIST), ("m.csv", MANIFEST)], ids=["txt", "csv"]
)
def test_saved_forms_equal_the_clean_file(read, change, name, text):
    source = read(CHANGES[change](text), name=name)
    assert (origins(source), shades(source)) == (PATHS, [0, 10, 20])
    assert (source.labels.tolist(), source.classes) == ([2, 0, -1], None)


def test_excels_unicode_text_is_a_manifest(read):
    source = read("Class\tWidth\tImage\ntabby cat\t8\tb.png\n", encoding="utf-16")
    assert (shades(source), source.classes) == ([20], ("tabby cat",))


def test_named_labels_and_none(read):
    source = read("b.png tabby cat\n# a/é.PNG ant\na/é.PNG dog\nz/my cat 1.png -1")
    assert (source.classes, source.labels.tolist()) == (("dog", "tabby cat"), [1, 0, -1])
    assert read("b.png\nz/my cat 1.png").labels is None
    assert read("b.png -1\n").labels is None


def test_paths_start_at_root_unless_absolute(read, tmp_path):
    assert shades(read(f"é.PNG 1\n{tmp_path}/b.png 1", f"::root={tmp_path}/a")) == [10, 20]


def test_accents_as_macos_splits_them(read):
    source = read("a/e\N{COMBINING ACUTE ACCENT}.PNG e\N{COMBINING ACUTE ACCENT}té\nb.png été")
    assert (shades(source), source.classes) == ([10, 20], ("été",))


def test_files_without_a_suffix(read, tmp_path):
    (tmp_path / "b.png").rename(tmp_path / "b")
    source = read("b 4\n")
    assert (shades(source), source.labels.tolist()) == ([20], [4])


def test_columns_and_splits_can_be_chosen(read):
    text = "Bild;Maske;Art;split\nb.png;a/é.PNG;x;Test\na/é.PNG;b.png;y;train\n"
    source = read(text, "::column=bild::label-column=Art::split=test", "m.csv")
    assert (shades(source), source.classes) == ([20], ("x",))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("b.png 0\ngone.png 1", r"l\.txt, gone\.png is missing.*skip_unreadable=True"),
        ("b.pgn 0\nb.png 1", r"b\.pgn is missing"),
        ("cifar10/b.png 0", "::root=FOLDER"),
        ("b.png\tn01\t0\t32", "line 1, has more than a path and a label"),
        ("b.png 1 0", "more than a path and a label"),
        ("b.png 0.5", "label '0.5'"),
        ("b.png Cat\nb.png cat", "'Cat' and 'cat'"),
        ("b.png cat\nb.png cat.", "in one way"),
        ("b.png 0\nb.png 1\nb.png #DIV/0!", "label '#DIV/0!'"),
        ("b.png 0\nb.png 1\nb.png 2?", r"label '2\?'"),
        ("Just a title", "names no image"),
        ("path,label\n,3\nb.png,1", "line 2, has no path"),
        ("image,file\nb.png,b.png", "::column=NAME"),
        ("path,class,category\nb.png,a,b", "::label-column=NAME"),
        ("path,split\nb.png,train\nb.png,test", "mixes the splits test, train"),
    ],
)
def test_doubtful_lists_are_refused(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_missing_files_can_be_skipped(read):
    source = read("gone.png 1\nb.png 5", skip_unreadable=True)
    assert (source.labels.tolist(), source.skipped) == ([5], (("gone.png", "is missing"),))


@pytest.mark.parametrize("separator", [", ", ";", "\t", " "])
@pytest.mark.parametrize("title", ["", "Validation images, 2024\n\n"])
def test_columns_without_a_header_lose_no_row(read, separator, title):
    rows = [("b.png", "5", "1"), ("a/é.PNG", "2", "3"), ("b.png", "3", "2")]
    text = title + "".join(separator.join(row) + "\n" for row in rows)
    with pytest.raises(UserError, match="::label-column=2"):
        read(text)
    assert read(text, "::label-column=2").labels.tolist() == [5, 2, 3]
    assert read(text, "::label-column=3::column=1").labels.tolist() == [1, 3, 2]


def test_a_row_is_never_taken_for_the_header(read):
    source = read("path,kind,use\nb.png,x,y\nb.png,target,class\na/é.PNG,z,y", "::labels=none")
    assert len(source) == 3
    with pytest.raises(UserError, match="no header row"):
        read("b.png,dog,pet\nb.png,cat,pet\na/é.PNG,fox,wild", "::label-column=cat")


def label_studio(column, *rows):
    file = io.StringIO()
    header = ["annotation_id", "annotator", column, "created_at", "id", "image", "lead_time"]
    cells = [(n, 1, label, "2024-05-01", n, path, 2.5) for n, (path, label) in enumerate(rows)]
    csv.writer(file).writerows([header, *cells])
    return file.getvalue()


@pytest.mark.parametrize("column", ["choice", "species"])
@pytest.mark.parametrize(
    ("path", "cell"),
    [
        ("/data/upload/3/0a1b2c3d-my_cat_1.png", "cat"),
        ("/data/local-files/?d=photos/z/my%20cat%201.png", '{"choices": ["cat"]}'),
        ("s3://bucket/z/my cat 1.png", '[{"taxonomy": [["animal", "cat"]]}]'),
        ("http://host:8080/data/upload/3/0a1b2c3d-my_cat_1.png", '["cat"]'),
    ],
)
def test_label_studios_export(read, column, path, cell):
    other = "/data/upload/3/99999999-b.png"
    rows = [(path, cell), (other, ""), (other, "dog"), (other, "dog")]
    source = read(label_studio(column, *rows), name="project.csv")
    assert origins(source) == ["z/my cat 1.png", "b.png"]
    assert (source.classes, source.labels.tolist()) == (("cat", "dog"), [0, 1])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("b.png", "cat"), ("b.png", "dog")], "several labels: cat, dog"),
        ([("b.png", '{"choices": ["dog", "cat"]}')], "several labels: cat, dog"),
        ([(f"/data/upload/1/{n * 8}-b.png", "cat") for n in "12"], "Both .* fit"),
        ([("b.png", "cat"), ("/data/local-files/?d=x/é.PNG", "dog")], "is missing"),
    ],
)
def test_doubtful_annotations_are_refused(read, rows, message):
    with pytest.raises(UserError, match=message):
        match_labels(read(label_studio("choice", *rows), name="p.csv"), ["cat", "dog"], "")


def test_a_gap_in_a_group_column_is_no_group(read):
    source = read("path,patient\nb.png,NA\nb.png,NA\na/é.PNG,7\nb.png,7", name="m.csv")
    assert (source.groups.tolist(), source.group_names) == ([0, 1, 2, 2], ["", "", "7", "7"])
