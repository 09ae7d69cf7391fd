"""Reviewing from Python: the list, the marks, their use as SOURCEs, and the command they give."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pillow_heif
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import DataWarning, Project, UserError
from tests.monitored import BATCHES, FIT, SCORE
from tests.pipeline.data.making import encode
from tests.samples import make_images, write_folder

pytestmark = pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")

NEW = make_images(6, seed=20, size=24)[0]
ODD_NAMES = [
    "=1+1.png", "a, \"b\" 'c'.png", "<b>$x$ `y`.png", "é::mark=ood.png", "line\nbreak.png",
    os.fsdecode(b"latin \xe9.png"),
]  # fmt: skip


@pytest.fixture
def run(monitored, db):
    shutil.copy(monitored, db)
    shutil.copytree(f"{monitored}.files", f"{db}.files")
    return Project(db, quiet=True)["run"]


def read_back(run, source):
    """The pixel digest of each image of a SOURCE."""
    run.score(unlabelled={"back": source}, overwrite=True)
    return set(run.samples(dataset="back")["digest"])


def digests(run, dataset, samples):
    return set(run.samples(dataset=dataset, sample=list(samples))["digest"])


def marks_of(review):
    rows = review.to_frame().dropna(subset="mark")
    return dict(zip(rows["source"], rows["mark"], strict=True))


def test_the_list_has_the_verdicts_of_detect(run, monitored, tmp_path):
    run.calibrate(SCORE, per_class=True, false_alarm=0.3, confidence=0.6)
    detector = run.export(tmp_path / "detector", SCORE, onnx=False)
    found = detector.detect(monitored.parent / "friday").to_frame().set_index("source")
    listed = run.review(near=100).to_frame()
    expected = found.loc[listed["source"]]
    assert listed["threshold"].nunique() > 1
    assert list(listed["flagged"]) == list(expected["ood"])
    assert list(listed["class_name"]) == list(expected["class_name"])
    assert (listed["score"] - listed["threshold"]).is_monotonic_decreasing
    assert len(run.review(near=3).to_frame()) == found["ood"].sum() + 3


def test_marks_follow_the_pixels_and_leave_the_store_alone(run, db, tmp_path, monkeypatch):
    folder = write_folder(tmp_path / "in::box", NEW, ODD_NAMES)
    run.score(unlabelled={"new": folder})
    before, review = db.read_bytes(), run.review("new")
    review.mark_ood(range(5))
    review.mark_normal(4, label="2")
    review.mark_normal(run.samples(dataset="new", sample=5)["source"])
    review.unmark(0)
    assert db.read_bytes() == before
    assert "<b>$x$" not in review._repr_html_()
    ood, normal = digests(run, "new", [1, 2, 3]), digests(run, "new", [4, 5])
    predicted = run.predictions(dataset="new", sample=5, member=None)["prediction"].item()
    labels = dict(zip(run.samples(dataset="new")["digest"][4:], [2, predicted], strict=True))

    shutil.rmtree(folder)
    monkeypatch.chdir(db.parent.parent)
    assert read_back(run, *review.outliers) == ood
    run.score(shift={"normal": review.inliers[0]})
    assert dict(run.samples(dataset="normal")[["digest", "label"]].itertuples(False)) == labels

    write_folder(folder, NEW[::-1], [f"{n}.png" for n in range(6)])
    run.score(unlabelled={"new": folder})
    found = run.samples(dataset="new").set_index("source")["digest"]
    again = {found[name]: mark for name, mark in marks_of(run.review("new")).items()}
    assert again == dict.fromkeys(ood, "ood") | dict.fromkeys(normal, "normal")


def test_images_that_had_one_name_stay_apart(run, tmp_path):
    for image in NEW[:2]:
        run.score(unlabelled=write_folder(tmp_path / "inbox", [image], ["1.png"]))
        run.review().mark_ood("1.png")
    run.score(unlabelled={"back": run.review().outliers[0]})
    assert run.samples(dataset="back")["source"].nunique() == 2


def npy(folder, images):
    np.save(folder / "x.npy", images.transpose(0, 3, 1, 2))
    return folder / "x.npy"


def floats(folder, images):
    np.savez(folder / "x.npz", images=images / 255)
    return folder / "x.npz"


def parquet(folder, images):
    cells = [{"bytes": encode(each), "path": None} for each in images]
    pq.write_table(pa.table({"image": cells}), folder / "x.parquet", row_group_size=4)
    return folder / "x.parquet"


def manifest(folder, images):
    names = [f"{row}.heic" for row in range(len(images))]
    pillow_heif.register_heif_opener()
    write_folder(folder / "photos", images, names)
    (folder / "x.txt").write_text("\n".join(names))
    return f"{folder}/x.txt::root={folder}/photos"


def video(folder, images):
    av = pytest.importorskip("av")
    with av.open(str(folder / "x.mp4"), "w") as file:
        stream = file.add_stream("mpeg4", rate=5, width=24, height=24)
        for each in (*map(av.VideoFrame.from_ndarray, images), None):
            file.mux(stream.encode(each))
    return folder / "x.mp4"


@pytest.mark.parametrize("write", [npy, floats, parquet, manifest, video])
def test_marks_in_a_file_of_many_images_are_a_source(write, run, tmp_path):
    path = write(tmp_path, NEW)
    run.score(unlabelled={"new": path})
    review, wanted = run.review(), digests(run, "new", [1, 5])
    review.mark_ood([1, 5])
    [source] = review.outliers
    write(tmp_path, NEW[::-1].copy())
    if write is floats:  # which only the pipeline can read, so no copy was kept
        with pytest.raises(UserError, match=r"gone, changed .* new/x.npz\[1\]"):
            read_back(run, source)
        run.score(unlabelled={"new": path})
    assert read_back(run, source) == wanted


def test_marks_on_images_from_memory_wait_for_their_files(run, tmp_path):
    run.score(unlabelled={"new": NEW})
    review = run.review()
    review.mark_ood(2)
    with pytest.warns(DataWarning, match="1 marked image"):
        assert review.outliers == []
    with pytest.raises(UserError, match="passed from Python"):
        review.command  # noqa: B018
    run.score(unlabelled={"saved": floats(tmp_path, NEW)})
    assert read_back(run, *review.outliers) == digests(run, "new", [2])


def test_bad_marks_are_refused_and_change_nothing(run, db):
    run.score(unlabelled={"new": np.r_[FIT[:1], BATCHES["friday"][:3]]})
    review = run.review()
    for call, message in [
        (lambda: review.mark_ood([1, 4]), "no image 4"),
        (lambda: review.mark_ood("missing.png"), "no image 'missing.png'"),
        (lambda: review.mark_ood(np.array([True, False])), "no image"),
        (lambda: review.mark_normal(1, "cat"), "Unknown class 'cat'"),
        (lambda: review.mark_ood([1, 0]), "also among the run's normal images"),
        (lambda: run.review("id"), "Unknown unlabelled dataset"),
    ]:
        with pytest.raises(UserError, match=message):
            call()
    assert marks_of(review) == {}

    review.mark_ood(1)
    path = Path(f"{db}.review/run.marks")
    for source, message in [(path, "::mark=ood or"), (f"{path}::mark=normal", "no image with")]:
        with pytest.raises(UserError, match=message):
            read_back(run, source)
    for text in (path.read_text()[:-9], json.dumps({"format": 2, "images": {}}), "[]"):
        path.write_text(text)
        with pytest.raises(UserError, match="left untouched"):
            review.mark_ood(2)
        assert path.read_text() == text


def test_marks_made_at_once_are_all_kept(run):
    reviews = [run.review("friday") for _ in range(2)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda sample: reviews[sample % 2].mark_ood(sample), range(20)))
    assert len(marks_of(run.review("friday"))) == 20
