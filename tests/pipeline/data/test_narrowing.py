import numpy as np
import pytest

from pipeline import UserError
from tests.pipeline.data.making import opened, origins, save, shades

NAMES = ("ant", "bee", "café", "dog, big", "eel")


@pytest.fixture
def data(tmp_path):
    """Sample i has the shade i and the label i mod 5."""
    images = np.arange(101, dtype=np.uint8)[:, None, None, None] + np.zeros((5, 5, 3), np.uint8)
    np.savez(tmp_path / "d.npz", images=images, labels=np.arange(101) % 5, classes=NAMES)
    return tmp_path / "d.npz"


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ("classes=eel,bee", {1, 4}),
        ("classes=0-1,4", {0, 1, 4}),
        ("classes=cafe\N{COMBINING ACUTE ACCENT}", {2}),
        ("exclude=1-3", {0, 4}),
        ("classes=0-2::exclude=bee", {0, 2}),
    ],
)
def test_classes_keep_their_numbers_and_origins(data, options, kept):
    source = opened(f"{data}::{options}")
    expected = [i for i in range(101) if i % 5 in kept]
    assert shades(source) == expected
    assert source.labels.tolist() == [i % 5 for i in expected]
    assert source.classes == NAMES
    assert origins(source) == [f"d.npz[{i}]" for i in expected]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_class_file(data, tmp_path, encoding):
    (tmp_path / "c.txt").write_bytes(
        'Class\r\n# pets\r\n café ;\r\n\r\n"dog, big"'.encode(encoding)
    )
    assert set(opened(f"{data}::classes=@{tmp_path}/c.txt").labels) == {2, 3}


def test_numbers_mean_names_where_classes_are_named_by_numbers(tmp_path):
    save(tmp_path, "1/a.png", "10/a.png", "2/a.png", "03/a.png")
    assert origins(opened(f"{tmp_path}::classes=1-3")) == ["03/a.png", "1/a.png", "2/a.png"]
    with pytest.raises(UserError, match="no class 0"):
        opened(f"{tmp_path}::classes=0")


@pytest.mark.parametrize(
    ("parts", "sizes"),
    [(["0-70%", "70-100%"], [70, 31]), (["-33.3%", "33.3%-"], [33, 68]), (["0-9", "9-"], [9, 92])],
)
def test_parts_are_disjoint_ordered_and_cover_everything(data, parts, sizes):
    first, second = (shades(opened(f"{data}::part={part}")) for part in parts)
    assert [len(first), len(second)] == sizes
    assert sorted(first + second) == list(range(101))
    assert first == sorted(first) != list(range(len(first)))


def test_parts_stay_disjoint_when_their_classes_differ(data):
    train = shades(opened(f"{data}::part=0-70%::classes=0-2"))
    assert train == [i for i in shades(opened(f"{data}::part=0-70%")) if i % 5 < 3]


def test_a_sample_is_fixed_by_its_seed(data):
    ranks = np.random.PCG64(0).random_raw(101).tolist()
    assert ranks[0] == 11749869230777074271  # stored runs rely on this stream
    assert shades(opened(f"{data}::sample=7")) == sorted(
        sorted(range(101), key=ranks.__getitem__)[:7]
    )
    assert shades(opened(f"{data}::sample=7::seed=1")) != shades(opened(f"{data}::sample=7"))
    assert opened(f"{data}::sample=7::classes=bee").labels.tolist() == [1] * 7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("classes=bees", "Did you mean 'bee'"),
        ("exclude=3-9", "no class 3-9"),
        ("exclude=0-4", "No sample"),
        ("sample=102", "the 101 samples"),
        ("part=50-200", "101 samples"),
        ("labels=none::classes=0", "no labels"),
    ],
)
def test_impossible_choices_are_refused(data, options, message):
    with pytest.raises(UserError, match=message):
        opened(f"{data}::{options}")


def test_files_outside_the_choice_are_not_read(tmp_path):
    save(tmp_path, "a/1.png", "b/1.png")
    (tmp_path / "b/2.png").touch()
    assert opened(f"{tmp_path}::classes=a").fingerprint == opened(tmp_path / "a").fingerprint


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_samples_by_name_from_a_file_as_an_editor_saves_it(tmp_path, encoding):
    folder, names = save(tmp_path / "images", "a.png", "café.png", "z.png"), tmp_path / "only.json"
    names.write_text('[\r\n"z.png",\r\n"café.png",\r\n"gone.png"]', encoding)
    source = opened(f"{folder}::only={names}")
    assert origins(source) == ["café.png", "z.png"]
    assert "gone.png" in source.notes[0]
    names.write_text('[\n"z.png",\n]', encoding)
    with pytest.raises(UserError, match=r"only\.json is not valid JSON.*line \d"):
        opened(f"{folder}::only={names}")
