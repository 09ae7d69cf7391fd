"""The order of classes and rows, and samples that depend on each other."""

import json
import tarfile

import duckdb
import numpy as np
import pytest

from pipeline import UserError
from pipeline.data.classes import numbered, resolve_class_names
from pipeline.data.references import data_ref
from store.db.publish import publish
from store.records import RunRecord
from store.stats.groups import groups_of_names
from tests.formats.write import FOLDER
from tests.pipeline.data.making import opened, origins, pixels, random_pixels, save


@pytest.mark.parametrize(
    ("names", "in_doubt"),
    [
        (["apple", "Banana", "cherry"], "'Banana', 'apple' "),
        (["grade1", "grade2", "grade10"], "'grade10', 'grade2' "),
        (["Apple", "Banana", "cherry"], None),
        (["1", "2", "10"], None),
    ],
)
def test_classes_that_timm_sorts_otherwise(tmp_path, names, in_doubt):
    source = opened(save(tmp_path, *(f"{name}/a.png" for name in names)))
    run = RunRecord("r", "registered", numbered(3), [])
    if in_doubt:
        with pytest.raises(UserError, match=in_doubt) as refusal:
            resolve_class_names(source, run)
        assert f"classes={tuple(names)} for timm" in str(refusal.value)
    else:
        assert resolve_class_names(source, run) == (numbered(3) if names[0] == "1" else names)
    assert resolve_class_names(source, RunRecord("r", "registered", names, [])) == names


def test_rows_are_consecutive_and_part_refuses_stacked_copies(tmp_path):
    clean = random_pixels(10, 8, 8, 3)
    stacked = np.concatenate([clean // severity for severity in (1, 2, 3, 4)])
    np.savez(path := tmp_path / "dark.npz", images=stacked)
    for rows in ("20-30", "50-75%"):
        assert np.array_equal(pixels(opened(f"{path}::rows={rows}")), stacked[20:30])
        with pytest.raises(UserError, match=f"versions of the same images.*::rows={rows}"):
            opened(f"{path}::part={rows}")
        assert len(opened(f"{path}::part={rows}::cut-groups=yes")) == 10
    halves = [opened(f"{path}::rows=30-::part={part}") for part in ("0-50%", "50-100%")]
    assert sorted(origins(halves[0]) + origins(halves[1])) == origins(opened(path))[30:]
    assert halves[0].notes == ()
    with pytest.raises(UserError, match="rows=30-41 is empty or past the end"):
        opened(f"{path}::rows=30-41")
    np.savez(path, images=random_pixels(40, 8, 8, 3))
    assert opened(f"{path}::part=50-75%").notes == ()
    assert "::rows=0-10" in opened(f"{path}::part=0-10").notes[0]
    np.savez(path, images=np.tile(clean // 2, (20, 1, 1, 1)) + random_pixels(200, 8, 8, 3) // 2)
    assert len(opened(f"{path}::part=0-50%")) == 100  # ten classes in turn are no copies


@pytest.mark.parametrize(
    ("names", "groups"),
    [
        ("a.MP4[0] a.MP4[5] b/a.mov[0]", [0, 0, 1]),
        ("x/frame_001.jpg y/frame_001.jpg x/frame_002.jpg", [0, 1, 0]),
        ("cam_frame1.png cam_frame2.png dog.png", [0, 0, 1]),
        ("video01/000.png video01/001.png video02/000.png", [0, 0, 1]),
        ("a_mp4-1.jpg a_mp4-2.jpg b.mp4_1.jpg", [0, 0, 1]),
        ("cat/1.jpg cat/2.jpg x.npz[1] x.npz[2] mainframe_1.jpg mainframe_2.jpg", None),
    ],
)
def test_frames_are_told_by_their_names(names, groups):
    found = groups_of_names(names.split())
    assert (None if found is None else found.tolist()) == groups


@pytest.mark.parametrize(
    ("source", "together", "by_default"),
    [
        ("", "folder", False),
        ("", "video", False),
        ("m.csv", "site", False),
        ("v.csv", "Video ID", True),
    ],
)
def test_parts_keep_groups_whole(tmp_path, source, together, by_default):
    paths = [f"{site}/{number}.png" for site in "abcdef" for number in range(ord(site) % 3 + 2)]
    save(tmp_path, *paths)
    rows = "".join(f"{path},0,{path[0]}\n" for path in paths)
    (tmp_path / "m.csv").write_text("path,label,site\n" + rows)
    (tmp_path / "v.csv").write_text("path,label,Video ID\n" + rows)
    text = str(tmp_path / source)
    unasked, asked = (opened(f"{text}::part=0-50%{o}") for o in ("", f"::together={together}"))
    assert (origins(unasked) == origins(asked)) == by_default
    for seed in range(5):
        refs = [
            data_ref(f"{text}::part={part}::together={together}::seed={seed}")
            for part in ("0-50%", "50-100%")
        ]
        one, other = (origins(ref.open()) for ref in refs)
        assert sorted(one + other) == paths
        assert not {path[0] for path in one} & {path[0] for path in other}
    sites = np.unique([path[0] for path in one], return_inverse=True)[1].tolist()
    assert refs[0].open().groups.tolist() == sites
    assert (opened(text).groups is not None) == by_default
    assert opened(f"{text}::together=none").groups is None


def test_parts_of_an_old_store_keep_their_samples(tmp_path, db, query):
    with tarfile.open(FOLDER / "format-2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    with duckdb.connect(db) as old:
        old.execute("""
            UPDATE _store.datasets_data SET source = '/clips::part=80-100%' WHERE dataset = 'id';
            UPDATE _store.samples_data SET source = 'a.mp4[' || sample || ']'
            WHERE dataset_id IN (SELECT dataset_id FROM _store.datasets_data WHERE dataset = 'id');
            UPDATE _store.runs_data
            SET config = json_merge_patch(config, '{"data": "/clips::part=0-80%"}')
            WHERE run = 'trained'
        """)
    with publish(db):
        pass
    sources = dict(query("SELECT dataset, source FROM datasets WHERE run = 'trained'"))
    [(config,)] = query("SELECT config FROM _store.runs_data WHERE run = 'trained'")
    assert sources["id"] == "/clips::part=80-100%::cut-groups=yes"
    assert json.loads(config)["data"] == "/clips::part=0-80%::cut-groups=yes"
    assert "cut-groups" not in sources["calibration"]
