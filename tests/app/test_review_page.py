"""The Review page: its pictures, its buttons, and the command that it prints."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from pipeline import Project
from tests.app.headless import advice, draw, redraw
from tests.app.server import dashboard
from tests.monitored import BATCHES, SCORE
from tests.samples import make_images, write_backbone, write_folder

pytestmark = pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")


@pytest.fixture
def run(monitored, db):
    shutil.copy(monitored, db)
    shutil.copytree(f"{monitored}.files", f"{db}.files")
    return Project(db, quiet=True)["run"]


def widget(widgets, kind, sample=None):
    start = f"{kind}-" if sample is None else f"{kind}-{sample}-"
    return next(each for each in widgets if each.key.startswith(start))


def click(page, db, kind, sample=None):
    widget(page.button, kind, sample).click()
    return redraw(page, db)


def marks(run):
    rows = run.review().to_frame().dropna(subset="mark").fillna("")
    return {row.sample: (row.mark, row.label) for row in rows.itertuples()}


def test_two_tabs_mark_undo_and_get_a_command_that_works(run, db, follow):
    listed = run.review().to_frame().head(12)
    first, second, third, *_ = listed["sample"]
    normal = {row.sample: ("normal", row.class_name) for row in listed.itertuples()}
    one, other = draw(db, "review"), draw(db, "review")
    assert not one.code
    click(one, db, "ood", first)
    click(one, db, "normal", second)
    label = next(each for each in run.classes if each != normal[second][1])
    widget(one.selectbox, "class", second).select(label)
    redraw(one, db)
    widget(other.selectbox, "class", third).select("")
    click(other, db, "page-normal")  # which was drawn before the first tab's marks
    changed = {first: ("ood", ""), second: ("normal", label), third: ("normal", "")}
    assert marks(run) == normal | changed
    click(draw(db, "review"), db, "undo", third)
    assert marks(run).keys() == normal.keys() - {third}

    page = draw(db, "review")
    assert "--inliers" not in page.code[0].value
    follow(page.code[0].value)
    follow(page.caption[-1].value.partition("and ship it")[0])
    assert "avg_few_shot" in set(run.thresholds()["score"])
    page = click(draw(db, "review", review="marked"), db, "page-undo")
    assert (marks(run), list(page.code)) == ({}, [])


@pytest.mark.slow
def test_each_version_of_an_auto_run_learns_from_all_marks(db, follow, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pipeline.bundles.export.has_onnx", lambda: False)
    images, labels = make_images(90)
    write_folder(Path("my data"), images, [f"{'abc'[y]}/{n}.png" for n, y in enumerate(labels)])
    write_folder(Path("new"), BATCHES["friday"][24:36], [f"{n:02}.png" for n in range(12)])
    write_folder(Path("first"), BATCHES["friday"][-2:], ["0.png", "1.png"])
    arch = write_backbone(Path())
    backbone = {"arch": arch, "size": (16, 16), "mean": [0.5, 0.4, 0.3], "std": 0.25}
    project = Project(db, quiet=True)
    project.auto(
        "it's", data="my data", outliers="first", false_alarm=0.2, export="out", **backbone
    )
    monkeypatch.chdir("/")

    def learn(name, mark):
        mark(project[name].score(unlabelled=tmp_path / "new").review())
        [printed] = draw(db, "review", run=name).code
        follow(printed.value)
        return printed.value

    assert "--inliers" not in learn("it's", lambda review: review.mark_ood([0, 6, 7]))
    line = learn("it's-v2", lambda review: review.mark_normal([0, 1], "a"))
    assert (line.count("--outliers"), line.count("--inliers")) == (2, 1)
    assert project["it's-v3"].thresholds()["false_alarm"].item() == 0.2
    assert {each.name for each in tmp_path.glob("out*")} == {"out", "out-v2", "out-v3"}
    outliers = project.sql("SELECT source FROM images WHERE run LIKE '%v3' AND role = 'reviewed'")
    assert len(outliers) == 4


def test_the_original_is_shown_while_it_has_the_scored_pixels(run, db, tmp_path, monkeypatch):
    photo, exif = Image.fromarray(make_images(1, size=300)[0][0, :200]), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    (tmp_path / "new").mkdir()
    photo.save(path := tmp_path / "new" / "<b>turned.jpg", exif=exif)
    run.score(unlabelled=tmp_path / "new")
    shown = []
    monkeypatch.setattr("streamlit.image", lambda jpeg, **_: shown.append(io.BytesIO(jpeg)))
    page = draw(db, "review")
    assert not [each for each in page.get("html") if "<b>turned" in each.proto.body]
    Image.fromarray(255 - np.asarray(photo)).save(path, exif=exif)
    assert any("thumbnail" in each.value for each in draw(db, "review").caption)
    assert [Image.open(each).size for each in shown] == [(200, 300), (16, 16)]


def test_a_read_only_folder_and_a_missing_threshold_are_explained(run, db, follow):
    db.parent.chmod(0o555)
    try:
        page = draw(db, "review")
    finally:
        db.parent.chmod(0o755)
    assert f"{db.parent} is read-only" in advice(page)
    assert widget(page.button, "ood").disabled
    run.rescore(knn_k=2)
    follow(advice(draw(db, "review")))
    assert not advice(draw(db, "review"))


@pytest.mark.slow
def test_marks_survive_a_restart_in_a_browser(run, db, page):
    from tests.app.visiting import expect, visit

    scores = run.scores(dataset="friday", score=SCORE)["value"]
    with dashboard(db) as address:
        visit(page, [address], "review")
        page.get_by_role("button", name="OOD", exact=True).first.click()
        page.get_by_role("button", name="Mark the 11 unmarked as normal").click()
        expect(page.get_by_text("Marked (12)")).to_be_visible()
    with dashboard(db) as address:
        visit(page, [address], "review")
        expect(page.locator(".ood-review b")).to_have_text(["OOD"] + ["Normal"] * 11)
        run.review().unmark(scores.argmax())
        expect(page.get_by_text("Marked (11)")).to_be_visible()
